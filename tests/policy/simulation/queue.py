"""A model of the queue table. The rows change by the real transitions."""

import math
from dataclasses import dataclass
from functools import cached_property

from notifyd.model.addresses import domain_of
from notifyd.model.claimed import ALL_MAIL, HUGE, Claimed, Scope
from notifyd.model.rows import Row, Status

STATEMENT = 0.002


@dataclass
class Entry:
    row: Row
    recipients: list
    sender: str
    priority: int
    size: int
    created: float
    due_at: float
    finished: float | None = None

    @property
    def is_good(self):
        return all(each.startswith("good") for each in self.recipients)

    @cached_property
    def kind(self):
        return int.from_bytes(f"{self.sender} {self.priority}".encode())

    @cached_property
    def scopes(self):
        return [Scope(self.kind), ALL_MAIL, *(Scope(domain=domain_of(each)) for each in self.recipients)]


class ModelQueue:
    def __init__(self):
        self.entries = []
        self._waiting = {}

    def insert(self, recipients, now, *, sender="shop", priority=0, size=1):
        row = Row(len(self.entries), "", Status.INCOMPLETE, 30, True, 0, [], {}, None, None)
        self.entries.append(entry := Entry(row, recipients, sender, priority, size, now, now))
        self._waiting[row.id] = entry
        return entry

    def cancel(self, entries):
        for entry in entries:
            entry.row = entry.row._replace(status=Status.CANCELLED)
            self._waiting.pop(entry.row.id, None)

    def claim(self, want, now):
        if not all(want.inside):
            return []
        due = [each for each in self._waiting.values() if each.due_at <= now]
        for cover, is_inside in [(want.outside, False), *((each, True) for each in want.inside)]:
            until = dict(cover).get
            due = [each for each in due if _is_covered(each, until) == is_inside] if cover else due
        due = [each for each in due if want.may_be_huge or each.size < HUGE]
        due.sort(key=lambda entry: (-entry.priority, entry.due_at, entry.row.id))
        return [self._claim(entry, want, now) for entry in due[: want.limit]]

    def write(self, change, now):
        entry = self.entries[change.row.id]
        entry.row = change.row
        if change.wait:
            entry.due_at = now + change.wait
        if entry.row.status is Status.INCOMPLETE:
            self._waiting[entry.row.id] = entry
        else:
            entry.finished = now

    def seconds_until_due(self, now):
        return max(0, min((each.due_at for each in self._waiting.values()), default=math.inf) - now)

    def claimed_rows(self):
        return [entry for entry in self.entries if entry.row.claim]

    def _claim(self, entry, want, now):
        entry.row = row = entry.row._replace(claim=f"claim at {now}")
        del self._waiting[row.id]
        claimed = Claimed(
            row,
            row.claim,
            want.route,
            entry.priority,
            entry.kind,
            entry.size,
            {},
            False,
            None,
            0,
            entry.created,
            now,
            0,
        )
        claimed.probe_for = want.probe_for
        return claimed


def _is_covered(entry, until):
    for scope in entry.scopes:  # noqa: SIM110, as a generator would make the simulation twice as slow
        if entry.created <= until(scope, -1):
            return True
    return False
