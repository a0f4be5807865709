"""What the database remembers of a relay, so that its controls outlive a restart and are shared by daemons."""

import threading
import time
from collections.abc import Callable

from notifyd.policy.blame import MOST_GUESSES
from notifyd.store.database import Database
from notifyd.store.relay_history import Accepted, count_rejected, lately_accepted

_FRESH_FOR = 60


class History:
    """Shared by one relay's senders, who read it only when something has failed."""

    def __init__(self, database: Database, relay: str, route: str, *, janitor_interval: float) -> None:
        self._database = database
        self._relay = relay
        self._route = route
        self._janitor_interval = janitor_interval
        self._lock = threading.Lock()
        self._read_at: float | None = None
        self._has_found_mail = False

    def read(self, learn: Callable[[Accepted, int], None]) -> None:
        """Raises DatabaseError. Only the first reading may have to search the whole audit table."""
        with self._lock:
            now = time.monotonic()
            if self._read_at is not None and self._has_found_mail and now - self._read_at < _FRESH_FOR:
                return
            within = None if self._read_at is None else now - self._read_at + self._janitor_interval
            accepted = lately_accepted(self._database, self._relay, self._route, within=within)
            is_new_route = self._read_at is None and not accepted
            guesses = count_rejected(self._database, self._route, at_most=MOST_GUESSES) if is_new_route else 0
            self._read_at = now
            self._has_found_mail |= bool(accepted)
            learn(accepted, guesses)
