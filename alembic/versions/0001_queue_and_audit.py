"""The queue, the audit table, and the daemons' own small tables."""

from alembic import op

revision = "0001"
down_revision = None

SHARED_COLUMNS = """
    recipient text NOT NULL,
    cc text,
    bcc text,
    reply_to text,
    sender text,
    subject text,
    body_text text,
    body_html text,
    headers jsonb,
    attachments jsonb,
    raw bytea,
    retries_left integer NOT NULL DEFAULT 30,
    priority smallint NOT NULL DEFAULT 0,
    send_after timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz,
    idempotency_key text,
    resend_if_uncertain boolean NOT NULL DEFAULT true,
    metadata jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    handed_over_at timestamptz,
    message_id text,
    last_error text,
    attempts jsonb NOT NULL DEFAULT '[]',
    recipient_status jsonb NOT NULL DEFAULT '{}',
    uncertain_attempts integer NOT NULL DEFAULT 0,
    retry_of bigint
"""
SHARED_NAMES = ", ".join(line.split()[0] for line in SHARED_COLUMNS.strip().splitlines())
FINAL_STATUSES = "'done', 'partial', 'rejected', 'expired', 'uncertain', 'cancelled', 'duplicate'"

# By default vacuum waits for a fifth of a table to be dead, and a backlog would be claimed through the
# remains. Truncating takes a lock that the application's INSERT would wait for.
VACUUM_OFTEN = """
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000,
    autovacuum_analyze_scale_factor = 0.05, autovacuum_vacuum_cost_delay = 1, vacuum_truncate = false
"""

QUEUE = f"""
CREATE TABLE notifyd.queue (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    status text NOT NULL DEFAULT 'incomplete',
    {SHARED_COLUMNS},
    finished_at timestamptz,
    next_try_at timestamptz,
    due_at timestamptz NOT NULL GENERATED ALWAYS AS (GREATEST(send_after, next_try_at)) STORED,
    date_header text,
    tries_spent integer NOT NULL DEFAULT 0,
    abandoned_claims integer NOT NULL DEFAULT 0,
    claim uuid,
    hand_over jsonb,
    CONSTRAINT queue_status_is_known CHECK (status IN ('incomplete', {FINAL_STATUSES})),
    CONSTRAINT queue_counts_are_not_negative
        CHECK (LEAST(retries_left, uncertain_attempts, tries_spent, abandoned_claims) >= 0),
    CONSTRAINT queue_history_has_its_shape
        CHECK (jsonb_typeof(attempts) = 'array' AND jsonb_typeof(recipient_status) = 'object'
               AND NOT recipient_status @? '$.* ? (!exists(@.status))'),
    CONSTRAINT queue_hand_over_has_a_claim CHECK (hand_over IS NULL OR claim IS NOT NULL)
) WITH ({VACUUM_OFTEN});

-- Uncompressed, so that the stored size is the true size, and an oversized row is known unread.
ALTER TABLE notifyd.queue ALTER headers SET STORAGE EXTERNAL, ALTER attachments SET STORAGE EXTERNAL;

CREATE INDEX queue_due ON notifyd.queue (priority, due_at, id)
    WHERE status = 'incomplete' AND retries_left > 0 AND claim IS NULL;
CREATE INDEX queue_claimed ON notifyd.queue (claim) WHERE claim IS NOT NULL;
CREATE INDEX queue_finished ON notifyd.queue (id) WHERE status <> 'incomplete' AND claim IS NULL;
CREATE UNIQUE INDEX queue_idempotency_key ON notifyd.queue (idempotency_key);
CREATE UNIQUE INDEX queue_retry_of ON notifyd.queue (retry_of) WHERE retry_of IS NOT NULL;

CREATE FUNCTION notifyd.wake_processor() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NOTIFY notifyd;
    RETURN NULL;
END $$;
CREATE TRIGGER wake_processor AFTER INSERT ON notifyd.queue
    FOR EACH STATEMENT EXECUTE FUNCTION notifyd.wake_processor();
"""

AUDIT = rf"""
CREATE TABLE notifyd.audit (
    id bigint PRIMARY KEY,
    status text NOT NULL,
    {SHARED_COLUMNS},
    finished_at timestamptz NOT NULL DEFAULT now(),
    archived_at timestamptz NOT NULL DEFAULT now(),
    purged_at timestamptz,
    CONSTRAINT audit_status_is_final CHECK (status IN ({FINAL_STATUSES}))
);

-- The words of the address columns. A rejected row may hold anything, and an index entry that is too long
-- would stop the janitor: hence the cuts.
CREATE FUNCTION notifyd.addressees(recipient text, cc text, bcc text) RETURNS text[]
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT string_to_array(
        lower(translate(
            substr(recipient, 1, 100000)
                || coalesce(' ' || substr(cc, 1, 100000), '') || coalesce(' ' || substr(bcc, 1, 100000), ''),
            E'<>,;()\t\r\n', '         '
        )),
        ' ', ''
    )::varchar(254)[]::text[]
$$;

CREATE INDEX audit_finished ON notifyd.audit (finished_at) INCLUDE (status);
CREATE INDEX audit_failed ON notifyd.audit (id) WHERE status <> 'done';
CREATE INDEX audit_unpurged ON notifyd.audit (finished_at) WHERE purged_at IS NULL;
CREATE INDEX audit_addressees ON notifyd.audit USING gin (notifyd.addressees(recipient, cc, bcc));
CREATE INDEX audit_idempotency_key ON notifyd.audit (idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX audit_retry_of ON notifyd.audit (retry_of) WHERE retry_of IS NOT NULL;

CREATE VIEW notifyd.messages AS
    SELECT id, status, {SHARED_NAMES}, finished_at,
           NULL::timestamptz AS archived_at, NULL::timestamptz AS purged_at
    FROM notifyd.queue
    UNION ALL
    SELECT id, status, {SHARED_NAMES}, finished_at, archived_at, purged_at FROM notifyd.audit;
"""

BOOKKEEPING = f"""
CREATE TABLE notifyd.leases (claim uuid PRIMARY KEY, ends_at timestamptz NOT NULL) WITH ({VACUUM_OFTEN});

CREATE TABLE notifyd.outages (
    relay text PRIMARY KEY,
    reason text NOT NULL,
    since timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now()
);
"""


def upgrade() -> None:
    for statements in (QUEUE, AUDIT, BOOKKEEPING):
        op.execute(statements)


def downgrade() -> None:
    op.execute("DROP VIEW notifyd.messages")
    op.execute("DROP TABLE notifyd.queue, notifyd.audit, notifyd.leases, notifyd.outages")
    op.execute("DROP FUNCTION notifyd.wake_processor, notifyd.addressees")
