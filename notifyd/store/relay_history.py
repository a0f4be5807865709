"""What the database knows about relays."""

from notifyd.store.database import BY_INDEX, Database
from notifyd.store.fragments import ROUTE

Accepted = list[tuple[list[str], float]]

_ACCEPTED_BY_RELAY = f"""
    status IN ('done', 'partial') AND handed_over_at IS NOT NULL
    AND CASE WHEN %(relay)s::text IS NULL THEN {ROUTE} = %(route)s
        ELSE attempts @> jsonb_build_array(jsonb_build_object('relay', %(relay)s::text, 'outcome', 'sent')) END
"""
_ACCEPTED = f"""{BY_INDEX}
    SELECT extract(epoch FROM handed_over_at)::float AS at,
        ARRAY(SELECT key FROM jsonb_each(recipient_status)
            WHERE value ->> 'status' = 'sent' AND strpos(key, '@') > 0 LIMIT 50) AS addresses
    FROM (
        (SELECT handed_over_at, recipient_status FROM notifyd.queue
         WHERE status <> 'incomplete' AND claim IS NULL AND {_ACCEPTED_BY_RELAY} ORDER BY id DESC LIMIT 1000)
        UNION ALL
        (SELECT handed_over_at, recipient_status FROM notifyd.audit
         WHERE finished_at > coalesce(now() - make_interval(secs => %(within)s), '-infinity') AND {_ACCEPTED_BY_RELAY}
         ORDER BY finished_at DESC LIMIT 1000)
    ) AS accepted
    ORDER BY at
"""
_REJECTED = f"""
    SELECT count(*) FROM (
        SELECT FROM notifyd.messages
        WHERE {ROUTE} = %(route)s AND attempts @? '$[*] ? (@.outcome == "rejected" && @.reply starts with "5")'
        LIMIT %(at_most)s
    ) AS rejected
"""
_NOTE_OUTAGE = """
    INSERT INTO notifyd.outages (relay, route, reason, refuses_mail)
    VALUES (%(relay)s, %(route)s, %(reason)s, %(refuses_mail)s)
    ON CONFLICT (relay) DO UPDATE
    SET route = excluded.route, reason = excluded.reason, refuses_mail = excluded.refuses_mail, seen_at = now()
"""
_END_OUTAGE = "DELETE FROM notifyd.outages WHERE relay = %(relay)s"


def lately_accepted(database: Database, relay: str, route: str, *, within: float | None) -> Accepted:
    """Who the relay last took mail for, and when, oldest first. `within` bounds the search of the audit table.

    A relay that is new, or has a new name, gets the addresses that its route's others took, as of long ago.
    """
    values = {"relay": relay, "route": route, "within": within}
    if found := database.execute(_ACCEPTED, values, slow=True):
        return [(each["addresses"], each["at"]) for each in found]
    return [(each["addresses"], 0) for each in database.execute(_ACCEPTED, values | {"relay": None}, slow=True)]


def count_rejected(database: Database, route: str, *, at_most: int) -> int:
    """Rows that were rejected on a relay's word."""
    return int(database.value(_REJECTED, {"route": route, "at_most": at_most}, slow=True))


def note_outage(database: Database, relay: str, route: str, reason: str | None, refuses_mail: bool) -> None:
    """With no reason, the outage is over."""
    values = {"relay": relay, "route": route, "reason": reason, "refuses_mail": refuses_mail}
    database.execute(_NOTE_OUTAGE if reason else _END_OUTAGE, values)
