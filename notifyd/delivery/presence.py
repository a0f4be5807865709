"""Telling the database which routes this daemon has, so that `status` and `show` can name those that none has."""

import contextlib
import math
import time
import uuid

from notifyd.config.settings import Settings
from notifyd.store import routes
from notifyd.store.database import Database, DatabaseError


class Presence:
    """No mail depends on it, so a failure is passed over."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._id = uuid.uuid4()
        self._routes = list(settings.all_routes)
        self._interval = settings.processor.interval
        self._lease = settings.processor.lease
        self._renew_at = -math.inf

    def renew(self) -> None:
        """To be called at least once in each processor.interval."""
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + self._interval / 2
            self._announce(2 * self._interval + self._lease)

    def end(self) -> None:
        if self._renew_at > -math.inf and self._database.up_for():
            self._announce(0)

    def _announce(self, seconds: float) -> None:
        with contextlib.suppress(DatabaseError):
            routes.announce_daemon(self._database, self._id, self._routes, for_seconds=seconds)
