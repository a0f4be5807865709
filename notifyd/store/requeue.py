"""The statements behind `notifyd retry`. Each works on a set of rows."""

from notifyd import columns
from notifyd.store.database import BY_INDEX, Database
from notifyd.store.fragments import MAY_HAVE_GONE

# A row that is due already keeps its place.
_MAKE_DUE = """
    UPDATE notifyd.queue SET
        send_after = LEAST(send_after, now()),
        next_try_at = CASE WHEN next_try_at > now() THEN now() ELSE next_try_at END
    WHERE id = ANY(ARRAY(
        SELECT id FROM notifyd.queue WHERE id = ANY(%(ids)s::bigint[]) AND status = 'incomplete' AND claim IS NULL
        FOR NO KEY UPDATE SKIP LOCKED
    ))
    RETURNING id
"""

_OBSTACLES = f"""{BY_INDEX}
    SELECT * FROM (
        SELECT id, purged_at IS NOT NULL AS purged,
            (SELECT min(id + 0) FROM notifyd.messages WHERE retry_of = old.id) AS retried_as,
            CASE WHEN idempotency_key IS NOT NULL THEN (
                SELECT min(id + 0) FROM notifyd.messages
                WHERE idempotency_key = old.idempotency_key AND id > old.id AND (archived_at IS NULL OR {MAY_HAVE_GONE})
            ) END AS key_used_by
        FROM notifyd.messages AS old WHERE id = ANY(%(ids)s::bigint[]) OFFSET 0
    ) AS found WHERE purged OR retried_as IS NOT NULL OR key_used_by IS NOT NULL
"""

# Of two copies made at once, the unique index on retry_of lets one through.
_COPY = f"""{BY_INDEX}
    INSERT INTO notifyd.queue ({", ".join(columns.COPIED)}, expires_at, retry_of, recipient_status)
    SELECT {", ".join(columns.COPIED)}, CASE WHEN expires_at > now() THEN expires_at END, id, (
        SELECT coalesce(jsonb_object_agg(key, jsonb_build_object('status', 'skipped')), '{{}}')
        FROM jsonb_each(recipient_status) WHERE value ->> 'status' IN ('sent', 'skipped')
    )
    FROM notifyd.audit AS old
    WHERE id = ANY(%(ids)s::bigint[]) AND purged_at IS NULL
        AND NOT EXISTS (SELECT FROM notifyd.messages WHERE retry_of = old.id OFFSET 0)
    ORDER BY id
    ON CONFLICT DO NOTHING
    RETURNING retry_of, id
"""


def make_due(database: Database, ids: list[int]) -> set[int]:
    """Returns those that are due now."""
    return {row["id"] for row in database.execute(_MAKE_DUE, {"ids": ids}, slow=True)} if ids else set()


def obstacles_to_copying(database: Database, ids: list[int]) -> dict[int, str]:
    obstacles = {}
    for found in database.execute(_OBSTACLES, {"ids": ids}, slow=True) if ids else []:
        if found["retried_as"]:
            obstacles[found["id"]] = f"already retried as row {found['retried_as']}"
        elif found["purged"]:
            obstacles[found["id"]] = "its body was purged (janitor.body_retention), so there is nothing to send"
        else:
            obstacles[found["id"]] = f"its idempotency_key has since been used by row {found['key_used_by']}"
    return obstacles


def copy(database: Database, ids: list[int]) -> dict[int, int]:
    """Queue archived rows again for those who didn't get them. Returns each one's new id."""
    return {row["retry_of"]: row["id"] for row in database.execute(_COPY, {"ids": ids}, slow=True)} if ids else {}
