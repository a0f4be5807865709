"""Merges the groups that are due. It has a thread of its own, so that a large group doesn't delay sending."""

import contextlib
from collections.abc import Callable, Sequence

from notifyd.digests import statements
from notifyd.model.rows import Status
from notifyd.runtime import metrics
from notifyd.runtime.log import log
from notifyd.store import refusals
from notifyd.store.database import Database, DatabaseDown, DatabaseError
from notifyd.store.refusals import SetAside

_WAIT_AFTER_A_REFUSAL = 60


class Merger:
    def __init__(self, database: Database, *, max_age: float, on_merged: Callable[[], None]) -> None:
        self._database = database
        self._max_age = max_age
        self._on_merged = on_merged
        self._set_aside = SetAside(database, "merged", seconds=_WAIT_AFTER_A_REFUSAL)

    def merge_due(self, routes: Callable[[], Sequence[str]]) -> None:
        """`routes` is called again before each batch."""
        last: list[int] = []
        try:
            while (ids := statements.due(self._database, routes(), excluding=self._set_aside.ids())) != last:
                last = ids  # stop when a pass makes no progress
                if ids:
                    self._merge(ids)
        except DatabaseDown:
            pass  # already logged; the next run tries again
        except DatabaseError as error:
            log.error("job_failed", job="processor", error=str(error))

    def _merge(self, due: list[int]) -> None:
        def merge(only: Sequence[int] | None) -> None:
            for digest in statements.merge(self._database, due if only is None else only, max_age=self._max_age):
                metrics.outcomes.labels(Status.MERGED).inc(digest["count"])
                log.info("digest_merged", **digest)
            self._on_merged()

        refusals.bisect_failed_batch(merge, lambda: due, self._refused)

    def _refused(self, row_id: int, error: DatabaseError) -> None:
        """An application's trigger or constraint refused the digest, so the row is sent as a single mail."""
        self._set_aside.refused(row_id, error)
        with contextlib.suppress(DatabaseError):  # then the row waits, and is tried again
            statements.send_unmerged(self._database, row_id)
        self._on_merged()
