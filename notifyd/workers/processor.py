"""The processor: sets its threads to work, and claims due rows for them until none is left."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from notifyd.config.settings import Settings
from notifyd.config.values import DAY
from notifyd.delivery.assembly import Assembly
from notifyd.delivery.driver import Driver
from notifyd.delivery.presence import Presence
from notifyd.delivery.recorder import Recorder
from notifyd.delivery.takeover import Takeover
from notifyd.delivery.writer import Writer
from notifyd.policy.dispatcher import Dispatcher
from notifyd.runtime import metrics, pulse
from notifyd.runtime.log import log
from notifyd.store import leases, routes
from notifyd.store.claims import Claims
from notifyd.store.database import Database
from notifyd.store.relay_history import note_trouble

if TYPE_CHECKING:
    from notifyd.digests.merger import Merger

_POLL = 0.25
"""How often a run looks for newly due rows and abandoned claims, when nothing tells it to."""


class Processor:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        on_thread_died: Callable[[str], None],
        *,
        follows: "Processor | None" = None,
    ) -> None:
        """`follows` is the one that this replaces, after a reload."""
        self._database = database
        self._on_thread_died = on_thread_died
        self._wake = threading.Event()
        self._rows_may_be_due = threading.Event()
        self._stopping = threading.Event()
        self._running = threading.Lock()
        self._poll_at = 0.0
        self._has_addresses_to_suppress = False
        self._merging = threading.Event()
        self._max_age = settings.retry.max_age
        self._routes = list(settings.all_routes)
        self.paused_routes: list[str] = []
        self._claims = Claims(
            database, lease=settings.processor.lease, max_age=settings.retry.max_age, on_set_aside=self.wake
        )
        self._writer = Writer(database, settings, on_settled=self._wake.set)
        self._recorder = Recorder(database, self._writer, settings.retry, on_requeued=self.wake)
        self._takeover = Takeover(database, self._recorder, settings)
        self._presence = Presence(database, settings)
        dispatcher = Dispatcher(settings)
        if follows:
            follows._driver.call(Dispatcher.hand_on, dispatcher)
        self._driver: Driver = Driver(dispatcher, self._recorder, wake_run=self._wake.set)

        self._start_thread("writer", self._writer.run)
        assembly = Assembly(database, settings, self._claims, self._writer, self._driver)
        self._senders = [
            self._start_thread(f"sender for {relay.name}", sender.run)
            for relay in dispatcher.relays.values()
            for sender in assembly.senders_of(relay)
        ]

    def run_once(self) -> Counter[str]:
        """Send until no row is due or no relay is up. Returns counts of the `message_*` events, by name.

        Raises DatabaseError, and SchemaError once the schema is newer than this release.
        """
        self._running.acquire()
        try:
            if time.monotonic() < self._poll_at:  # else the first step does it
                self._read_pauses()
            while not self._stopping.is_set() and self._step():
                self._wake.wait(min(_POLL, self._driver.call(Dispatcher.seconds_until_tick)))
        finally:
            self._driver.call(Dispatcher.give_back_all)
            self._running.release()
        self._has_addresses_to_suppress = not self._recorder.suppress_bad_addresses()
        return self._recorder.take_counts()

    def wake(self) -> None:
        """Tell a run that is under way that there may be new rows."""
        self._rows_may_be_due.set()
        self._wake.set()

    def seconds_until_needed(self) -> float:
        """Until a run would find something to do, as far as is known now."""
        due_in = {route: self._claims.seconds_until_due(route) for route in self._routes}
        sending = self._driver.call(Dispatcher.seconds_until_needed, due_in)
        taking_over = leases.seconds_until_one_ends(self._database, self._writer.own_claims())
        merging = self._claims.seconds_until_a_digest(self._active_routes())
        soonest = min(sending, taking_over, merging, _POLL if self._has_addresses_to_suppress else DAY)
        # What is due and wasn't done is locked, and looking again at once would spin.
        return soonest if soonest > 0 else _POLL

    def stop(self) -> None:
        """Start no further send."""
        self._driver.call(Dispatcher.stop)
        self._stopping.set()
        self._wake.set()

    def close(self, grace: float) -> None:
        """After the last run: wait for the sends in flight, and hang up."""
        self.stop()
        deadline = time.monotonic() + grace
        # A run that is still under way may be about to hold more rows.
        if self._running.acquire(timeout=min(grace, threading.TIMEOUT_MAX)):
            self._running.release()
        if unfinished := self._writer.close(max(0, deadline - time.monotonic())):
            log.warning("shutdown_incomplete", ids=unfinished[:100])
            return
        self._recorder.suppress_bad_addresses()
        for inbox in self._driver.inboxes.values():
            inbox.put(None)
        for sender in self._senders:
            sender.join(1)
        self._presence.end()

    def _step(self) -> bool:
        """False when the run is over."""
        self._wake.clear()
        is_settled = self._driver.call(Dispatcher.is_idle) and self._writer.is_settled()
        for note in self._driver.take_trouble_notes():
            note_trouble(self._database, *note)
        if time.monotonic() >= self._poll_at:
            self._poll()
        is_settled = is_settled and not self._merging.is_set()
        if is_settled or self._rows_may_be_due.is_set():
            self._rows_may_be_due.clear()
            self._driver.call(Dispatcher.rows_may_be_due)
        pulse.beat()

        for want in self._driver.call(Dispatcher.tick):
            rows = self._claims.claim(want)
            self._writer.hold(rows)
            self._driver.call(Dispatcher.claimed, want, rows)
            is_settled = is_settled and not rows
        if not is_settled or self._rows_may_be_due.is_set() or not self._driver.call(Dispatcher.is_idle):
            return True
        return any(
            not self._claims.seconds_until_due(route)
            for route in self._driver.call(Dispatcher.routes_worth_waiting_for)
        )

    def _poll(self) -> None:
        self._poll_at = time.monotonic() + _POLL
        self._rows_may_be_due.set()
        self._read_pauses()
        self._presence.renew()
        self._recorder.suppress_bad_addresses()
        self._claims.give_back_unloaded()
        self._takeover.run(self._writer.own_claims())
        self._merge_digests()
        metrics.last_success.labels("processor").set_to_current_time()

    def _merge_digests(self) -> None:
        def merge() -> None:
            self._merger.merge_due(self._active_routes)
            self._merging.clear()
            self.wake()

        if not self._merging.is_set() and not self._claims.seconds_until_a_digest(self._active_routes()):
            self._merging.set()
            self._start_thread("digests", merge)

    @functools.cached_property
    def _merger(self) -> "Merger":
        from notifyd.digests.merger import Merger

        return Merger(self._database, max_age=self._max_age, on_merged=self.wake)

    def _active_routes(self) -> list[str]:
        return [] if self._stopping.is_set() else [route for route in self._routes if route not in self.paused_routes]

    def _read_pauses(self) -> None:
        paused = routes.paused(self._database)
        self.paused_routes = [route for route in self._routes if paused & {route, routes.EVERY_ROUTE}]
        self._driver.call(Dispatcher.pauses_read, self.paused_routes)

    def _start_thread(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def supervised() -> None:
            try:
                work()
            except BaseException as error:
                log.error("crashed", exc_info=error)
                self._on_thread_died(name)

        thread = threading.Thread(target=supervised, name=name, daemon=True)
        thread.start()
        return thread
