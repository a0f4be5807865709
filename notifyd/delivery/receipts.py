"""Settling doubt with the receipts that `record_feedback`, in schema.sql, has stored."""

from collections import defaultdict
from datetime import datetime

from notifyd.model.rows import Change, Row, Status
from notifyd.policy import transitions
from notifyd.runtime import metrics
from notifyd.runtime.log import log
from notifyd.store import states
from notifyd.store.database import Database, Found, NotPermitted
from notifyd.store.refusals import SetAside

_AT_ONCE = 1000
_SET_ASIDE_FOR = 60

_WAITING = f"""
    SELECT id, row_id, address, now() AS now FROM notifyd.receipts
    WHERE row_id <> ALL(%(set_aside)s::bigint[]) LIMIT {_AT_ONCE}
"""
_FORGET = """
    DELETE FROM notifyd.receipts
    WHERE id = ANY(ARRAY(SELECT id FROM notifyd.receipts WHERE id = ANY(%(ids)s::uuid[]) FOR UPDATE SKIP LOCKED))
"""


class Receipts:
    """Belongs to the processor's thread."""

    def __init__(self, database: Database, *, max_age: float) -> None:
        self.are_waiting = False
        """Some could not be used yet, as their rows were locked or being sent."""
        self._database = database
        self._max_age = max_age
        self._set_aside = SetAside(database, "recorded", seconds=_SET_ASIDE_FOR)
        self._is_permitted = True

    def settle(self) -> None:
        try:
            while self._is_permitted and self._use_some() == _AT_ONCE:
                pass
        except NotPermitted:  # the role has an earlier release's GRANTs, and `check` says so
            self._is_permitted = False

    def _use_some(self) -> int:
        by_row: dict[int, list[Found]] = defaultdict(list)
        for receipt in self._database.execute(_WAITING, {"set_aside": self._set_aside.ids()}):
            by_row[receipt["row_id"]].append(receipt)
        rows = states.read(self._database, list(by_row), max_age=self._max_age) if by_row else {}
        done = [row_id for row_id in by_row if row_id not in rows or self._use(rows[row_id], by_row[row_id])]
        self.are_waiting = len(done) < len(by_row)
        if used := [receipt["id"] for row_id in done for receipt in by_row[row_id]]:
            self._database.execute(_FORGET, {"ids": used})
        return len(used)

    def _use(self, row: Row, receipts: list[Found]) -> bool:
        """False if that must wait."""
        if row.hand_over:  # what a receipt proves depends on how that send ends
            return False
        if not (change := _settled(row, [each["address"] for each in receipts], receipts[0]["now"])):
            return True
        [version] = states.write_each(
            self._database,
            [change],
            on_refusal=lambda row, error: self._set_aside.refused(row.id, error),
            lock_timeout=states.BRIEF_LOCK_TIMEOUT,
        )
        if version:
            _announce(row, change.row)
        return bool(version)


def _settled(row: Row, addresses: list[str | None], at: datetime) -> Change | None:
    change = None
    for address in addresses:
        change = transitions.settled(change.row if change else row, address, at) or change
    return change


def _announce(before: Row, row: Row) -> None:
    recipients = [address for address, each in row.recipient_status.items() if each != before.recipient_status[address]]
    log.info("doubt_settled", id=row.id, status=row.status.value, message_id=row.message_id, recipients=recipients)
    metrics.doubts_settled.inc()
    if row.status not in (before.status, Status.INCOMPLETE):
        metrics.outcomes.labels(row.status).inc()
