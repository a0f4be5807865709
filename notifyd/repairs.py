"""An operator's two interventions: retry and cancel."""

import time
from dataclasses import dataclass
from typing import Literal

from notifyd.rows import Change, Row, Status, concluded
from notifyd.store import archive, requeue, states
from notifyd.store.database import Database

_LOCK_PATIENCE = 2
_BUSY = "another transaction has it locked; try again"


@dataclass(frozen=True)
class Result:
    id: int
    result: Literal["due", "queued", "cancelled", "refused"]
    detail: str
    new_id: int | None = None


class Repairs:
    def __init__(self, database: Database, *, max_age: float) -> None:
        self._database = database
        self._max_age = max_age

    def retry(self, row_id: int, *, dry_run: bool) -> Result:
        if not (stored := self._read(row_id)):
            return Result(row_id, "refused", "no such row")
        if stored.claim:
            return Result(row_id, "refused", "it is being sent right now")
        row = stored if stored.archived else concluded(stored)

        if row.status is Status.INCOMPLETE:
            if dry_run or requeue.make_due(self._database, row_id):
                return Result(row_id, "due", "would become due now" if dry_run else "is due now")
            return Result(row_id, "refused", _BUSY)
        if row.status is Status.DONE:
            return Result(row_id, "refused", "it is done: every recipient got it")
        if row.status is Status.DUPLICATE:
            return Result(row_id, "refused", f"it is a duplicate: {row.last_error}")
        if obstacle := requeue.obstacle_to_copying(self._database, row_id):
            return Result(row_id, "refused", obstacle)
        if dry_run:
            return Result(row_id, "queued", f"is {row.status}, and would be queued again")

        if not row.archived:
            # The copy carries the idempotency key, which the queue can hold only once.
            if row != stored:
                states.write(self._database, [Change(row)])
            archive.move_finished(self._database, after=row_id - 1, up_to=row_id)
        if new_id := requeue.copy(self._database, row_id):
            return Result(row_id, "queued", f"queued again as row {new_id}", new_id)
        return Result(row_id, "refused", requeue.obstacle_to_copying(self._database, row_id) or _BUSY)

    def cancel(self, row_id: int) -> Result:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while row := self._read(row_id):
            if row.status is Status.CANCELLED:
                return _cancelled(row, "was cancelled already")
            if row.status is not Status.INCOMPLETE:
                return Result(row_id, "refused", f"too late: it is {row.status} already")
            if states.write(self._database, [Change(concluded(row._replace(status=Status.CANCELLED)))])[0]:
                return _cancelled(row, "cancelled")
            if time.monotonic() > deadline:
                return Result(row_id, "refused", _BUSY)
            time.sleep(0.05)
        return Result(row_id, "refused", "no such row")

    def _read(self, row_id: int) -> Row | None:
        return states.read(self._database, [row_id], max_age=self._max_age).get(row_id)


def _cancelled(row: Row, detail: str) -> Result:
    if row.hand_over:
        return Result(
            row.id,
            "refused",
            "too late: the relay has it and has yet to answer; there will be no further try",
        )
    if sent := [address for address, standing in row.recipient_status.items() if standing["status"] == "sent"]:
        return Result(row.id, "refused", f"too late for {', '.join(sent)}; cancelled for the others")
    if row.uncertain_attempts:
        return Result(
            row.id,
            "refused",
            "maybe too late: an earlier try may have got through; there will be no further try",
        )
    return Result(row.id, "cancelled", detail)
