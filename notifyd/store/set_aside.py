"""Rows that a daemon leaves alone for a while, so that a row which it can't write holds up no other."""

import time

from notifyd.runtime.log import log
from notifyd.store import refusals
from notifyd.store.database import Database, DatabaseError


class SetAside:
    """Belongs to one thread."""

    def __init__(self, database: Database, step: refusals.Step, *, seconds: float) -> None:
        self._database = database
        self._step = step
        self._seconds = seconds
        self._until: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._until)

    def ids(self) -> list[int]:
        now = time.monotonic()
        self._until = {row_id: end for row_id, end in self._until.items() if end > now}
        return list(self._until)

    def add(self, row_id: int) -> None:
        self._until[row_id] = time.monotonic() + self._seconds

    def refused(self, row_id: int, error: DatabaseError) -> None:
        """Also tells the log, and stores PostgreSQL's words for `show` and `check`."""
        self.add(row_id)
        log.error("record_refused", id=row_id, error=str(error))
        refusals.note(self._database, row_id, self._step, str(error))
