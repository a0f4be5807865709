"""A model of the queue table. The rows change by the real transitions."""

import math
from dataclasses import dataclass

from notifyd.model.claimed import Claimed, Pick
from notifyd.model.rows import Row, Status


@dataclass
class Entry:
    row: Row
    recipients: list
    priority: int
    created: float
    due_at: float
    finished: float | None = None

    @property
    def is_good(self):
        return all(each.startswith("good") for each in self.recipients)


class ModelQueue:
    def __init__(self, chance):
        self.entries = []
        self._waiting = {}
        self._chance = chance

    def insert(self, recipients, priority, now):
        row = Row(len(self.entries), "", Status.INCOMPLETE, 30, True, 0, [], {}, None, None)
        self.entries.append(entry := Entry(row, recipients, priority, now, now))
        self._waiting[row.id] = entry
        return entry

    def claim(self, want, now):
        claimed = []
        for entry in self._choose(want, [each for each in self._waiting.values() if each.due_at <= now], now):
            del self._waiting[entry.row.id]
            entry.row = entry.row._replace(claim=f"claim at {now}")
            claimed.append(
                Claimed(entry.row, entry.row.claim, want.route, entry.priority, 1, {}, False, None, 0, now, 0)
            )
        return claimed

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

    def _choose(self, want, due, now):
        def in_order(entry):
            return -entry.priority, entry.due_at, entry.row.id

        if want.pick is Pick.IN_ORDER:
            return sorted(due, key=in_order)[: want.limit]
        untried = [each for each in due if each.row.last_error is None]
        if want.pick is Pick.URGENT:
            new = [each for each in untried if each.due_at > now - want.due_within]
            return sorted((each for each in new if each.priority > want.above_priority), key=in_order)[:1]
        if not untried or want.pick is Pick.RANDOM:
            return [self._chance.choice(untried or due)] if due else []
        if want.pick is Pick.NEWEST:
            return [max(untried, key=lambda each: (each.priority, each.due_at, each.row.id))]
        return [min(untried, key=in_order)]
