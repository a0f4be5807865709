"""A sender's connection: opened when it is needed, and also used for control questions."""

from notifyd.delivery.driver import Driver
from notifyd.delivery.history import History
from notifyd.policy.controls import Inquiry, needs_control
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.relay import Slot
from notifyd.policy.replies import Fate, Stage, Verdict, Verdicts
from notifyd.store.database import DatabaseError
from notifyd.transports.smtp.dialer import Dialer, RelayUnavailable
from notifyd.transports.smtp.session import Envelope, Session


class Connection:
    def __init__(self, slot: Slot, dialer: Dialer, history: History, driver: Driver, return_path: str) -> None:
        self._slot = slot
        self._dialer = dialer
        self._history = history
        self._driver = driver
        self._usual_return_path = return_path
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
        """Gathers the evidence on a transaction's failures. None if there is no control question to ask."""
        if all(each.fate in (Fate.SENT, Fate.EXCESS, Fate.UNFIT) for each in verdicts.values()):
            return None
        try:
            self._history.read(lambda *recalled: self._driver.call(Dispatcher.recalled, self._slot, *recalled))
        except DatabaseError:
            return Inquiry(verdicts, [], return_path, return_path)  # no control has passed, so nothing is proven
        refused = [address for address, verdict in verdicts.items() if needs_control(verdict)]
        if not refused or not (controls := self._driver.call(Dispatcher.controls, self._slot, refused)):
            return None
        inquiry = Inquiry(verdicts, controls, return_path, self._usual_return_path)
        while inquiry.question:
            inquiry.hear(self._ask(inquiry.return_path, inquiry.question))
        return inquiry

    def check(self) -> str | None:
        """Why the relay is still not to be used, as far as can be told without sending mail."""
        self.hang_up()
        try:
            session = self.session_for(None)
        except RelayUnavailable as error:
            return str(error)
        controls = self._driver.call(Dispatcher.controls, self._slot, [])
        refusals = [each for each in session.ask(self._usual_return_path, controls) if each] if controls else []
        self.hang_up()
        return refusals[0].reason if refusals and len(refusals) == len(controls) else None

    def _ask(self, return_path: str, addresses: list[str]) -> list[Verdict | None]:
        try:
            return self.session_for(None).ask(return_path, addresses)
        except RelayUnavailable as error:
            return [Verdict(Fate.RELAY, str(error), Stage.CONNECT)] * len(addresses)
