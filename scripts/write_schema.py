"""Prints notifyd/client/schema.sql, from the migrations. `make generate` runs this."""

import io
import re

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory

from notifyd.store.migrations import MIGRATION_LOCK, migrations_directory

# One statement, since some drivers and migration tools take no more, and it needs no transaction round it.
_SCRIPT = """\
-- Makes notifyd's tables, or upgrades them to revision {head}. It is safe to repeat.
-- Generated from notifyd's migrations, so don't edit it.
DO $notifyd$
DECLARE
    found_revision text := '';
    usual_lock_timeout text := current_setting('lock_timeout');
    usual_statement_timeout text := current_setting('statement_timeout');
BEGIN
PERFORM pg_advisory_xact_lock({lock});
IF current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII') THEN
    RAISE EXCEPTION 'notifyd needs a database in UTF8';
ELSIF to_regnamespace('notifyd') IS NULL THEN
    CREATE SCHEMA notifyd;
ELSIF to_regclass('notifyd.alembic_version') IS NOT NULL THEN
    found_revision := coalesce((SELECT version_num FROM notifyd.alembic_version), '');
END IF;
{steps}
IF found_revision <> '{head}' THEN
    RAISE EXCEPTION 'the schema notifyd is at revision %, which is newer than this script', found_revision;
END IF;
PERFORM set_config('lock_timeout', usual_lock_timeout, true);
PERFORM set_config('statement_timeout', usual_statement_timeout, true);
END $notifyd$;
"""
_STEP = """
IF found_revision = '{before}' THEN

{sql}

found_revision := '{after}';
END IF;
"""


def _upgrade(config: Config, before: str, after: str) -> str:
    config.output_buffer = written = io.StringIO()
    command.upgrade(config, f"{before or 'base'}:{after}", sql=True)
    sql = re.sub(
        r"(?m)^(BEGIN|COMMIT);$| RETURNING notifyd.alembic_version.version_num|(?<=;);$", "", written.getvalue()
    )
    sql = sql.replace("CREATE SCHEMA IF NOT EXISTS notifyd;", "")
    sql = sql.replace("CREATE TABLE notifyd.alembic_version", "CREATE TABLE IF NOT EXISTS notifyd.alembic_version")
    return _STEP.format(before=before, after=after, sql=re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m) +$", "", sql)).strip())


def source() -> str:
    config = Config()
    config.set_main_option("script_location", str(migrations_directory()).replace("%", "%%"))
    revisions = sorted(each.revision for each in ScriptDirectory.from_config(config).walk_revisions())
    steps = [_upgrade(config, before, after) for before, after in zip(["", *revisions], revisions, strict=False)]
    return _SCRIPT.format(head=revisions[-1], lock=MIGRATION_LOCK, steps="".join(steps))


if __name__ == "__main__":
    print(source(), end="")
