"""Claiming due rows, keeping the claims' leases, and finding claims that were abandoned."""

import functools
import math
import random
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Any

from notifyd.claimed import HUGE, Claimed, Columns, Pick, Want
from notifyd.log import log
from notifyd.rows import Row
from notifyd.store import refusals
from notifyd.store.database import BY_INDEX, Database, DatabaseDown, DatabaseError, Found
from notifyd.store.fragments import CLAIMABLE, COLLECTING, CONTENT, CONTENT_SIZE, MAY_HAVE_GONE, ROUTE
from notifyd.store.schema import IS_CURRENT, REVISION
from notifyd.store.states import STATE, to_row

SMALL_CONTENT = 64_000

_WAITING = f"{CLAIMABLE} AND {ROUTE} = %(route)s"
_NOT_SET_ASIDE = "id <> ALL(%(set_aside)s::bigint[])"
_SET_ASIDE_FOR = 60
_MOST_SET_ASIDE = 10_000

_MOST_HOPS = 128
_HORIZON = 60


def _priorities(due_by: str) -> str:
    """Hops from each priority in use to the next, so that rows which aren't due yet are never scanned.

    With very many priorities the hops cost more than a scan of the index. So later ones pass over the priorities that
    have nothing due by `due_by`.
    """
    return f"""
        RECURSIVE priorities (level, hops) AS (
            (SELECT priority, 1 FROM notifyd.queue WHERE {_WAITING} ORDER BY priority DESC LIMIT 1)
            UNION ALL
            SELECT priority, hops + 1 FROM priorities, LATERAL (
                SELECT priority FROM notifyd.queue
                WHERE {_WAITING} AND priority < level
                    AND due_at <= CASE WHEN hops < {_MOST_HOPS} THEN 'infinity' ELSE {due_by} END
                ORDER BY priority DESC LIMIT 1
            ) AS lower
        )
    """


_LOCKED = "FOR NO KEY UPDATE SKIP LOCKED"
_UNTRIED = "last_error IS NULL"
_NEW_AND_URGENT = "level > %(above_priority)s AND due_at > now() - make_interval(secs => %(due_within)s)"


def _most_urgent(condition: str, order: str = "due_at, id") -> str:
    return f"""
        SELECT id FROM priorities, LATERAL (
            SELECT id FROM notifyd.queue WHERE {_WAITING} AND priority = level AND due_at <= now()
                AND {_NOT_SET_ASIDE} AND {condition}
            ORDER BY {order} LIMIT %(limit)s {_LOCKED}
        ) AS due LIMIT %(limit)s
    """


def _at_random(condition: str) -> str:
    """Among the rows that follow a random id. To choose from all of them would cost as much as the queue is long."""
    return f"""
        SELECT id FROM notifyd.queue WHERE id = ANY(ARRAY(
            SELECT id FROM notifyd.queue
            WHERE id >= (SELECT min(id) + ((max(id) - min(id)) * %(chance)s)::bigint FROM notifyd.queue)
            ORDER BY id LIMIT 1000
        )) AND ({_WAITING} AND due_at <= now() AND {_NOT_SET_ASIDE} AND {condition}) IS TRUE
        ORDER BY id LIMIT 1 {_LOCKED}
    """


# For each way to pick, the choices to try in turn.
_ANY_PROBE = [_most_urgent(_UNTRIED), _at_random("true"), _most_urgent("true")]
_CHOICES = {
    Pick.IN_ORDER: [_most_urgent("true")],
    Pick.OLDEST: _ANY_PROBE,
    Pick.NEWEST: [_most_urgent(_UNTRIED, "due_at DESC, id DESC"), *_ANY_PROBE[1:]],
    Pick.RANDOM: [_at_random(_UNTRIED), *_ANY_PROBE],
    Pick.URGENT: [_most_urgent(f"{_UNTRIED} AND {_NEW_AND_URGENT}")],
}


_AMONG_IDS = f"SELECT id FROM notifyd.queue WHERE id = ANY(%(ids)s::bigint[]) AND {CLAIMABLE} {_LOCKED}"


@functools.cache
def _claiming(choice: str) -> str:
    """Returns ids alone. A large result could stall on the way to a frozen daemon, with the rows still locked."""
    return f"""{BY_INDEX}
        WITH {_priorities("now()")},
        chosen AS (SELECT ARRAY({choice}) AS ids WHERE {IS_CURRENT}),
        claimed AS (
            UPDATE notifyd.queue SET claim = %(claim)s::uuid WHERE id = ANY((SELECT ids FROM chosen)::bigint[])
            RETURNING id
        ),
        lease AS (
            INSERT INTO notifyd.leases (claim, ends_at, revision)
            SELECT %(claim)s::uuid, now() + make_interval(secs => %(lease)s), '{REVISION}' FROM claimed LIMIT 1
        )
        SELECT ids AS chosen, ARRAY(SELECT id FROM claimed) AS claimed FROM chosen
    """


_SMALL_ONLY = ", ".join(f"CASE WHEN size <= %(small)s THEN {sql} END AS {name}" for name, sql in CONTENT.items())

# `notifyd retry` repeats a key on purpose, so for its rows only a later use of the key counts.
# The `+ 0` keeps the planner from walking the primary key in search of the minimum.
_LOAD_CLAIMED = f"""{BY_INDEX}
    SELECT {STATE}, priority, retry_of, size, size <= %(small)s AS is_small, {_SMALL_ONLY},
        extract(epoch FROM now())::float AS now, extract(epoch FROM created_at)::float AS created,
        (SELECT notifyd.anybody_is_blocked()) AS anybody_is_blocked,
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

_RENEW = f"""
    INSERT INTO notifyd.leases (claim, ends_at, revision)
    SELECT unnest(%(claims)s::uuid[]), now() + make_interval(secs => %(lease)s), '{REVISION}'
    ON CONFLICT (claim) DO UPDATE SET ends_at = excluded.ends_at
"""
_OTHERS = "claim IS NOT NULL AND claim <> ALL(%(own)s::uuid[])"
_LEASE_END = "coalesce((SELECT ends_at FROM notifyd.leases WHERE leases.claim = queue.claim), now())"
_ABANDONED = f"""{BY_INDEX}
    SELECT {STATE}, extract(epoch FROM coalesce(handed_over_at, now()))::float AS at
    FROM notifyd.queue
    WHERE {_OTHERS} AND {_LEASE_END} <= now()
        AND pg_postmaster_start_time() <= now() - make_interval(secs => %(lease)s)
        AND id <> ALL(%(except)s::bigint[])
    ORDER BY claim LIMIT 1000
"""
_NEXT_DUE = f"""{BY_INDEX}
    WITH {_priorities(f"now() + interval '{_HORIZON} s'")}
    SELECT extract(epoch FROM LEAST(GREATEST(due_at, now()), now() + interval '{_HORIZON} s') - now())::float AS wait
    FROM priorities, LATERAL (
        SELECT due_at FROM notifyd.queue WHERE {_WAITING} AND priority = level AND {_NOT_SET_ASIDE}
        ORDER BY due_at LIMIT 1
    ) AS earliest
    ORDER BY wait LIMIT 1
"""
_NEXT_DIGEST = f"""{BY_INDEX}
    SELECT extract(epoch FROM LEAST(GREATEST(due_at, now()), now() + interval '{_HORIZON} s') - now())::float AS wait
    FROM unnest(%(routes)s::text[]) AS name, LATERAL (
        SELECT due_at FROM notifyd.queue WHERE {COLLECTING} AND {ROUTE} = name ORDER BY due_at LIMIT 1
    ) AS earliest
    ORDER BY wait LIMIT 1
"""
_NEXT_LEASE_END = f"""{BY_INDEX}
    SELECT extract(epoch FROM min(ends_at) - now())::float FROM (
        SELECT {_LEASE_END} AS ends_at FROM notifyd.queue WHERE {_OTHERS} ORDER BY claim LIMIT 1000
    ) AS held
"""


class Claims:
    def __init__(
        self, database: Database, *, lease: float, max_age: float, on_set_aside: Callable[[], None] = lambda: None
    ) -> None:
        """`on_set_aside` says that a claim came back short although more rows may be due."""
        self._database = database
        self._on_set_aside = on_set_aside
        self._durations = {"lease": lease, "max_age": max_age}
        self._set_aside_until: dict[int, float] = {}
        """Rows that PostgreSQL won't let be claimed. Only the thread that claims uses this."""

    def claim(self, want: Want) -> list[Claimed]:
        """Due rows, in the order in which they should go."""
        for choice in _CHOICES[want.pick]:
            values = want._asdict() | self._durations | {"chance": random.random(), "set_aside": self._set_aside()}
            try:
                claims = [self._claim(choice, values)]
            except DatabaseDown:
                raise
            except DatabaseError:
                claims = self._claim_around_refusals(choice, values)
            if rows := [row for claim in claims if claim["ids"] for row in self._load(values | claim)]:
                return rows
        return []

    def load_content(self, claimed: Claimed) -> Columns | None:
        """None if the row has changed since it was claimed."""
        values = {"id": claimed.row.id, "version": claimed.row.version}
        if claimed.size >= HUGE:
            return self._database.fetch_large(_LOAD_CONTENT, values)
        return next(iter(self._database.execute(_LOAD_CONTENT, values, slow=True)), None)

    def renew(self, claims: Collection[str]) -> None:
        self._database.execute(_RENEW, self._durations | {"claims": list(claims)})

    def abandoned(self, own: Collection[str], *, but_not: Collection[int] = ()) -> list[tuple[Row, datetime]]:
        """Others' rows whose lease has run out, each with the time of its hand-over."""
        found = self._database.execute(_ABANDONED, self._durations | {"own": list(own), "except": list(but_not)})
        return [(to_row(each), datetime.fromtimestamp(each["at"], UTC)) for each in found]

    def seconds_until_due(self, route: str) -> float:
        """Until a waiting row is due; a minute at most, if there is any."""
        wait = self._database.value(_NEXT_DUE, {"route": route, "set_aside": self._set_aside()})
        return math.inf if wait is None else float(wait)

    def seconds_until_a_digest(self, routes: Collection[str]) -> float:
        wait = self._database.value(_NEXT_DIGEST, {"routes": list(routes)})
        return math.inf if wait is None else float(wait)

    def seconds_until_a_lease_ends(self, own: Collection[str]) -> float:
        wait = self._database.value(_NEXT_LEASE_END, {"own": list(own)})
        return math.inf if wait is None else float(wait)

    def _claim(self, choice: str, values: dict[str, Any]) -> dict[str, Any]:
        claim, ids = str(uuid.uuid4()), []
        for found in self._database.execute(_claiming(choice), values | {"claim": claim}):
            ids = found["claimed"]
            for row_id in set(found["chosen"]).difference(ids):
                self._refused(row_id, DatabaseError("a trigger on notifyd.queue skipped the update"))
        return {"claim": claim, "ids": ids}

    def _claim_around_refusals(self, choice: str, values: dict[str, Any]) -> list[dict[str, Any]]:
        def claim(ids: Sequence[int]) -> dict[str, Any]:
            return self._claim(_AMONG_IDS, values | {"ids": list(ids)})

        claim([])  # raises if no row is the cause, as with a missing grant
        ids = self._database.value(f"{BY_INDEX} WITH {_priorities('now()')} SELECT ARRAY({choice})", values)
        return [each for _, each in refusals.sparing_the_rest(ids, claim, self._refused)]

    def _refused(self, row_id: int, error: DatabaseError) -> None:
        if len(self._set_aside_until) >= _MOST_SET_ASIDE:
            raise error
        self._set_aside_until[row_id] = time.monotonic() + _SET_ASIDE_FOR
        log.error("record_refused", id=row_id, error=str(error))
        refusals.note(self._database, row_id, "claimed", str(error))
        self._on_set_aside()

    def _set_aside(self) -> list[int]:
        now = time.monotonic()
        self._set_aside_until = {row_id: end for row_id, end in self._set_aside_until.items() if end > now}
        return list(self._set_aside_until)

    def _load(self, values: dict[str, Any]) -> list[Claimed]:
        try:
            found = self._database.execute(_LOAD_CLAIMED, values | {"small": SMALL_CONTENT})
        except DatabaseDown:
            raise
        except DatabaseError:
            # Some row's text can't be read. Loaded one at a time, only that row will suffer.
            found = self._database.execute(_LOAD_CLAIMED, values | {"small": -1})
        now = time.monotonic()
        return [_to_claimed(each, values["route"], now) for each in found]


def _to_claimed(found: Found, route: str, now: float) -> Claimed:
    return Claimed(
        row=to_row(found),
        claim=found["claim"],
        route=route,
        priority=found["priority"],
        size=found["size"],
        content={name: found[name] for name in CONTENT} if found["is_small"] else None,
        is_retry=found["retry_of"] is not None,
        duplicate_of=found["duplicate_of"],
        created=found["created"],
        claimed_at=now,
        clock_offset=found["now"] - now,
        anybody_is_blocked=found["anybody_is_blocked"],
    )
