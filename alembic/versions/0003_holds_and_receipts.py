"""Holds; receipts, and indexes for matching a report to its mail; functions to cancel and to opt out.

One short transaction changes the catalogue and rewrites no table. Large tables are then indexed without a lock.
Every statement can be repeated, so an upgrade that was interrupted between the two can be run again.
"""

from alembic import context, op
from sqlalchemy import text

from notifyd.store.locking import lock_politely

revision = "0003"
down_revision = "0002"

FIRST_COLUMNS = """
    id, status, recipient, cc, bcc, reply_to, sender, subject, body_text, body_html, headers, attachments, raw,
    retries_left, priority, send_after, expires_at, idempotency_key, resend_if_uncertain, metadata, created_at,
    handed_over_at, message_id, last_error, attempts, recipient_status, uncertain_attempts, retry_of, finished_at
"""
LATER_COLUMNS = "route, return_path, template, locale, digest_key, category, data, merged_into, date_header, tag"
DEFINER = "LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp"

TABLES = f"""
ALTER TABLE notifyd.outages ADD COLUMN IF NOT EXISTS holds jsonb NOT NULL DEFAULT '[]';
ALTER TABLE notifyd.queue
    ADD COLUMN IF NOT EXISTS tag text, ADD COLUMN IF NOT EXISTS awaits_receipt boolean NOT NULL DEFAULT false,
    ADD COLUMN IF NOT EXISTS digest_group bigint;
ALTER TABLE notifyd.audit ADD COLUMN IF NOT EXISTS tag text;
ALTER TABLE notifyd.feedback DROP CONSTRAINT feedback_kind_is_known, ADD CONSTRAINT feedback_kind_is_known
    CHECK (kind IN ('delivered', 'bounced', 'delayed', 'complained', 'unsubscribed')) NOT VALID;

CREATE OR REPLACE VIEW notifyd.messages AS
    SELECT {FIRST_COLUMNS}, NULL::timestamptz AS archived_at, NULL::timestamptz AS purged_at, {LATER_COLUMNS}
    FROM notifyd.queue
    UNION ALL
    SELECT {FIRST_COLUMNS}, archived_at, purged_at, {LATER_COLUMNS} FROM notifyd.audit;

CREATE TABLE IF NOT EXISTS notifyd.receipts (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    row_id bigint NOT NULL,
    address text
);
"""

READING = r"""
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

-- The words of the relay's 250s, among which is its own id for the mail. The cut keeps an index entry short enough.
CREATE OR REPLACE FUNCTION notifyd.reply_words(attempts jsonb) RETURNS text[] LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT array_remove(array_remove(array_remove(string_to_array(
        translate(
            jsonb_path_query_array(attempts, '$[*] ? (@.outcome == "sent").reply')::text, '[]<>(),;="\', '           '
        ), ' '
    ), ''), '250'), '2.0.0')::varchar(200)[]::text[]
$$;
"""

WRITE_STATES = """
CREATE OR REPLACE FUNCTION notifyd.write_states(changes json, ids bigint[])
RETURNS TABLE (place integer, new_version text) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    UPDATE notifyd.queue SET
        status = new.status, retries_left = new.retries_left, uncertain_attempts = new.uncertain_attempts,
        attempts = new.attempts, recipient_status = new.recipient_status, last_error = new.last_error,
        message_id = new.message_id, date_header = new.date_header, tries_spent = new.tries_spent,
        abandoned_claims = new.abandoned_claims, claim = new.claim, hand_over = new.hand_over,
        tag = coalesce(new.tag, queue.tag), awaits_receipt = new.awaits_receipt IS TRUE,
        subject = coalesce(new.rendering ->> 'subject', subject),
        body_text = coalesce(new.rendering ->> 'body_text', body_text),
        body_html = coalesce(new.rendering ->> 'body_html', body_html),
        handed_over_at = CASE WHEN new.hands_over THEN now() ELSE handed_over_at END,
        next_try_at = CASE WHEN new.wait > 0 THEN LEAST(
            now() + make_interval(secs => new.wait),
            -- The wait for a receipt leaves a minute in which to send again, or else half of the time that is left.
            CASE WHEN new.awaits_receipt AND isfinite(expires_at)
                THEN GREATEST(expires_at - interval '1 minute', now() + (expires_at - now()) / 2) END
        ) ELSE next_try_at END,
        finished_at = CASE WHEN new.status <> 'incomplete' THEN coalesce(finished_at, now()) END
    FROM json_to_recordset(changes) AS new (
        position integer, id bigint, version text, status text, retries_left integer, uncertain_attempts integer,
        attempts jsonb, recipient_status jsonb, last_error text, message_id text, date_header text,
        tries_spent integer, abandoned_claims integer, claim uuid, hand_over jsonb, hands_over boolean, wait float,
        rendering jsonb, tag text, awaits_receipt boolean
    )
    WHERE queue.id = ANY(ARRAY(
            SELECT id FROM notifyd.queue WHERE id = ANY(ids) FOR NO KEY UPDATE SKIP LOCKED
        ))
        AND queue.id = new.id AND queue.xmin::text = new.version
        AND (new.hands_over AND expires_at <= now()) IS NOT TRUE
    RETURNING new.position, queue.xmin::text;
END $$;
"""

# Release 0.1.0 doesn't name its revision. Later ones do, and stop by themselves on a newer schema.
STOP_OLDER_DAEMONS = """
CREATE OR REPLACE TRIGGER refuse_older_archiving AFTER DELETE ON notifyd.queue FOR EACH ROW
    WHEN (num_nonnulls(OLD.route, OLD.return_path, OLD.template, OLD.locale, OLD.digest_key, OLD.category, OLD.data,
            OLD.merged_into) > 0
        AND coalesce(current_setting('notifyd.revision', true), '') = '')
    EXECUTE FUNCTION notifyd.refuse_older_archiving();

CREATE OR REPLACE FUNCTION notifyd.refuse_older_purge() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('application_name') = 'notifyd' THEN
        RAISE EXCEPTION 'this daemon is older than the schema: upgrade notifyd, and restart it';
    END IF;
    NEW.data := NULL; -- a script, or a daemon under another name, doesn't know this column
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER refuse_older_purge BEFORE UPDATE OF purged_at ON notifyd.audit FOR EACH ROW
    WHEN (NEW.purged_at IS NOT NULL AND coalesce(current_setting('notifyd.revision', true), '') = '')
    EXECUTE FUNCTION notifyd.refuse_older_purge();
"""
FINISH_OLDER_PURGES = "UPDATE notifyd.audit SET data = NULL WHERE purged_at IS NOT NULL AND data IS NOT NULL"

CANCELLING = f"""
-- A status never says unsent if the mail may have been sent.
CREATE OR REPLACE FUNCTION notifyd.cancel_only_unsent() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF OLD.status <> 'incomplete' THEN
        RETURN NULL;
    ELSIF OLD.recipient_status @? '$.*.may_have_it' THEN
        NEW.status := 'uncertain';
    ELSIF OLD.recipient_status @? '$.*.status ? (@ == "sent")' THEN
        NEW.status := 'partial';
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER cancel_only_unsent BEFORE UPDATE OF status ON notifyd.queue FOR EACH ROW
    WHEN (NEW.status = 'cancelled' AND OLD.status <> 'cancelled') EXECUTE FUNCTION notifyd.cancel_only_unsent();

CREATE OR REPLACE FUNCTION notifyd.cancel(id bigint) RETURNS boolean {DEFINER} AS $$
DECLARE
    is_stopped boolean;
BEGIN
    UPDATE notifyd.queue SET status = 'cancelled', finished_at = now()
    WHERE queue.id = cancel.id AND status = 'incomplete' AND hand_over IS NULL
    RETURNING status = 'cancelled' INTO is_stopped;
    RETURN is_stopped IS TRUE;
END $$;

CREATE OR REPLACE FUNCTION notifyd.cancel_key(key text) RETURNS boolean {DEFINER} AS $$
BEGIN
    RETURN notifyd.cancel((SELECT id FROM notifyd.queue WHERE idempotency_key = key));
END $$;
"""

ARGUMENTS = "who ALIAS FOR address; what ALIAS FOR category;"
ITS_OPT_OUTS = """
    reason = 'unsubscribed' AND notifyd.bare_address(entry.address) = ANY(ARRAY(SELECT notifyd.spellings(who)))
"""
IN_THE_CATEGORY = "coalesce(lower(btrim(entry.category)), '') = coalesce(lower(btrim(what)), '')"
OPTING_OUT = f"""
-- RFC 3492. The unsubscribe link stores a domain in this form, and PostgreSQL has no function for it.
CREATE OR REPLACE FUNCTION notifyd.punycode(label text) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    points integer[] := ARRAY(SELECT ascii(string_to_table(label, NULL)));
    encoded text := regexp_replace(label, '[^[:ascii:]]', '', 'g');
    basic integer := length(encoded);
    done integer := basic;
    state bigint := 128 * (basic + 1); -- a decoder's code point and place, as one number
    bias integer := 72;
    point integer; place integer; delta bigint; rest bigint; step integer; threshold integer;
    digits text := 'abcdefghijklmnopqrstuvwxyz0123456789';
BEGIN
    IF encoded = label THEN
        RETURN label;
    END IF;
    encoded := 'xn--' || encoded || CASE WHEN basic > 0 THEN '-' ELSE '' END;
    FOR point, place IN
        SELECT code, (SELECT count(*) FROM unnest(points[1:at - 1]) AS earlier WHERE earlier <= code)
        FROM unnest(points) WITH ORDINALITY AS one (code, at) WHERE code > 127 ORDER BY code, at
    LOOP
        delta := point::bigint * (done + 1) + place - state;
        rest := delta;
        FOR step IN 36 .. 360 BY 36 LOOP
            threshold := LEAST(26, GREATEST(1, step - bias));
            EXIT WHEN rest < threshold;
            encoded := encoded || substr(digits, threshold + mod(rest - threshold, 36 - threshold)::integer + 1, 1);
            rest := (rest - threshold) / (36 - threshold);
        END LOOP;
        encoded := encoded || substr(digits, rest::integer + 1, 1);
        delta := delta / CASE WHEN done = basic THEN 700 ELSE 2 END;
        done := done + 1;
        delta := delta + delta / done;
        step := 0;
        WHILE delta > 455 LOOP
            delta := delta / 35;
            step := step + 36;
        END LOOP;
        bias := step + 36 * delta / (delta + 38);
        state := point::bigint * (done + 1) + place + 1;
    END LOOP;
    RETURN encoded;
END $$;

CREATE OR REPLACE FUNCTION notifyd.spellings(address text) RETURNS SETOF text LANGUAGE sql IMMUTABLE AS $$
    SELECT DISTINCT local_part || '@' || domain FROM regexp_match(notifyd.bare_address(address), '(.*)@(.*)') AS part,
        unnest(ARRAY[btrim(part[1], '"'), '"' || btrim(part[1], '"') || '"']) AS local_part,
        unnest(ARRAY[part[2], array_to_string(ARRAY(SELECT notifyd.punycode(string_to_table(part[2], '.'))), '.')])
            AS domain
    WHERE part IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION notifyd.opt_out(address text, category text) RETURNS boolean {DEFINER} AS $$
DECLARE {ARGUMENTS}
BEGIN
    IF NOT EXISTS (SELECT notifyd.spellings(address)) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'opt_out needs an e-mail address';
    END IF;
    RETURN NOT EXISTS (SELECT FROM notifyd.suppressions AS entry WHERE {ITS_OPT_OUTS} AND {IN_THE_CATEGORY})
        AND notifyd.suppress(address, nullif(btrim(category), ''), 'unsubscribed', 'by the application');
END $$;

CREATE OR REPLACE FUNCTION notifyd.opt_in(address text, category text) RETURNS boolean {DEFINER} AS $$
DECLARE {ARGUMENTS}
BEGIN
    DELETE FROM notifyd.suppressions AS entry WHERE {ITS_OPT_OUTS} AND {IN_THE_CATEGORY};
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION notifyd.opt_outs(address text) RETURNS TABLE (category text) STABLE {DEFINER} AS $$
DECLARE who ALIAS FOR address;
BEGIN
    RETURN QUERY SELECT DISTINCT nullif(lower(btrim(entry.category)), '') FROM notifyd.suppressions AS entry
    WHERE {ITS_OPT_OUTS} ORDER BY 1;
END $$;
"""

RECIPIENT_MATCHES = """
    mail.handed_over_at IS NOT NULL AND strpos(person.key, '@') > 0
    AND (person.value ->> 'status' IN ('sent', 'pending') OR person.value ? 'may_have_it')
    AND coalesce(lower(person.key) = who, mail.recipient_status - person.key = '{}')
"""
FEEDBACK = rf"""
-- The newest two mails that a report may be about. With no address, the mail must have had one recipient.
CREATE OR REPLACE FUNCTION notifyd.reported_mail(given_id text, relay_ids text[], who text)
RETURNS TABLE (row_id bigint, address text, its_category text) {DEFINER}
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off
SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
    bare_id text := btrim(given_id, E'<> \t\r\n');
    its_tag text := (SELECT id FROM unnest(relay_ids || bare_id) AS id WHERE id ~ '^notifyd-[0-9a-f]+$' LIMIT 1);
BEGIN
    -- A tag alone decides, since another database may have a mail with the same Message-ID.
    IF its_tag IS NOT NULL THEN
        RETURN QUERY SELECT mail.id, person.key, nullif(btrim(mail.category), '')
        FROM notifyd.messages AS mail, jsonb_each(mail.recipient_status) AS person
        WHERE mail.tag = its_tag AND {RECIPIENT_MATCHES} LIMIT 1;
        RETURN;
    END IF;

    RETURN QUERY SELECT mail.id, person.key, nullif(btrim(mail.category), '')
    FROM notifyd.messages AS mail, jsonb_each(mail.recipient_status) AS person
    WHERE hashtextextended(message_id, 0) IN (hashtextextended('<' || bare_id || '>', 0), hashtextextended(bare_id, 0))
        AND message_id IN ('<' || bare_id || '>', bare_id) AND {RECIPIENT_MATCHES}
    ORDER BY mail.id + 0 DESC LIMIT 2;
    IF FOUND THEN
        RETURN;
    END IF;

    -- SES puts the id of its 250 before the @ of a Message-ID of its own. A word, a host name or the time is in many
    -- replies, and so proves nothing.
    relay_ids := ARRAY(
        SELECT id FROM unnest(relay_ids || bare_id || split_part(bare_id, '@', 1)) AS id
        WHERE id ~ '^(?=.*\d).{{6}}|.{{16}}'
            AND id !~* '^[^@]*\.[a-z]{{2,}}$|^1\d{{9}}$' AND lower(id) IS DISTINCT FROM who
    );
    RETURN QUERY SELECT mail.id, person.key, nullif(btrim(mail.category), '')
    FROM notifyd.messages AS mail, jsonb_each(mail.recipient_status) AS person
    WHERE attempts <> '[]' AND notifyd.reply_words(attempts) && relay_ids AND {RECIPIENT_MATCHES}
        AND regexp_split_to_array(person.value ->> 'reply', '[][\s<>(),;=]+') && relay_ids
    ORDER BY mail.id + 0 DESC LIMIT 2;
END $$;

-- The kind "accepted" is only a receipt. Without is_sure, the report may be about any of the mail's recipients.
CREATE OR REPLACE FUNCTION notifyd.record_feedback(
    given_id text, relay_ids text[], who text, what text, is_bad boolean, note text, code text,
    is_sure boolean DEFAULT true
) RETURNS TABLE (row_id bigint, recipient text, is_new boolean) {DEFINER}
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    its_category text;
    matches integer;
    standings jsonb;
BEGIN
    SELECT *, count(*) OVER () INTO row_id, recipient, its_category, matches
    FROM notifyd.reported_mail(given_id, relay_ids, notifyd.bare_address(who)) LIMIT 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT recipient_status INTO standings FROM notifyd.messages WHERE id = row_id;
    IF NOT is_sure AND standings - recipient <> '{{}}' THEN
        recipient := NULL;
    END IF;

    -- A recipient who is not yet "sent" may be in doubt, now or soon. Two mails with one Message-ID prove neither.
    IF what <> 'unsubscribed' AND matches = 1 AND (
        standings -> recipient ->> 'status' <> 'sent'
        OR recipient IS NULL AND NOT standings @? '$.*.status ? (@ == "sent")'
    ) THEN
        INSERT INTO notifyd.receipts (row_id, address) VALUES (row_id, recipient);
        PERFORM pg_notify('notifyd', '') FROM pg_trigger
        WHERE tgrelid = 'notifyd.queue'::regclass AND tgname = 'wake_processor' AND tgenabled <> 'D';
    END IF;

    is_bad := what = 'bounced' AND is_bad IS TRUE AND recipient IS NOT NULL;
    note := left(note, 500);
    code := coalesce(left(code, 20), substring(note FROM '(?<![\w.])[245]\.\d\.\d{{1,3}}(?!\.?\w)'));
    INSERT INTO notifyd.feedback (row_id, address, kind, status, detail, bad_address)
    SELECT row_id, recipient, what, code, note, is_bad
    WHERE what <> 'accepted' AND (recipient IS NOT NULL OR NOT EXISTS (
        SELECT FROM notifyd.feedback AS known
        WHERE known.row_id = record_feedback.row_id AND known.address IS NULL AND known.kind = what
    ))
    ON CONFLICT DO NOTHING;
    is_new := FOUND;
    IF is_new AND recipient IS NOT NULL AND what = 'unsubscribed' THEN
        PERFORM notifyd.suppress(recipient, its_category, 'unsubscribed', note);
    ELSIF is_new AND recipient IS NOT NULL AND (is_bad OR what = 'complained') THEN
        PERFORM notifyd.suppress(recipient, NULL, CASE WHEN is_bad THEN 'bounce' ELSE 'complaint' END, note);
    END IF;
    RETURN NEXT;
END $$;

CREATE OR REPLACE FUNCTION notifyd.report(
    message_id text, address text, kind text, bad_address boolean DEFAULT false, detail text DEFAULT NULL
) RETURNS boolean {DEFINER} AS $$
BEGIN
    IF (kind IN ('delivered', 'bounced', 'delayed', 'complained', 'unsubscribed')) IS NOT TRUE THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'kind must be delivered, bounced, delayed, complained or unsubscribed';
    END IF;
    -- Only a complaint may hide who made it.
    RETURN (address IS NOT NULL OR kind = 'complained')
        AND EXISTS (SELECT FROM notifyd.record_feedback(message_id, '{{}}', address, kind, bad_address, detail, NULL));
END $$;
"""

SUBSCRIPTIONS = rf"""
-- For the unsubscribe page. The reason "this" is an opt-out of exactly that category, which the page can undo.
CREATE OR REPLACE FUNCTION notifyd.subscription(mail bigint, spellings text[], what text)
RETURNS TABLE (sender text, raw_from bytea, reasons text[]) STABLE {DEFINER} AS $$
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
BEGIN
    -- So that the GRANTs written for revision 0002 are still enough.
    IF NOT has_function_privilege(caller, 'notifyd.set_subscribed'::regproc, 'EXECUTE') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for function set_subscribed';
    END IF;
    RETURN QUERY SELECT left(sent.sender, 1000), decode(substring(
        encode(substring(sent.raw FOR 20000), 'escape') FROM '(?in)^from[:].*(?:\n[ \t].*)*'
    ), 'escape'), ARRAY(
        SELECT CASE WHEN reason = 'unsubscribed' AND btrim(category) <> '' THEN 'this' ELSE reason END
        FROM notifyd.suppressions
        WHERE notifyd.bare_address(address) = ANY(ARRAY(SELECT notifyd.bare_address(unnest(spellings))))
            AND (reason <> 'unsubscribed' OR coalesce(lower(btrim(category)), '') IN ('', lower(what)))
    ) FROM (SELECT) AS one LEFT JOIN notifyd.messages AS sent ON sent.id = mail;
END $$;
"""

# The new table is for whoever may write the daemons' notes. The new function takes the place of the old one.
OLD_RECORD = "notifyd.record_feedback(text, text[], text, text, boolean, text, text)"
NEW_RECORD = "notifyd.record_feedback(text, text[], text, text, boolean, text, text, boolean)"
PUBLIC_FUNCTIONS = ["notifyd.reply_words", "notifyd.subscription"]
OTHER_FUNCTIONS = [
    *(f"notifyd.{name}" for name in ("cancel", "cancel_key", "opt_out", "opt_in", "opt_outs")),
    *(f"notifyd.{name}" for name in ("spellings", "punycode", "cancel_only_unsent", "refuse_older_purge")),
]
GRANTS = f"""
GRANT EXECUTE ON FUNCTION {", ".join(PUBLIC_FUNCTIONS)} TO PUBLIC;
REVOKE ALL ON FUNCTION {NEW_RECORD}, {", ".join(OTHER_FUNCTIONS)} FROM PUBLIC;
DO $$
DECLARE
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = 'notifyd.queue'::regclass);
    who regrole;
    name text;
BEGIN
    FOR who IN SELECT grantee FROM pg_class, aclexplode(relacl)
        WHERE oid = 'notifyd.outages'::regclass AND privilege_type = 'DELETE' AND grantee <> 0
    LOOP
        EXECUTE 'GRANT SELECT, DELETE ON notifyd.receipts TO ' || who::text;
    END LOOP;
    FOR who IN SELECT grantee FROM pg_proc, aclexplode(proacl)
        WHERE oid = to_regprocedure('{OLD_RECORD}') AND grantee <> 0
    LOOP
        EXECUTE 'GRANT EXECUTE ON FUNCTION {NEW_RECORD} TO ' || who::text;
    END LOOP;
    EXECUTE 'ALTER TABLE notifyd.receipts OWNER TO ' || owner::text;
    FOREACH name IN ARRAY ARRAY{[NEW_RECORD, *PUBLIC_FUNCTIONS, *OTHER_FUNCTIONS]} LOOP
        EXECUTE 'ALTER FUNCTION ' || name || ' OWNER TO ' || owner::text;
    END LOOP;
END $$;
DROP FUNCTION IF EXISTS {OLD_RECORD};
"""

# Each look-up reads a GIN index's pending list, so that is kept short.
SHORT_LIST = "WITH (gin_pending_list_limit = 256)"
BY_REPLY = f"USING gin (notifyd.reply_words(attempts)) {SHORT_LIST} WHERE attempts <> '[]'"
IN_ANY_CASE = ("recipient", "cc", "bcc", "reply_to", "sender", "return_path", "category", "replace(locale, '_', '-')")
GROUP_HASH = f"""hash_array_extended(ARRAY[
    digest_key, coalesce(nullif(lower(btrim(substr(route, 1, 100))), ''), 'default'), btrim(coalesce(template, '')),
    {", ".join(f"lower(btrim(coalesce({each}, '')))" for each in IN_ANY_CASE)}
], 0)"""
INDEXES = {
    "queue_digest_members": f"ON notifyd.queue ({GROUP_HASH})"
    " WHERE status = 'incomplete' AND digest_key <> '' AND digest_lead IS NULL",
    "queue_unsent_digests": "ON notifyd.queue (digest_group) WHERE status = 'incomplete' AND digest_group IS NOT NULL",
    "queue_addressees": f"ON notifyd.queue USING gin (notifyd.addressees(recipient, cc, bcc)) {SHORT_LIST}",
    "queue_message_id": "ON notifyd.queue (hashtextextended(message_id, 0)) WHERE message_id IS NOT NULL",
    **{f"{table}_tag": f"ON notifyd.{table} (tag) WHERE tag IS NOT NULL" for table in ("queue", "audit")},
    **{f"{table}_reply_words": f"ON notifyd.{table} {BY_REPLY}" for table in ("queue", "audit")},
}

TABLES_ARE_SMALL = "SELECT pg_table_size('notifyd.queue') + pg_table_size('notifyd.audit') < 2000000"
UNFINISHED_INDEXES = """
    SELECT relname FROM pg_index JOIN pg_class ON indexrelid = oid
    WHERE relnamespace = 'notifyd'::regnamespace AND NOT indisvalid
"""


def upgrade() -> None:
    op.execute(lock_politely("notifyd.messages, notifyd.outages, notifyd.feedback", "ACCESS EXCLUSIVE"))
    functions = (READING, WRITE_STATES, STOP_OLDER_DAEMONS, CANCELLING, OPTING_OUT, FEEDBACK, SUBSCRIPTIONS)
    for statements in (TABLES, *functions, GRANTS):
        op.execute(statements)
    # CONCURRENTLY waits for every older transaction in the database, which a new site need not do.
    if context.is_offline_mode() or op.get_bind().scalar(text(TABLES_ARE_SMALL)):
        index_and_validate("")
    else:
        op.execute("DO $$BEGIN RAISE WARNING 'building indexes, which waits for every older transaction'; END$$")
        with op.get_context().autocommit_block():
            index_and_validate("CONCURRENTLY")


def index_and_validate(how: str) -> None:
    unfinished = [] if context.is_offline_mode() else op.get_bind().scalars(text(UNFINISHED_INDEXES)).all()
    for name, definition in INDEXES.items():
        if name in unfinished:
            op.execute(f"DROP INDEX {how} notifyd.{name}")
        op.execute(f"CREATE INDEX {how} IF NOT EXISTS {name} {definition}")
    op.execute(f"DROP INDEX {how} IF EXISTS notifyd.queue_digest_groups")
    op.execute("ALTER TABLE notifyd.feedback VALIDATE CONSTRAINT feedback_kind_is_known")
    op.execute(FINISH_OLDER_PURGES)


def downgrade() -> None:
    """Only on the way to 0001 or to an empty schema: it restores neither the view nor the functions of 0002."""
    op.execute(f"""
        DROP INDEX {", ".join(f"notifyd.{name}" for name in INDEXES)};
        DROP FUNCTION {", ".join(PUBLIC_FUNCTIONS + OTHER_FUNCTIONS)} CASCADE;
        DROP TABLE notifyd.receipts;
        DROP VIEW notifyd.messages;
        CREATE VIEW notifyd.messages AS SELECT;
        ALTER TABLE notifyd.queue DROP COLUMN tag, DROP COLUMN awaits_receipt, DROP COLUMN digest_group;
        CREATE INDEX queue_digest_groups ON notifyd.queue (id) WHERE false;
        ALTER TABLE notifyd.audit DROP COLUMN tag;
        DELETE FROM notifyd.outages WHERE reason = '';
        ALTER TABLE notifyd.outages DROP COLUMN holds;
    """)
