"""Telling whether the schema is the one that this release needs, and whether this role may use it."""

from notifyd.store.database import Database

REVISION = "0002"
IS_CURRENT = f"(SELECT version_num FROM notifyd.alembic_version) = '{REVISION}'"
"""For statements that must do nothing once the schema is newer than this release."""

_HAS_VERSION = "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'notifyd' AND tablename = 'alembic_version')"
VERSION = "SELECT version_num FROM notifyd.alembic_version"
TRIGGER_IS_ON = """
    SELECT tgenabled <> 'D' FROM pg_trigger
    WHERE tgrelid = 'notifyd.queue'::regclass AND tgname = 'wake_processor'
"""
_MISSING_PRIVILEGES = """
    SELECT privilege || ' on notifyd.' || name AS missing
    FROM unnest(%(tables)s::text[]) AS name,
        unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege
    WHERE NOT has_table_privilege('notifyd.' || name, privilege)
"""


class SchemaError(Exception):
    pass


def require_current_schema(database: Database) -> None:
    found = database.value(VERSION) if database.value(_HAS_VERSION) else None
    if found is None:
        raise SchemaError("the database has no notifyd tables yet: run `notifyd migrate`")
    if found != REVISION:
        raise other_revision(found)


def server_version(database: Database) -> str:
    return str(database.value("SHOW server_version"))


def missing_privileges(database: Database, *tables: str) -> list[str]:
    return [row["missing"] for row in database.execute(_MISSING_PRIVILEGES, {"tables": list(tables)})]


def wake_trigger_is_on(database: Database) -> bool:
    return bool(database.value(TRIGGER_IS_ON))


def other_revision(found: str) -> SchemaError:
    return SchemaError(
        f"the schema is at revision {found} and this release needs {REVISION}: "
        "run `notifyd migrate` if the schema is older, or upgrade notifyd if it is newer"
    )
