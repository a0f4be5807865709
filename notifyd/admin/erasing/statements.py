"""The statements behind `notifyd erase`. Like every write in notifyd, these compare the row's version."""

import json
from collections.abc import Iterator

from notifyd.admin.erasing.person import ADDRESS_COLUMNS, OTHER_TEXTS, Columns, Person
from notifyd.store.database import Database, Script
from notifyd.store.fragments import UNLESS_LOCKED
from notifyd.store.schema import NAME_REVISION

_JSON = ("attempts", "recipient_status")
_HEAD = ", ".join((*ADDRESS_COLUMNS, *OTHER_TEXTS, "idempotency_key", "last_error", "attempts", "recipient_status"))
_WRITTEN = f'lower(concat({", ".join(ADDRESS_COLUMNS)}, recipient_status) COLLATE "C")'

# No index knows every spelling, so both tables are scanned. A batch is a range of ids, not a number of matches: a table
# that has none would be read to its end for every batch of the other's.
_END_OF_BATCH = """
    SELECT max(id) FROM (SELECT id FROM notifyd.messages WHERE id > %(after)s ORDER BY id LIMIT 2000) AS batch
"""
_CANDIDATES = f"""
    SELECT id, {", ".join(ADDRESS_COLUMNS)}, recipient_status FROM notifyd.messages
    WHERE id > %(after)s AND id <= %(last)s AND (
        concat({", ".join(ADDRESS_COLUMNS)}) ~ '%%|[^[:ascii:]][^\\s<,;]*@|@[^\\s>,;]*[^[:ascii:]]'
        OR strpos({_WRITTEN}, %(local_part)s) > 0 AND strpos({_WRITTEN}, %(domain)s) > 0
    )
    ORDER BY id
"""
_READ = f"""
    SELECT 'queue' AS table, xmin::text AS version, status, hand_over IS NOT NULL AS is_handed_over, {_HEAD}
    FROM notifyd.queue WHERE id = %(id)s
    UNION ALL
    SELECT 'audit', xmin::text, status, false, {_HEAD} FROM notifyd.audit WHERE id = %(id)s
"""
_ERASE_FEEDBACK = "UPDATE notifyd.feedback SET address = NULL, detail = NULL WHERE id = %(id)s"
# Where messages from a relay or from PostgreSQL are stored: the table, its key, and the column.
_QUOTES = (("feedback", "id", "detail"), ("outages", "relay", "reason"), ("refusals", "row_id", "error"))


def candidates(database: Database, person: Person) -> Iterator[Columns]:
    """Every row that may name the person. In id order, so that one added meanwhile, such as a digest, is included."""
    local_part, _, domain = person.address.lower().rpartition("@")
    values = {"local_part": local_part.strip('"'), "domain": domain, "after": -(2**63)}
    while (last := database.value(_END_OF_BATCH, values, slow=True)) is not None:
        yield from database.execute(_CANDIDATES, values | {"last": last}, slow=True)
        values["after"] = last


def read(database: Database, row_id: int) -> Columns | None:
    return next(iter(database.execute(_READ, {"id": row_id})), None)


def read_raw(database: Database, row_id: int) -> bytes | None:
    raw: bytes | None = database.value("SELECT raw FROM notifyd.messages WHERE id = %(id)s", {"id": row_id}, slow=True)
    return raw


def write(database: Database, row_id: int, row: Columns, changed: Columns, *, is_purged: bool) -> bool:
    """False if the row has changed, or is locked. A daemon that had claimed it can no longer send or record it."""
    table, values = row["table"], changed | {name: json.dumps(changed[name]) for name in _JSON}
    assignments = [f"{name} = %({name})s{'::jsonb' if name in _JSON else ''}" for name in changed]
    if table == "queue":
        assignments.append("claim = NULL")
    elif is_purged:
        assignments.append("purged_at = coalesce(purged_at, now())")
    statement = f"""
        UPDATE notifyd.{table} SET {", ".join(assignments)}
        WHERE id = (SELECT id FROM notifyd.{table} WHERE id = %(id)s {UNLESS_LOCKED})
            AND xmin::text = %(version)s
        RETURNING id
    """
    if is_purged:
        statement = Script(NAME_REVISION + statement)
    return bool(database.execute(statement, values | {"id": row_id, "version": row["version"]}, slow=True))


def erase_feedback(database: Database, person: Person, row_id: int) -> None:
    for found in database.execute("SELECT id, address FROM notifyd.feedback WHERE row_id = %(id)s", {"id": row_id}):
        if person.is_in(found["address"]):
            database.execute(_ERASE_FEEDBACK, {"id": found["id"]})
    for found in database.execute("SELECT id, address FROM notifyd.receipts WHERE row_id = %(id)s", {"id": row_id}):
        if person.is_in(found["address"]):
            database.execute("DELETE FROM notifyd.receipts WHERE id = %(id)s", {"id": found["id"]})


def erase_quotes(database: Database, person: Person) -> None:
    for table, key, column in _QUOTES:
        find = f"SELECT {key} AS key, {column} AS text FROM notifyd.{table} WHERE strpos(lower({column}), %(part)s) > 0"
        change = f"UPDATE notifyd.{table} SET {column} = %(text)s WHERE {key} = %(key)s"
        for found in database.execute(find, {"part": person.address.lower()}, slow=True):
            database.execute(change, {"key": found["key"], "text": person.redacted(found["text"])})
