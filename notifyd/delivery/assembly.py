"""Putting each relay's senders together. What is optional is imported here, and only once it is used."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from notifyd.config.settings import Settings
from notifyd.delivery.building import Builder
from notifyd.delivery.connection import Connection
from notifyd.delivery.driver import Driver
from notifyd.delivery.history import History
from notifyd.delivery.prepare import Preparer
from notifyd.delivery.sender import Sender
from notifyd.delivery.writer import Writer
from notifyd.policy.relay import Relay
from notifyd.store.claims import Claims
from notifyd.store.database import Database
from notifyd.transports.dialing import dialer_for

if TYPE_CHECKING:
    from notifyd.delivery.allowance import Allowance
    from notifyd.suppression.screen import Screen


class Assembly:
    def __init__(self, database: Database, settings: Settings, claims: Claims, writer: Writer, driver: Driver) -> None:
        self._database = database
        self._settings = settings
        self._claims = claims
        self._writer = writer
        self._driver = driver

    def senders_of(self, relay: Relay) -> Iterator[Sender]:
        database, settings = self._database, self._settings
        dialer = dialer_for(relay.settings, database)
        preparer = Preparer(Builder(settings, database, relay.settings.headers), self._claims, self._stopped)
        history = History(database, self._driver, janitor_interval=settings.janitor.interval)
        for slot in relay.slots:
            connection = Connection(slot, dialer, history)
            allowance = self._allowance_for(relay) if relay.settings.limits else None
            yield Sender(slot, connection, self._driver, preparer, self._writer, allowance)

    def _allowance_for(self, relay: Relay) -> "Allowance":
        from notifyd.delivery.allowance import Allowance
        from notifyd.store.limits import Account

        account = Account(self._database, relay.name, relay.settings.limits)
        return Allowance(account, lease=self._settings.processor.lease)

    def _stopped(self, addresses: list[str], category: str | None) -> dict[str, str]:
        return self._screen.stopped(addresses, category)

    @functools.cached_property
    def _screen(self) -> "Screen":
        from notifyd.suppression.screen import Screen

        return Screen(self._database, self._writer.held_rows)
