"""A sender's connection: opened when it is needed, and also used for control questions."""

import threading
import time

from notifyd.delivery.driver import Driver
from notifyd.policy.controls import Inquiry, needs_control
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.relay import Slot
from notifyd.policy.replies import Meaning, Stage, Verdict, Verdicts, may_have_gone
from notifyd.store.database import Database, DatabaseError
from notifyd.store.relay_history import lately_accepted, unusable_controls
from notifyd.transports.smtp.dialer import Dialer, RelayUnavailable
from notifyd.transports.smtp.session import Envelope, Session

_FRESH_FOR = 60
_FRESH_FOR_WHILE_EMPTY = 1


class History:
    """What the database remembers of a relay, so that its controls outlive a restart and are shared by daemons.

    One relay's senders share it, and read it only when something has failed. Raises DatabaseError.
    """

    def __init__(self, database: Database, driver: Driver, *, janitor_interval: float) -> None:
        self._database = database
        self._driver = driver
        self._janitor_interval = janitor_interval
        self._lock = threading.Lock()
        self._read_at: float | None = None
        self._has_found_mail = False

    def recall(self, slot: Slot) -> None:
        """Only the first reading may have to search the whole audit table."""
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

    def controls(self, slot: Slot, refused: Verdicts) -> list[str]:
        """Each is looked up just before it is named, since a person may be erased or blocked at any time."""
        controls = self._driver.call(Dispatcher.controls, slot, refused, ())
        while controls and (unusable := unusable_controls(self._database, controls)):
            controls = self._driver.call(Dispatcher.controls, slot, refused, unusable)
        return list(controls)


class Connection:
    def __init__(self, slot: Slot, dialer: Dialer, history: History) -> None:
        self._slot = slot
        self._dialer = dialer
        self._history = history
        self._session: Session | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._session and self._session.is_open)

    def session_for(self, envelope: Envelope | None) -> Session:
        """Raises RelayUnavailable."""
        if not (self._session and self._session.is_ready_for(envelope)):
            self.hang_up()
            self._session = self._dialer.dial()
        return self._session

    def keep_if_usable(self) -> bool:
        if not (self._session and self._session.is_ready_for(None)):
            self.hang_up()
        return self.is_open

    def hang_up(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    def inquire(self, return_path: str, verdicts: Verdicts) -> Inquiry | None:
        """Gathers the evidence on a transaction's failures. None if there is no control question to ask.

        Once a mail has gone, or may have, nothing may delay its record: a crash meanwhile would repeat it.
        """
        if may_have_gone(verdicts) or not any(each.is_failure for each in verdicts.values()):
            return None
        refused = {address: verdict for address, verdict in verdicts.items() if needs_control(verdict)}
        try:
            self._history.recall(self._slot)
            if not refused or not (controls := self._history.controls(self._slot, refused)):
                return None
        except DatabaseError:
            return Inquiry(refused, [])  # no control has passed, so nothing is proven
        inquiry = Inquiry(refused, controls)
        while inquiry.question:
            inquiry.hear(self._ask(return_path, inquiry.question))
        return inquiry

    def check(self) -> str | None:
        """Why the relay can't be reached, if it can't."""
        self.hang_up()
        try:
            self.session_for(None)
        except RelayUnavailable as error:
            return str(error)
        self.hang_up()
        return None

    def _ask(self, return_path: str, addresses: list[str]) -> list[Verdict | None]:
        try:
            return self.session_for(None).ask(return_path, addresses)
        except RelayUnavailable as error:
            return [Verdict(Meaning.ACCOUNT, str(error), Stage.CONNECT)] * len(addresses)
