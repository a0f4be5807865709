"""Telling the log and the metrics what has become of a row, once the database has it."""

from typing import Any

from notifyd.model.rows import Row, Status
from notifyd.runtime import metrics
from notifyd.runtime.log import log

_EVENTS = {
    "sent": "info",
    "deferred": "info",
    "duplicate": "info",
    "cancelled": "info",
    "suppressed": "info",
    "rejected": "warning",
    "expired": "warning",
    "uncertain": "warning",
}

# A counter that appears only with its first event hides that event from increase().
for _status in list(Status)[1:]:
    metrics.outcomes.labels(_status)
for _outcome in metrics.TRY_OUTCOMES:
    metrics.tries.labels(_outcome)


def announce(row: Row, happened: dict[str, dict[str, Any]]) -> list[str]:
    """Log `message_<name>` for each thing that happened, and for the row's end. Returns the names."""
    if row.status is not Status.INCOMPLETE:
        metrics.outcomes.labels(row.status).inc()
        ending = Status.EXPIRED if row.status is Status.PARTIAL and row.owed() else row.status
        if ending in _EVENTS:
            happened = {str(ending): {"error": row.last_error}} | happened
    for name, fields in happened.items():
        write = getattr(log, _EVENTS[name])
        write(f"message_{name}", id=row.id, status=str(row.status), message_id=row.message_id, **fields)
    return list(happened)
