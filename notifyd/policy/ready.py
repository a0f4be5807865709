"""The claimed rows that wait for one of a relay's connections, in priority order.

Few rows are claimed ahead, so that urgent rows overtake and other daemons get their share.
"""

import bisect
from collections import deque
from collections.abc import Hashable

from notifyd.model.claimed import Claimed
from notifyd.policy.pacing import SOON

MAX_AHEAD = 128
LONGEST_LOAN = 0.25

_LONGEST_WAIT = 1


class ReadyRows:
    def __init__(self) -> None:
        self.rows: deque[Claimed] = deque()
        self._lent: dict[Hashable, tuple[Claimed, float]] = {}
        """By slot: the row that its busy sender is building ahead, and since when."""
        self._starts: deque[float] = deque(maxlen=MAX_AHEAD)

    def add(self, rows: list[Claimed]) -> None:
        self.rows = deque(sorted([*self.rows, *rows], key=_by_priority))

    def take(self, now: float) -> Claimed:
        self._starts.append(now)
        return self.rows.popleft()

    def taken_lately(self, now: float) -> int:
        while self._starts and self._starts[0] < now - SOON:
            self._starts.popleft()
        return len(self._starts)

    def lend(self, slot: Hashable, now: float) -> Claimed:
        """No other sender gets the row until the loan ends."""
        self._lent[slot] = (claimed := self.rows.popleft()), now
        return claimed

    def end_loan(self, slot: Hashable) -> None:
        if lent := self._lent.pop(slot, None):
            bisect.insort_left(self.rows, lent[0], key=_by_priority)

    def take_stale(self, now: float) -> list[Claimed]:
        """Rows that no sender has come for, and that another daemon might send."""
        for slot in [slot for slot, (_, since) in self._lent.items() if now - since >= LONGEST_LOAN]:
            self.end_loan(slot)
        stale = [claimed for claimed in self.rows if claimed.claimed_at <= now - _LONGEST_WAIT]
        self.rows = deque(claimed for claimed in self.rows if claimed not in stale)
        return stale

    def take_all(self) -> list[Claimed]:
        rows = [*(claimed for claimed, _ in self._lent.values()), *self.rows]
        self.rows, self._lent = deque(), {}
        return rows


def _by_priority(claimed: Claimed) -> int:
    return -claimed.priority
