"""What the database knows about relays."""

from sqlalchemy import text

from notifyd.store.database import Database

_TOOK_MAIL = text("""
    SELECT EXISTS (
        SELECT FROM notifyd.audit
        WHERE finished_at > CAST(:since AS timestamptz) AND handed_over_at > CAST(:since AS timestamptz)
            AND attempts @> jsonb_build_array(jsonb_build_object('relay', CAST(:relay AS text), 'outcome', 'sent'))
        UNION ALL
        SELECT FROM notifyd.queue
        WHERE status <> 'incomplete' AND claim IS NULL AND handed_over_at > CAST(:since AS timestamptz)
            AND attempts @> jsonb_build_array(jsonb_build_object('relay', CAST(:relay AS text), 'outcome', 'sent'))
    )
""")
_NOTE_OUTAGE = text("""
    INSERT INTO notifyd.outages (relay, reason) VALUES (:relay, :reason)
    ON CONFLICT (relay) DO UPDATE SET reason = excluded.reason, seen_at = now()
""")
_END_OUTAGE = text("DELETE FROM notifyd.outages WHERE relay = :relay")


def took_mail_since(database: Database, relay: str, since: str) -> bool:
    return bool(database.value(_TOOK_MAIL, {"relay": relay, "since": since}))


def note_outage(database: Database, relay: str, reason: str | None) -> None:
    """With no reason, the outage is over."""
    database.execute(_NOTE_OUTAGE if reason else _END_OUTAGE, {"relay": relay, "reason": reason})
