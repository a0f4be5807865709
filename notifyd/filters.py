"""Which rows an operator means. `list`, `retry` and `cancel` share this, and store/search.py turns it into SQL."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from notifyd.rows import Status

Moment = timedelta | datetime
"""This long ago, or at this time. A time with no zone is in the database's zone, in which times are also shown."""


@dataclass(frozen=True, kw_only=True)
class Filter:
    """A row must meet every condition that is given."""

    statuses: tuple[Status, ...] = ()
    recipient: str | None = None
    """A whole address, or else any part of the address columns."""
    since: Moment | None = None
    """A row counts by when it finished, or while it hasn't, by when it was created."""
    until: Moment | None = None
    route: str | None = None
    category: str | None = None
    template: str | None = None
    key: str | None = None
    message_id: str | None = None
    subject: str | None = None
    metadata: tuple[tuple[str, str], ...] = ()

    def __bool__(self) -> bool:
        return self != Filter()

    def is_by_address(self) -> bool:
        local_part, _, domain = (self.recipient or "").partition("@")
        return bool(local_part) and "." in domain.strip(".") and " " not in local_part
