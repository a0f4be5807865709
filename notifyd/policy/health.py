"""Whether a relay works, and when to try it again if it doesn't. Pure.

    UP ── a row fails ──▶ SUSPECT ── five rows fail, or one twice by the relay's fault ──▶ DOWN
    UP or SUSPECT ── no connection or login ──▶ UNREACHABLE ── a probe connects, and fails ──▶ DOWN
    any state ── a mail is accepted ──▶ UP

An outage is DOWN or UNREACHABLE. Only probes go to the relay then, one row at a time.

Many bad rows look like an outage. So for its first minute a DOWN relay is searched: probed quickly, with rows that
are still untried. After that it gets ten probes a minute at most.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from notifyd.policy.replies import Stage

ROWS_FOR_OUTAGE = 5

_FIRST_PAUSE = 1
_LONGEST_PAUSE_WHEN_DOWN = 6
_SEARCH_TIME = 60


class State(Enum):
    UP = auto()
    SUSPECT = auto()
    DOWN = auto()
    UNREACHABLE = auto()


class Suspicion(Enum):
    """Whose fault a failure seems to be. The more it is the relay's, the less the relay is searched."""

    ROW = auto()
    RELAY = auto()
    RELAY_PROVEN = auto()


_SEARCH_PAUSE = {Suspicion.ROW: 0.05, Suspicion.RELAY: 0.2}


@dataclass(frozen=True, slots=True, kw_only=True)
class Trouble:
    """A failed transaction that may be the relay's fault."""

    row_id: int
    priority: int
    allows_search: bool
    """The row was untried, so there may be more such rows."""
    stage: Stage | None
    reason: str
    suspicion: Suspicion
    spends_try: bool
    asked_controls: bool
    is_uncertain: bool


class Health:
    def __init__(self, longest_pause: float) -> None:
        self.state = State.UP
        self.reason = ""
        self.since = -math.inf
        """When it last changed from UP to SUSPECT, or an outage began."""
        self.probe_at = -math.inf
        self.is_searched = False
        self.failed_rows: set[int] = set()
        """Those that failed with no success between them, up to the start of the outage."""
        self.lowest_failed_priority = 0
        self._fails_at_data = False
        self._longest_pause = longest_pause
        self._pause: float = 0

    @property
    def has_outage(self) -> bool:
        return self.state in (State.DOWN, State.UNREACHABLE)

    def go_on_from(self, earlier: "Health", now: float) -> None:
        if earlier.has_outage:
            self.state, self.reason, self.since = earlier.state, earlier.reason, earlier.since
            self.failed_rows, self.lowest_failed_priority = set(earlier.failed_rows), earlier.lowest_failed_priority
            self._fails_at_data, self.probe_at = earlier._fails_at_data, now

    def worked(self, *, began: float) -> None:
        """A send that began before the trouble did says nothing about it."""
        if self.state is not State.UP and began >= self.since:
            self.state, self.reason, self.failed_rows = State.UP, "", set()
            self.is_searched = self._fails_at_data = False
            self._pause = 0

    def answered(self, *, began: float, now: float) -> None:
        """It passed a control question. After a failure at DATA or the dot, only an accepted mail marks it up."""
        if self._fails_at_data:
            self.probe_at = now
        else:
            self.worked(began=began)

    def probe_started(self, now: float) -> None:
        """Keeps the next probe back, should this one be slow."""
        self.probe_at = now + (0 if self.is_searched else self._pause)

    def was_not_asked(self, now: float) -> None:
        """The probe's row had no mail for the relay, so another may try at once."""
        self.probe_at = now

    def could_not_connect(self, reason: str, *, began: float, now: float) -> None:
        if self.has_outage and began < self.since:
            return
        self.since = self.since if self.has_outage else now
        self.state, self.reason = State.UNREACHABLE, reason
        self._back_off(self._longest_pause, now)

    def failed(self, trouble: Trouble, *, began: float, now: float, may_search: bool) -> None:
        if self.has_outage and began < self.since:
            return
        if not self.failed_rows or trouble.priority < self.lowest_failed_priority:
            self.lowest_failed_priority = trouble.priority
        self._fails_at_data |= trouble.stage not in (Stage.MAIL, Stage.RCPT)
        if self.state is State.UP:
            self.state, self.since = State.SUSPECT, now

        is_onset = self.state is State.SUSPECT
        if is_onset or not self.failed_rows:
            # The same row comes round again only if there is no other to try.
            is_repeat = trouble.row_id in self.failed_rows and not trouble.spends_try
            self.failed_rows.add(trouble.row_id)
            if is_onset and len(self.failed_rows) < ROWS_FOR_OUTAGE and not is_repeat:
                return
        self.since = now if is_onset else self.since
        self.state, self.reason = State.DOWN, trouble.reason

        may_search &= trouble.allows_search and now - self.since < min(_SEARCH_TIME, self._longest_pause)
        # A relay that seems to ask for a rest gets one first.
        if may_search and trouble.suspicion in ((Suspicion.ROW,) if is_onset else _SEARCH_PAUSE):
            self.is_searched, self.probe_at = True, now + _SEARCH_PAUSE[trouble.suspicion]
        elif trouble.is_uncertain:  # each such probe may make a duplicate
            self._back_off(self._longest_pause, now)
        else:  # a control question counts as a probe
            self._back_off(_LONGEST_PAUSE_WHEN_DOWN * (1 + trouble.asked_controls), now)

    def _back_off(self, longest: float, now: float) -> None:
        self._pause = min(max(_FIRST_PAUSE, 2 * self._pause), longest, self._longest_pause)
        self.is_searched, self.probe_at = False, now + self._pause
