"""What the processor asks the queue for, and what it gets."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from notifyd.model.addresses import Recipients
from notifyd.model.rows import Row

Columns = dict[str, Any]

HUGE = 4_000_000
"""From this size on, few rows are sent at once, to save memory."""


class Scope(NamedTuple):
    """The mail of one kind, or the mail to one domain. With neither, all mail."""

    kind: int | None = None
    """A hash of a row's sender, return path, category, template and priority."""
    domain: str | None = None


ALL_MAIL = Scope()

Cover = tuple[tuple[Scope, float], ...]
"""The rows that some holds cover: for each scope, those that were waiting at that time, by the database's clock."""


class Want(NamedTuple):
    """Due rows of a route, in the usual order."""

    route: str
    relay: str
    limit: int
    may_be_huge: bool = True
    inside: tuple[Cover, ...] = ()
    """Only rows that are in each of these."""
    outside: Cover = ()
    probe_for: Scope | None = None


@dataclass(slots=True, eq=False)
class Claimed:
    """A row that this daemon has claimed, with what it takes to send it."""

    row: Row
    claim: str
    route: str
    priority: int
    kind: int
    size: int
    content: Columns | None
    """None for a large row, which is loaded only when its turn comes."""
    is_retry: bool
    duplicate_of: int | None
    created: float
    waiting_since: float
    claimed_at: float
    """On the monotonic clock."""
    clock_offset: float
    anybody_is_blocked: bool = False
    """If not, a row with no category needs no look at the suppressions."""
    probe_for: Scope | None = None
    recipients: Recipients | None = None

    @property
    def is_huge(self) -> bool:
        return self.size >= HUGE

    def database_time(self, now: float) -> datetime:
        """A monotonic time by the database's clock, whatever the host's says."""
        return datetime.fromtimestamp(now + self.clock_offset, UTC)
