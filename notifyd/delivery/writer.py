"""One thread that commits every sender's hand-overs and records, many to a commit, and renews the leases."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from notifyd.config.settings import Settings
from notifyd.model.claimed import Claimed
from notifyd.model.rows import Change, Row
from notifyd.policy.outcomes import Withdraw
from notifyd.runtime import pulse
from notifyd.runtime.log import log
from notifyd.store import leases, refusals, states
from notifyd.store.database import Database, DatabaseDown, DatabaseError, Locked

_RETRY_DELAY = 0.2
_WAIT_FOR_A_HAND_OVER = 0.003
_IMPATIENT_FOR = 60

Transition = Callable[[Row], Change | None]
_HandOvers = list[tuple[Change, SimpleQueue[str | None]]]


@dataclass(slots=True, eq=False)
class Write:
    """The end of a claim."""

    claimed: Claimed
    transition: Transition
    on_written: Callable[[Row], None]
    must_be_written: bool
    """Shutdown waits for it, because losing it may cause a duplicate."""
    retry_at: float = 0
    """Set once the row has been found locked."""
    maybe_written: bool = False
    done: bool = False


class Writer:
    def __init__(self, database: Database, settings: Settings, on_settled: Callable[[], None]) -> None:
        self._database = database
        self._max_age = settings.retry.max_age
        self._lease = settings.processor.lease
        self._heartbeat = self._lease / 4
        self._on_settled = on_settled
        self._changed = threading.Condition()
        self._claimed: set[Claimed] = set()
        self._hand_overs: _HandOvers = []
        self._records: list[Write] = []
        self._renew_at = math.inf
        self._last_error = ""
        self._refusals: dict[int, str] = {}
        self._blocked_at = -math.inf
        """When a write last waited in vain for an application's lock. For a while, no write waits again."""
        self._closed = False

    def keep_leases_of(self, rows: list[Claimed]) -> None:
        """Until each has been recorded."""
        if not rows:
            return
        with self._changed:
            self._claimed.update(rows)
            self._renew_at = min(self._renew_at, time.monotonic() + self._heartbeat)
            self._changed.notify_all()

    def hand_over(self, claimed: Claimed, change: Change) -> Withdraw | None:
        """Returns None once the hand-over is committed. That fails if anybody has changed the row since the claim."""
        committed: SimpleQueue[str | None] = SimpleQueue()
        with self._changed:
            self._hand_overs.append((change, committed))
            self._changed.notify_all()
        if not (version := committed.get()):
            return Withdraw(self._refusals.get(claimed.row.id))
        claimed.row = change.row._replace(version=version)
        return None

    def record(self, record: Write) -> None:
        """Returns at once. The write is repeated until it succeeds.

        It is committed no later than the caller's next hand-over, so a crash leaves one mail per connection in doubt.
        """
        with self._changed:
            self._records.append(record)
            self._changed.notify_all()

    def own_claims(self) -> set[str]:
        with self._changed:
            return {claimed.claim for claimed in self._claimed}

    def claimed_rows(self) -> list[Claimed]:
        with self._changed:
            return list(self._claimed)

    def is_settled(self) -> bool:
        """Nothing is in flight, and nothing is left to record but on rows that the application has locked."""
        with self._changed:
            return self._claimed <= {record.claimed for record in self._records if record.retry_at}

    def close(self, timeout: float) -> list[int]:
        """Wait for the sends in flight and their records. Returns the ids of those that didn't make it."""

        def unfinished() -> set[Claimed]:
            down = not self._database.up_for()
            return self._claimed - {
                each.claimed for each in self._records if (down or each.retry_at) and not each.must_be_written
            }

        with self._changed:
            self._changed.wait_for(lambda: not unfinished(), min(timeout, threading.TIMEOUT_MAX))
            self._closed = True
            self._changed.notify_all()
            return sorted(claimed.row.id for claimed in unfinished())

    def run(self) -> None:
        """The thread's work, until `close`."""
        while work := self._wait_for_work():
            try:
                with pulse.working():
                    self._commit(*work)
                    self._renew_leases()
            except Exception as error:
                self._log_failure(error)
                time.sleep(min(_RETRY_DELAY, self._heartbeat))

    def _wait_for_work(self) -> tuple[_HandOvers, list[Write]] | None:
        with self._changed:
            while not self._closed:
                if self._records and not self._hand_overs:
                    # The sender's next hand-over is about to come. One commit for both is quicker than two.
                    self._changed.wait_for(lambda: self._hand_overs, _WAIT_FOR_A_HAND_OVER)
                now = time.monotonic()
                records = [record for record in self._records if record.retry_at <= now]
                if records or self._hand_overs or self._renew_at <= now:
                    hand_overs, self._hand_overs = self._hand_overs, []
                    return hand_overs, records
                wake_at = min([self._renew_at, *(record.retry_at for record in self._records)])
                self._changed.wait(None if wake_at == math.inf else wake_at - now)
            return None

    def _commit(self, hand_overs: _HandOvers, records: list[Write]) -> None:
        confirmed: list[str | None] = [None] * len(hand_overs)
        try:
            versions = self._write(records, [change for change, _ in hand_overs])
            self._write_again([record for record in records if not record.done])
            confirmed = versions
        finally:
            for (_, committed), version in zip(hand_overs, confirmed, strict=True):
                committed.put(version)
            self._finish([record for record in records if record.done])

    def _write(self, records: list[Write], marks: list[Change]) -> list[str | None]:
        """One commit for the records and the hand-overs' marks. Returns the marks' versions."""
        changes = {record: change for record in records if (change := self._decide(record))}
        is_impatient = time.monotonic() - self._blocked_at < _IMPATIENT_FOR
        try:
            versions = states.write_each(
                self._database,
                [*changes.values(), *marks],
                on_refusal=self._refused,
                lock_timeout=states.BRIEF_LOCK_TIMEOUT if is_impatient else states.LOCK_TIMEOUT,
            )
        except DatabaseDown:
            for record in changes:
                record.maybe_written = True
            raise
        for (record, change), version in zip(changes.items(), versions, strict=False):
            if version:
                record.claimed.row = change.row
                record.done = record.maybe_written = True
        return versions[len(changes) :]

    def _decide(self, record: Write) -> Change | None:
        change = None
        try:
            change = record.transition(record.claimed.row)
        except Exception as error:
            log.error("row_failed", id=record.claimed.row.id, exc_info=error)
        record.done = change is None
        return change

    def _write_again(self, missed: list[Write]) -> None:
        """These rows have changed, or are locked. Decide again from what they hold now."""
        if not missed:
            return
        rows = states.read(self._database, [record.claimed.row.id for record in missed], max_age=self._max_age)
        for record in missed:
            record.claimed.row = rows.get(record.claimed.row.id, record.claimed.row)
            record.done = record.claimed.row.id not in rows
        self._write([record for record in missed if not record.done], [])
        for record in missed:
            record.retry_at = time.monotonic() + _RETRY_DELAY

    def _finish(self, done: list[Write]) -> None:
        try:
            for record in done:
                self._refusals.pop(record.claimed.row.id, None)
                if record.maybe_written:
                    record.on_written(record.claimed.row)
        finally:
            with self._changed:
                self._records = [record for record in self._records if not record.done]
                self._claimed.difference_update(record.claimed for record in done)
                self._changed.notify_all()
        if self.is_settled():
            self._on_settled()

    def _renew_leases(self) -> None:
        if (now := time.monotonic()) < self._renew_at:
            return
        if claims := self.own_claims():
            leases.renew(self._database, claims, lease=self._lease)
        with self._changed:
            self._renew_at = now + self._heartbeat if self._claimed else math.inf

    def _log_failure(self, error: Exception) -> None:
        if not isinstance(error, DatabaseError):
            log.error("job_failed", job="processor", exc_info=error)
        elif not isinstance(error, DatabaseDown) and self._last_error != str(error):
            self._last_error = str(error)
            log.error("record_refused", error=self._last_error)

    def _refused(self, row: Row, error: DatabaseError) -> None:
        if isinstance(error, Locked):  # it is written later, like a row that is itself locked
            self._blocked_at = time.monotonic()
        elif self._refusals.get(row.id) != str(error):
            self._refusals[row.id] = str(error)
            log.error("record_refused", id=row.id, error=str(error))
            refusals.note(self._database, row.id, "recorded", str(error))
