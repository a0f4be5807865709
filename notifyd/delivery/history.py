"""What the database remembers of a relay, so that its controls outlive a restart and are shared by daemons."""

import threading
import time

from notifyd.delivery.driver import Driver
from notifyd.policy.controls import Inquiry
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.relay import Slot
from notifyd.policy.replies import Verdicts
from notifyd.store.database import Database, DatabaseError
from notifyd.store.relay_history import lately_accepted, unusable_controls

_FRESH_FOR = 60
_FRESH_FOR_WHILE_EMPTY = 1


class History:
    """One relay's senders share it, and read it only when something has failed."""

    def __init__(self, database: Database, driver: Driver, *, janitor_interval: float) -> None:
        self._database = database
        self._driver = driver
        self._janitor_interval = janitor_interval
        self._lock = threading.Lock()
        self._read_at: float | None = None
        self._has_found_mail = False

    def recall(self, slot: Slot) -> None:
        """Only the first reading may have to search the whole audit table. Raises DatabaseError."""
        with self._lock:
            now = time.monotonic()
            fresh_for = _FRESH_FOR if self._has_found_mail else _FRESH_FOR_WHILE_EMPTY
            if self._read_at is not None and now - self._read_at < fresh_for:
                return
            within = None if self._read_at is None else now - self._read_at + self._janitor_interval
            accepted = lately_accepted(self._database, slot.relay.name, slot.relay.route, within=within)
            self._read_at = now
            self._has_found_mail |= bool(accepted)
            self._driver.call(Dispatcher.recalled, slot, accepted)

    def begin_inquiry(self, slot: Slot, refused: Verdicts) -> Inquiry | None:
        """Each control is looked up just before it is named, since a person may be erased or blocked at any time."""
        try:
            self.recall(slot)
            controls = self._driver.call(Dispatcher.controls, slot, refused, ())
            while controls and (unusable := unusable_controls(self._database, controls)):
                controls = self._driver.call(Dispatcher.controls, slot, refused, unusable)
        except DatabaseError:
            return Inquiry(refused, [])  # no control has passed, so nothing is proven
        return Inquiry(refused, list(controls)) if controls else None
