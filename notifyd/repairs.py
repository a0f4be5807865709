"""An operator's two interventions: retry and cancel. Each works through its rows in batches, in the order given."""

import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from notifyd.rows import Change, Row, Status, concluded
from notifyd.store import archive, requeue, states
from notifyd.store.database import Database

BUSY = "another transaction has it locked; try again"

_BATCH = 2000
_LOCK_PATIENCE = 2


class Result(NamedTuple):
    id: int
    result: Literal["due", "queued", "cancelled", "refused"]
    detail: str
    new_id: int | None = None


class Repairs:
    def __init__(self, database: Database, *, max_age: float, dry_run: bool) -> None:
        self._database = database
        self._max_age = max_age
        self._dry_run = dry_run

    def retry(self, ids: list[int]) -> list[Result]:
        results = {each.id: each for batch in _batches(ids) for each in self._retry(batch)}
        return [results[row_id] for row_id in ids]

    def cancel(self, ids: list[int]) -> list[Result]:
        results: dict[int, Result] = {}
        for batch in _batches(ids):
            # A daemon may have claimed a row between the read and the write, so a miss is tried again at once.
            self._cancel(self._cancel(batch, results), results)
        deadline = time.monotonic() + _LOCK_PATIENCE
        while (missed := [row_id for row_id in ids if row_id not in results]) and time.monotonic() < deadline:
            for batch in _batches(missed):
                self._cancel(batch, results)
            time.sleep(0.05)
        return [results.get(row_id) or Result(row_id, "refused", BUSY) for row_id in ids]

    def _retry(self, ids: list[int]) -> Iterator[Result]:
        stored = states.read(self._database, ids, max_age=self._max_age)
        waiting, finished = [], []
        for row_id in ids:
            row = stored.get(row_id)
            row = concluded(row) if row and not row.archived else row
            if not row:
                yield Result(row_id, "refused", "no such row")
            elif refusal := _why_not_to_retry(row):
                yield Result(row_id, "refused", refusal)
            elif row.status is Status.INCOMPLETE:
                waiting.append(row_id)
            else:
                finished.append(row)
        yield from self._make_due(waiting)
        yield from self._queue_again(finished, stored)

    def _make_due(self, ids: list[int]) -> Iterator[Result]:
        due = set(ids) if self._dry_run else requeue.make_due(self._database, ids)
        detail = "would become due now" if self._dry_run else "is due now"
        return (Result(each, "due", detail) if each in due else Result(each, "refused", BUSY) for each in ids)

    def _queue_again(self, rows: list[Row], stored: dict[int, Row]) -> Iterator[Result]:
        obstacles = requeue.obstacles_to_copying(self._database, [row.id for row in rows])
        yield from (Result(row_id, "refused", obstacle) for row_id, obstacle in obstacles.items())
        rows = [row for row in rows if row.id not in obstacles]
        if self._dry_run:
            yield from (Result(row.id, "queued", f"is {row.status}, and would be queued again") for row in rows)
            return

        # A copy carries the idempotency key, which the queue can hold only once.
        states.write(self._database, [Change(row) for row in rows if row != stored[row.id]], slow=True)
        in_queue, after = [row.id for row in rows if not row.archived], 0
        while in_queue and (moved := archive.move_finished(self._database, after=after, only=in_queue))[0]:
            after = moved[1]

        copies = requeue.copy(self._database, [row.id for row in rows])
        yield from (Result(old, "queued", f"queued again as row {new}", new) for old, new in copies.items())
        missed = [row.id for row in rows if row.id not in copies]
        obstacles = requeue.obstacles_to_copying(self._database, missed)
        yield from (Result(row_id, "refused", obstacles.get(row_id, BUSY)) for row_id in missed)

    def _cancel(self, ids: list[int], results: dict[int, Result]) -> list[int]:
        """Adds to `results`. Returns the rows that changed meanwhile, or are locked."""
        rows = states.read(self._database, ids, max_age=self._max_age) if ids else {}
        waiting = []
        for row_id in ids:
            if not (row := rows.get(row_id)):
                results[row_id] = Result(row_id, "refused", "no such row")
            elif row.status is Status.CANCELLED:
                results[row_id] = _cancelled(row, "was cancelled already")
            elif row.status is not Status.INCOMPLETE:
                results[row_id] = Result(row_id, "refused", f"too late: it is {row.status} already")
            elif self._dry_run:
                results[row_id] = _cancelled(row, "would be cancelled")
            else:
                waiting.append(row)
        changes = [Change(concluded(row._replace(status=Status.CANCELLED))) for row in waiting]
        for row, version in zip(waiting, states.write(self._database, changes, slow=True), strict=True):
            if version:
                results[row.id] = _cancelled(row, "cancelled")
        return [row.id for row in waiting if row.id not in results]


def _batches(ids: list[int]) -> Iterator[list[int]]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))


def _why_not_to_retry(row: Row) -> str | None:
    if row.claim:
        return "it is being sent right now"
    if row.status is Status.DONE:
        return "it is done: every recipient got it"
    if row.status is Status.DUPLICATE:
        return f"it is a duplicate: {row.last_error}"
    return None


def _cancelled(row: Row, detail: str) -> Result:
    if row.hand_over:
        return Result(
            row.id, "refused", "too late: the relay has it and has yet to answer; there will be no further try"
        )
    if sent := [address for address, standing in row.recipient_status.items() if standing["status"] == "sent"]:
        return Result(row.id, "refused", f"too late for {', '.join(sent)}; {detail} for the others")
    if row.uncertain_attempts:
        return Result(
            row.id, "refused", "maybe too late: an earlier try may have got through; there will be no further try"
        )
    return Result(row.id, "cancelled", detail)
