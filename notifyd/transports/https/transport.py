"""Sending by HTTPS, where the point of no return is the last block of the request."""

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from notifyd.config.relays import RelaySettings
from notifyd.model.text import excerpt, redacted
from notifyd.policy.replies import Meaning, Stage, Verdict, meaning_of_status
from notifyd.transports.https.api import Api, Request, Response
from notifyd.transports.https.connection import Connection, NoAnswer
from notifyd.transports.interface import Answer, CommitHandOver, Envelope, NeedsAscii, RelayUnavailable

LONGEST_RETRY_AFTER = 3600

_USUAL_RETRY_AFTER = 1
_MAY_BE_ONE_RECIPIENTS = ("400", "403", "422")


class HttpsTransport:
    def __init__(self, api: Api, settings: RelaySettings) -> None:
        self._api = api
        self._connection = Connection(api.url, settings)

    def send(self, envelope: Envelope, hand_over: CommitHandOver) -> Answer:
        verdicts = {}
        if not self._api.takes_utf8_addresses:
            if envelope.needs:
                raise NeedsAscii
            verdicts = envelope.beyond_ascii("this API")
        if not (some := [each for each in envelope.recipients if each not in verdicts]):
            return Answer(verdicts)
        verdicts |= dict.fromkeys(some, Verdict(Meaning.LATER, "the API refused a request with other recipients"))
        # An API refuses a whole request over one recipient. Halving ends with one that goes, or with that recipient.
        while (verdict := self._send_to(some, envelope, hand_over)).codes in _MAY_BE_ONE_RECIPIENTS and some[1:]:
            some = some[: len(some) // 2]
        return Answer(verdicts | dict.fromkeys(some, verdict))

    def check(self) -> str:
        self.hang_up()
        try:
            response = self._connection.exchange(request := self._api.checking(), lambda: None)
        except NoAnswer as error:
            raise RelayUnavailable(str(error)) from None
        finally:
            self.hang_up()
        if not (found := self._api.checked(response)):
            raise RelayUnavailable(self._words(request, response))
        return f"connected, {'TLS verified' if self._api.url.startswith('https') else 'no TLS'}, {found}"

    def stays_connected(self) -> bool:
        return self._connection.is_open()

    def hang_up(self) -> None:
        self._connection.close()

    def _send_to(self, recipients: list[str], envelope: Envelope, hand_over: CommitHandOver) -> Verdict:
        request = self._api.sending(Envelope(envelope.return_path, recipients, envelope.data))
        try:
            verdict = self._verdict(request, self._connection.exchange(request, lambda: hand_over(recipients)))
        except NoAnswer as error:
            verdict = Verdict(Meaning.UNCERTAIN, str(error), Stage.REQUEST)
        if not self._connection.request_went_whole and verdict.meaning in (Meaning.SENT, Meaning.UNCERTAIN):
            return verdict._replace(meaning=Meaning.DROPPED)
        return verdict

    def _verdict(self, request: Request, response: Response) -> Verdict:
        status, words = response.status, self._api.words(response)
        if 200 <= status < 300 and (mail_id := self._api.mail_id(response)):
            return Verdict(Meaning.SENT, excerpt(f"{status} Ok {mail_id}"), Stage.REQUEST, str(status))
        is_the_accounts = status == 400 and words.startswith(self._api.account_errors)
        meaning = Meaning.ACCOUNT if is_the_accounts else meaning_of_status(status, excerpt(words))
        wait = _retry_after(response) if status == 429 else None
        return Verdict(meaning, self._words(request, response), Stage.REQUEST, str(status), wait)

    def _words(self, request: Request, response: Response) -> str:
        return excerpt(redacted(f"HTTP {response.status} {self._api.words(response)}", *request.secrets))


def _retry_after(response: Response) -> float:
    try:
        return min(Retry().parse_retry_after(response.headers.get("Retry-After", "")), LONGEST_RETRY_AFTER)
    except (InvalidHeader, ValueError, OverflowError):
        return _USUAL_RETRY_AFTER
