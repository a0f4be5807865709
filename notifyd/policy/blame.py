"""Whose fault a failure is, and so what it costs the row: nothing, a try, or the mail. Pure.

A reply's code and words are only a first guess. What the relay does with other recipients and other mails decides.
Doubt never destroys mail, and never holds up other mail.
"""

import bisect
import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from datetime import datetime

from notifyd.mail.compose import Stamp
from notifyd.model.claimed import Claimed
from notifyd.model.rows import Fault, Standing
from notifyd.policy.controls import Controls, Inquiry, domain_of, needs_control
from notifyd.policy.health import Suspicion, Trouble
from notifyd.policy.replies import Fate, Stage, Verdict, Verdicts

FREE_FAILURES = 2
"""How often a failure that seems to be the relay's may repeat on one row, while other mail goes, at no try."""
STRIKES_TO_REJECT = 5
MOST_GUESSES = 5
"""How many rows a first guess may reject, while the route has never sent mail and so has no control."""

_DOUBT_LASTS = 15
_SOON_AFTER = 45
_SECONDS_KEPT = 4000
# A reply is the mark of a limit once it has come and gone this often within this time.
_LIMIT_ROUNDS, _LIMIT_TIME = 3, 600
_REPLIES_KEPT = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Transaction:
    """What a sender saw."""

    at: datetime
    stamp: Stamp
    everyone: list[str]
    verdicts: Verdicts
    inquiry: Inquiry | None = None
    """None if there was nothing to ask, or no control to ask with."""
    suppressed: dict[str, str] = field(default_factory=dict)

    def sent(self) -> list[str]:
        return [address for address, verdict in self.verdicts.items() if verdict.fate is Fate.SENT]


@dataclass(frozen=True, slots=True)
class Ruling:
    verdicts: Verdicts
    """Each fate is now SENT, UNCERTAIN, EXCESS, RELAY (no try), TEMPORARY (a try) or FINAL."""
    faults: dict[str, Fault]
    trouble: Trouble | None
    """What counts against the relay's health."""


@dataclass(slots=True)
class _Innocence:
    """Evidence that one kind of reply is given to good mail too."""

    last_seen: float
    accepted_later: deque[float]
    """When a row that had got it was accepted: once for each time that the refusals came back."""


class Blame:
    """The evidence about one relay, and the rules that use it. Times are by the database's clock, as in the rows."""

    def __init__(self, relay: str, *, is_fallback: bool) -> None:
        self.controls = Controls()
        self.accepted_at = -math.inf
        self.guesses = 0
        self._relay = relay
        self._is_fallback = is_fallback
        self._accepted: list[tuple[float, int]] = []
        """In order: when, and for how many recipients. A busy second has one entry."""
        self._innocence: dict[str, _Innocence] = {}

    def note_accepted(self, addresses: list[str], at: float) -> None:
        self.controls.add(addresses)
        self.accepted_at = max(self.accepted_at, at)
        if self._accepted and int((latest := self._accepted[-1])[0]) == int(at) and latest[0] <= at:
            self._accepted[-1] = (at, max(latest[1], len(addresses)))
            return
        bisect.insort(self._accepted, (at, len(addresses)))
        del self._accepted[:-_SECONDS_KEPT]

    def note_outage(self, ruling: Ruling, at: float) -> None:
        """A reply that everybody gets is no strike against a row. At RCPT, the controls tell that better."""
        for address, fault in ruling.faults.items():
            if not needs_control(ruling.verdicts[address]):
                self._note_innocence(fault["fault"], at)

    def rule(self, claimed: Claimed, this: Transaction, *, during_outage: bool) -> Ruling:
        standings = claimed.row.recipient_status
        self._learn(standings, this)
        verdicts, faults, trouble = dict(this.verdicts), {}, None
        for address, verdict in this.verdicts.items():
            if verdict.fate in (Fate.SENT, Fate.EXCESS) or (verdict.fate is Fate.FINAL and not verdict.stage):
                continue
            if verdict.fate is Fate.UNFIT:
                fate = Fate.FINAL
            elif verdict.fate is Fate.UNCERTAIN:
                fate, trouble = Fate.UNCERTAIN, _trouble(claimed, verdict, Suspicion.RELAY, Fate.UNCERTAIN, False)
            else:
                faults[address] = fault = self._fault(standings.get(address), verdict, this)
                inquiry = this.inquiry if needs_control(verdict) else None
                if inquiry and inquiry.passed:
                    fate = self._by_controls(address, verdict, fault, inquiry, this.at.timestamp())
                else:
                    suspicion = self._suspicion(verdict, fault, inquiry)
                    fate = Fate.RELAY if during_outage else self._by_other_rows(verdict, fault, suspicion)
                    trouble = trouble or _trouble(claimed, verdict, suspicion, fate, bool(inquiry))
            # What a fallback refuses, an earlier relay may take once it is back.
            verdicts[address] = verdict._replace(
                fate=Fate.TEMPORARY if fate is Fate.FINAL and self._is_fallback else fate
            )
        if not this.inquiry and any(each.fate is Fate.FINAL and each.stage is Stage.RCPT for each in verdicts.values()):
            self.guesses += 1
        if sent := this.sent():
            self.note_accepted(sent, this.at.timestamp())
        return Ruling(verdicts, faults, None if sent else trouble)

    def _by_controls(self, address: str, verdict: Verdict, fault: Fault, inquiry: Inquiry, now: float) -> Fate:
        """A control passed, so the trouble is this recipient's, unless the relay is opening and shutting."""
        if verdict.fate is Fate.DROPPED or now - self._innocent_at(fault["fault"]) < _DOUBT_LASTS:
            return Fate.RELAY if fault["repeats"] < FREE_FAILURES else Fate.TEMPORARY
        # A relay that has stopped relaying still takes its own domains, and refuses the other controls alike.
        # But so does a control that has died.
        hit_a_control = any(each.codes == verdict.codes for each in inquiry.refused_controls.values())
        is_about_the_mailbox = verdict.codes.endswith(" 5.1.1") or domain_of(address) in map(domain_of, inquiry.passed)
        is_proven = address in inquiry.confirmed and (is_about_the_mailbox or not hit_a_control)
        return Fate.FINAL if is_proven else Fate.TEMPORARY

    def _by_other_rows(self, verdict: Verdict, fault: Fault, suspicion: Suspicion) -> Fate:
        """Only the few rows that fail before the relay counts as down come here."""
        if verdict.is_5xx and fault["strikes"] >= STRIKES_TO_REJECT:
            return Fate.FINAL
        if suspicion is Suspicion.ROW:
            return Fate.FINAL if verdict.fate is Fate.FINAL and self.guesses < MOST_GUESSES else Fate.TEMPORARY
        others_went = self.accepted_at > _seconds(fault["since"])
        keeps_failing = others_went and fault["repeats"] >= FREE_FAILURES
        return Fate.TEMPORARY if keeps_failing and not self._marks_a_limit(fault) else Fate.RELAY

    def _suspicion(self, verdict: Verdict, fault: Fault, inquiry: Inquiry | None) -> Suspicion:
        if self._marks_a_limit(fault):
            return Suspicion.RELAY_PROVEN
        # With no inquiry at RCPT, the relay has never accepted mail, and the guess is all that there is.
        return Suspicion.RELAY if inquiry or verdict.fate in (Fate.RELAY, Fate.DROPPED) else Suspicion.ROW

    def _fault(self, before: Standing | None, verdict: Verdict, this: Transaction) -> Fault:
        """A strike is one more failure of the same kind, if the last one was soon followed by an accepted mail.

        That mail must have had as many recipients, or a limit on recipients might have had room for it alone.
        """
        kind, now = self._kind(verdict), this.at.isoformat()
        if not before or before.get("fault") != kind:
            return Fault(fault=kind, since=now, last=now, repeats=0, strikes=0)
        last, strikes = _seconds(before["last"]), 0
        if verdict.is_5xx and self._innocent_at(kind) < last:
            first = bisect.bisect_right(self._accepted, (last, math.inf))
            soon = itertools.takewhile(lambda each: each[0] < last + _SOON_AFTER, self._accepted[first:])
            strikes = before["strikes"] + any(recipients >= len(this.verdicts) for _, recipients in soon)
        return Fault(fault=kind, since=before["since"], last=now, repeats=before["repeats"] + 1, strikes=strikes)

    def _learn(self, standings: dict[str, Standing], this: Transaction) -> None:
        now = this.at.timestamp()
        for before in (standings[each] for each in this.sent() if "last" in standings.get(each, ())):
            rounds = self._note_innocence(before["fault"], now).accepted_later
            if not rounds or _seconds(before["last"]) > rounds[-1]:
                rounds.append(now)
        if this.inquiry and not this.inquiry.passed:
            self.controls.put_last(this.inquiry.refused_controls)
        for verdict in this.inquiry.given_to_good_addresses if this.inquiry else []:
            self._note_innocence(self._kind(verdict), now)

    def _kind(self, verdict: Verdict) -> str:
        return f"{self._relay} at {verdict.stage}: {verdict.codes or 'no reply'}"

    def _note_innocence(self, kind: str, now: float) -> _Innocence:
        known = self._innocence.pop(kind, None) or _Innocence(now, deque(maxlen=_LIMIT_ROUNDS))
        known.last_seen = now
        self._innocence[kind] = known
        if len(self._innocence) > _REPLIES_KEPT:
            del self._innocence[next(iter(self._innocence))]
        return known

    def _innocent_at(self, kind: str) -> float:
        return known.last_seen if (known := self._innocence.get(kind)) else -math.inf

    def _marks_a_limit(self, fault: Fault) -> bool:
        times = known.accepted_later if (known := self._innocence.get(fault["fault"])) else ()
        return sum(_seconds(fault["last"]) - each < _LIMIT_TIME for each in times) == _LIMIT_ROUNDS


def _trouble(claimed: Claimed, verdict: Verdict, suspicion: Suspicion, fate: Fate, asked_controls: bool) -> Trouble:
    return Trouble(
        row_id=claimed.row.id,
        priority=claimed.priority,
        # A search would leave one at-most-once mail after another in doubt.
        allows_search=claimed.row.last_error is None
        and (fate is not Fate.UNCERTAIN or claimed.row.resend_if_uncertain),
        stage=verdict.stage,
        reason=verdict.reason,
        suspicion=suspicion,
        spends_try=fate is not Fate.RELAY,
        asked_controls=asked_controls,
        is_uncertain=fate is Fate.UNCERTAIN,
    )


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
