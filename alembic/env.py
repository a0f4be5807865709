"""Runs the migrations: on the connection that `notifyd migrate` hands in, or else on one of its own."""

import sys

from alembic import context
from sqlalchemy import Connection

from notifyd.config.loading import SettingsError, load_common_settings
from notifyd.store.database import Database, DatabaseError
from notifyd.store.migrations import migration_transaction
from notifyd.store.models import SCHEMA, Base
from notifyd.store.schema import SchemaError


def run_migrations(connection: Connection | None) -> None:
    context.configure(
        connection=connection,
        dialect_name="postgresql",
        dialect_opts={"paramstyle": "named"},  # else printed SQL would have each % doubled
        target_metadata=Base.metadata,
        version_table_schema=SCHEMA,
        include_schemas=True,
        # The database is the application's too, and autogenerate must not see its tables.
        include_name=lambda name, kind, _parents: kind != "schema" or name == SCHEMA,
    )
    with context.begin_transaction():
        if context.is_offline_mode():
            context.execute(f"CREATE SCHEMA IF NOT EXISTS {SCHEMA}")
        context.run_migrations()


if context.is_offline_mode() or "connection" in context.config.attributes:
    run_migrations(context.config.attributes.get("connection"))
else:
    try:
        with migration_transaction(Database(load_common_settings().database.url)) as own_connection:
            run_migrations(own_connection)
    except (SettingsError, DatabaseError, SchemaError) as error:
        sys.exit(str(error))
