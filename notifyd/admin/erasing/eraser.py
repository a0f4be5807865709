"""Erasing a person, one row at a time. It is safe to repeat, and to run beside the daemons."""

import contextlib
import time
from typing import Literal

from notifyd.admin.erasing import statements
from notifyd.admin.erasing.person import ADDRESS_COLUMNS, CONTENT_COLUMNS, STILL_TO_SEND, Columns, Person
from notifyd.admin.repairs import Repairs
from notifyd.model.rows import Status
from notifyd.store import archive
from notifyd.store.database import Database, DatabaseDown, DatabaseError, NotPermitted

Result = Literal["cancelled", "erased", "goes_to_others", "unlinked", "busy"]

_WAIT_SECONDS = 10


class Eraser:
    def __init__(self, database: Database, address: str, *, max_age: float, dry_run: bool) -> None:
        self._database = database
        self._person = Person(address)
        self._repairs = Repairs(database, max_age=max_age, dry_run=False)
        self._dry_run = dry_run
        self._cancelled: set[int] = set()

    def erase(self) -> dict[int, Result]:
        """Returns the result for each row that named the person."""
        person = self._person
        results = {
            row["id"]: self._erase_row(row["id"])
            for row in statements.candidates(self._database, person)
            if person.is_recipient_of(row) or any(person.is_in(row[name]) for name in ADDRESS_COLUMNS)
        }
        deadline = time.monotonic() + _WAIT_SECONDS
        while (busy := [each for each, result in results.items() if result == "busy"]) and time.monotonic() < deadline:
            time.sleep(0.1)
            results |= {row_id: self._erase_row(row_id) for row_id in busy}
        if not self._dry_run:
            with contextlib.suppress(NotPermitted):  # a role with 0.1.0's GRANTs can't write to these tables
                statements.erase_quotes(self._database, person)
        return results

    def _erase_row(self, row_id: int) -> Result:
        if not (row := statements.read(self._database, row_id)):
            return "erased"
        result = self._plan(row)
        if self._dry_run:
            return result
        if result == "cancelled":
            self._cancelled.add(row_id)
            self._repairs.cancel([row_id])
        if result in ("cancelled", "erased") and row["table"] == "queue":
            # Only the audit table has purged_at, which keeps `retry` from sending an empty mail.
            self._archive(row_id)
            if not (row := statements.read(self._database, row_id)) or row["status"] == Status.INCOMPLETE:
                return "busy"
        if row["is_handed_over"]:  # the daemon will store the outcome, which would name the person again
            return "busy"
        return self._write(row_id, row, "cancelled" if row_id in self._cancelled else result)

    def _plan(self, row: Columns) -> Result:
        if not self._person.is_recipient_of(row):
            return "unlinked"
        if row["status"] != Status.INCOMPLETE:
            return "erased"
        standings = [row["recipient_status"].get(each, {"status": "pending"}) for each in self._person.others_in(row)]
        return "goes_to_others" if any(each["status"] in STILL_TO_SEND for each in standings) else "cancelled"

    def _archive(self, row_id: int) -> None:
        try:
            archive.MOVE.do(self._database, only=[row_id])
        except DatabaseDown:
            raise
        except DatabaseError:
            pass  # an application's foreign key keeps it in the queue, so it is erased there

    def _write(self, row_id: int, row: Columns, result: Result) -> Result:
        keeps_content = result in ("goes_to_others", "unlinked")
        changed = self._person.taken_out_of(row)
        if not keeps_content:
            changed |= dict.fromkeys(CONTENT_COLUMNS)
        elif raw := statements.read_raw(self._database, row_id):
            changed["raw"] = self._person.out_of_headers(raw)
        # Feedback first: once the row is erased, a repeated run can't find it. Then again, for a late report.
        self._erase_feedback(row_id)
        if not statements.write(self._database, row_id, row, changed, is_purged=not keeps_content):
            return "busy"
        self._erase_feedback(row_id)
        return result

    def _erase_feedback(self, row_id: int) -> None:
        with contextlib.suppress(NotPermitted):
            statements.erase_feedback(self._database, self._person, row_id)
