"""Claimed rows waiting for a sender. The line is kept short, so that urgent rows overtake and other daemons share."""

import threading
import time
from collections import deque
from collections.abc import Callable

from notifyd.processor.relay import SOON, Relay
from notifyd.store.claims import Claimed

MAX_AHEAD = 128

_LONGEST_STAY = 1
_LOOK_AGAIN = 0.05


class Line:
    def __init__(self, relays: list[Relay], on_room: Callable[[], None]) -> None:
        self.closed = False
        self._relays = relays
        self._on_room = on_room
        self._changed = threading.Condition()
        self._rows: deque[Claimed] = deque()
        self._starts: deque[float] = deque(maxlen=MAX_AHEAD)

    def preferred_relay(self) -> Relay | None:
        return next((relay for relay in self._relays if relay.is_usable()), None)

    def room(self) -> int:
        """How many rows to claim: one for each free sender, and as many again as have lately started in a moment."""
        with self._changed:
            if not (relay := self.preferred_relay()):
                return 0
            while self._starts and self._starts[0] < time.monotonic() - SOON:
                self._starts.popleft()
            ahead = 0 if relay.outage or relay.settings.rate_limit else len(self._starts)
            room = relay.openings() + ahead - len(self._rows)
            return room if room > ahead // 2 else 0

    def add(self, rows: list[Claimed]) -> None:
        with self._changed:
            self._rows = deque(sorted([*self._rows, *rows], key=lambda claimed: -claimed.priority))
            self._changed.notify_all()

    def remove_stale(self, *, everything: bool = False) -> list[Claimed]:
        """Rows that no sender has come for, and that another daemon might send."""
        with self._changed:
            cutoff = time.monotonic() - (0 if everything or not self.preferred_relay() else _LONGEST_STAY)
            stale = [claimed for claimed in self._rows if claimed.claimed_at <= cutoff]
            self._rows = deque(claimed for claimed in self._rows if claimed.claimed_at > cutoff)
            return stale

    def take(self, sender: object, relay: Relay, timeout: float) -> Claimed | None:
        """The next row for an idle sender, which is then busy until it calls `step_back`."""
        deadline = time.monotonic() + timeout
        with self._changed:
            while not self.closed and (remaining := deadline - time.monotonic()) > 0:
                if self._rows and self._may_start(sender, relay):
                    relay.occupy(sender)
                    return self._pop()
                self._changed.wait(min(relay.paced_for() or _LOOK_AGAIN, _LOOK_AGAIN) if self._rows else remaining)
            return None

    def take_following(self, relay: Relay) -> Claimed | None:
        """A row to follow a busy sender's dot: a small one with no history, and only if nobody else is free."""
        with self._changed:
            if self.closed or not self._rows or relay.outage or relay.settings.rate_limit or relay.openings():
                return None
            first = self._rows[0]
            ordinary = first.content is not None and first.row.last_error is None
            return self._pop() if ordinary and relay is self.preferred_relay() else None

    def step_back(self, sender: object, relay: Relay) -> None:
        with self._changed:
            relay.vacate(sender)
            if self.room():
                self._on_room()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def _may_start(self, sender: object, relay: Relay) -> bool:
        if relay is not self.preferred_relay() or relay.paced_for() or not relay.openings():
            return False
        # A new connection is opened only when the open ones can't keep up.
        idle = len(relay.connected - relay.busy)
        wanted = 1 if relay.settings.rate_limit else len(self._rows)
        return sender in relay.connected or (wanted > idle and len(relay.connected) < relay.connection_limit())

    def _pop(self) -> Claimed:
        self._starts.append(time.monotonic())
        claimed = self._rows.popleft()
        if self.room():
            self._on_room()
        return claimed
