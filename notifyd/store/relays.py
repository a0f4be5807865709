"""What the database knows about relays."""

from notifyd.store.database import Database

_TOOK_MAIL = """
    SELECT EXISTS (
        SELECT FROM notifyd.audit
        WHERE finished_at > %(since)s::timestamptz AND handed_over_at > %(since)s::timestamptz
            AND attempts @> jsonb_build_array(jsonb_build_object('relay', %(relay)s::text, 'outcome', 'sent'))
        UNION ALL
        SELECT FROM notifyd.queue
        WHERE status <> 'incomplete' AND claim IS NULL AND handed_over_at > %(since)s::timestamptz
            AND attempts @> jsonb_build_array(jsonb_build_object('relay', %(relay)s::text, 'outcome', 'sent'))
    )
"""
_NOTE_OUTAGE = """
    INSERT INTO notifyd.outages (relay, reason) VALUES (%(relay)s, %(reason)s)
    ON CONFLICT (relay) DO UPDATE SET reason = excluded.reason, seen_at = now()
"""
_END_OUTAGE = "DELETE FROM notifyd.outages WHERE relay = %(relay)s"


def took_mail_since(database: Database, relay: str, since: str) -> bool:
    return bool(database.value(_TOOK_MAIL, {"relay": relay, "since": since}))


def note_outage(database: Database, relay: str, reason: str | None) -> None:
    """With no reason, the outage is over."""
    database.execute(_NOTE_OUTAGE if reason else _END_OUTAGE, {"relay": relay, "reason": reason})
