"""Mail transactions on an open connection, with the final dot as a step of its own."""

import contextlib
from dataclasses import dataclass, field
from functools import cached_property

from notifyd.config.settings import RelaySettings
from notifyd.smtp.faults import Fate, Reply, Stage, Verdict, verdict
from notifyd.smtp.wire import LineLost, Wire

MAX_RECIPIENTS = 50  # a transaction's: Amazon SES takes no more, and refuses the whole mail over it

Verdicts = dict[str, Verdict]


@dataclass(frozen=True, eq=False)
class Envelope:
    return_path: str
    recipients: list[str]
    data: bytes = field(repr=False)

    @cached_property
    def needs(self) -> set[str]:
        """The extensions without which the data can't go."""
        if self.data.isascii():
            return set()
        head_is_ascii = self.data[: self.data.find(b"\r\n\r\n")].isascii()
        return {"8BITMIME"} if head_is_ascii else {"8BITMIME", "SMTPUTF8"}


class _Refused(Exception):
    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class Session:
    """Never raises for what the relay does: every failure comes back as a verdict on the recipients."""

    def __init__(self, wire: Wire, extensions: dict[str, str], settings: RelaySettings, *, is_fallback: bool) -> None:
        self._wire = wire
        self._extensions = extensions
        self._settings = settings
        self._pipelining = "PIPELINING" in extensions
        size = extensions.get("SIZE", "")
        self._max_size = int(size) if size.isdecimal() else 0
        # What a fallback can't take, the first relay may, once it is back.
        self._if_unfit = Fate.TEMPORARY if is_fallback else Fate.FINAL
        self._announced: Envelope | None = None
        self._stage = Stage.MAIL
        self._in_data = False
        self.transactions = 0
        self.is_open = True

    @property
    def can_chain(self) -> bool:
        """Whether the next envelope may follow this transaction's dot in the same write (RFC 2920)."""
        return self._pipelining and self.transactions < self._settings.messages_per_connection

    def is_ready_for(self, envelope: Envelope | None) -> bool:
        """An envelope that was announced can't be taken back, except by hanging up."""
        has_room = self.transactions < self._settings.messages_per_connection
        return self.is_open and has_room and self._announced in (None, envelope)

    def can_carry(self, envelope: Envelope) -> bool:
        return envelope.needs <= self._extensions.keys()

    def offer(self, envelope: Envelope) -> Verdicts:
        """Send everything but the final dot. The relay is ready to take the mail for whoever has no verdict."""
        verdicts = self._screen(envelope)
        recipients = [each for each in envelope.recipients if each not in verdicts]
        if not recipients:
            return verdicts
        self.transactions += 1
        try:
            if self._open_transaction(envelope, recipients, verdicts):
                self._send_body(envelope.data)
            return verdicts
        except _Refused as refusal:
            reply = refusal.reply
        except LineLost as lost:
            reply = Reply(0, str(lost))
        failure = verdict(self._stage, reply)
        self.close()
        return dict.fromkeys(recipients, failure) | verdicts

    def objection(self) -> Verdict | None:
        """Whatever the relay said or did instead of waiting for the dot. It then has certainly not taken the mail."""
        if not self._wire.stirs_within(0):
            return None
        failure = verdict(Stage.BODY, self._read())
        self.close()
        return failure

    def send_dot(self, *, then: Envelope | None) -> None:
        commands = []
        if then and self.can_carry(then) and not self._screen(then):
            self._announced, commands = then, self._commands(then, then.recipients)
        self._in_data = False
        with contextlib.suppress(LineLost):  # reading the reply will tell
            self._wire.write(b"".join([b".\r\n", *commands]))

    def answers_within(self, seconds: float) -> bool:
        return self._wire.stirs_within(min(seconds, self._settings.data_timeout))

    def read_verdict(self) -> Verdict:
        result = verdict(Stage.DOT, self._read(self._settings.data_timeout))
        if result.fate in (Fate.UNCERTAIN, Fate.RELAY, Fate.DROPPED):
            self.close()
        return result

    def close(self) -> None:
        """A relay discards a mail that has had no dot. The answer to QUIT changes nothing, so isn't awaited."""
        if self.is_open and not self._in_data and not self._announced:
            with contextlib.suppress(LineLost):
                self._wire.write(b"QUIT\r\n")
        self.is_open = False
        self._wire.close()

    def _screen(self, envelope: Envelope) -> Verdicts:
        """Refuse what the relay has said it can't take."""
        if 0 < self._max_size < len(envelope.data):
            reason = f"too large: {len(envelope.data):,} bytes, and the relay's SIZE limit is {self._max_size:,}"
            return dict.fromkeys(envelope.recipients, Verdict(self._if_unfit, reason))
        if "SMTPUTF8" in self._extensions:
            return {}
        return {
            recipient: Verdict(self._if_unfit, f"{address} needs SMTPUTF8, which the relay doesn't offer")
            for recipient in envelope.recipients
            for address in (recipient, envelope.return_path)
            if not address.isascii()
        }

    def _commands(self, envelope: Envelope, recipients: list[str]) -> list[bytes]:
        mail = f"MAIL FROM:<{envelope.return_path}>"
        if "SIZE" in self._extensions:
            mail += f" SIZE={len(envelope.data)}"
        if "8BITMIME" in envelope.needs:
            mail += " BODY=8BITMIME"
        if "SMTPUTF8" in envelope.needs or not all(map(str.isascii, [envelope.return_path, *recipients])):
            mail += " SMTPUTF8"
        return [f"{line}\r\n".encode() for line in (mail, *(f"RCPT TO:<{each}>" for each in recipients), "DATA")]

    def _open_transaction(self, envelope: Envelope, recipients: list[str], verdicts: Verdicts) -> bool:
        """MAIL, RCPT and DATA. Adds the refused recipients to `verdicts`, and tells whether any are left."""
        mail, *rcpts, data = commands = self._commands(envelope, recipients)
        self._stage = Stage.MAIL
        if self._pipelining and not self._announced:
            self._wire.write(b"".join(commands))
        self._announced = None
        self._in_data = self._pipelining

        if not (reply := self._answer_to(mail)).ok:
            raise _Refused(reply)
        self._stage = Stage.RCPT
        for recipient, rcpt in zip(recipients, rcpts, strict=True):
            if (reply := self._answer_to(rcpt)).code == 421:
                raise _Refused(reply)
            if not reply.ok:
                verdicts[recipient] = verdict(Stage.RCPT, reply)
        if all(each in verdicts for each in recipients):
            if all(verdicts[each].fate is Fate.EXCESS for each in recipients):  # a further transaction won't help
                verdicts |= {each: Verdict(Fate.TEMPORARY, verdicts[each].reason) for each in recipients}
            self._reset()
            return False

        self._stage = Stage.DATA
        if (reply := self._answer_to(data)).code != 354:
            raise _Refused(reply)
        self._in_data = True
        return True

    def _answer_to(self, command: bytes) -> Reply:
        if not self._pipelining:
            self._wire.write(command)
        return self._wire.read()

    def _reset(self) -> None:
        # A pipelined DATA may get its 354 although every recipient was refused.
        self._in_data = self._pipelining and self._wire.read().code == 354
        if not self._in_data:
            self._wire.write(b"RSET\r\n")
        if self._in_data or not self._wire.read().ok:
            self.close()

    def _send_body(self, data: bytes) -> None:
        self._stage = Stage.BODY
        try:
            self._wire.write((b"." if data.startswith(b".") else b"") + data.replace(b"\n.", b"\n.."))
        except LineLost:
            if self._wire.stirs_within(0):  # it may have said why before hanging up
                raise _Refused(self._wire.read()) from None
            raise

    def _read(self, timeout: float | None = None) -> Reply:
        try:
            return self._wire.read(timeout)
        except LineLost as lost:
            return Reply(0, str(lost))
