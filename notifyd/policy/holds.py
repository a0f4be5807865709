"""Mail that keeps failing on a relay is held, and other mail goes past it.

Five failures in a row put a hold on the rows of that kind which are waiting. They spend no tries, and go one at a time,
as probes, until one is accepted. Newer rows go as usual, and if five of those fail too, the hold widens to them.
"""

import math
from dataclasses import dataclass, field

from notifyd.model.addresses import domain_of
from notifyd.model.claimed import ALL_MAIL, Claimed, Cover, Scope
from notifyd.policy.outcomes import Failure, Kind
from notifyd.policy.pacing import FIRST_PAUSE, doubled
from notifyd.policy.replies import Meaning, Stage

FAILURES_FOR_A_HOLD = 5
PROBE_BUDGET = 300
PROBE_GAP = 0.2
REFILL_GAP = 6

_EMPTY_HOLD_LASTS = 60
_SCOPES_KEPT = 1000


@dataclass(slots=True, eq=False, kw_only=True)
class Hold:
    scope: Scope
    kind: Kind
    error: str
    fails_after_rcpt: bool
    since: float  # this and `covers_until` are by the database's clock
    covers_until: float
    began_at: float
    failed_at: float = 0
    pause: float = 0
    paused_until: float = -math.inf
    newer_mail_went: bool = False
    next_turn: float = -math.inf
    has_free_probe: bool = False
    probed_kinds: set[Scope] = field(default_factory=set)  # a hold on all mail takes each kind in turn

    def cover(self, now: float) -> tuple[Scope, float]:
        return self.scope, math.inf if now < self.paused_until else self.covers_until


@dataclass(slots=True)
class _Lane:
    """Takes one probe at a time."""

    is_busy: bool = False
    rest: float = 0
    free_at: float = -math.inf


class Holds:
    def __init__(self, *, connections: int, longest_pause: float) -> None:
        self.by_scope: dict[Scope, Hold] = {}
        self.probes_are_untried = False
        # With as many timeouts as there are connections, a domain has already stopped all mail.
        self._timeouts_for_a_hold = min(FAILURES_FOR_A_HOLD, connections)
        self._longest_pause = longest_pause
        self._in_a_row: dict[Scope, set[object]] = {}
        self._budget_full_at = -math.inf
        # A domain's probe may hang for the whole timeout, and the other holds shouldn't wait for it.
        self._for_domains, self._for_kinds = _Lane(), _Lane()

    def cover(self, now: float) -> Cover:
        return tuple(hold.cover(now) for hold in self.by_scope.values())

    def holding(self, claimed: Claimed, failure: Failure | None, now: float) -> Hold | None:
        """Also for a row that was already under way when its hold began."""
        if not self.by_scope:
            return None
        domain = failure and Scope(domain=domain_of(failure.address))
        holds = (self.by_scope.get(each) for each in (claimed.probe_for, domain, Scope(claimed.kind), ALL_MAIL) if each)
        return next((hold for hold in holds if hold and claimed.waiting_since <= hold.cover(now)[1]), None)

    def accepted(self, claimed: Claimed, addresses: list[str], *, began: float) -> None:
        if not (self._in_a_row or self.by_scope):
            return
        for scope in (Scope(claimed.kind), ALL_MAIL, *(Scope(domain=domain_of(each)) for each in addresses)):
            self._in_a_row.pop(scope, None)
            if (hold := self.by_scope.get(scope)) and began >= hold.began_at:
                hold.newer_mail_went = True

    def failed(self, claimed: Claimed, failure: Failure, *, spent_a_try: bool, now: float) -> None:
        """Counts the failure of a row that is not held."""

        def makes_a_hold(scope: Scope, which: object, enough: int = FAILURES_FOR_A_HOLD) -> bool:
            failures = self._in_a_row.pop(scope, set()) | {which}
            if len(failures) >= enough:
                self.probe_failed(self._hold(scope, failure, now), claimed, failure, now)
            else:
                self._in_a_row[scope] = failures
            return len(failures) >= enough

        # One bad row must not hold itself by coming round again, or its tries would never run out.
        which = claimed.row.id if spent_a_try else object()
        if failure.verdict.meaning is Meaning.TIMEOUT:
            makes_a_hold(Scope(domain=domain_of(failure.address)), which, self._timeouts_for_a_hold)
        if not failure.control_passed and not makes_a_hold(Scope(claimed.kind), which):
            makes_a_hold(ALL_MAIL, claimed.kind)  # or rows that each have a kind of their own would never be held
        while len(self._in_a_row) > _SCOPES_KEPT:
            del self._in_a_row[next(iter(self._in_a_row))]

    def hold_all(self, failure: Failure, wait: float, now: float) -> None:
        hold = self._hold(ALL_MAIL, failure, now)
        hold.failed_at, hold.covers_until = now, failure.at + wait

    def release(self, hold: Hold) -> None:
        """Its probe has shown that the relay works, so the other holds may be over too."""
        del self.by_scope[hold.scope]
        self._lane(hold.scope).rest = 0
        for other in self.by_scope.values():
            other.has_free_probe = True
        for kind in hold.probed_kinds:  # if it fails once more, it gets a hold of its own
            self._in_a_row[kind] = {object() for _ in range(FAILURES_FOR_A_HOLD - 1)}

    def next_probe_at(self) -> float:
        return min(map(self._probe_at, self.by_scope.values()), default=math.inf)

    def next_probe(self, now: float) -> tuple[Hold, Cover] | None:
        """Whose turn it is, and which rows are not for it. A row is its domain's first, then its kind's."""
        due = [hold for hold in self.by_scope.values() if self._probe_at(hold) <= now]
        if not (hold := min(due, key=lambda hold: hold.next_turn, default=None)):
            return None
        others = [each for each in self.by_scope.values() if each is not hold and not hold.scope.domain]
        closer = [each.cover(now) for each in others if each.scope.domain or hold.scope == ALL_MAIL]
        return hold, (*closer, *((kind, math.inf) for kind in sorted(hold.probed_kinds)))

    def probe_claimed(self, hold: Hold, now: float) -> None:
        lane = self._lane(hold.scope)
        lane.is_busy, lane.free_at, hold.next_turn, hold.has_free_probe = True, now + PROBE_GAP, now, False

    def found_no_probe(self, hold: Hold, *, is_needed: bool, now: float) -> None:
        """An empty hold stays a while, since the rows that began it are due again in a minute."""
        is_old = now - hold.failed_at >= min(_EMPTY_HOLD_LASTS, self._longest_pause)
        if not hold.probed_kinds and (hold.newer_mail_went or (is_old and not is_needed)):
            del self.by_scope[hold.scope]
        hold.next_turn, hold.has_free_probe, hold.probed_kinds = now + FIRST_PAUSE, False, set()
        self.probes_are_untried = False

    def probe_failed(self, hold: Hold, claimed: Claimed, failure: Failure, now: float) -> None:
        hold.failed_at, self.probes_are_untried = now, claimed.row.last_error is None
        self._budget_full_at = max(self._budget_full_at, now) + REFILL_GAP * failure.refusals
        if hold.scope == ALL_MAIL and len(hold.probed_kinds) < PROBE_BUDGET:
            hold.probed_kinds.add(Scope(claimed.kind))
        # A probe in doubt may make a duplicate, and one that times out blocks a connection.
        is_costly = failure.verdict.meaning in (Meaning.UNCERTAIN, Meaning.TIMEOUT)
        if is_costly or failure.verdict.meaning is Meaning.ACCOUNT:
            lane = self._lane(hold.scope)
            lane.rest = doubled(lane.rest, min(self._longest_pause, math.inf if is_costly else REFILL_GAP))
            lane.free_at = now + lane.rest

    def probe_ended(self, scope: Scope) -> None:
        self._lane(scope).is_busy = False

    def _hold(self, scope: Scope, failure: Failure, now: float) -> Hold:
        narrower = self.by_scope.get(scope)
        hold = self.by_scope[scope] = Hold(
            scope=scope,
            kind=failure.kind if scope.kind is not None else {},
            error=failure.verdict.reason.replace(failure.address, "…"),  # that person may be erased while it lasts
            fails_after_rcpt=failure.verdict.stage not in (Stage.MAIL, Stage.RCPT),
            since=failure.at,
            covers_until=failure.at,
            began_at=now,
        )
        if narrower:
            if not narrower.newer_mail_went:  # else this is a new fault
                hold.began_at, hold.since, hold.pause = narrower.began_at, narrower.since, narrower.pause
            hold.pause = doubled(hold.pause, self._longest_pause)
            hold.paused_until = now + hold.pause
        return hold

    def _probe_at(self, hold: Hold) -> float:
        if (lane := self._lane(hold.scope)).is_busy:
            return math.inf
        in_budget_at = self._budget_full_at - REFILL_GAP * (PROBE_BUDGET - 1)
        return -math.inf if hold.has_free_probe else max(hold.next_turn, lane.free_at, in_budget_at)

    def _lane(self, scope: Scope) -> _Lane:
        return self._for_domains if scope.domain else self._for_kinds
