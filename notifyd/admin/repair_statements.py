"""The statements behind `notifyd retry` and `notifyd cancel`. Each works on a set of rows."""

from notifyd.model import columns
from notifyd.store.database import Database, by_index
from notifyd.store.fragments import MAY_HAVE_GONE, MAY_HAVE_REACHED_SOMEBODY, UNLESS_LOCKED, WAITING
from notifyd.store.states import OVERDUE


def _unlocked_ids_where(condition: str) -> str:
    return f"""id = ANY(ARRAY(
        SELECT id FROM notifyd.queue WHERE id = ANY(%(ids)s::bigint[]) AND ({condition}) IS TRUE
        {UNLESS_LOCKED}
    ))"""


_CANCEL_UNSENT = f"""
    UPDATE notifyd.queue SET status = 'cancelled', finished_at = now()
    WHERE {_unlocked_ids_where(f"status = 'incomplete' AND hand_over IS NULL AND NOT {MAY_HAVE_REACHED_SOMEBODY}")}
    RETURNING id
"""
# A row that is due already keeps its place.
_MAKE_DUE = f"""
    UPDATE notifyd.queue SET
        send_after = LEAST(send_after, now()),
        next_try_at = CASE WHEN next_try_at > now() THEN now() ELSE next_try_at END
    WHERE {_unlocked_ids_where(f"{WAITING} AND {OVERDUE} IS NULL")}
    RETURNING id
"""

_DIGESTS = "SELECT id, merged_into FROM notifyd.messages WHERE id = ANY(%(ids)s::bigint[])"
_OBSTACLES = by_index(f"""
    SELECT * FROM (
        SELECT id, purged_at IS NOT NULL AS purged, %(keep_expiry)s AND expires_at <= now() AS has_expired,
            (SELECT min(id + 0) FROM notifyd.messages WHERE retry_of = old.id) AS retried_as,
            CASE WHEN idempotency_key IS NOT NULL THEN (
                SELECT min(id + 0) FROM notifyd.messages
                WHERE idempotency_key = old.idempotency_key AND id > old.id AND (archived_at IS NULL OR {MAY_HAVE_GONE})
            ) END AS key_used_by
        FROM notifyd.messages AS old WHERE id = ANY(%(ids)s::bigint[]) OFFSET 0
    ) AS found WHERE purged OR has_expired OR retried_as IS NOT NULL OR key_used_by IS NOT NULL
""")

# If two commands copy a row at the same time, the unique index on retry_of lets only one succeed.
_COPY = by_index(f"""
    INSERT INTO notifyd.queue ({", ".join(columns.COPIED)}, expires_at, retry_of, recipient_status)
    SELECT {", ".join(columns.COPIED)}, CASE WHEN expires_at > now() THEN expires_at END, id, (
        SELECT coalesce(jsonb_object_agg(key, jsonb_build_object('status', 'skipped')), '{{}}')
        FROM jsonb_each(recipient_status) WHERE value ->> 'status' IN ('sent', 'skipped')
    )
    FROM notifyd.audit AS old
    WHERE id = ANY(%(ids)s::bigint[]) AND purged_at IS NULL
        AND (%(keep_expiry)s AND expires_at <= now()) IS NOT TRUE
        AND NOT EXISTS (SELECT FROM notifyd.messages WHERE retry_of = old.id OFFSET 0)
    ORDER BY id
    ON CONFLICT DO NOTHING
    RETURNING retry_of, id
""")


def cancel_unsent(database: Database, ids: list[int]) -> set[int]:
    """Cancels the rows that have certainly reached nobody, and returns their ids."""
    return {row["id"] for row in database.execute(_CANCEL_UNSENT, {"ids": ids}, slow=True)}


def make_due(database: Database, ids: list[int], *, max_age: float) -> set[int]:
    """Makes the rows that wait for a try due now, and returns their ids."""
    return {row["id"] for row in database.execute(_MAKE_DUE, {"ids": ids, "max_age": max_age}, slow=True)}


def digests_of(database: Database, ids: list[int]) -> dict[int, int]:
    return {row["id"]: row["merged_into"] for row in database.execute(_DIGESTS, {"ids": ids}, slow=True)} if ids else {}


def obstacles_to_copying(database: Database, ids: list[int], *, keep_expiry: bool) -> dict[int, str]:
    obstacles = {}
    for found in database.execute(_OBSTACLES, {"ids": ids, "keep_expiry": keep_expiry}, slow=True) if ids else []:
        if found["retried_as"]:
            obstacles[found["id"]] = f"already retried as row {found['retried_as']}"
        elif found["has_expired"]:
            obstacles[found["id"]] = "its own expires_at has passed"
        elif found["purged"]:
            obstacles[found["id"]] = "its body was purged (janitor.body_retention), so there is nothing to send"
        else:
            obstacles[found["id"]] = f"its idempotency_key has since been used by row {found['key_used_by']}"
    return obstacles


def copy(database: Database, ids: list[int], *, keep_expiry: bool) -> dict[int, int]:
    """Queue archived rows again for the recipients who didn't get them. Maps each old id to the new one."""
    values = {"ids": ids, "keep_expiry": keep_expiry}
    return {row["retry_of"]: row["id"] for row in database.execute(_COPY, values, slow=True)} if ids else {}
