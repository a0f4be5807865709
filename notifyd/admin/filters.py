"""Which rows an operator means. The commands and the pages share this, and search.py turns it into SQL."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

from notifyd.config.values import parse_duration
from notifyd.model.rows import Status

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
    text: str | None = None
    """From a search box: an address or a part of one, a Message-ID, a key, or words of a subject."""
    id_or_key: str | None = None
    ids: range | None = None

    def __bool__(self) -> bool:
        return self != Filter()


def parse_moment(text: str | None, *, days_later: int = 0) -> Moment | None:
    """`days_later` moves a date that has no time."""
    if text is None:
        return None
    text = text.strip()
    try:
        if not re.match(r"\d{4}-", text):
            return timedelta(seconds=parse_duration(text))
        if len(text) == len("2026-12-24"):
            return datetime.combine(date.fromisoformat(text) + timedelta(days=days_later), time())
        return datetime.fromisoformat(re.sub(r"(?i) ?(UTC|Z)$", "Z", text))
    except (ValueError, OverflowError):
        expected = "must be a duration such as 2h, a date such as 2026-12-24, or a time such as '2026-12-24 14:30'"
        raise ValueError(expected) from None


def parse_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValueError("must be KEY=VALUE, such as order=48213")
    return key, value
