"""The rights that each kind of role needs. `notifyd grant` gives them, and `notifyd check` looks for the daemon's."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from psycopg import sql

from notifyd.config.settings import CommonSettings
from notifyd.model import columns
from notifyd.store.database import Database

_READ, _WRITE = "SELECT", "SELECT, INSERT, UPDATE, DELETE"
_OUTCOME = "id, status, last_error, metadata, finished_at, merged_into"
_CAME_BACK = "id, row_id, kind, status, detail, bad_address, created_at"

_IS_OWNER = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'notifyd.queue'::regclass"
_HAS_ROLE = "SELECT EXISTS (SELECT FROM pg_roles WHERE rolname = %(role)s)"
_MISSING = """
    SELECT privilege || ' on notifyd.' || name AS missing
    FROM unnest(%(names)s::text[]) AS name, unnest(%(privileges)s::text[]) AS privilege
    WHERE NOT CASE privilege
        WHEN 'EXECUTE' THEN has_function_privilege(('notifyd.' || name)::regproc, privilege)
        ELSE has_table_privilege('notifyd.' || name, privilege)
    END
"""


class Right(NamedTuple):
    privileges: str
    names: str
    """Tables or functions, with spaces between them."""


FOR_A_PRODUCER = [
    Right(f"SELECT (id, idempotency_key), INSERT ({', '.join(columns.WRITTEN)})", "queue"),
    Right(f"SELECT ({_OUTCOME})", "messages"),
    Right(f"SELECT ({_CAME_BACK})", "feedback"),
    Right("EXECUTE", "cancel cancel_key opt_out opt_in opt_outs report"),
]
FOR_THE_COMMANDS = [
    Right(_WRITE, "pauses daemons refusals suppressions"),
    Right("SELECT, UPDATE", "feedback"),
    Right("SELECT, DELETE", "receipts"),
    Right(_READ, "queue_id_seq"),
    Right("EXECUTE", "suppress record_feedback"),
]
"""Mail is sent without these, so that the first release's GRANTs are enough."""


def for_sending(settings: CommonSettings, tables_in_use: Collection[str]) -> Iterator[Right]:
    """`tables_in_use` names tables of the settings, since `settings` may lack those that hold a login."""
    yield Right(_WRITE, "queue audit leases outages")
    yield Right(_READ, "messages alembic_version")
    if any(relay.limits for relay in settings.relays):
        yield Right(_WRITE, "usage reservations")
    if any(relay.receipt_wait for relay in settings.relays):
        yield Right("SELECT, DELETE", "receipts")
    if settings.unsubscribe.url:
        yield Right(_READ, "link_key")
    if "imap" in tables_in_use:
        yield Right(_WRITE, "mailboxes")
        yield Right("EXECUTE", "record_feedback")


def for_the_daemon(settings: CommonSettings, tables_in_use: Collection[str]) -> list[Right]:
    tokens = [Right(_WRITE, "refresh_tokens")] if "oauth2" in tables_in_use else []
    return list(dict.fromkeys([*for_sending(settings, tables_in_use), *FOR_THE_COMMANDS, *tokens]))


def for_the_web(settings: CommonSettings) -> Iterator[Right]:
    pages = settings.web
    yield Right(_READ, "alembic_version")
    if settings.unsubscribe.listen or (pages.listen and pages.show_bodies and settings.unsubscribe.url):
        yield Right(_READ, "link_key")
    if settings.unsubscribe.listen:
        yield Right("EXECUTE", "set_subscribed")
    if settings.webhooks.listen:
        yield Right("EXECUTE", "record_feedback")
    if pages.listen:
        yield Right(_READ, "messages queue audit suppressions feedback leases outages refusals usage reservations")
    if pages.listen and pages.actions:
        yield Right("INSERT, UPDATE, DELETE", "queue")
        yield Right("INSERT, UPDATE", "audit")
        yield Right("UPDATE", "feedback outages refusals")
        yield Right("DELETE", "suppressions")
        yield Right("SELECT, DELETE", "receipts")


def statements(rights: list[Right], role: str) -> list[str]:
    objects = ["USAGE ON SCHEMA notifyd"]
    for privileges, names in rights:
        kind = "FUNCTION " if privileges == "EXECUTE" else ""
        objects.append(f"{privileges} ON {kind}{', '.join(f'notifyd.{name}' for name in names.split())}")
    return [f"GRANT {each} TO {sql.Identifier(role).as_string()};" for each in objects]


def why_not_to_grant(database: Database, role: str) -> str | None:
    """PostgreSQL only warns if a GRANT is not ours to give, and takes the name "public" for everybody."""
    if not database.value(_IS_OWNER):
        return "only the schema's owner can grant; give its URL with --database"
    if not database.value(_HAS_ROLE, {"role": role}):
        return f"there is no role '{role}'; make it with createuser"
    return None


def missing(database: Database, rights: list[Right]) -> list[str]:
    return [
        row["missing"]
        for privileges, names in rights
        for row in database.execute(_MISSING, {"names": names.split(), "privileges": privileges.split(", ")})
    ]
