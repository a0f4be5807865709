"""Account limits, counted in the database so that they hold across daemons and restarts.

A send reserves its share first. When it is over, what the relay took is counted from that moment on. So however long
a send takes, no window at the relay holds more than the limit.
"""

import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

from notifyd.config.values import LONGEST_LIMIT, Limit
from notifyd.store.database import Database, by_index

# Usage is kept in this many steps to a window. That bounds the rows, and lengthens a wait by one step at most.
_STEPS = 200

_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtextextended('notifyd limits ' || %(relay)s, 0));"

# For each limit: how much is left, and if nothing is, when that changes.
_ROOM = """
    room AS (
        SELECT position, unit, amount - coalesce(max(used), 0) AS remaining,
            max(frees_at) FILTER (WHERE used >= amount) AS frees_at
        FROM unnest(%(amounts)s::int[], %(units)s::text[], %(spans)s::int[])
            WITH ORDINALITY AS limits (amount, unit, span, position)
        LEFT JOIN LATERAL (
            SELECT frees_at,
                sum(CASE unit WHEN 'messages' THEN messages ELSE recipients END) OVER (ORDER BY frees_at DESC) AS used
            FROM (
                SELECT ends_at AS frees_at, messages, recipients FROM notifyd.usage
                WHERE relay = %(relay)s AND usage.span = limits.span AND ends_at > now()
                UNION ALL
                SELECT LEAST(GREATEST(held_until, ends_at), now()) + make_interval(secs => span), 1, recipients
                FROM notifyd.reservations LEFT JOIN notifyd.leases USING (claim)
                WHERE relay = %(relay)s AND GREATEST(held_until, ends_at) + make_interval(secs => span) > now()
            ) AS counted
        ) AS running ON true
        GROUP BY position, unit, amount
    )
"""
_RESERVE = by_index(f"""{_ONE_AT_A_TIME}
    WITH {_ROOM},
    reserved AS (
        INSERT INTO notifyd.reservations (id, relay, claim, recipients, held_until)
        SELECT %(id)s, %(relay)s, %(claim)s, LEAST(%(recipients)s, min(remaining) FILTER (WHERE unit = 'recipients')),
            now() + make_interval(secs => %(lease)s)
        FROM room HAVING min(remaining) > 0
        RETURNING recipients
    )
    SELECT coalesce((SELECT recipients FROM reserved), 0) AS recipients,
        coalesce(extract(epoch FROM max(frees_at) - now())::float, 0) AS wait
    FROM room
""")
_SETTLE = by_index(f"""{_ONE_AT_A_TIME}
    DELETE FROM notifyd.reservations
    WHERE id = %(id)s OR held_until < now() - make_interval(secs => {LONGEST_LIMIT});
    DELETE FROM notifyd.usage WHERE relay = %(relay)s AND ends_at < now();
    INSERT INTO notifyd.usage (relay, span, ends_at, messages, recipients)
    SELECT DISTINCT %(relay)s, span, date_bin(step, now(), 'epoch') + step + make_interval(secs => span),
        1, %(recipients)s
    FROM unnest(%(spans)s::int[]) AS span, make_interval(secs => span / {_STEPS}.0) AS step
    WHERE %(recipients)s > 0
    ON CONFLICT (relay, span, ends_at) DO UPDATE
    SET messages = usage.messages + 1, recipients = usage.recipients + excluded.recipients
""")
_REACHED = f"""
    WITH {_ROOM}
    SELECT position, to_json(frees_at) AS until FROM room WHERE remaining <= 0 ORDER BY frees_at DESC LIMIT 1
"""


class Reservation(NamedTuple):
    id: uuid.UUID
    recipients: int
    """May be fewer than were asked for. With none, nothing was reserved."""
    wait: float


class Account:
    """One relay's limits."""

    def __init__(self, database: Database, relay: str, limits: Collection[Limit]) -> None:
        self._database = database
        self._limits = list(limits)
        amounts, units, spans = map(list, zip(*limits, strict=True))
        self._values: dict[str, Any] = {"relay": relay, "amounts": amounts, "units": units, "spans": spans}

    def reserve(self, claim: str, recipients: int, *, lease: float) -> Reservation:
        new_id = uuid.uuid4()
        values = self._values | {"id": new_id, "claim": claim, "recipients": recipients, "lease": lease}
        [found] = self._database.execute(_RESERVE, values)
        return Reservation(new_id, found["recipients"], found["wait"])

    def settle(self, reservation: Reservation, recipients: int) -> None:
        """`recipients` is how many the relay took the mail for, or may have."""
        self._database.execute(_SETTLE, self._values | {"id": reservation.id, "recipients": recipients})

    def limit_reached(self) -> tuple[Limit, str] | None:
        """The limit that holds mail back longest, and until when."""
        found = self._database.execute(_REACHED, self._values)
        return (self._limits[found[0]["position"] - 1], found[0]["until"]) if found else None
