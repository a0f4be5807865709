"""The ways in which a claim ends. Each is a transition for the ledger to write, and then to announce."""

import threading
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import Any

from notifyd import events, metrics
from notifyd.config.settings import RetrySettings
from notifyd.processor import transitions
from notifyd.processor.ledger import Ledger, Record, Transition
from notifyd.processor.transitions import Try
from notifyd.rows import Row, Status
from notifyd.smtp.faults import Fate, Verdict
from notifyd.store import relays, states
from notifyd.store.claims import Claimed
from notifyd.store.database import Database, DatabaseError

_WAIT_AFTER_WITHDRAWAL = 1
# How often a fault must have come before, for a row to be blamed. Sessions also break off by chance.
_EARLIER_FAULTS_NEEDED = {Fate.UNCLEAR: 1, Fate.DROPPED: 2}

Happened = dict[str, dict[str, Any]]


class Recorder:
    def __init__(
        self, database: Database, ledger: Ledger, retry: RetrySettings, on_requeued: Callable[[], None]
    ) -> None:
        self._database = database
        self._ledger = ledger
        self._retry = retry
        self._on_requeued = on_requeued
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def tried(self, claimed: Claimed, this: Try) -> None:
        outcomes = this.outcomes()
        happened: Happened = {}
        for outcome, addresses in outcomes.items():
            words = {"reply" if outcome == "sent" else "error": this.verdicts[addresses[0]].reason}
            happened[outcome] = {"relay": this.relay, "recipients": addresses, **words}
        if outcomes:
            metrics.tries.labels(next(iter(outcomes))).inc()
        if "sent" in outcomes:
            metrics.latency.observe(this.at.timestamp() - claimed.created)
        self._record(claimed, lambda row: transitions.tried(row, this, self._retry), happened, vital=True)

    def release(self, claimed: Claimed, *, error: str | None = None) -> None:
        self._record(claimed, lambda row: transitions.released(row, claimed.claim, error=error))

    def withdraw(self, claimed: Claimed) -> None:
        """The hand-over wasn't confirmed, so no dot went. Its mark may be there all the same, and must go."""
        wait = _WAIT_AFTER_WITHDRAWAL
        self._record(
            claimed,
            lambda row: transitions.released(row, claimed.claim, wait=wait),
            vital=not self._database.up_for(),
        )

    def refuse(self, claimed: Claimed, status: Status, reason: str) -> None:
        self._record(claimed, lambda row: transitions.refused(row, claimed.claim, status, reason))

    def fail(self, claimed: Claimed, reason: str) -> None:
        happened = {"deferred": {"error": reason}}
        self._record(claimed, lambda row: transitions.failed(row, claimed.claim, reason, self._retry), happened)

    def abandon(self, claimed: Claimed) -> None:
        """Account for the row as if this daemon had died with it."""
        now = claimed.now()
        self._record(
            claimed,
            lambda row: transitions.abandoned(row, claimed.claim, now, self._retry),
            _doubt(claimed.row),
        )

    def take_over(self, abandoned: list[tuple[Row, datetime]]) -> None:
        """Account for other daemons' rows. One that can't be written now will be found again."""
        changes = [(row, transitions.abandoned(row, str(row.claim), at, self._retry)) for row, at in abandoned]
        wanted = [(row, change) for row, change in changes if change]
        versions = states.write(self._database, [change for _, change in wanted])
        for (row, change), version in zip(wanted, versions, strict=True):
            if version:
                self._written(change.row, _doubt(row))

    def blamed(self, row: Row, relay: str, verdicts: dict[str, Verdict]) -> frozenset[str]:
        """The recipients whose doubtful fault has repeated although the relay took other mail in between."""
        since = {
            address: before["since"]
            for address, (fate, _) in verdicts.items()
            if (before := row.recipient_status.get(address))
            and before.get("fault") == fate
            and before["repeats"] + 1 >= _EARLIER_FAULTS_NEEDED.get(fate, float("inf"))
        }
        try:
            proven = {time for time in set(since.values()) if relays.took_mail_since(self._database, relay, time)}
        except DatabaseError:
            proven = set()
        return frozenset(address for address, time in since.items() if time in proven)

    def take_counts(self) -> Counter[str]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def _record(
        self,
        claimed: Claimed,
        transition: Transition,
        happened: Happened | None = None,
        *,
        vital: bool = False,
    ) -> None:
        vital = vital or claimed.row.hand_over is not None
        self._ledger.record(Record(claimed, transition, lambda row: self._written(row, happened or {}), vital))

    def _written(self, row: Row, happened: Happened) -> None:
        names = events.announce(row, happened)
        with self._lock:
            self._counts.update(names)
        if row.status is Status.INCOMPLETE:
            self._on_requeued()


def _doubt(row: Row) -> Happened:
    return {"uncertain": {**row.hand_over, "error": transitions.UNRECORDED}} if row.hand_over else {}
