"""The statements behind `notifyd retry`."""

from notifyd.store.database import Database
from notifyd.store.fragments import MAY_HAVE_GONE

_MAKE_DUE = """
    UPDATE notifyd.queue SET send_after = LEAST(send_after, now()), next_try_at = LEAST(next_try_at, now())
    WHERE id = (
        SELECT id FROM notifyd.queue WHERE id = %(id)s AND status = 'incomplete' AND claim IS NULL
        FOR NO KEY UPDATE SKIP LOCKED
    )
    RETURNING id
"""

_OBSTACLES = f"""
    SELECT purged_at IS NOT NULL AS purged,
        (SELECT min(id + 0) FROM notifyd.messages WHERE retry_of = old.id) AS retried_as,
        (SELECT min(id + 0) FROM notifyd.messages
         WHERE idempotency_key = old.idempotency_key AND id > old.id AND (archived_at IS NULL OR {MAY_HAVE_GONE})
        ) AS key_used_by
    FROM notifyd.messages AS old WHERE id = %(id)s
"""

_COPIED = """
    recipient, cc, bcc, reply_to, sender, subject, body_text, body_html, headers, attachments, raw,
    priority, idempotency_key, resend_if_uncertain, metadata
"""
# Of two copies made at once, the unique index on retry_of lets one through.
_COPY = f"""
    INSERT INTO notifyd.queue ({_COPIED}, expires_at, retry_of, recipient_status)
    SELECT {_COPIED}, CASE WHEN expires_at > now() THEN expires_at END, id, (
        SELECT coalesce(jsonb_object_agg(key, jsonb_build_object('status', 'skipped')), '{{}}')
        FROM jsonb_each(recipient_status) WHERE value ->> 'status' IN ('sent', 'skipped')
    )
    FROM notifyd.audit
    WHERE id = %(id)s AND purged_at IS NULL AND NOT EXISTS (SELECT FROM notifyd.messages WHERE retry_of = %(id)s)
    ON CONFLICT DO NOTHING
    RETURNING id
"""


def make_due(database: Database, row_id: int) -> bool:
    return database.value(_MAKE_DUE, {"id": row_id}) is not None


def obstacle_to_copying(database: Database, row_id: int) -> str | None:
    for found in database.execute(_OBSTACLES, {"id": row_id}):
        if found["retried_as"]:
            return f"already retried as row {found['retried_as']}"
        if found["purged"]:
            return "its body was purged (janitor.body_retention), so there is nothing to send"
        if found["key_used_by"]:
            return f"its idempotency_key has since been used by row {found['key_used_by']}"
    return None


def copy(database: Database, row_id: int) -> int | None:
    """Queue an archived row again for those who didn't get it, and return the new row's id."""
    new_id: int | None = database.value(_COPY, {"id": row_id}, slow=True)
    return new_id
