"""Sending by SMTP, where the point of no return is the final dot.

Two things are SMTP's own. The next mail's envelope may follow the dot in the same write. And a refused recipient is
followed by a control question.
"""

import math
import time
from collections.abc import Callable
from typing import Protocol

from notifyd.policy.controls import Inquiry, needs_control
from notifyd.policy.ready import LONGEST_LOAN
from notifyd.policy.replies import Meaning, Stage, Verdict, Verdicts, may_have_gone
from notifyd.transports.interface import Answer, CommitHandOver, Envelope, NeedsAscii, RelayUnavailable
from notifyd.transports.smtp.dialer import Dialer
from notifyd.transports.smtp.session import Session

_LATE_REPLY = 1
# Giving a follower back costs the connection. So after a late reply, none is taken for this long.
_NONE_AFTER_A_LATE_REPLY = 60

BeginInquiry = Callable[[Verdicts], Inquiry | None]


class NextMails(Protocol):
    def take(self) -> Envelope | None:
        """The mail that will be sent next on this connection, unless it is given back."""

    def build_ahead(self) -> None: ...

    def give_back(self) -> None: ...

    def reply_is_late(self, dot_sent_at: float) -> None: ...


class SmtpTransport:
    def __init__(self, dialer: Dialer, followers: NextMails, begin_inquiry: BeginInquiry) -> None:
        self._dialer = dialer
        self._followers = followers
        self._begin_inquiry = begin_inquiry
        self._session: Session | None = None
        self._no_follower_until = -math.inf
        self._last_reply_was_quick = False

    def send(self, envelope: Envelope, hand_over: CommitHandOver) -> Answer:
        session = self._session_for(envelope)
        if not session.can_carry(envelope):
            raise NeedsAscii
        was_used = session.transactions > 0
        verdicts = self._transact(session, envelope, hand_over)
        if was_used and not session.is_open and _is_stale_connection_error(verdicts):
            verdicts = self._transact(session := self._session_for(envelope), envelope, hand_over)
        if not session.is_open:
            self.hang_up()
        return Answer(verdicts, self._inquire(envelope.return_path, verdicts))

    def check(self) -> str:
        self.hang_up()
        return self._dialer.check()

    def stays_connected(self) -> bool:
        if self._session and not self._session.is_ready_for(None):
            self.hang_up()
        return bool(self._session)

    def hang_up(self) -> None:
        self._followers.give_back()
        if self._session:
            self._session.close()
            self._session = None

    def _transact(self, session: Session, envelope: Envelope, hand_over: CommitHandOver) -> Verdicts:
        refusals = session.offer(envelope)  # everything but the dot
        if not (accepted := [address for address in envelope.recipients if address not in refusals]):
            return refusals
        # After a refusal, a control question may have to follow the dot.
        may_chain = envelope.may_be_followed and session.can_chain and not refusals
        follower = self._followers.take() if may_chain and time.monotonic() >= self._no_follower_until else None
        hand_over(accepted)
        return refusals | dict.fromkeys(accepted, session.early_refusal() or self._send_dot(session, follower))

    def _send_dot(self, session: Session, follower: Envelope | None) -> Verdict:
        sent_at = time.monotonic()
        session.send_dot(then=follower)
        if follower and self._last_reply_was_quick:
            self._followers.build_ahead()
        if not session.answers_within(_LATE_REPLY):
            self._no_follower_until = time.monotonic() + _NONE_AFTER_A_LATE_REPLY
            self._followers.reply_is_late(sent_at)
        verdict = session.read_verdict()
        self._last_reply_was_quick = time.monotonic() - sent_at < LONGEST_LOAN
        return verdict

    def _inquire(self, return_path: str, verdicts: Verdicts) -> Inquiry | None:
        """Once a mail has gone, or may have, nothing may delay its record: a crash meanwhile would repeat it."""
        refused = {address: verdict for address, verdict in verdicts.items() if needs_control(verdict)}
        inquiry = self._begin_inquiry(refused) if refused and not may_have_gone(verdicts) else None
        while inquiry and inquiry.question:
            try:
                inquiry.hear(self._session_for(None).ask(return_path, inquiry.question))
            except RelayUnavailable as error:
                inquiry.hear([Verdict(Meaning.ACCOUNT, str(error), Stage.CONNECT)] * len(inquiry.question))
        return inquiry

    def _session_for(self, envelope: Envelope | None) -> Session:
        if not (self._session and self._session.is_ready_for(envelope)):
            self.hang_up()
            self._session = self._dialer.dial()
        return self._session


def _is_stale_connection_error(verdicts: Verdicts) -> bool:
    """Relays end connections that are old or idle, and that says nothing about them or the row."""
    meanings = {each.meaning for each in verdicts.values()}
    if meanings & {Meaning.SENT, Meaning.UNCERTAIN, Meaning.TIMEOUT}:  # a second timeout would double the wait
        return False
    return bool(meanings & {Meaning.ACCOUNT, Meaning.DROPPED}) or any(
        each.stage is Stage.MAIL for each in verdicts.values()
    )
