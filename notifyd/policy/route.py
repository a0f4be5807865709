"""A relay with its fallbacks, and the claimed rows that are ready for them: what to claim, and what starts next. Pure.

Few rows are claimed ahead, so that urgent rows overtake and other daemons get their share.
"""

import bisect
import itertools
import math
from collections import deque

from notifyd.config.relays import SmtpSettings
from notifyd.model.claimed import Claimed, Pick, Want
from notifyd.policy.health import State
from notifyd.policy.pacing import SOON
from notifyd.policy.relay import Relay, Slot

MAX_AHEAD = 128
LONGEST_LOAN = 0.25

_LONGEST_READY = 1
_WORTH_WAITING = 5
# How often an outage is searched for new urgent rows: at most, and at least.
_URGENT_PAUSE, _LONGEST_URGENT_PAUSE = 0.25, 2


class Route:
    def __init__(self, name: str, settings: SmtpSettings, *, longest_pause: float) -> None:
        self.name = name
        self.is_paused = False
        self.relays = [
            Relay(each, name, longest_pause=longest_pause, is_fallback=each is not settings) for each in settings.relays
        ]
        self.ready: deque[Claimed] = deque()
        self.may_have_due_rows = True
        self._lent: dict[Slot, tuple[Claimed, float]] = {}
        """Ready rows that a busy sender is building ahead, and since when."""
        self._starts: deque[float] = deque(maxlen=MAX_AHEAD)
        # Bad rows tend to lie together, so probes come from all over the queue.
        self._picks = itertools.cycle([Pick.NEWEST, Pick.RANDOM, Pick.OLDEST])
        self._urgent: Claimed | None = None
        self._urgent_at = -math.inf

    def working_relay(self) -> Relay | None:
        return next((relay for relay in self.relays if not relay.health.has_outage), None)

    def next_relay(self, now: float) -> Relay | None:
        """The first that works, or an earlier one that is due for a probe."""
        if self.is_paused:
            return None
        return next((relay for relay in self.relays if not relay.health.has_outage or relay.openings(now)), None)

    def standbys(self) -> list[Relay]:
        """The relays that get no mail, as an earlier one works."""
        return self.relays[self.relays.index(working) + 1 :] if (working := self.working_relay()) else []

    def room(self, now: float) -> int:
        """How many rows to claim: one for each free sender, plus the number of sends started in the last 0.25 s."""
        if not (relay := self.next_relay(now)):
            return 0
        while self._starts and self._starts[0] < now - SOON:
            self._starts.popleft()
        ahead = len(self._starts) if relay.health.state is State.UP and not relay.pacing.is_limited else 0
        room = min(relay.openings(now), relay.pacing.starts_soon(now)) + ahead - len(self.ready)
        return room if room > ahead // 2 else 0

    def want(self, now: float) -> Want | None:
        """What to claim now. The answer must be passed to `add`."""
        if not (relay := self.next_relay(now)):
            return self._want_urgent(now)
        if not self.may_have_due_rows or not (room := self.room(now)):
            return None
        self.may_have_due_rows = False
        state = relay.health.state
        rows_may_be_the_cause = state is State.SUSPECT or (state is State.DOWN and not self.working_relay())
        pick, limit = (next(self._picks), 1) if rows_may_be_the_cause else (Pick.IN_ORDER, room)
        return Want(self.name, pick, limit, may_be_huge=relay.has_room_for_a_huge_mail())

    def add(self, want: Want, rows: list[Claimed]) -> None:
        self.may_have_due_rows |= len(rows) == want.limit
        self.ready = deque(sorted([*self.ready, *rows], key=_by_priority))
        if want.pick is Pick.URGENT and rows:
            self._urgent = rows[0]

    def next_start(self, now: float) -> tuple[Relay, Claimed] | None:
        """Takes the first ready row, if a relay can start it now."""
        if not self.ready:
            return None
        if relay := self.next_relay(now):
            relay = relay if relay.openings(now) else None
        elif self.ready[0] is self._urgent:
            relay = self._relay_for_urgent(now)
        return (relay, self._take(now)) if relay and now >= relay.pacing.next_start else None

    def follower(self, slot: Slot, now: float) -> Claimed | None:
        """Takes a row to follow a busy sender's dot. Unless a more urgent one has come, it is the one that was lent."""
        self.end_loan(slot)
        return self._take(now) if self._may_follow(slot.relay, now) else None

    def lend(self, slot: Slot, now: float) -> Claimed | None:
        """The likely next follower, to be built ahead. Meanwhile no other sender gets it."""
        self.end_loan(slot)
        if not self._may_follow(slot.relay, now):
            return None
        self._lent[slot] = (claimed := self.ready.popleft()), now
        return claimed

    def end_loan(self, slot: Slot) -> None:
        if lent := self._lent.pop(slot, None):
            bisect.insort_left(self.ready, lent[0], key=_by_priority)

    def end_old_loans(self, now: float) -> None:
        for slot, (_, since) in list(self._lent.items()):
            if now - since >= LONGEST_LOAN:
                self.end_loan(slot)

    def take_stale(self, now: float) -> list[Claimed]:
        """Rows that no sender has come for, and that another daemon might send."""
        cutoff = now - _LONGEST_READY if self.next_relay(now) else math.inf
        stale = [claimed for claimed in self.ready if claimed.claimed_at <= cutoff]
        self.ready = deque(claimed for claimed in self.ready if claimed.claimed_at > cutoff)
        return stale

    def take_all(self) -> list[Claimed]:
        rows = [*(claimed for claimed, _ in self._lent.values()), *self.ready]
        self.ready, self._lent = deque(), {}
        return rows

    def seconds_until_usable(self, now: float) -> float:
        """Until it would look for due rows again."""
        if self.is_paused:
            return math.inf
        waits = [relay.probe_at - now for relay in self.relays if relay.health.has_outage]
        if working := self.working_relay():
            waits.append(working.pacing.held_until - now)
        elif any(relay.health.state is State.DOWN for relay in self.relays):
            waits.append(_LONGEST_URGENT_PAUSE)
        return max(0, min(waits))

    def is_held_back(self, now: float) -> bool:
        """Whether due rows would go soon, although none is claimed at this moment."""
        if not (relay := self.next_relay(now)):
            return not self.is_paused and any(relay.health.is_searched for relay in self.relays)
        if relay.pacing.held_until - now > _WORTH_WAITING:
            return False
        return not relay.pacing.starts_soon(now) or self.may_have_due_rows

    def is_idle(self) -> bool:
        return not self.ready and not any(relay.busy_since() for relay in self.relays)

    def seconds_until_tick(self, now: float) -> float:
        times = [relay.probe_at for relay in self.relays if relay.health.has_outage]
        for relay in self.relays:
            times += [relay.pacing.held_until, relay.pacing.next_start - (0 if self.ready else SOON / 2)]
        return min((time - now for time in times if time > now), default=math.inf)

    def needs_attention(self, now: float) -> bool:
        """Whether the run has something to do: to claim, to give back, or to set its timer."""
        relay = self.next_relay(now)
        if not relay or relay.pacing.is_limited or relay.health.state is not State.UP:
            return True
        return (self.may_have_due_rows and self.room(now) > 0) or self.is_idle()

    def _may_follow(self, relay: Relay, now: float) -> bool:
        """Only a small row with no history does, and only if no other sender is free."""
        if not self.ready or relay.health.state is not State.UP or relay.pacing.is_limited or relay.openings(now):
            return False
        is_ordinary = self.ready[0].content is not None and self.ready[0].row.last_error is None
        return is_ordinary and relay is self.next_relay(now)

    def _want_urgent(self, now: float) -> Want | None:
        """A new urgent row doesn't wait for the next probe, as the outage may be caused by other rows."""
        if self.ready or now < self._urgent_at or not (relay := self._relay_for_urgent(now)):
            return None
        self._urgent_at = now + _URGENT_PAUSE
        health, may_be_huge = relay.health, relay.has_room_for_a_huge_mail()
        return Want(self.name, Pick.URGENT, 1, health.lowest_failed_priority, now - health.since, may_be_huge)

    def _relay_for_urgent(self, now: float) -> Relay | None:
        down = (relay for relay in self.relays if relay.health.state is State.DOWN and not self.is_paused)
        return next((relay for relay in down if relay.free_connections(now) and now >= relay.pacing.next_start), None)

    def _take(self, now: float) -> Claimed:
        self._starts.append(now)
        return self.ready.popleft()


def _by_priority(claimed: Claimed) -> int:
    return -claimed.priority
