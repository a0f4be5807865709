"""Passes each claim's outcome to the writer, and then tells the log and the metrics."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from notifyd.config.settings import RetrySettings
from notifyd.delivery.writer import Write, Writer
from notifyd.model.claimed import Claimed
from notifyd.model.rows import Row, Status
from notifyd.policy import transitions
from notifyd.policy.outcomes import Abandon, Defer, Outcome, TransactionResult, Withdraw
from notifyd.runtime import events, metrics
from notifyd.store import suppressions
from notifyd.store.database import Database, DatabaseDown, DatabaseError, Locked

Happened = dict[str, dict[str, Any]]


class Recorder:
    def __init__(
        self, database: Database, writer: Writer, retry: RetrySettings, on_requeued: Callable[[], None]
    ) -> None:
        self._database = database
        self._writer = writer
        self._retry = retry
        self._on_requeued = on_requeued
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._bad_addresses: dict[str, str] = {}

    def record(self, claimed: Claimed, outcome: Outcome) -> None:
        at, must_be_written = claimed.database_time(time.monotonic()), claimed.row.hand_over is not None
        happened: Happened = {}
        match outcome:
            case TransactionResult():
                happened, must_be_written = _count(claimed, outcome), True
            case Defer(reason, spends_try=True):
                happened = {"deferred": {"error": reason}}
            case Withdraw():
                must_be_written = must_be_written or not self._database.up_for()
            case Abandon():
                happened = doubt_about(claimed.row)

        def on_written(row: Row) -> None:
            if isinstance(outcome, TransactionResult) and "rejected" in happened:
                with self._lock:
                    self._bad_addresses |= {
                        who: each.reason for who, each in outcome.rulings.items() if each.is_bad_address
                    }
            self.written(row, happened, stays_held=isinstance(outcome, TransactionResult) and outcome.stays_held)

        self._writer.record(
            Write(
                claimed,
                lambda row: transitions.ended(row, claimed.claim, outcome, at, self._retry),
                on_written,
                must_be_written,
            )
        )

    def written(self, row: Row, happened: Happened, *, stays_held: bool = False) -> None:
        names = events.announce(row, happened)
        with self._lock:
            self._counts.update(names)
        if row.status is Status.INCOMPLETE and not stays_held:
            self._on_requeued()

    def take_counts(self) -> Counter[str]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def suppress_bad_addresses(self) -> None:
        """Not for the writer's thread, as an application may have locked an address. That one is left for later."""
        with self._lock:
            waiting = dict(self._bad_addresses)
        for address, reply in waiting.items():
            try:
                suppressions.add_bounce_unless_locked(self._database, address, detail=reply)
            except Locked:
                continue
            except DatabaseDown:
                return
            except DatabaseError:
                pass  # the role may have only the first release's GRANTs
            with self._lock:
                self._bad_addresses.pop(address, None)

    def has_addresses_to_suppress(self) -> bool:
        return bool(self._bad_addresses)


def doubt_about(row: Row) -> Happened:
    return {"uncertain": {**row.hand_over, "error": transitions.UNRECORDED}} if row.hand_over else {}


def _count(claimed: Claimed, this: TransactionResult) -> Happened:
    happened: Happened = {}
    for outcome, addresses in this.outcomes().items():
        words = {"reply" if outcome == "sent" else "error": this.rulings[addresses[0]].reason}
        happened[outcome] = {"relay": this.relay, "recipients": addresses, **words}
    if happened:
        metrics.tries.labels(outcome := next(iter(happened))).inc()
        metrics.route_tries.labels(claimed.route, outcome).inc()
    suppressed = this.transaction.suppressed
    if new := [each for each in suppressed if not _was_suppressed(claimed.row, each)]:
        happened["suppressed"] = {"recipients": new, "error": f"{new[0]} {suppressed[new[0]]}"}
    if "sent" in happened:
        metrics.latency.observe(this.transaction.at.timestamp() - claimed.created)
    return happened


def _was_suppressed(row: Row, address: str) -> bool:
    return address in row.recipient_status and row.recipient_status[address]["status"] == "suppressed"
