"""The processor: sends the incomplete rows that are due and have retries left.

A run claims due rows until none is left. The dispatcher gives each to a sender, and the writer records the result.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable

from notifyd.config.settings import Settings
from notifyd.config.values import DAY
from notifyd.delivery.crew import Crew
from notifyd.policy.dispatcher import Dispatcher
from notifyd.runtime import metrics, pulse
from notifyd.store import leases, routes
from notifyd.store.database import Database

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
        self.paused_routes: list[str] = []
        self._database = database
        self._settings = settings
        self._woken = threading.Event()
        self._rows_may_be_due = threading.Event()
        self._stopping = threading.Event()
        self._running = threading.Lock()
        self._merging = threading.Event()
        self._poll_at = 0.0
        self._crew: Crew = Crew(
            database,
            settings,
            follows=follows._crew if follows else None,
            wake_run=self._woken.set,
            on_requeued=self.wake,
            on_thread_died=on_thread_died,
        )
        self._dispatch = self._crew.driver.call

    def run_once(self) -> Counter[str]:
        """Send until no due row can go. Returns counts of the `message_*` events, by name.

        Raises DatabaseError, and SchemaError once the schema is newer than this release.
        """
        with self._running:
            try:
                self._rows_may_be_due.set()
                if time.monotonic() < self._poll_at:  # else the first step does it
                    self._read_pauses()
                while not self._stopping.is_set() and self._step():
                    self._woken.wait(min(_POLL, self._dispatch(Dispatcher.seconds_until_tick)))
            finally:
                self._dispatch(Dispatcher.give_back_all)
            self._crew.receipts.settle()
            self._crew.recorder.suppress_bad_addresses()
        return self._crew.recorder.take_counts()

    def _step(self) -> bool:
        """False when the run is over."""
        self._woken.clear()
        was_idle = self._dispatch(Dispatcher.is_idle) and self._crew.writer.is_settled()
        if time.monotonic() >= self._poll_at:
            self._poll()
        was_idle = was_idle and not self._merging.is_set()
        has_claimed = self._claim_due_rows()
        self._crew.notes.write()
        pulse.beat()
        if has_claimed or not was_idle or self._rows_may_be_due.is_set() or not self._dispatch(Dispatcher.is_idle):
            return True
        return any(
            not self._crew.claims.seconds_until_due(each)
            for each in self._dispatch(Dispatcher.routes_worth_waiting_for)
        )

    def _claim_due_rows(self) -> bool:
        """The dispatcher says how many it wants for each relay, and starts the sends."""
        if self._rows_may_be_due.is_set():
            self._rows_may_be_due.clear()
            self._dispatch(Dispatcher.rows_may_be_due)
        has_claimed = False
        for want in self._dispatch(Dispatcher.tick):
            rows = self._crew.claims.claim(want)
            self._crew.writer.keep_leases_of(rows)
            self._dispatch(Dispatcher.claimed, want, rows)
            has_claimed |= bool(rows)
        return has_claimed

    def _poll(self) -> None:
        self._poll_at = time.monotonic() + _POLL
        self._rows_may_be_due.set()
        self._read_pauses()
        self._crew.claims.give_back_unloaded()
        self._crew.takeover.run(self._crew.writer.own_claims())
        self._crew.receipts.settle()
        self._crew.recorder.suppress_bad_addresses()
        self._merge_digests()
        metrics.last_success.labels("processor").set_to_current_time()

    def _read_pauses(self) -> None:
        paused = routes.paused(self._database)
        self.paused_routes = [route for route in self._settings.all_routes if paused & {route, routes.EVERY_ROUTE}]
        self._dispatch(Dispatcher.pauses_read, self.paused_routes)

    def _merge_digests(self) -> None:
        """In a thread of its own, so that a large digest delays no claim."""

        def merge() -> None:
            self._crew.merger.merge_due(self._reachable_routes)
            self._merging.clear()
            self.wake()

        if not self._merging.is_set() and not self._crew.claims.seconds_until_a_digest(self._reachable_routes()):
            self._merging.set()
            self._crew.start_thread("digests", merge)

    def _reachable_routes(self) -> list[str]:
        """Rows go on collecting while their digest couldn't be sent."""
        return sorted(self._dispatch(Dispatcher.reachable_routes))

    # Between runs.

    def wake(self) -> None:
        """Tell a run that is under way that there may be new rows."""
        self._rows_may_be_due.set()
        self._woken.set()

    def seconds_until_needed(self) -> float:
        """Until a run would find something to do, as far as is known now."""
        claims = self._crew.claims
        due_in = {route: claims.seconds_until_due(route) for route in self._settings.all_routes}
        soonest = min(
            self._dispatch(Dispatcher.seconds_until_needed, due_in),
            claims.seconds_until_a_digest(self._reachable_routes()),
            leases.seconds_until_one_ends(self._database, self._crew.writer.own_claims()),
            1 if self._crew.recorder.has_addresses_to_suppress() or self._crew.receipts.are_waiting else DAY,
        )
        # What is due and wasn't done is locked, and looking again at once would spin.
        return soonest if soonest > 0 else _POLL

    def stop(self) -> None:
        """Start no further send."""
        self._dispatch(Dispatcher.stop)
        self._stopping.set()
        self._woken.set()

    def close(self, grace: float) -> None:
        """After the last run: wait for the sends in flight, and hang up."""
        self.stop()
        deadline = time.monotonic() + grace
        # A run that is still under way may be about to claim more rows.
        if self._running.acquire(timeout=min(grace, threading.TIMEOUT_MAX)):
            self._running.release()
        self._crew.close(max(0, deadline - time.monotonic()))
