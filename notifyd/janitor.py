"""The janitor: ends rows that ran out of tries or time, archives finished ones, and applies retention."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from notifyd import events
from notifyd.config.settings import Settings
from notifyd.log import log
from notifyd.rows import Change, concluded
from notifyd.store import archive, states
from notifyd.store.database import Database
from notifyd.store.schema import require_current_schema


class Janitor:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        self._stopping = threading.Event()

    def run_once(self) -> Counter[str]:
        """Returns how many rows were `expired`, `archived`, `purged` and `deleted`."""
        require_current_schema(self._database)
        counts = Counter(expired=self._conclude(), archived=self._archive(), purged=0, deleted=0)
        if (age := self._settings.janitor.retention) is not None:
            counts["deleted"] = self._in_batches(partial(archive.delete_records, older_than=age))
        if (age := self._settings.janitor.body_retention) is not None:
            counts["purged"] = self._in_batches(partial(archive.purge_bodies, older_than=age))
        self._in_batches(archive.forget_leases)
        (log.info if counts.total() else log.debug)("janitor_finished", **counts)
        return counts

    def stop(self) -> None:
        self._stopping.set()

    def _conclude(self) -> int:
        expired = after = 0
        while not self._stopping.is_set():
            if not (rows := archive.unconcluded(self._database, after=after, max_age=self._settings.retry.max_age)):
                break
            changes = [Change(concluded(row)) for row in rows]
            for change, version in zip(changes, states.write(self._database, changes, slow=True), strict=True):
                expired += bool(version) and "expired" in events.announce(change.row, {})
            after = rows[-1].id
        return expired

    def _archive(self) -> int:
        after = 0

        def next_batch(database: Database) -> int:
            nonlocal after
            moved, after = archive.move_finished(database, after=after)
            return moved

        return self._in_batches(next_batch)

    def _in_batches(self, batch: Callable[[Database], int]) -> int:
        total = 0
        while not self._stopping.is_set() and (count := batch(self._database)):
            total += count
        return total
