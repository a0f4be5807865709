"""The janitor's statements. Each does one bounded batch, and passes over rows that are locked."""

from notifyd import columns
from notifyd.rows import Row
from notifyd.store.database import BY_INDEX, Database
from notifyd.store.fragments import CONTENT_SIZE, FINISHED, MAY_HAVE_REACHED_SOMEBODY
from notifyd.store.schema import IS_CURRENT, REVISION
from notifyd.store.states import OVERDUE, STATE, to_row

BATCH_ROWS = 2000
BATCH_BYTES = 32_000_000

# An application may cancel a row that somebody has received, or may have. Its status must then say so.
_CANCELLED_TOO_LATE = f"(status = 'cancelled' AND {MAY_HAVE_REACHED_SOMEBODY})"

_UNCONCLUDED = f"""
    SELECT {STATE} FROM notifyd.queue
    WHERE id > %(after)s AND claim IS NULL
        AND (status = 'incomplete' AND (retries_left = 0 OR {OVERDUE} IS NOT NULL) OR {_CANCELLED_TOO_LATE})
    ORDER BY id LIMIT %(rows)s
"""

_KEPT = ", ".join(name for name in columns.ARCHIVED if name != "finished_at")
# The setting tells a trigger that this statement knows every column.
_MOVE = f"""{BY_INDEX} SET LOCAL notifyd.revision = '{REVISION}';
    WITH candidates AS (
        SELECT id, {CONTENT_SIZE} + coalesce(pg_column_size(metadata), 0) AS size FROM notifyd.queue
        WHERE {FINISHED} AND NOT {_CANCELLED_TOO_LATE} AND id > %(after)s AND {IS_CURRENT}
            AND (%(only)s::bigint[] IS NULL OR id = ANY(%(only)s::bigint[]))
        ORDER BY id LIMIT %(rows)s FOR UPDATE SKIP LOCKED
    ),
    moved AS (
        DELETE FROM notifyd.queue WHERE id = ANY(ARRAY(
            SELECT id FROM (SELECT id, sum(size) OVER (ORDER BY id) - size AS before FROM candidates) AS sized
            WHERE before < %(bytes)s
        ))
        RETURNING *
    ),
    archived AS (
        INSERT INTO notifyd.audit ({_KEPT}, finished_at) SELECT {_KEPT}, coalesce(finished_at, now()) FROM moved
        RETURNING id
    )
    SELECT count(*), max(id) FROM archived
"""


def _oldest(condition: str) -> str:
    return f"""id = ANY(ARRAY(
        SELECT id FROM notifyd.audit WHERE {IS_CURRENT}
            AND {condition} AND finished_at <= now() - make_interval(secs => %(age)s)
        ORDER BY finished_at LIMIT %(rows)s FOR UPDATE SKIP LOCKED
    ))"""


_PURGE = f"""
    WITH purged AS (
        UPDATE notifyd.audit SET {", ".join(f"{name} = NULL" for name in columns.PURGED)}, purged_at = now()
        WHERE {_oldest("purged_at IS NULL")} RETURNING id
    )
    SELECT count(*) FROM purged
"""
_DELETE = f"""
    WITH deleted AS (DELETE FROM notifyd.audit WHERE {_oldest("true")} RETURNING id) SELECT count(*) FROM deleted
"""
_FORGET_LEASES = """
    DELETE FROM notifyd.leases WHERE claim = ANY(ARRAY(
        SELECT claim FROM notifyd.leases WHERE ends_at < now() LIMIT %(rows)s FOR UPDATE SKIP LOCKED
    ))
    RETURNING claim
"""


def unconcluded(database: Database, *, after: int, max_age: float) -> list[Row]:
    """Rows past the id `after` that have come to an end, and whose status doesn't tell it yet."""
    values = {"after": after, "max_age": max_age, "rows": BATCH_ROWS}
    return [to_row(found) for found in database.execute(_UNCONCLUDED, values, slow=True)]


def move_finished(database: Database, *, after: int, only: list[int] | None = None) -> tuple[int, int]:
    """Move finished rows past the id `after` to the audit table. Returns their count and the last id."""
    values = {"after": after, "only": only, "rows": BATCH_ROWS, "bytes": BATCH_BYTES}
    [moved] = database.execute(_MOVE, values, slow=True)
    return moved["count"], moved["max"] or after


def purge_bodies(database: Database, *, older_than: float) -> int:
    return int(database.value(_PURGE, {"age": older_than, "rows": BATCH_ROWS}, slow=True))


def delete_records(database: Database, *, older_than: float) -> int:
    return int(database.value(_DELETE, {"age": older_than, "rows": BATCH_ROWS}, slow=True))


def forget_leases(database: Database) -> int:
    """A lease that has run out means the same as none."""
    return len(database.execute(_FORGET_LEASES, {"rows": BATCH_ROWS}, slow=True))
