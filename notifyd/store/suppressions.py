"""The suppression list, and the feedback that adds to it."""

import contextlib
from collections.abc import Collection, Sequence

from notifyd.model.addresses import spellings, whole_address
from notifyd.store.database import Database, Found, NotPermitted, Script
from notifyd.store.fragments import LAST_ID

KINDS = ("delivered", "bounced", "delayed", "complained", "unsubscribed")

_COLUMNS = "id, address, category, reason, detail, to_json(created_at) AS created_at"
_HAS_ADDRESS = "notifyd.bare_address(address) = ANY(ARRAY(SELECT notifyd.bare_address(unnest(%(spellings)s::text[]))))"

# The spellings come as lines, since psycopg is slow to adapt a list.
_OF_EACH = f"""
    SELECT spelling, {_COLUMNS} FROM notifyd.suppressions_of(%(spellings)s), LATERAL (SELECT (entry).*) AS found
"""
_NEWEST = f"""
    SELECT {_COLUMNS} FROM notifyd.suppressions
    WHERE id BETWEEN %(first)s AND %(last)s AND reason = coalesce(%(reason)s::text, reason) AND {{condition}}
    ORDER BY {{order}} DESC LIMIT %(limit)s
"""
_REMOVE = f"""
    DELETE FROM notifyd.suppressions WHERE {_HAS_ADDRESS} AND reason = coalesce(%(reason)s::text, reason)
        AND (%(category)s::text IS NULL OR lower(btrim(category)) = lower(%(category)s::text))
    RETURNING {_COLUMNS}
"""
_ADD = "SELECT notifyd.suppress(%(address)s, %(category)s, %(reason)s, %(detail)s)"
_SET_SUBSCRIBED = "SELECT notifyd.set_subscribed(%(row_id)s, %(address)s, %(category)s, %(wanted)s)"
_SUBSCRIPTION = "SELECT * FROM notifyd.subscription(%(row_id)s, %(spellings)s::text[], %(category)s)"
_RECORD = """
    SELECT * FROM notifyd.record_feedback(
        %(message_id)s, %(relay_ids)s::text[], %(address)s, %(kind)s, %(bad_address)s, %(detail)s, %(status)s,
        %(is_sure)s
    )
"""
_FEEDBACK = """
    SELECT row_id, address, kind, status, bad_address, detail, to_json(created_at) AS created_at FROM notifyd.feedback
    WHERE row_id = ANY(%(ids)s::bigint[]) ORDER BY id + 0
"""
_LAST_DAY = "SELECT kind, count(*) FROM notifyd.feedback WHERE created_at > now() - interval '1 day' GROUP BY kind"


def of_each(database: Database, addresses: Collection[str]) -> dict[str, list[Found]]:
    """The addresses are as they go on the wire."""
    meant: dict[str, list[str]] = {}
    for address in addresses:
        for spelling in spellings(address):
            meant.setdefault(spelling, []).append(address)
    by_address: dict[str, list[Found]] = {address: [] for address in addresses}
    for found in database.execute(_OF_EACH, {"spellings": "\n".join(meant)}):
        for address in meant[found.pop("spelling")]:
            if found not in by_address[address]:
                by_address[address].append(found)
    return by_address


def of_any(database: Database, addresses: Collection[str]) -> list[Found]:
    return [each for found in of_each(database, addresses).values() for each in found]


def newest(
    database: Database, text: str | None, *, reason: str | None, limit: int, ids: range = range(-LAST_ID, LAST_ID)
) -> list[Found]:
    """Those for a whole address, or else those with the text in their address or category."""
    address = whole_address(text)
    values = {"text": text or "", "spellings": spellings(address or ""), "reason": reason, "limit": limit}
    mentions = "strpos(lower(concat_ws(' ', address, category)), lower(%(text)s)) > 0"
    statement = _NEWEST.format(condition=_HAS_ADDRESS if address else mentions, order="id + 0" if address else "id")
    return database.execute(statement, values | {"first": ids.start, "last": ids.stop - 1}, slow=True)


def add(database: Database, address: str, *, reason: str, category: str | None = None, detail: str | None) -> bool:
    """False if it was there already."""
    return bool(database.value(_ADD, {"address": address, "category": category, "reason": reason, "detail": detail}))


def add_bounce_unless_locked(database: Database, address: str, *, detail: str) -> None:
    """Raises Locked, as when an open transaction has reported this address."""
    values = {"address": address, "category": None, "reason": "bounce", "detail": detail}
    database.execute(Script(f"SET LOCAL lock_timeout = '1ms'; {_ADD}"), values)


def remove(database: Database, address: str, *, category: str | None, reason: str | None) -> list[Found]:
    return database.execute(_REMOVE, {"spellings": spellings(address), "category": category, "reason": reason})


def by_id(database: Database, entry_id: int, *, removing: bool) -> Found | None:
    found = "FROM notifyd.suppressions WHERE id = %(id)s"
    statement = f"DELETE {found} RETURNING {_COLUMNS}" if removing else f"SELECT {_COLUMNS} {found}"
    return next(iter(database.execute(statement, {"id": entry_id})), None)


def subscription(database: Database, row_id: int, address: str, category: str) -> Found:
    """The mail's `sender` and `raw_from`, and the `reasons` for which the address gets no mail of this category."""
    values = {"row_id": row_id, "spellings": spellings(address), "category": category}
    return database.execute(_SUBSCRIPTION, values)[0]


def set_subscribed(database: Database, row_id: int, address: str, category: str, *, wanted: bool) -> bool:
    """False if it was so already."""
    values = {"row_id": row_id, "address": address, "category": category, "wanted": wanted}
    return bool(database.value(_SET_SUBSCRIBED, values))


def record_feedback(database: Database, report: dict[str, object]) -> Found | None:
    """The row's id, its recipient, and whether the report `is_new`. None if it names no mail and recipient of ours."""
    return next(iter(database.execute(_RECORD, report)), None)


# A role with only the first release's GRANTs can't read the feedback, and its commands must still work.


def feedback_on(database: Database, ids: Sequence[int]) -> list[Found]:
    with contextlib.suppress(NotPermitted):
        return database.execute(_FEEDBACK, {"ids": list(ids)})
    return []


def feedback_of_last_day(database: Database) -> dict[str, int]:
    with contextlib.suppress(NotPermitted):
        return {row["kind"]: row["count"] for row in database.execute(_LAST_DAY)}
    return {}
