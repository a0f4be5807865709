"""The statements that pick a route's due rows, and that find when the next one is due."""

import functools

from notifyd.model.claimed import HUGE, Pick
from notifyd.store.database import BY_INDEX
from notifyd.store.fragments import CLAIMABLE, COLLECTING, CONTENT_SIZE, ROUTE, UNLESS_LOCKED
from notifyd.store.schema import IS_CURRENT, REVISION

_WAITING = f"{CLAIMABLE} AND {ROUTE} = %(route)s"
_NOT_SET_ASIDE = "id <> ALL(%(set_aside)s::bigint[])"
_WANTED = f"{_NOT_SET_ASIDE} AND (%(may_be_huge)s OR {CONTENT_SIZE} < {HUGE})"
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


_UNTRIED = "last_error IS NULL"
_NEW_AND_URGENT = "level > %(above_priority)s AND due_at > now() - make_interval(secs => %(due_within)s)"


def _most_urgent(condition: str, order: str = "due_at, id") -> str:
    return f"""
        SELECT id FROM priorities, LATERAL (
            SELECT id FROM notifyd.queue WHERE {_WAITING} AND priority = level AND due_at <= now()
                AND {_WANTED} AND {condition}
            ORDER BY {order} LIMIT %(limit)s {UNLESS_LOCKED}
        ) AS due LIMIT %(limit)s
    """


def _at_random(condition: str) -> str:
    """Among the rows that follow a random id. To choose from all of them would cost as much as the queue is long."""
    return f"""
        SELECT id FROM notifyd.queue WHERE id = ANY(ARRAY(
            SELECT id FROM notifyd.queue
            WHERE id >= (SELECT min(id) + ((max(id) - min(id)) * %(chance)s)::bigint FROM notifyd.queue)
            ORDER BY id LIMIT 1000
        )) AND ({_WAITING} AND due_at <= now() AND {_WANTED} AND {condition}) IS TRUE
        ORDER BY id LIMIT 1 {UNLESS_LOCKED}
    """


# For each way to pick, the choices to try in turn.
_ANY_PROBE = [_most_urgent(_UNTRIED), _at_random("true"), _most_urgent("true")]
CHOICES = {
    Pick.IN_ORDER: [_most_urgent("true")],
    Pick.OLDEST: _ANY_PROBE,
    Pick.NEWEST: [_most_urgent(_UNTRIED, "due_at DESC, id DESC"), *_ANY_PROBE[1:]],
    Pick.RANDOM: [_at_random(_UNTRIED), *_ANY_PROBE],
    Pick.URGENT: [_most_urgent(f"{_UNTRIED} AND {_NEW_AND_URGENT}")],
}


AMONG_IDS = f"SELECT id FROM notifyd.queue WHERE id = ANY(%(ids)s::bigint[]) AND {CLAIMABLE} {UNLESS_LOCKED}"


@functools.cache
def claiming(choice: str) -> str:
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


def choosing(choice: str) -> str:
    """The ids that `claiming` would take."""
    return f"{BY_INDEX} WITH {_priorities('now()')} SELECT ARRAY({choice})"


NEXT_DUE = f"""{BY_INDEX}
    WITH {_priorities(f"now() + interval '{_HORIZON} s'")}
    SELECT extract(epoch FROM LEAST(GREATEST(due_at, now()), now() + interval '{_HORIZON} s') - now())::float AS wait
    FROM priorities, LATERAL (
        SELECT due_at FROM notifyd.queue WHERE {_WAITING} AND priority = level AND {_NOT_SET_ASIDE}
        ORDER BY due_at LIMIT 1
    ) AS earliest
    ORDER BY wait LIMIT 1
"""
NEXT_DIGEST = f"""{BY_INDEX}
    SELECT extract(epoch FROM LEAST(GREATEST(due_at, now()), now() + interval '{_HORIZON} s') - now())::float AS wait
    FROM unnest(%(routes)s::text[]) AS name, LATERAL (
        SELECT due_at FROM notifyd.queue WHERE {COLLECTING} AND {ROUTE} = name ORDER BY due_at LIMIT 1
    ) AS earliest
    ORDER BY wait LIMIT 1
"""
