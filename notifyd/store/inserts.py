"""The producer's INSERT, on whatever connection the application has. It never commits."""

import re
from collections.abc import Iterator
from typing import Any

from notifyd.columns import WRITTEN

Values = dict[str, Any]

_BY_KEY = "SELECT id FROM notifyd.queue WHERE idempotency_key = :idempotency_key"
_SYNC = "a SQLAlchemy Session or Connection, or a psycopg Connection"
_ASYNC = "a SQLAlchemy AsyncSession or AsyncConnection, or a psycopg AsyncConnection"


def insert(connection: Any, values: Values) -> int:
    # Imported here, so that `import notifyd` stays light and touches no logger.
    import psycopg
    from psycopg.rows import tuple_row
    from sqlalchemy import Connection, orm, text

    if isinstance(connection, psycopg.Connection):
        with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
            return insert_with_cursor(cursor, values)
    if not isinstance(connection, Connection | orm.Session | orm.scoped_session):
        raise TypeError(f"enqueue needs {_SYNC}, not {type(connection).__name__}; enqueue_async takes the async forms")
    for statement in _statements(values):
        if found := connection.execute(text(statement), values).first():
            return int(found[0])
    raise _no_row()


def insert_with_cursor(cursor: Any, values: Values) -> int:
    for statement in _statements(values):
        cursor.execute(_in_driver_style(statement), values)
        if found := cursor.fetchone():
            return int(found[0])
    raise _no_row()


async def insert_async(connection: Any, values: Values) -> int:
    import psycopg
    from psycopg.rows import tuple_row
    from sqlalchemy import text

    native = isinstance(connection, psycopg.AsyncConnection)
    # By name, since importing SQLAlchemy's async classes needs greenlet, which only their users have.
    kinds = {kind.__name__ for kind in type(connection).__mro__ if kind.__module__.startswith("sqlalchemy.")}
    if not native and not kinds & {"AsyncSession", "AsyncConnection", "async_scoped_session"}:
        raise TypeError(f"enqueue_async needs {_ASYNC}, not {type(connection).__name__}")
    for statement in _statements(values):
        if native:
            async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
                found = await (await cursor.execute(_in_driver_style(statement), values)).fetchone()
        else:
            found = (await connection.execute(text(statement), values)).first()
        if found:
            return int(found[0])
    raise _no_row()


def _statements(values: Values) -> Iterator[str]:
    """To be run in turn until one returns an id."""
    placeholders = [f"CAST(:{name} AS jsonb)" if WRITTEN[name] == "jsonb" else f":{name}" for name in values]
    new_row = f"""
        INSERT INTO notifyd.queue ({", ".join(values)}) VALUES ({", ".join(placeholders)})
        ON CONFLICT DO NOTHING RETURNING id
    """
    yield new_row
    if "idempotency_key" in values:
        # The janitor may move the row that has the key between two statements.
        yield from (_BY_KEY, new_row, _BY_KEY)


def _in_driver_style(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement)


def _no_row() -> Exception:
    return RuntimeError("the INSERT into notifyd.queue added no row; is there a trigger or policy on the table?")
