"""The overview page: the problems that need attention, and a chart of the last day."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from notifyd.admin import reports
from notifyd.admin.queue_state import queue_state
from notifyd.admin.reports import Report
from notifyd.admin.wording import holdups_in_words, refusal_in_words, span
from notifyd.config.settings import CommonSettings
from notifyd.store import refusals, routes, suppressions
from notifyd.store.database import Database, TimedOut

TONES = dict.fromkeys(["done", "sent", "delivered", "settled"], "good")
TONES |= dict.fromkeys(["partial", "uncertain", "deferred", "delayed", "bounce"], "warn")
TONES |= dict.fromkeys(["rejected", "expired", "bounced", "complained", "complaint", "blocked"], "bad")

_LATE_SECONDS = 900
_GIVEN_UP = {"uncertain": "may or may not have been sent", "expired": "expired unsent"}


class Problem(NamedTuple):
    text: str
    link: str | None = None


def overview(database: Database, settings: CommonSettings) -> Report:
    """A part whose query timed out is None."""
    queue = hours = errors = None
    problems = [
        Problem(f"Mail {each['id']}: {refusal_in_words(each)}", f"mail/{each['id']}")
        for each in refusals.current(database)
    ]
    has_daemon = bool(routes.served(database))
    with contextlib.suppress(TimedOut):
        queue = queue_state(database, settings)
        problems += _queue_problems(queue, has_daemon)
    with contextlib.suppress(TimedOut):
        errors = reports.commonest_errors(database)
    came_back = {}
    with contextlib.suppress(TimedOut):
        came_back = suppressions.feedback_of_last_day(database)
        hours = reports.outcomes_by_hour(database)
    outcomes = sum((Counter[str](each["outcomes"]) for each in hours or []), Counter[str]())
    problems += [
        Problem(f"{outcomes[status]:,} in the last day {words}", f"search?status={status}&since=1d")
        for status, words in _GIVEN_UP.items()
        if outcomes[status]
    ]
    return {
        "queue": queue,
        "errors": errors,
        "bars": [_bar(each) for each in hours or []],
        "outcomes": outcomes,
        "came_back": came_back,
        "problems": problems,
    }


def _queue_problems(queue: Report, has_daemon: bool) -> Iterator[Problem]:
    if queue["due"] and not has_daemon:
        yield Problem("Mail is due, and no daemon is running")
    for name, route in queue["routes"].items():
        yield from (Problem(words[0].upper() + words[1:]) for words in holdups_in_words(name, route).values())
        if (age := route["oldest_due_age_s"] or 0) > _LATE_SECONDS:
            yield Problem(f"Mail on the route {name} has been due for {span(age)}", "search?status=incomplete")
    for slow in queue["relays_slow"]:
        yield Problem(f"Relay {slow['relay']} is slow: {slow['dots']} unanswered, for up to {span(slow['oldest_s'])}")


def _bar(hour: Report) -> Report:
    """One bar of the chart. Its parts are stacked in this order, from the bottom up."""
    counts = dict.fromkeys(["good", "plain", "warn", "bad"], 0)
    for status, count in hour["outcomes"].items():
        counts[TONES.get(status, "plain")] += count
    return {"hour": hour["hour"], "counts": counts, "total": sum(counts.values())}
