"""Running Alembic's migrations."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from alembic import command, util
from alembic.config import Config
from sqlalchemy import Connection, StaticPool, create_engine, text
from sqlalchemy.exc import DBAPIError

from notifyd.store.database import Database
from notifyd.store.schema import TRIGGER_IS_ON, VERSION, SchemaError, other_revision

_MIGRATION_LOCK = int.from_bytes(b"notifyd")


def migrate(database: Database, *, wake_on_insert: bool) -> None:
    config = Config()
    config.set_main_option("script_location", str(migrations_directory()).replace("%", "%%"))
    with migration_transaction(database) as connection:
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except util.CommandError:
            raise other_revision(connection.scalar(text(VERSION))) from None
        # ALTER TABLE holds up the application's INSERTs, so a repeated migrate leaves it out.
        if connection.scalar(text(TRIGGER_IS_ON)) != wake_on_insert:
            switch = "ENABLE" if wake_on_insert else "DISABLE"
            connection.execute(text(f"ALTER TABLE notifyd.queue {switch} TRIGGER wake_processor"))


@contextlib.contextmanager
def migration_transaction(database: Database) -> Iterator[Connection]:
    """One transaction that no other migration runs beside, in which the schema exists."""
    with _transaction(database) as connection:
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


@contextlib.contextmanager
def _transaction(database: Database) -> Iterator[Connection]:
    with database.connection(timeout=None) as driver:
        engine = create_engine(
            "postgresql+psycopg://", creator=lambda: driver, poolclass=StaticPool, isolation_level="READ COMMITTED"
        )
        try:
            with engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            raise cast(Exception, error.orig) from None
