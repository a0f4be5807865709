"""Merges the groups that are due. It has a thread of its own, so that a large group delays no claim."""

import contextlib
from collections.abc import Callable, Sequence

from notifyd.digests import statements
from notifyd.model.rows import Status
from notifyd.runtime import metrics
from notifyd.runtime.log import log
from notifyd.store import refusals
from notifyd.store.database import Database, DatabaseDown, DatabaseError, Found
from notifyd.store.refusals import SetAside

_WAIT_AFTER_A_REFUSAL = 60


class Merger:
    def __init__(self, database: Database, *, max_age: float, on_merged: Callable[[], None]) -> None:
        self._database = database
        self._max_age = max_age
        self._on_merged = on_merged
        self._set_aside = SetAside(database, "merged", seconds=_WAIT_AFTER_A_REFUSAL)

    def merge_due(self, routes: Callable[[], Sequence[str]]) -> None:
        """`routes` is asked again before each batch."""
        last: list[int] = []
        try:
            while (ids := statements.due(self._database, routes(), excluding=self._set_aside.ids())) != last:
                last = ids  # stop when a pass makes no progress
                if ids:
                    self._merge(ids)
        except DatabaseDown:
            pass  # which has been logged, and the next run starts again
        except DatabaseError as error:
            log.error("job_failed", job="processor", error=str(error))

    def _merge(self, due: list[int]) -> None:
        def merge(only: Sequence[int] | None) -> None:
            self._announce(statements.merge(self._database, due if only is None else only, max_age=self._max_age))

        refusals.bisect_failed_batch(merge, lambda: due, self._refused)

    def _announce(self, digests: list[Found]) -> None:
        for each in digests:
            metrics.outcomes.labels(Status.MERGED).inc(each["count"])
            log.info("digest_merged", **each)
        self._on_merged()

    def _refused(self, row_id: int, error: DatabaseError) -> None:
        """An application's trigger or constraint won't have the digest. Single mails are better than none."""
        self._set_aside.refused(row_id, error)
        with contextlib.suppress(DatabaseError):  # then the row waits, and is tried again
            statements.let_go_alone(self._database, row_id)
        self._on_merged()
