"""Migrating the schema, and telling whether it is the one that this release needs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, text

from notifyd.store.database import Database

REVISION = "0001"

_MIGRATION_LOCK = int.from_bytes(b"notifyd")
_VERSION_TABLE_EXISTS = text(
    "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'notifyd' AND tablename = 'alembic_version')"
)
_VERSION = text("SELECT version_num FROM notifyd.alembic_version")
_TRIGGER_IS_ON = text("""
    SELECT tgenabled <> 'D' FROM pg_trigger
    WHERE tgrelid = 'notifyd.queue'::regclass AND tgname = 'wake_processor'
""")
_MISSING_PRIVILEGES = text("""
    SELECT privilege || ' on notifyd.' || name AS missing
    FROM unnest(ARRAY['queue', 'audit', 'leases', 'outages']) AS name,
        unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege
    WHERE NOT has_table_privilege('notifyd.' || name, privilege)
""")


class SchemaError(Exception):
    pass


def require_current_schema(database: Database) -> None:
    found = database.value(_VERSION) if database.value(_VERSION_TABLE_EXISTS) else None
    if found is None:
        raise SchemaError("the database has no notifyd tables yet: run `notifyd migrate`")
    if found != REVISION:
        raise _other_revision(found)


def server_version(database: Database) -> str:
    return str(database.value(text("SHOW server_version")))


def missing_privileges(database: Database) -> list[str]:
    return [row["missing"] for row in database.execute(_MISSING_PRIVILEGES)]


def wake_trigger_is_on(database: Database) -> bool:
    return bool(database.value(_TRIGGER_IS_ON))


def migrate(database: Database, *, wake_on_insert: bool) -> None:
    # Imported here so that the daemon and the other commands don't carry Alembic.
    from alembic import command, util
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(migrations_directory()).replace("%", "%%"))
    with migration_transaction(database) as connection:
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except util.CommandError:
            raise _other_revision(connection.scalar(_VERSION)) from None
        # ALTER TABLE holds up the application's INSERTs, so a repeated migrate leaves it out.
        if connection.scalar(_TRIGGER_IS_ON) != wake_on_insert:
            switch = "ENABLE" if wake_on_insert else "DISABLE"
            connection.execute(text(f"ALTER TABLE notifyd.queue {switch} TRIGGER wake_processor"))


@contextlib.contextmanager
def migration_transaction(database: Database) -> Iterator[Connection]:
    """One transaction that no other migration runs beside, in which the schema exists."""
    with database.connection(timeout=None) as connection:
        connection.execution_options(isolation_level="READ COMMITTED")
        with connection.begin():
            encoding = connection.scalar(text("SHOW server_encoding"))
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise SchemaError(f"the database's encoding is {encoding}, and notifyd needs UTF8")
            connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
            # IF NOT EXISTS would ask for the right to create schemas even when this one is there.
            if not connection.scalar(text("SELECT count(*) FROM pg_namespace WHERE nspname = 'notifyd'")):
                connection.execute(text("CREATE SCHEMA notifyd"))
            yield connection


def migrations_directory() -> Path:
    in_wheel = Path(__file__).with_name("alembic")
    return in_wheel if (in_wheel / "env.py").exists() else Path(__file__).parents[2] / "alembic"


def _other_revision(found: str) -> SchemaError:
    return SchemaError(
        f"the schema is at revision {found} and this release needs {REVISION}: "
        "run `notifyd migrate` if the schema is older, or upgrade notifyd if it is newer"
    )
