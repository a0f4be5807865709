"""Holds, and a check of JSON's numbers that takes linear time.

Every statement can be repeated, so an upgrade that was interrupted can be run again.
"""

from alembic import op

from notifyd.store.locking import lock_politely

revision = "0003"
down_revision = "0002"

TABLES = """
ALTER TABLE notifyd.outages ADD COLUMN IF NOT EXISTS holds jsonb NOT NULL DEFAULT '[]';
"""

READING = """
-- 1e131000 is stored in a few bytes, and spelt out in 131,001. jsonb_path_query would take quadratic time.
CREATE OR REPLACE FUNCTION notifyd.json_text(value jsonb) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
BEGIN
    IF EXISTS (
        SELECT FROM jsonb_array_elements(jsonb_path_query_array(value, 'strict $.** ? (@.type() == "number")')) AS one
        WHERE length(one::text) > 100
    ) THEN
        RETURN '"long number"';
    END IF;
    RETURN value::text;
END $$;
"""

# Release 0.1.0 doesn't name its revision. Later ones do, and stop by themselves on a newer schema.
STOP_OLDER_DAEMONS = """
CREATE OR REPLACE TRIGGER refuse_older_archiving AFTER DELETE ON notifyd.queue FOR EACH ROW
    WHEN (num_nonnulls(OLD.route, OLD.return_path, OLD.template, OLD.locale, OLD.digest_key, OLD.category, OLD.data,
            OLD.merged_into) > 0
        AND coalesce(current_setting('notifyd.revision', true), '') = '')
    EXECUTE FUNCTION notifyd.refuse_older_archiving();
"""


def upgrade() -> None:
    op.execute(lock_politely("notifyd.queue, notifyd.outages", "ACCESS EXCLUSIVE"))
    for statements in (TABLES, READING, STOP_OLDER_DAEMONS):
        op.execute(statements)


def downgrade() -> None:
    """The function and the trigger stay, since they also serve revision 0002."""
    op.execute("DELETE FROM notifyd.outages WHERE reason = ''")
    op.execute("ALTER TABLE notifyd.outages DROP COLUMN holds")
