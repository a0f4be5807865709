"""Claiming due rows, keeping the claims' leases, and finding claims that were abandoned."""

import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from notifyd.rows import Row
from notifyd.store.database import BY_INDEX, Database, DatabaseDown, DatabaseError, Found
from notifyd.store.fragments import CONTENT, CONTENT_SIZE, MAY_HAVE_GONE, WAITING
from notifyd.store.states import STATE, to_row

SMALL_CONTENT = 64_000

Columns = dict[str, Any]

# Hops from each priority in use to the next, so that rows which aren't due yet are never scanned.
_PRIORITIES = f"""
    RECURSIVE priorities (level) AS (
        (SELECT priority FROM notifyd.queue WHERE {WAITING} ORDER BY priority DESC LIMIT 1)
        UNION ALL
        SELECT priority FROM priorities, LATERAL (
            SELECT priority FROM notifyd.queue WHERE {WAITING} AND priority < level ORDER BY priority DESC LIMIT 1
        ) AS lower
    )
"""

_DUE = f"notifyd.queue WHERE {WAITING} AND priority = level AND due_at <= now()"
_FIRST_IN_LINE = f"""
    SELECT id FROM priorities, LATERAL (
        SELECT id FROM {_DUE} ORDER BY due_at, id LIMIT %(limit)s FOR NO KEY UPDATE SKIP LOCKED
    ) AS due LIMIT %(limit)s
"""
# Untried rows first. Bad rows tend to come together, so the newest is a good guess; but it can't be the only one.
_LEAST_SUSPECT = f"""
    SELECT id FROM notifyd.queue WHERE {WAITING} AND id = ANY(ARRAY(
        SELECT id FROM priorities, LATERAL (
            (SELECT id FROM {_DUE} ORDER BY due_at LIMIT 100)
            UNION ALL (SELECT id FROM {_DUE} ORDER BY due_at DESC, id DESC LIMIT 100)
        ) AS both_ends
    ))
    ORDER BY next_try_at NULLS FIRST, CASE WHEN %(newest)s THEN id END DESC, random()
    LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
"""


def _claiming(chosen: str) -> str:
    """Returns ids alone. A large result could stall on the way to a frozen daemon, with the rows still locked."""
    return f"""{BY_INDEX}
        WITH {_PRIORITIES},
        claimed AS (UPDATE notifyd.queue SET claim = %(claim)s::uuid WHERE id = ANY(ARRAY({chosen})) RETURNING id),
        lease AS (
            INSERT INTO notifyd.leases (claim, ends_at)
            SELECT %(claim)s::uuid, now() + make_interval(secs => %(lease)s) FROM claimed LIMIT 1
        )
        SELECT array_agg(id) FROM claimed
    """


_SMALL_ONLY = ", ".join(f"CASE WHEN size <= %(small)s THEN {sql} END AS {name}" for name, sql in CONTENT.items())

# `notifyd retry` repeats a key on purpose, so for its rows only a later use of the key counts.
# The `+ 0` keeps the planner from walking the primary key in search of the minimum.
_LOAD_CLAIMED = f"""{BY_INDEX}
    SELECT {STATE}, priority, retry_of, size, {_SMALL_ONLY},
        extract(epoch FROM now())::float AS now, extract(epoch FROM created_at)::float AS created,
        CASE WHEN idempotency_key IS NOT NULL THEN (
            SELECT min(id + 0) FROM notifyd.audit
            WHERE idempotency_key = queue.idempotency_key AND id > coalesce(queue.retry_of, 0) AND {MAY_HAVE_GONE}
        ) END AS duplicate_of
    FROM notifyd.queue, LATERAL (SELECT {CONTENT_SIZE} AS size OFFSET 0) AS measured
    WHERE id = ANY(%(ids)s::bigint[]) AND claim::text = %(claim)s
    ORDER BY priority DESC, due_at, id
"""
_LOAD_CONTENT = f"""
    SELECT {", ".join(f"{sql} AS {name}" for name, sql in CONTENT.items())}
    FROM notifyd.queue WHERE id = %(id)s AND xmin::text = %(version)s
"""

_RENEW = """
    INSERT INTO notifyd.leases (claim, ends_at)
    SELECT unnest(%(claims)s::uuid[]), now() + make_interval(secs => %(lease)s)
    ON CONFLICT (claim) DO UPDATE SET ends_at = excluded.ends_at
"""
_OTHERS = "claim IS NOT NULL AND claim <> ALL(%(own)s::uuid[])"
_LEASE_END = "coalesce((SELECT ends_at FROM notifyd.leases WHERE leases.claim = queue.claim), now())"
_ABANDONED = f"""{BY_INDEX}
    SELECT {STATE}, extract(epoch FROM coalesce(handed_over_at, now()))::float AS at
    FROM notifyd.queue
    WHERE {_OTHERS} AND {_LEASE_END} <= now()
        AND pg_postmaster_start_time() <= now() - make_interval(secs => %(lease)s)
    ORDER BY claim LIMIT 1000
"""
_NEXT_DUE = f"""{BY_INDEX}
    WITH {_PRIORITIES}
    SELECT extract(epoch FROM GREATEST(now(), LEAST(
        now() + interval '1 day',
        (SELECT min(due_at) FROM priorities, LATERAL (
            SELECT due_at FROM notifyd.queue WHERE {WAITING} AND priority = level ORDER BY due_at LIMIT 1
        ) AS earliest),
        (SELECT min(ends_at) FROM (
            SELECT {_LEASE_END} AS ends_at FROM notifyd.queue WHERE {_OTHERS} ORDER BY claim LIMIT 1000
        ) AS held)
    )) - now())::float
"""


@dataclass(slots=True, eq=False)
class Claimed:
    """A row that this daemon has claimed, with what it takes to send it."""

    row: Row
    claim: str
    priority: int
    size: int
    content: Columns | None
    """None for a large row, which is loaded only when its turn comes."""
    is_retry: bool
    duplicate_of: int | None
    created: float
    claimed_at: float
    """On the monotonic clock."""
    clock_offset: float

    def now(self) -> datetime:
        """The time by the database's clock, whatever the host's says."""
        return datetime.fromtimestamp(time.monotonic() + self.clock_offset, UTC)


class Claims:
    def __init__(self, database: Database, *, lease: float, max_age: float) -> None:
        self._database = database
        self._durations = {"lease": lease, "max_age": max_age}

    def claim(self, limit: int) -> list[Claimed]:
        """Up to `limit` due rows, in the order in which they should go."""
        return self._claim(_FIRST_IN_LINE, limit=limit)

    def claim_probe(self, *, newest: bool) -> list[Claimed]:
        """One due row with which to try a relay, when the rows first in line may be what makes it fail."""
        return self._claim(_LEAST_SUSPECT, newest=newest)

    def load_content(self, row: Row) -> Columns | None:
        """None if the row has changed since it was claimed."""
        found = self._database.execute(_LOAD_CONTENT, {"id": row.id, "version": row.version}, slow=True)
        return dict(found[0]) if found else None

    def renew(self, claims: Collection[str]) -> None:
        self._database.execute(_RENEW, self._durations | {"claims": list(claims)})

    def abandoned(self, own: Collection[str]) -> list[tuple[Row, datetime]]:
        """Others' rows whose lease has run out, each with the time of its hand-over.

        For one lease after an outage there are none: their owners must get the chance to record first.
        """
        if self._database.up_for() < self._durations["lease"]:
            return []
        found = self._database.execute(_ABANDONED, self._durations | {"own": list(own)})
        return [(to_row(each), datetime.fromtimestamp(each["at"], UTC)) for each in found]

    def seconds_until_due(self, own: Collection[str]) -> float:
        """Until a waiting row is due or another daemon's lease ends; a day at most."""
        return float(self._database.value(_NEXT_DUE, {"own": list(own)}))

    def _claim(self, chosen: str, **values: Any) -> list[Claimed]:
        values |= self._durations | {"claim": str(uuid.uuid4())}
        values["ids"] = self._database.value(_claiming(chosen), values)
        if not values["ids"]:
            return []
        try:
            found = self._database.execute(_LOAD_CLAIMED, values | {"small": SMALL_CONTENT})
        except DatabaseDown:
            raise
        except DatabaseError:
            # Some row's text can't be read. Loaded one at a time, only that row will suffer.
            found = self._database.execute(_LOAD_CLAIMED, values | {"small": -1})
        now = time.monotonic()
        return [_to_claimed(each, now) for each in found]


def _to_claimed(found: Found, now: float) -> Claimed:
    return Claimed(
        row=to_row(found),
        claim=found["claim"],
        priority=found["priority"],
        size=found["size"],
        content=None if found["recipient"] is None else {name: found[name] for name in CONTENT},
        is_retry=found["retry_of"] is not None,
        duplicate_of=found["duplicate_of"],
        created=found["created"],
        claimed_at=now,
        clock_offset=found["now"] - now,
    )
