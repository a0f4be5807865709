"""The processor: claims due rows for the senders until none is left."""

import itertools
import threading
import time
from collections import Counter

from notifyd import metrics, pulse
from notifyd.config.settings import Settings
from notifyd.log import log
from notifyd.processor.ledger import Ledger
from notifyd.processor.line import Line
from notifyd.processor.outgoing import Preparer
from notifyd.processor.recorder import Recorder
from notifyd.processor.relay import SOON, Relay
from notifyd.processor.sender import Sender
from notifyd.store.claims import Claims
from notifyd.store.database import Database
from notifyd.store.relays import note_outage

_POLL = 0.25
"""How often a run looks for newly due rows and abandoned claims, when nothing tells it to."""


class Processor:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._maybe_due = threading.Event()
        self._stirred = threading.Event()
        self._poll_at = 0.0
        self._alternately = itertools.cycle([True, False])
        self._claims = Claims(database, lease=settings.processor.lease, max_age=settings.retry.max_age)
        self._ledger = Ledger(database, self._claims, settings, on_settled=self._stirred.set)
        self._recorder = Recorder(database, self._ledger, settings.retry, on_requeued=self.wake)
        self._relays = [
            Relay(each, longest_pause=settings.processor.interval, is_fallback=each is not settings.smtp)
            for each in settings.smtp.relays
        ]
        self._line = Line(self._relays, on_room=self._on_room)
        preparer = Preparer(settings, self._claims, self._recorder)
        self._senders = [
            Sender(relay, self._line, preparer, self._ledger, self._recorder)
            for relay in self._relays
            for _ in range(relay.settings.connections)
        ]
        for sender in self._senders:
            sender.start()

    def run_once(self) -> Counter[str]:
        """Send until no row is due or no relay is up. Returns counts of the `message_*` events, by name."""
        try:
            while not self._line.closed and self._step():
                relay = self._line.preferred_relay()
                until_paced_start = relay.paced_for() - SOON / 2 if relay else 0
                self._stirred.wait(min(_POLL, until_paced_start) if until_paced_start > 0 else _POLL)
        finally:
            self._release_stale(everything=True)
        return self._recorder.take_counts()

    def wake(self) -> None:
        """Tell a run that is under way that there may be new rows."""
        self._maybe_due.set()
        self._stirred.set()

    def seconds_until_needed(self) -> float:
        """Until a run would find something to do, as far as is known now."""
        due = self._claims.seconds_until_due(self._ledger.own_claims())
        # A row that is due and wasn't claimed is locked, and looking again at once would spin.
        return max(due or _POLL, min(relay.paused_for() for relay in self._relays))

    def stop(self) -> None:
        """Start no further send."""
        self._line.close()
        self._stirred.set()

    def close(self, grace: float) -> None:
        """After the last run: wait for the sends in flight, and hang up."""
        self.stop()
        self._release_stale(everything=True)
        if unfinished := self._ledger.close(grace):
            log.warning("shutdown_incomplete", ids=unfinished[:100])
            return
        for sender in self._senders:
            sender.join(1)

    def _step(self) -> bool:
        """False when the run is over."""
        self._stirred.clear()
        settled = self._ledger.is_settled()
        self._release_stale()
        self._store_outages()
        if time.monotonic() >= self._poll_at:
            self._poll_at = time.monotonic() + _POLL
            self._maybe_due.set()
            self._recorder.take_over(self._claims.abandoned(self._ledger.own_claims()))
            metrics.last_success.labels("processor").set_to_current_time()
        pulse.beat()

        if not (room := self._line.room()):
            return not settled or self._is_only_held_back()
        if settled or self._maybe_due.is_set():
            return self._claim(room) or not settled
        return True

    def _claim(self, room: int) -> bool:
        self._maybe_due.clear()
        relay = self._line.preferred_relay()
        if relay and relay.may_be_down_for_its_rows():
            rows = self._claims.claim_probe(newest=next(self._alternately))
        else:
            rows = self._claims.claim(room)
        if len(rows) == room:
            self._maybe_due.set()
        if rows:
            self._ledger.hold(rows)
            self._line.add(rows)
        return bool(rows)

    def _is_only_held_back(self) -> bool:
        """Rows are due, and a relay will take them when its rate limit allows."""
        usable = any(not relay.paused_for() for relay in self._relays)
        return usable and not self._claims.seconds_until_due(self._ledger.own_claims())

    def _on_room(self) -> None:
        if self._maybe_due.is_set():
            self._stirred.set()

    def _release_stale(self, *, everything: bool = False) -> None:
        for claimed in self._line.remove_stale(everything=everything):
            self._recorder.release(claimed)

    def _store_outages(self) -> None:
        for relay in self._relays:
            if relay.has_news:
                relay.has_news = False
                note_outage(self._database, relay.name, relay.outage)
