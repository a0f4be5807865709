"""Claiming due rows, and loading what it takes to send them."""

import math
import random
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

from notifyd.model.claimed import Claimed, Columns, Want
from notifyd.store import picking, refusals
from notifyd.store.database import BY_INDEX, Database, DatabaseDown, DatabaseError, Found
from notifyd.store.fragments import CONTENT, CONTENT_SIZE, MAY_HAVE_GONE
from notifyd.store.set_aside import SetAside
from notifyd.store.states import STATE, to_row

SMALL_CONTENT = 64_000

_SET_ASIDE_FOR = 60
_MOST_SET_ASIDE = 10_000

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


class Claims:
    def __init__(
        self, database: Database, *, lease: float, max_age: float, on_set_aside: Callable[[], None] = lambda: None
    ) -> None:
        """`on_set_aside` says that a claim came back short although more rows may be due."""
        self._database = database
        self._on_set_aside = on_set_aside
        self._durations = {"lease": lease, "max_age": max_age}
        self._set_aside = SetAside(database, "claimed", seconds=_SET_ASIDE_FOR)

    def claim(self, want: Want) -> list[Claimed]:
        """Due rows, in the order in which they should go."""
        for choice in picking.CHOICES[want.pick]:
            values = want._asdict() | self._durations | {"chance": random.random(), "set_aside": self._set_aside.ids()}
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
        if claimed.is_huge:
            return self._database.fetch_huge(_LOAD_CONTENT, values)
        return next(iter(self._database.execute(_LOAD_CONTENT, values, slow=True)), None)

    def seconds_until_due(self, route: str) -> float:
        """Until a waiting row is due; a minute at most, if there is any."""
        wait = self._database.value(picking.NEXT_DUE, {"route": route, "set_aside": self._set_aside.ids()})
        return math.inf if wait is None else float(wait)

    def seconds_until_a_digest(self, routes: Collection[str]) -> float:
        wait = self._database.value(picking.NEXT_DIGEST, {"routes": list(routes)})
        return math.inf if wait is None else float(wait)

    def _claim(self, choice: str, values: dict[str, Any]) -> dict[str, Any]:
        claim, ids = str(uuid.uuid4()), []
        for found in self._database.execute(picking.claiming(choice), values | {"claim": claim}):
            ids = found["claimed"]
            for row_id in set(found["chosen"]).difference(ids):
                self._refused(row_id, DatabaseError("a trigger on notifyd.queue skipped the update"))
        return {"claim": claim, "ids": ids}

    def _claim_around_refusals(self, choice: str, values: dict[str, Any]) -> list[dict[str, Any]]:
        def claim(ids: Sequence[int]) -> dict[str, Any]:
            return self._claim(picking.AMONG_IDS, values | {"ids": list(ids)})

        claim([])  # raises if no row is the cause, as with a missing grant
        ids = self._database.value(picking.choosing(choice), values)
        return [each for _, each in refusals.sparing_the_rest(ids, claim, self._refused)]

    def _refused(self, row_id: int, error: DatabaseError) -> None:
        if len(self._set_aside) >= _MOST_SET_ASIDE:
            raise error
        self._set_aside.refused(row_id, error)
        self._on_set_aside()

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
