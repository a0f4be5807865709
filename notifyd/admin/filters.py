"""The filter that selects rows. The commands and the pages share it, and search.py turns it into SQL."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any

from notifyd.config.values import parse_duration
from notifyd.model.rows import Status
from notifyd.store.suppressions import KINDS

Moment = timedelta | datetime
"""A duration before now, or a time. A time with no zone is in the database's zone, as the displayed times are."""


@dataclass(frozen=True, kw_only=True)
class Filter:
    """A row must meet every condition that is given."""

    statuses: tuple[Status, ...] = ()
    recipient: str | None = None
    """A whole address, or else any part of the address columns."""
    since: Moment | None = None
    """Compared with finished_at, or with created_at if the row has not finished."""
    until: Moment | None = None
    route: str | None = None
    category: str | None = None
    template: str | None = None
    key: str | None = None
    message_id: str | None = None
    subject: str | None = None
    metadata: tuple[tuple[str, str], ...] = ()
    feedback: str | None = None
    """A kind of report that came back."""
    text: str | None = None
    """From a search box: an address or a part of one, a Message-ID, a key, or words of a subject."""
    id_or_key: str | None = None
    ids: range | None = None

    def __bool__(self) -> bool:
        return self != Filter()


class BadField(Exception):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.name, self.problem = name, problem


def parse_filter(
    *, since: str | None, until: str | None, metadata: Iterable[str], feedback: str | None, **others: Any
) -> Filter:
    """From what a person typed. Raises BadField."""
    if feedback and (feedback := feedback.lower()) not in KINDS:
        raise BadField("feedback", f"must be one of {', '.join(KINDS)}")
    start, end = _moment("since", since), _moment("until", until, days_later=1)
    return Filter(since=start, until=end, metadata=tuple(map(_pair, metadata)), feedback=feedback, **others)


def _moment(name: str, text: str | None, *, days_later: int = 0) -> Moment | None:
    """`days_later` is added to a date that has no time."""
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
        raise BadField(name, expected) from None


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise BadField("metadata", "must be KEY=VALUE, such as order=48213")
    return key, value
