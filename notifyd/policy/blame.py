"""What a failure costs a row: nothing, a try, or the mail.

Every guess about a reply is sometimes wrong. So a rejection needs two witnesses: the reply, and what the relay does
with other mail.
"""

import math
from dataclasses import dataclass
from datetime import datetime

from notifyd.model.rows import Fault, Row, Standing
from notifyd.policy.controls import needs_control
from notifyd.policy.outcomes import Fate, Ruling, Transaction
from notifyd.policy.replies import Meaning, Verdict, may_have_gone

FREE_FAILURES = 2
"""A failure that seems to be the relay's costs a try once it has repeated this often, while other mail went."""

_NEEDS_NO_WITNESS = {
    Meaning.SENT: Fate.SENT,
    Meaning.UNCERTAIN: Fate.UNCERTAIN,
    Meaning.LATER: Fate.LATER,
    Meaning.UNFIT: Fate.REJECTED,
    Meaning.NO_ADDRESS: Fate.REJECTED,
}


@dataclass(kw_only=True)
class Blame:
    """For one relay. Times are by the database's clock, as in the rows."""

    relay: str
    is_fallback: bool
    reject_after: float
    longest_gap: float
    """The most that the time between two tries counts towards `reject_after`."""
    accepted_at: float = -math.inf
    """When the latest mail that the relay accepted began to be sent."""
    recovered_at: float = -math.inf
    """When a probe last ended a hold."""

    def rule(self, row: Row, this: Transaction, *, is_held: bool, is_down: bool) -> dict[str, Ruling]:
        rulings = {}
        for address, verdict in this.verdicts.items():
            if fate := _NEEDS_NO_WITNESS.get(verdict.meaning):
                ruling = Ruling(fate, verdict.reason)
            elif is_held or verdict.retry_after is not None or (is_down and not this.control_passed(verdict)):
                ruling = Ruling(Fate.EXCUSED, verdict.reason)
            else:
                fault = self._fault(row.recipient_status.get(address), verdict.meaning, this)
                fate = self._fate(address, verdict, fault, this)
                is_bad_address = fate is Fate.REJECTED and verdict.meaning is Meaning.BAD_ADDRESS
                ruling = Ruling(fate, verdict.reason, fault, is_bad_address)
            # What a fallback refuses, an earlier relay may take once it is back.
            is_spared = self.is_fallback and ruling.fate is Fate.REJECTED and verdict.meaning is not Meaning.NO_ADDRESS
            rulings[address] = Ruling(Fate.DEFERRED, verdict.reason) if is_spared else ruling
        return rulings

    def _fate(self, address: str, verdict: Verdict, fault: Fault, this: Transaction) -> Fate:
        since, passed = datetime.fromisoformat(fault["since"]).timestamp(), this.control_passed(verdict)
        other_mail_went = self.accepted_at > since

        controls_failed = needs_control(verdict) and this.inquiry and not passed
        seems_the_relays = verdict.meaning in (Meaning.ACCOUNT, Meaning.TIMEOUT) and not passed
        if controls_failed or seems_the_relays or verdict.meaning is Meaning.DROPPED:
            keeps_failing = fault["repeats"] >= FREE_FAILURES and (other_mail_went or passed)
            return Fate.DEFERRED if keeps_failing else Fate.EXCUSED

        match verdict.meaning:
            case Meaning.BAD_ADDRESS if may_have_gone(this.verdicts) and self.accepted_at > -math.inf:
                return Fate.LATER  # there are controls, but the record must not wait for a question
            case Meaning.BAD_ADDRESS if not this.inquiry or address in this.inquiry.bad_addresses:
                return Fate.REJECTED
            case Meaning.BAD_MESSAGE if other_mail_went:
                return Fate.REJECTED
            # A limit that stays full refuses good mail for days, and lets other mail through. Each probe that it
            # accepts starts the clock again.
            case Meaning.BAD_ADDRESS | Meaning.REFUSED if other_mail_went:
                if min(fault["duration"], this.at.timestamp() - self.recovered_at) >= self.reject_after:
                    return Fate.REJECTED
        return Fate.DEFERRED

    def _fault(self, before: Standing | None, meaning: Meaning, this: Transaction) -> Fault:
        name, now = f"{self.relay}: {meaning}", this.at.isoformat()
        if not before or before.get("fault") != name:
            return Fault(fault=name, since=now, last=now, duration=0, repeats=0)
        # Two failures with a long pause or backlog between them may be two short outages.
        gap = (this.at - datetime.fromisoformat(before["last"])).total_seconds()
        duration = before["duration"] + min(max(gap, 0), self.longest_gap)
        return Fault(fault=name, since=before["since"], last=now, duration=duration, repeats=before["repeats"] + 1)
