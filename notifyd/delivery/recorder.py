"""Has each claim's outcome written, and then tells the log and the metrics."""

import contextlib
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
from notifyd.policy.outcomes import Abandon, Defer, Outcome, Try, Withdraw
from notifyd.policy.replies import Fate, Stage
from notifyd.runtime import events, metrics
from notifyd.store import suppressions
from notifyd.store.database import Database, DatabaseError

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

    def record(self, claimed: Claimed, outcome: Outcome) -> None:
        at, vital = claimed.database_time(time.monotonic()), claimed.row.hand_over is not None
        happened: Happened = {}
        match outcome:
            case Try():
                happened, vital = _count(claimed, outcome), True
            case Defer(reason, spends_try=True):
                happened = {"deferred": {"error": reason}}
            case Withdraw():
                vital = vital or not self._database.up_for()
            case Abandon():
                happened = doubt_about(claimed.row)

        def on_written(row: Row) -> None:
            if isinstance(outcome, Try) and "rejected" in happened:
                self._suppress_bad_addresses(outcome)
            self.written(row, happened)

        self._writer.record(
            Write(
                claimed,
                lambda row: transitions.ended(row, claimed.claim, outcome, at, self._retry),
                on_written,
                vital,
            )
        )

    def written(self, row: Row, happened: Happened) -> None:
        names = events.announce(row, happened)
        with self._lock:
            self._counts.update(names)
        if row.status is Status.INCOMPLETE:
            self._on_requeued()

    def take_counts(self) -> Counter[str]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def _suppress_bad_addresses(self, this: Try) -> None:
        """If this fails, the address is only tried once more."""
        from notifyd.policy.bad_addresses import is_bad_address  # slow to import

        for address, (fate, reason, stage, *_) in this.verdicts.items():
            if fate is Fate.FINAL and stage is Stage.RCPT and is_bad_address(None, f"RCPT: {reason}"):
                with contextlib.suppress(DatabaseError):
                    suppressions.add(self._database, address, reason="bounce", detail=reason)


def doubt_about(row: Row) -> Happened:
    return {"uncertain": {**row.hand_over, "error": transitions.UNRECORDED}} if row.hand_over else {}


def _count(claimed: Claimed, this: Try) -> Happened:
    happened: Happened = {}
    for outcome, addresses in this.outcomes().items():
        words = {"reply" if outcome == "sent" else "error": this.verdicts[addresses[0]].reason}
        happened[outcome] = {"relay": this.relay, "recipients": addresses, **words}
    if happened:
        metrics.tries.labels(next(iter(happened))).inc()
        metrics.route_tries.labels(claimed.route, next(iter(happened))).inc()
    if new := this.suppressed and [each for each in this.suppressed if not _was_suppressed(claimed.row, each)]:
        happened["suppressed"] = {"recipients": new, "error": f"{new[0]} {this.suppressed[new[0]]}"}
    if "sent" in happened:
        metrics.latency.observe(this.at.timestamp() - claimed.created)
    return happened


def _was_suppressed(row: Row, address: str) -> bool:
    return address in row.recipient_status and row.recipient_status[address]["status"] == "suppressed"
