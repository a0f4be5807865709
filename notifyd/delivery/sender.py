"""One connection to one relay. It takes a mail, hands it over in `_transact`, and reports what it saw."""

import math
import time
from queue import Empty
from typing import TYPE_CHECKING

from notifyd.delivery.connection import Connection
from notifyd.delivery.driver import Driver
from notifyd.delivery.followers import Followers
from notifyd.delivery.prepare import Preparer, Ready
from notifyd.delivery.writer import Writer
from notifyd.model.claimed import Claimed
from notifyd.model.rows import HandOver
from notifyd.policy import transitions
from notifyd.policy.actions import Check, Send
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.outcomes import Abandon, Defer, Refuse, Result, Transaction, Unreachable, Withdraw
from notifyd.policy.relay import Slot
from notifyd.policy.replies import Meaning, Stage, Verdict, Verdicts, may_have_gone
from notifyd.runtime import pulse
from notifyd.runtime.log import log
from notifyd.transports.smtp.dialer import RelayUnavailable
from notifyd.transports.smtp.session import Session

if TYPE_CHECKING:
    from notifyd.delivery.allowance import Allowance

_IDLE_CONNECTION_LIFE = 30
_LATE_REPLY = 1


class Sender:
    def __init__(
        self,
        slot: Slot,
        connection: Connection,
        driver: Driver,
        preparer: Preparer,
        writer: Writer,
        allowance: "Allowance | None",
    ) -> None:
        self._slot = slot
        self._connection = connection
        self._driver = driver
        self._preparer = preparer
        self._writer = writer
        self._allowance = allowance
        self._followers = Followers(slot, driver, preparer)
        self._dot_sent_at = -math.inf

    def run(self) -> None:
        """The thread's work, until it is told to stop."""
        while work := self._wait_for_work():
            with pulse.working():
                if isinstance(work, Send):
                    self._send_all(work.claimed)
                else:
                    self._driver.call(Dispatcher.checked, self._slot, self._connection.check())
            self._driver.call(Dispatcher.freed, self._slot, self._connection.keep_if_usable())
        self._connection.hang_up()

    def _transact(self, session: Session, ready: Ready) -> Verdicts | Withdraw:
        """Steps 2 to 4 for a row that has been claimed (step 1)."""
        claimed, mail, envelope = ready.claimed, ready.mail, ready.envelope

        # 2. Everything but the final dot. Until that, the relay keeps nothing.
        refusals = session.offer(envelope)
        accepted = [address for address in envelope.recipients if address not in refusals]
        if not accepted:
            return refusals
        if session.can_chain and not refusals:  # after a refusal, a control question may follow the dot
            self._followers.choose(claimed)

        # 3. Commit the hand-over. Without that there is no dot, and hanging up discards the mail.
        relay = self._slot.relay.settings
        hand_over = HandOver(relay=relay.name, recipients=accepted, receipt_wait=relay.receipt_wait or 0)
        mark = transitions.handed_over(claimed.row, mail.stamp, ready.everyone, hand_over)
        if withdrawal := self._writer.hand_over(claimed, mark):
            session.close()
            return withdrawal

        # 4. The dot, and the reply, for the caller to report.
        verdict = session.early_refusal() or self._send_dot(session)
        return refusals | dict.fromkeys(accepted, verdict)

    def _send_dot(self, session: Session) -> Verdict:
        self._dot_sent_at = time.monotonic()
        session.send_dot(then=self._followers.envelope)
        self._followers.build_ahead()
        if not session.answers_within(_LATE_REPLY):
            self._followers.reply_is_late()
            self._driver.call(Dispatcher.dot_is_late, self._slot, self._dot_sent_at)
        verdict = session.read_verdict()
        self._followers.reply_came(after=time.monotonic() - self._dot_sent_at)
        return verdict

    def _wait_for_work(self) -> Send | Check | None:
        inbox = self._driver.inboxes[self._slot]
        try:
            return inbox.get(timeout=_IDLE_CONNECTION_LIFE)
        except Empty:
            self._connection.hang_up()
            self._driver.call(Dispatcher.hung_up, self._slot)
            return inbox.get()

    def _send_all(self, first: Claimed) -> None:
        """This row, and each follower in turn."""
        ready, began = self._prepare(first), time.monotonic()
        if self._slot.relay.pacing.is_limited:
            self._driver.call(Dispatcher.prepared, self._slot, len(ready.envelope.recipients) if ready else 0)
        while ready:
            try:
                self._report(ready.claimed, self._send(ready), began)
            except RelayUnavailable as error:
                self._report(ready.claimed, Unreachable(str(error)), began)
            except Exception as error:
                log.error("row_failed", id=ready.claimed.row.id, exc_info=error)
                self._connection.hang_up()
                self._report(ready.claimed, Abandon(), began)
            if not self._connection.is_open:
                self._followers.give_back()
            ready, began = self._followers.pop(), self._dot_sent_at

    def _send(self, ready: Ready) -> Result:
        session = self._connection.session_for(ready.envelope)
        if not session.can_carry(ready.envelope):
            plain = self._preparer.prepare(ready.claimed, ascii_only=True)
            if isinstance(plain, Refuse):
                return self._seen(ready, dict.fromkeys(ready.envelope.recipients, Verdict(Meaning.UNFIT, plain.reason)))
            if isinstance(plain, Defer):
                return plain
            ready = plain.only_for(ready.envelope.recipients)

        was_used = session.transactions > 0
        verdicts = self._transact(session, ready)
        if isinstance(verdicts, dict) and was_used and not session.is_open and _is_stale_connection_error(verdicts):
            verdicts = self._transact(self._connection.session_for(ready.envelope), ready)
        return verdicts if isinstance(verdicts, Withdraw) else self._seen(ready, verdicts)

    def _seen(self, ready: Ready, verdicts: Verdicts) -> Transaction:
        inquiry = self._connection.inquire(ready.envelope.return_path, verdicts)
        at = ready.claimed.database_time(time.monotonic())
        return Transaction(
            at=at,
            stamp=ready.mail.stamp,
            kind=ready.kind(),
            everyone=ready.everyone,
            verdicts=verdicts | ready.new_rejections(),
            inquiry=inquiry,
            suppressed=ready.suppressed,
        )

    def _prepare(self, claimed: Claimed) -> Ready | None:
        """None if there is nothing to send, which has then been reported."""
        prepared: Ready | Result = self._preparer.prepare(claimed)
        if self._allowance and isinstance(prepared, Ready):
            prepared = self._allowance.reserve(prepared)
        if isinstance(prepared, Ready):
            return prepared
        self._report(claimed, prepared, time.monotonic())
        return None

    def _report(self, claimed: Claimed, result: Result, began: float) -> None:
        self._driver.call(Dispatcher.finished, self._slot, claimed, result, began)
        if self._allowance:
            self._allowance.settle(result)


def _is_stale_connection_error(verdicts: Verdicts) -> bool:
    """Relays end connections that are old or idle, and that says nothing about them or the row."""
    return not may_have_gone(verdicts) and any(
        each.meaning in (Meaning.ACCOUNT, Meaning.DROPPED) or each.stage is Stage.MAIL for each in verdicts.values()
    )
