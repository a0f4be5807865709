"""The thread of one connection. It takes a mail, hands it over in `_transact`, and reports what it saw."""

import contextlib
import time
from dataclasses import dataclass
from queue import Empty
from typing import TYPE_CHECKING

from notifyd.delivery.driver import Driver
from notifyd.delivery.followers import Followers
from notifyd.delivery.history import History
from notifyd.delivery.prepare import Preparer, Ready
from notifyd.delivery.writer import Writer
from notifyd.model.claimed import Claimed
from notifyd.model.rows import HandOver
from notifyd.policy import transitions
from notifyd.policy.actions import Check, Send
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.outcomes import Abandon, Defer, Refuse, Result, Transaction, Unreachable, Withdraw
from notifyd.policy.relay import Slot
from notifyd.policy.replies import Meaning, Verdict, may_have_gone
from notifyd.runtime import pulse
from notifyd.runtime.log import log
from notifyd.store.database import DatabaseError
from notifyd.transports.interface import Answer, NeedsAscii, RelayUnavailable, Transport

if TYPE_CHECKING:
    from notifyd.delivery.allowance import Allowance

_IDLE_CONNECTION_LIFE = 30


class _NotCommitted(Exception):
    def __init__(self, withdrawal: Withdraw) -> None:
        self.withdrawal = withdrawal


@dataclass
class Sender:
    slot: Slot
    transport: Transport
    driver: Driver
    preparer: Preparer
    followers: Followers
    history: History
    writer: Writer
    allowance: "Allowance | None"

    def run(self) -> None:
        """The thread's work, until it is told to stop."""
        while work := self._wait_for_work():
            with pulse.working():
                if isinstance(work, Send):
                    self._send_all(work.claimed)
                else:
                    self.driver.call(Dispatcher.checked, self.slot, self._why_unreachable())
            self.driver.call(Dispatcher.freed, self.slot, self.transport.stays_connected())
        self.transport.hang_up()

    def _transact(self, ready: Ready) -> Transaction | Withdraw:
        """1. The row has been claimed.
        2. The transport sends all but the mail's end. Until it has that, a relay keeps nothing.
        3. The hand-over is committed. If that fails, hanging up discards the mail.
        4. The transport sends the end, and reads the answer, for the caller to report.
        """
        relay = self.slot.relay.settings

        def hand_over(recipients: list[str]) -> None:
            to = HandOver(relay=relay.name, recipients=recipients, receipt_wait=relay.receipt_wait or 0)
            mark = transitions.handed_over(ready.claimed.row, ready.mail.stamp, ready.everyone, to)
            if withdrawal := self.writer.hand_over(ready.claimed, mark):
                raise _NotCommitted(withdrawal)

        try:
            return self._seen(ready, self.transport.send(ready.envelope, hand_over))
        except _NotCommitted as failure:
            self.transport.hang_up()
            return failure.withdrawal

    def _wait_for_work(self) -> Send | Check | None:
        inbox = self.driver.inboxes[self.slot]
        try:
            return inbox.get(timeout=_IDLE_CONNECTION_LIFE)
        except Empty:
            self.transport.hang_up()
            self.driver.call(Dispatcher.hung_up, self.slot)
            return inbox.get()

    def _why_unreachable(self) -> str | None:
        try:
            self.transport.check()
        except RelayUnavailable as error:
            return str(error)
        return None

    def _send_all(self, first: Claimed) -> None:
        """This row, and each follower in turn."""
        ready, began = self._prepare(first), time.monotonic()
        if self.slot.relay.pacing.is_limited:
            self.driver.call(Dispatcher.prepared, self.slot, len(ready.envelope.recipients) if ready else 0)
        while ready:
            try:
                self._report(ready.claimed, self._send(ready), began)
            except RelayUnavailable as error:
                self._report(ready.claimed, Unreachable(str(error)), began)
            except Exception as error:
                log.error("row_failed", id=ready.claimed.row.id, exc_info=error)
                self.transport.hang_up()
                self._report(ready.claimed, Abandon(), began)
            ready, began = self.followers.pop(), self.followers.taken_at

    def _send(self, ready: Ready) -> Result:
        with contextlib.suppress(NeedsAscii):
            return self._transact(ready)
        recipients, plain = ready.envelope.recipients, self.preparer.prepare(ready.claimed, ascii_only=True)
        if isinstance(plain, Refuse):
            return self._seen(ready, Answer(dict.fromkeys(recipients, Verdict(Meaning.UNFIT, plain.reason))))
        return plain if isinstance(plain, Defer) else self._transact(plain.only_for(recipients))

    def _seen(self, ready: Ready, answer: Answer) -> Transaction:
        has_failed = any(each.is_failure for each in answer.verdicts.values())
        if has_failed and not may_have_gone(answer.verdicts):
            with contextlib.suppress(DatabaseError):
                self.history.recall(self.slot)  # whether other mail has gone is a witness
        return Transaction(
            at=ready.claimed.database_time(time.monotonic()),
            stamp=ready.mail.stamp,
            kind=ready.kind() if has_failed else {},
            everyone=ready.everyone,
            verdicts=answer.verdicts | ready.new_rejections(),
            inquiry=answer.inquiry,
            suppressed=ready.suppressed,
            redirected_to=ready.mail.recipients[-1] if ready.mail.is_redirected else None,
        )

    def _prepare(self, claimed: Claimed) -> Ready | None:
        """None if there is nothing to send, which has then been reported."""
        prepared: Ready | Result = self.preparer.prepare(claimed)
        if self.allowance and isinstance(prepared, Ready):
            prepared = self.allowance.reserve(prepared)
        if isinstance(prepared, Ready):
            return prepared
        self._report(claimed, prepared, time.monotonic())
        return None

    def _report(self, claimed: Claimed, result: Result, began: float) -> None:
        self.driver.call(Dispatcher.finished, self.slot, claimed, result, began)
        if self.allowance:
            self.allowance.settle(result)
