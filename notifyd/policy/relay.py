"""All that is known about one relay: which rows it wants, how many sends it may start, and when."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from notifyd.config.relays import RelaySettings
from notifyd.config.settings import Settings
from notifyd.model.claimed import Claimed, Want
from notifyd.model.rows import SLOW_DOT
from notifyd.policy.blame import Blame
from notifyd.policy.controls import Controls
from notifyd.policy.holds import PROBE_GAP, Holds
from notifyd.policy.pacing import FIRST_PAUSE, SOON, Pacing, doubled
from notifyd.policy.ready import ReadyRows

MOST_HUGE_MAILS = 4
"""Under way at once, which bounds the memory however many connections there are."""

WORTH_WAITING = 5


@dataclass(slots=True, eq=False)
class Slot:
    """The place of one connection. Each has a sender."""

    relay: "Relay" = field(repr=False)
    is_connected: bool = False
    has_huge_mail: bool = False
    dot_sent_at: float | None = None
    """Set only once the reply is late."""


class Outage(NamedTuple):
    """No connection, TLS or login. The relay gets one try at a time, with a pause that doubles."""

    reason: str
    since: float
    pause: float


class Relay:
    def __init__(self, own: RelaySettings, route: str, earlier: "list[Relay]", settings: Settings) -> None:
        self.name = own.name
        self.route = route
        self.settings = own
        self.earlier = earlier  # the relays that it is a fallback for
        self.has_fallback = own is not settings.all_routes[route].relays[-1]
        self.longest_pause = longest = settings.processor.interval
        self.pacing = Pacing(
            connections=own.connections, rate=own.rate_limit, has_limits=bool(own.limits), longest_pause=longest
        )
        self.holds = Holds(connections=own.connections, longest_pause=longest)
        self.blame = Blame(
            relay=own.name,
            is_fallback=bool(earlier),
            reject_after=settings.retry.reject_after,
            longest_gap=max(settings.retry.max_delay, longest),
        )
        self.controls = Controls()
        self.ready = ReadyRows()
        self.slots = [Slot(self) for _ in range(own.connections)]
        self.busy: set[Slot] = set()
        self.outage: Outage | None = None
        self.worked_at = -math.inf  # when the latest mail that it accepted from this daemon began
        self.may_have_due_rows = True
        self.is_slow = False

    @property
    def down_because(self) -> str | None:
        """A relay is down while it can't be reached, or has accepted nothing since a hold began."""
        if self.outage:
            return self.outage.reason
        return next((hold.error for hold in self.holds.by_scope.values() if hold.began_at > self.worked_at), None)

    def go_on_from(self, earlier: "Relay") -> None:
        """After a reload, what was known stays known. The new settings may be the cure, so all is tried at once."""
        self.outage = earlier.outage and earlier.outage._replace(pause=0)
        self.worked_at = earlier.worked_at
        self.blame.recovered_at = earlier.blame.recovered_at
        self.holds.by_scope = copy.deepcopy(earlier.holds.by_scope)
        self.pacing.go_on_from(earlier.pacing)

    def could_not_connect(self, reason: str, now: float) -> None:
        self.outage = Outage(reason, now, doubled(self.outage.pause if self.outage else 0, self.longest_pause))

    def accepted(self, claimed: Claimed, addresses: list[str], *, began: float) -> None:
        self.worked_at = max(self.worked_at, began)
        self.blame.accepted_at = max(self.blame.accepted_at, began + claimed.clock_offset)
        self.controls.add(addresses, claimed.row.id)
        self.holds.accepted(claimed, addresses, began=began)

    def wants(self, now: float) -> Iterator[Want]:
        """A fallback gets the rows that every earlier relay holds, or can't be reached for."""
        inside = tuple(each.holds.cover(now) for each in self.earlier if not each.outage)
        may_be_huge = self.has_room_for_a_huge_mail()
        if not self.outage and self.pacing.starts_soon(now) and (probe := self.holds.next_probe(now)):
            hold, others = probe
            yield Want(self.route, self.name, 1, may_be_huge, (*inside, (hold.cover(now),)), others, hold.scope)
        if self.may_have_due_rows and (room := self.room(now)):
            self.may_have_due_rows = False
            yield Want(self.route, self.name, room, may_be_huge, inside, self.holds.cover(now))

    def room(self, now: float) -> int:
        """How many rows to claim: one for each free sender, and as many more as were sent in the last 0.25 s."""
        ahead = 0 if self.outage or self.pacing.is_limited else self.ready.taken_lately(now)
        room = min(self.openings(now), self.pacing.starts_soon(now)) + ahead - len(self.ready.rows)
        return room if room > ahead // 2 else 0

    def openings(self, now: float) -> int:
        if self.outage:
            return int(now >= self.outage.since + self.outage.pause and not self.busy)
        return max(0, self.pacing.connections(now) - len(self.busy))

    def has_room_for_a_huge_mail(self) -> bool:
        return sum(slot.has_huge_mail for slot in self.slots) < MOST_HUGE_MAILS

    def has_a_follower(self, now: float) -> bool:
        """Only a small row with no history follows another's dot, and only if no other sender is free."""
        if not self.ready.rows or self.outage or self.pacing.is_limited or self.openings(now):
            return False
        return self.ready.rows[0].content is not None and self.ready.rows[0].row.last_error is None

    def occupy_slot(self, *, for_huge_mail: bool = False) -> Slot:
        """A new connection is opened only when the open ones are busy."""
        slot = max((slot for slot in self.slots if slot not in self.busy), key=lambda slot: slot.is_connected)
        slot.is_connected, slot.has_huge_mail = True, for_huge_mail
        self.busy.add(slot)
        return slot

    def waits_for_slow_dots(self, now: float) -> bool:
        late = [slot for slot in self.slots if slot.dot_sent_at is not None and now - slot.dot_sent_at >= SLOW_DOT]
        return len(late) >= self.pacing.connections(now)

    def is_idle(self) -> bool:
        return not self.ready.rows and not self.busy

    def is_probing_quickly(self, now: float) -> bool:
        """Good mail may be among the untried rows, so a run doesn't end meanwhile. That matters for `run --once`."""
        next_start = max(self.holds.next_probe_at(), self.pacing.next_start)
        return self.holds.probes_are_untried and not self.outage and next_start - now <= PROBE_GAP

    def is_worth_waiting_for(self, now: float) -> bool:
        """Whether due rows would go soon, although none is claimed at this moment."""
        if self.outage or self.pacing.full_until - now > WORTH_WAITING:
            return False
        return self.may_have_due_rows or not self.pacing.starts_soon(now)

    def seconds_until_tick(self, now: float) -> float:
        """During a run."""
        times = [self.pacing.full_until, self.pacing.next_start - (0 if self.ready.rows else SOON / 2)]
        times.append(self.outage.since + self.outage.pause if self.outage else self.holds.next_probe_at())
        return min((time - now for time in times if time > now), default=math.inf)

    def seconds_until_needed(self, now: float, due_in: float) -> float:
        """Between runs. Held rows are always due, so beside a hold it looks for other rows each second."""
        if self.outage:
            wait = self.outage.since + self.outage.pause - now
        elif self.holds.by_scope:
            wait = min(self.holds.next_probe_at() - now, FIRST_PAUSE)
        else:
            wait = due_in if all(each.outage for each in self.earlier) else math.inf
        return max(0, wait, self.pacing.full_until - now)
