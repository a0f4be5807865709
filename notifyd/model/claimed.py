"""What the processor asks the queue for, and what it gets."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from notifyd.model.rows import Row

Columns = dict[str, Any]

HUGE = 4_000_000
"""From this size on, few rows are sent at once, to save memory."""


class Pick(Enum):
    """Which due rows to claim. All but the first pick a probe: an untried row if there is one, else any."""

    IN_ORDER = auto()
    """By priority, then longest due."""
    OLDEST = auto()
    """Of the highest priority."""
    NEWEST = auto()
    """Of the highest priority."""
    RANDOM = auto()
    URGENT = auto()
    """Only an untried row that is above `above_priority` and became due in the last `due_within` seconds."""


class Want(NamedTuple):
    route: str
    pick: Pick
    limit: int
    above_priority: int = 0
    due_within: float = 0
    may_be_huge: bool = True

    @property
    def is_for_a_probe(self) -> bool:
        return self.pick not in (Pick.IN_ORDER, Pick.URGENT)


@dataclass(slots=True, eq=False)
class Claimed:
    """A row that this daemon has claimed, with what it takes to send it."""

    row: Row
    claim: str
    route: str
    priority: int
    size: int
    content: Columns | None
    """None for a large row, which is loaded only when its turn comes."""
    is_retry: bool
    duplicate_of: int | None
    created: float
    claimed_at: float
    """On the monotonic clock."""
    clock_offset: float
    anybody_is_blocked: bool = False
    """If not, a row with no category needs no look at the suppressions."""

    @property
    def is_huge(self) -> bool:
        return self.size >= HUGE

    def database_time(self, now: float) -> datetime:
        """A monotonic time by the database's clock, whatever the host's says."""
        return datetime.fromtimestamp(now + self.clock_offset, UTC)
