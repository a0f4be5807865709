"""All that is known about one relay, and how many sends it may start. Pure."""

from dataclasses import dataclass, field

from notifyd.config.relays import RelaySettings
from notifyd.model.rows import SLOW_DOT
from notifyd.policy.blame import Blame
from notifyd.policy.health import ROWS_FOR_OUTAGE, Health, State
from notifyd.policy.pacing import Pacing

MOST_HUGE_MAILS = 4
"""Under way at once, which bounds the memory however many connections there are."""

# A send that takes longer is no longer waited for as evidence, so that it can't hold up an urgent row.
_EVIDENCE_PATIENCE = 2


@dataclass(slots=True, eq=False)
class Slot:
    """The place of one connection. Each has a sender."""

    relay: "Relay" = field(repr=False)
    is_connected: bool = False
    busy_since: float | None = None
    has_huge_mail: bool = False
    dot_sent_at: float | None = None
    """Set only once the reply is late."""


class Relay:
    def __init__(self, settings: RelaySettings, route: str, *, longest_pause: float, is_fallback: bool) -> None:
        self.name = settings.name
        self.route = route
        self.settings = settings
        self.health = Health(longest_pause)
        self.pacing = Pacing(
            connections=settings.connections,
            rate=settings.rate_limit,
            has_limits=bool(settings.limits),
            longest_pause=longest_pause,
        )
        self.blame = Blame(self.name, is_fallback=is_fallback)
        self.slots = [Slot(self) for _ in range(settings.connections)]
        self.is_slow = False
        self.has_worked = False

    @property
    def probe_at(self) -> float:
        return max(self.health.probe_at, self.pacing.next_start)

    def busy_since(self) -> list[float]:
        return [slot.busy_since for slot in self.slots if slot.busy_since is not None]

    def free_connections(self, now: float) -> int:
        return max(0, self.pacing.connections(now) - len(self.busy_since()))

    def openings(self, now: float) -> int:
        """How many more sends its connections and its health allow."""
        free, health = self.free_connections(now), self.health
        if health.state is State.UP:
            return free
        awaited = [
            since
            for since in self.busy_since()
            if (since >= health.since if health.state is State.UNREACHABLE else now - since < _EVIDENCE_PATIENCE)
        ]
        if health.state is State.SUSPECT:  # no more sends than it takes to find out
            return max(0, min(free, ROWS_FOR_OUTAGE - len(health.failed_rows) - len(awaited)))
        return min(free, int(now >= self.probe_at and not awaited))

    def has_room_for_a_huge_mail(self) -> bool:
        return sum(slot.has_huge_mail for slot in self.slots) < MOST_HUGE_MAILS

    def occupy_slot(self, now: float, *, for_huge_mail: bool = False) -> Slot:
        """A new connection is opened only when the open ones are busy."""
        slot = max((slot for slot in self.slots if slot.busy_since is None), key=lambda slot: slot.is_connected)
        slot.busy_since, slot.is_connected, slot.has_huge_mail = now, True, for_huge_mail
        if self.health.has_outage and now >= self.probe_at:
            self.health.probe_started(now)
        return slot

    def is_held_by_slow_dots(self, now: float) -> bool:
        late = [slot for slot in self.slots if slot.dot_sent_at is not None and now - slot.dot_sent_at >= SLOW_DOT]
        return len(late) >= self.pacing.connections(now)
