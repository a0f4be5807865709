"""Mail that keeps failing on a relay is held, and other mail goes past it.

Five failures in a row put a hold on the rows of that kind which are waiting. They spend no tries, and go one at a time,
as probes, until one is accepted. Newer rows go as usual, and if five of those fail too, the hold widens to them.
"""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from notifyd.model.addresses import domain_of
from notifyd.model.claimed import ALL_MAIL, Claimed, Cover, Scope
from notifyd.policy.outcomes import Kind
from notifyd.policy.pacing import FIRST_PAUSE, doubled
from notifyd.policy.replies import Meaning, Stage, Verdict

FAILURES_FOR_A_HOLD = 5
PROBE_BUDGET = 300
PROBE_GAP = 0.2
REFILL_GAP = 6
"""The budget gains one probe in this many seconds."""

_EMPTY_HOLD_LASTS = 60
_SCOPES_KEPT = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """A transaction in which nobody got the mail."""

    claimed: Claimed
    kind: Kind
    address: str
    verdict: Verdict
    refusals: int
    """With those of its control question."""
    at: float
    """By the database's clock."""


@dataclass(slots=True, eq=False, kw_only=True)
class Hold:
    scope: Scope
    kind: Kind
    error: str
    began_at: float
    failed_at: float
    since: float
    """By the database's clock, like `covers_until`. The other times are monotonic."""
    covers_until: float
    """It covers the rows that were waiting then."""
    fails_after_rcpt: bool
    pause: float = 0
    paused_until: float = -math.inf
    newer_mail_went: bool = False
    probed_at: float = -math.inf
    has_free_probe: bool = False
    look_at: float = -math.inf
    """When to look for a probe again, after none was found."""
    probed_kinds: set[Scope] = field(default_factory=set)
    """For a hold on all mail, whose probes take each kind in turn."""

    @property
    def subject(self) -> dict[str, object]:
        """What is held, for the log and for `status`."""
        return {"domain": self.scope.domain} if self.scope.domain else {"kind": self.kind}

    def note(self) -> dict[str, object]:
        times = {"since": self.since, "covers_until": self.covers_until}
        return {**self.subject, "error": self.error, "kind_hash": self.scope.kind, **times}

    def cover(self, now: float) -> tuple[Scope, float]:
        return self.scope, math.inf if now < self.paused_until else self.covers_until


@dataclass(slots=True)
class _Lane:
    """Takes one probe at a time."""

    probe: Claimed | None = None
    hold: Hold | None = None
    rest: float = 0
    free_at: float = -math.inf


class Holds:
    """Of one relay."""

    def __init__(self, *, connections: int, longest_pause: float) -> None:
        self.by_scope: dict[Scope, Hold] = {}
        self.probes_are_untried = False
        """The latest probe was a row's first try, so there may be good mail among those that are left."""
        self._connections = connections
        self._longest_pause = longest_pause
        self._in_a_row: dict[Scope, set[object]] = {}
        self._budget_full_at = -math.inf
        # A domain's probe may hang for the whole timeout, and the other holds shouldn't wait for it.
        self._lanes = {"domains": _Lane(), "kinds": _Lane()}

    def go_on_from(self, earlier: "Holds") -> None:
        """The new settings may have mended the cause, so each hold gets a probe at once."""
        self.by_scope = {scope: copy.deepcopy(hold) for scope, hold in earlier.by_scope.items()}
        self._free_probes()

    def cover(self, now: float) -> Cover:
        return tuple(hold.cover(now) for hold in self.by_scope.values())

    def holding(self, claimed: Claimed, domain: str | None, now: float) -> Hold | None:
        if probed := self.probed_by(claimed):
            return probed
        holds = (self.by_scope.get(scope) for scope in (Scope(domain=domain), Scope(claimed.kind), ALL_MAIL))
        return next((hold for hold in holds if hold and claimed.waiting_since <= hold.cover(now)[1]), None)

    # Beginning and ending.

    def accepted(self, claimed: Claimed, addresses: Iterable[str], *, began: float) -> None:
        if self._in_a_row or self.by_scope:
            for scope in (Scope(claimed.kind), ALL_MAIL, *(Scope(domain=domain_of(each)) for each in addresses)):
                self._in_a_row.pop(scope, None)
                if (hold := self.by_scope.get(scope)) and began >= hold.began_at:
                    hold.newer_mail_went = True

    def failed(self, failure: Failure, *, spent_a_try: bool, control_passed: bool, now: float) -> None:
        """Counts a failure of a row that is not held."""
        claimed = failure.claimed
        # One bad row must not hold itself by coming round again, or its tries would never run out.
        which = claimed.row.id if spent_a_try else object()
        if failure.verdict.meaning is Meaning.TIMEOUT:
            # With as many timeouts as there are connections, a domain has already stopped all mail.
            enough = min(FAILURES_FOR_A_HOLD, self._connections)
            self._count(Scope(domain=domain_of(failure.address)), which, failure, now, enough)
        if not control_passed and not self._count(Scope(claimed.kind), which, failure, now):
            # Where each row is of its own kind, no kind would ever reach five. So five kinds in a row hold all mail.
            self._count(ALL_MAIL, claimed.kind, failure, now)

    def release(self, hold: Hold) -> None:
        """Its probe has shown that the relay works, so the other holds may be over too."""
        self.by_scope.pop(hold.scope, None)
        self._lane(hold).rest = 0
        self._free_probes()
        for kind in hold.probed_kinds:  # if it fails once more, it gets a hold of its own
            self._in_a_row[kind] = {object() for _ in range(FAILURES_FOR_A_HOLD - 1)}

    def has_no_due_rows(self, hold: Hold, *, is_needed: bool, now: float) -> None:
        """An empty hold stays a while, since the rows that began it are due again in a minute."""
        hold.has_free_probe, hold.look_at = False, now + (0 if hold.probed_kinds else FIRST_PAUSE)
        is_old = now - hold.failed_at >= min(_EMPTY_HOLD_LASTS, self._longest_pause)
        if not hold.probed_kinds and (hold.newer_mail_went or (is_old and not is_needed)):
            del self.by_scope[hold.scope]
        hold.probed_kinds, self.probes_are_untried = set(), False

    # Probes.

    def probe_at(self) -> float:
        return min(map(self._probe_at, self.by_scope.values()), default=math.inf)

    def next_to_probe(self, now: float) -> Hold | None:
        due = (hold for hold in self.by_scope.values() if self._probe_at(hold) <= now)
        return min(due, key=lambda hold: hold.probed_at, default=None)

    def not_for_probes(self, hold: Hold, now: float) -> Cover:
        """A row belongs to its domain's hold first, then to its kind's, then to the hold on all mail."""
        if hold.scope.domain:
            return ()
        others = (each for each in self.by_scope.values() if each is not hold)
        closer = [each.cover(now) for each in others if each.scope.domain or hold.scope == ALL_MAIL]
        return (*closer, *((kind, math.inf) for kind in sorted(hold.probed_kinds)))

    def probe_claimed(self, hold: Hold, claimed: Claimed, now: float) -> None:
        lane = self._lane(hold)
        lane.probe, lane.hold, lane.free_at = claimed, hold, now + PROBE_GAP
        hold.probed_at, hold.has_free_probe = now, False

    def probed_by(self, claimed: Claimed) -> Hold | None:
        return next((lane.hold for lane in self._lanes.values() if lane.probe is claimed), None)

    def probe_failed(self, hold: Hold, failure: Failure, now: float) -> None:
        hold.failed_at, self.probes_are_untried = now, failure.claimed.row.last_error is None
        if hold.scope == ALL_MAIL and len(hold.probed_kinds) < PROBE_BUDGET:
            hold.probed_kinds.add(Scope(failure.claimed.kind))
        self._budget_full_at = max(self._budget_full_at, now) + REFILL_GAP * failure.refusals
        # A probe in doubt may make a duplicate, and one that times out blocks a connection.
        is_costly = failure.verdict.meaning in (Meaning.UNCERTAIN, Meaning.TIMEOUT)
        if is_costly or failure.verdict.meaning is Meaning.ACCOUNT:
            lane = self._lane(hold)
            lane.rest = doubled(lane.rest, min(self._longest_pause, math.inf if is_costly else REFILL_GAP))
            lane.free_at = now + lane.rest

    def send_ended(self, claimed: Claimed) -> None:
        for lane in self._lanes.values():
            if lane.probe is claimed:
                lane.probe = lane.hold = None

    def _count(
        self, scope: Scope, which: object, failure: Failure, now: float, enough: int = FAILURES_FOR_A_HOLD
    ) -> bool:
        """True if that made a hold, or widened one."""
        (failures := self._in_a_row.pop(scope, set())).add(which)
        if len(failures) >= enough:
            self._hold(scope, failure, now)
            return True
        self._in_a_row[scope] = failures
        while len(self._in_a_row) > _SCOPES_KEPT:
            del self._in_a_row[next(iter(self._in_a_row))]
        return False

    def _hold(self, scope: Scope, failure: Failure, now: float) -> None:
        hold = Hold(
            scope=scope,
            kind=failure.kind if scope.kind is not None else {},
            # The note of a hold outlives its rows, so it must not name a person who is erased meanwhile.
            error=failure.verdict.reason.replace(failure.address, "…"),
            began_at=now,
            failed_at=now,
            since=failure.at,
            covers_until=failure.at,
            fails_after_rcpt=failure.verdict.stage not in (Stage.MAIL, Stage.RCPT),
        )
        if narrower := self.by_scope.get(scope):
            if not narrower.newer_mail_went:  # else this is a new fault
                hold.began_at, hold.since, hold.pause = narrower.began_at, narrower.since, narrower.pause
            hold.pause = doubled(hold.pause, self._longest_pause)
            hold.paused_until = now + hold.pause
        self.by_scope[scope] = hold
        self.probe_failed(hold, failure, now)

    def _probe_at(self, hold: Hold) -> float:
        lane = self._lane(hold)
        if lane.probe:
            return math.inf
        if hold.has_free_probe:
            return -math.inf
        return max(hold.look_at, lane.free_at, self._budget_full_at - REFILL_GAP * (PROBE_BUDGET - 1))

    def _free_probes(self) -> None:
        for hold in self.by_scope.values():
            hold.has_free_probe = True

    def _lane(self, hold: Hold) -> _Lane:
        return self._lanes["domains" if hold.scope.domain else "kinds"]
