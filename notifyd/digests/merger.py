"""Merges the groups that are due. It has a thread of its own, so that a large group delays no claim."""

import time
from collections.abc import Callable, Sequence

from notifyd import metrics
from notifyd.digests import statements
from notifyd.log import log
from notifyd.rows import Status
from notifyd.store import refusals
from notifyd.store.database import Database, DatabaseDown, DatabaseError, Found

_WAIT_AFTER_A_REFUSAL = 60


class Merger:
    def __init__(self, database: Database, *, max_age: float, on_merged: Callable[[], None]) -> None:
        self._database = database
        self._max_age = max_age
        self._on_merged = on_merged
        self._set_aside_until: dict[int, float] = {}

    def merge_due(self, routes: Callable[[], Sequence[str]]) -> None:
        """`routes` is asked again before each batch."""
        now = time.monotonic()
        self._set_aside_until = {row_id: end for row_id, end in self._set_aside_until.items() if end > now}
        last: list[int] = []
        try:
            while (ids := statements.due(self._database, routes(), but_not=list(self._set_aside_until))) != last:
                last = ids  # the same again means that nothing can be done with them now
                for _, digests in refusals.sparing_the_rest(ids, self._merge, self._refused) if ids else ():
                    self._announce(digests)
        except DatabaseDown:
            pass  # which has been logged, and the next run starts again
        except DatabaseError as error:
            log.error("job_failed", job="processor", error=str(error))

    def _merge(self, ids: Sequence[int]) -> list[Found]:
        return statements.merge(self._database, ids, max_age=self._max_age)

    def _announce(self, digests: list[Found]) -> None:
        for each in digests:
            metrics.outcomes.labels(Status.MERGED).inc(each["count"])
            log.info("digest_merged", **each)
        self._on_merged()

    def _refused(self, row_id: int, error: DatabaseError) -> None:
        """An application's trigger or constraint won't have the digest. Single mails are better than none."""
        log.error("record_refused", id=row_id, error=str(error))
        self._set_aside_until[row_id] = time.monotonic() + _WAIT_AFTER_A_REFUSAL
        try:
            statements.let_go_alone(self._database, row_id)
        except DatabaseDown:
            raise
        except DatabaseError:
            refusals.note(self._database, row_id, "merged", str(error))
        self._on_merged()
