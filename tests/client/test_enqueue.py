import asyncio
import contextlib
import email.mime.text
import json
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from email.headerregistry import Address
from email.message import EmailMessage
from uuid import UUID

import asyncpg
import psycopg
import psycopg2.extras
import pytest
from psycopg.rows import dict_row
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import notifyd
from notifyd import testing
from tests.support import cases

COLUMNS = {"recipient": "ana@example.com", "subject": "100% :sure", "headers": {"X-A": "1"}, "idempotency_key": "k"}


SYNC = {
    "psycopg": lambda url: psycopg.connect(url, row_factory=dict_row),
    "psycopg2": lambda url: psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor),
    "Connection": lambda url: create_engine(by("psycopg", url), poolclass=NullPool).connect(),
    "Session": lambda url: Session(create_engine(by("psycopg2", url), poolclass=NullPool)),
}
ASYNC = ["psycopg", "asyncpg", "AsyncConnection", "AsyncSession"]
BATCH = [
    COLUMNS,
    {"recipient": "bo@example.com", "priority": 5, "send_after": datetime(2030, 1, 1, tzinfo=UTC)},
    COLUMNS | {"subject": "The same key"},
    {"cc": "Cy <cy@example.com>", "raw": b"Subject: $1\n\n\xff\0"},
]


def by(driver, url):
    return url.replace("postgresql", f"postgresql+{driver}")


@contextlib.asynccontextmanager
async def async_transaction(kind, url):
    if kind == "psycopg":
        async with await psycopg.AsyncConnection.connect(url, row_factory=dict_row) as connection:
            yield connection
    elif kind == "asyncpg":
        async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
            await connection.set_type_codec("jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
            async with connection.transaction():
                yield connection
    elif kind == "AsyncConnection":
        async with create_async_engine(by("psycopg", url), poolclass=NullPool).begin() as connection:
            yield connection
    else:
        async with (
            AsyncSession(create_async_engine(by("asyncpg", url), poolclass=NullPool)) as session,
            session.begin(),
        ):
            yield session


def assert_is_the_batch(ids, mails):
    assert ids == [mails[0].id, mails[1].id, mails[0].id, mails[2].id]
    assert [(mail.recipients, mail.subject, mail.priority, mail.headers, mail.raw) for mail in mails] == [
        (["ana@example.com"], "100% :sure", 0, {"X-A": "1"}, None),
        (["bo@example.com"], None, 5, None, None),
        (["cy@example.com"], "$1", 0, None, BATCH[3]["raw"]),
    ]
    assert mails[1].send_after == BATCH[1]["send_after"]


@pytest.fixture(params=SYNC)
def connection(request, site):
    with contextlib.closing(SYNC[request.param](site.url)) as connection:
        yield connection


@pytest.fixture
def send(site, relay):
    def send(**columns):
        with psycopg.connect(site.url) as connection:
            notifyd.enqueue(connection, **columns)
        site.run_once()
        return relay.mails[-1]

    return send


def test_the_row_belongs_to_the_callers_transaction(site, connection):
    notifyd.enqueue(connection, **COLUMNS)
    connection.rollback()
    row_id = notifyd.enqueue(connection, **COLUMNS)
    assert notifyd.enqueue(connection, **COLUMNS) == row_id
    assert site.rows() == []
    connection.commit()
    assert [(row.id, row.subject, row.headers) for row in site.rows()] == [(row_id, "100% :sure", {"X-A": "1"})]


@pytest.mark.parametrize("kind", SYNC)
def test_an_applications_test_makes_the_schema_and_reads_the_queue(empty_site, kind):
    with contextlib.closing(SYNC[kind](empty_site.url)) as connection:
        testing.create_schema(connection)
        testing.create_schema(connection)
        assert notifyd.enqueue_many(connection, []) == testing.queued(connection) == []
        assert_is_the_batch(notifyd.enqueue_many(connection, iter(BATCH)), testing.queued(connection))
    assert empty_site.value("SELECT to_regnamespace('notifyd')") is None


@pytest.mark.parametrize("kind", ASYNC)
def test_the_async_forms(empty_site, kind):
    async def use():
        async with async_transaction(kind, empty_site.url) as connection:
            await testing.create_schema_async(connection)
        async with async_transaction(kind, empty_site.url) as connection:
            with pytest.raises(TypeError, match="enqueue_async"):
                notifyd.enqueue(connection, **COLUMNS)
            row_id = await notifyd.enqueue_async(connection, **COLUMNS)
            ids = await notifyd.enqueue_many_async(connection, BATCH)
            assert_is_the_batch(ids, await testing.queued_async(connection))
            assert (ids[0], empty_site.rows()) == (row_id, [])

    asyncio.run(use())
    assert empty_site.count("queue") == 3


def test_many_mails_take_few_statements_and_keep_their_order(site):
    mails = [{"recipient": f"u{n}@example.com", "idempotency_key": str(n) if n % 3 else None} for n in range(1200)]
    site.sql("""
        CREATE TABLE statements ();
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO statements DEFAULT VALUES; RETURN NULL; END';
        CREATE TRIGGER note AFTER INSERT ON notifyd.queue EXECUTE FUNCTION note()
    """)
    with psycopg.connect(site.url) as connection:
        with pytest.raises(notifyd.InvalidMail, match=r"mails\[1200\]: recipient: 'nobody'"):
            notifyd.enqueue_many(connection, [*mails, {"recipient": "nobody"}])
        ids = notifyd.enqueue_many(connection, mails)
    assert [(row.id, row.recipient) for row in site.rows()] == [(ids[n], f"u{n}@example.com") for n in range(1200)]
    assert site.value("SELECT count(*) FROM statements") == 3


def test_uuids_dates_and_decimals_in_json(site):
    values = [UUID(int=1), date(2026, 3, 1), datetime(2026, 3, 1, 8, tzinfo=UTC), Decimal("12345678901234567890.10")]
    with psycopg.connect(site.url) as connection:
        notifyd.enqueue(connection, recipient="ana@example.com", metadata=values, idempotency_key=values[0])
    [row] = site.rows()
    assert row.metadata == [row.idempotency_key, "2026-03-01", "2026-03-01T08:00:00+00:00", "12345678901234567890.10"]


def test_in_data_a_decimal_is_an_exact_number_and_an_empty_key_is_none_even_in_a_pipeline(site):
    with psycopg.connect(site.url) as connection, connection.pipeline():
        data = {"price": Decimal("12345678901234567890.10"), "text": '"1"'}
        ids = [notifyd.enqueue(connection, recipient="a@example.com", data=data, idempotency_key="") for _ in range(2)]
    assert ids == [1, 2]
    assert site.value("SELECT data::text FROM notifyd.queue") == r'{"text": "\"1\"", "price": 12345678901234567890.10}'


def test_under_repeatable_read_a_key_that_is_newer_than_the_snapshot_is_a_serialization_failure(site):
    with psycopg.connect(site.url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SELECT 1")
        row_id = site.insert(idempotency_key="k")
        with pytest.raises(psycopg.errors.SerializationFailure):
            notifyd.enqueue(connection, **COLUMNS)
        connection.rollback()
        assert notifyd.enqueue(connection, **COLUMNS) == row_id


def test_a_key_that_has_been_archived_sends_nothing(site, relay, send):
    send(**COLUMNS)
    send(**COLUMNS)
    assert ([row.status for row in site.rows()], len(relay.mails)) == (["done", "duplicate"], 1)


def test_every_other_column(site):
    columns = {"retries_left": 2, "priority": -3, "resend_if_uncertain": False, "metadata": ["\\u0000", {"ü": None}]}
    columns |= {"send_after": datetime(2030, 1, 1, tzinfo=UTC), "expires_at": datetime(2031, 1, 1, tzinfo=UTC)}
    with psycopg.connect(site.url, autocommit=True) as connection:
        row = site.row(notifyd.enqueue(connection, recipient="ana@example.com", cc=None, **columns))
    assert {name: getattr(row, name) for name in columns} == columns


def test_lists_of_addresses_and_attachments_as_bytes(send):
    mail = send(
        **cases.EVERYTHING
        | {
            "recipient": [Address(cases.LONG_NAME, addr_spec="ada@example.com"), "ana@straße.example"],
            "attachments": [
                notifyd.Attachment(cases.FILENAME, cases.FILE),
                {"filename": "logo.png", "content": cases.IMAGE, "content_id": "logo"},
            ],
        }
    )
    cases.assert_everything_is_whole(mail.message)
    assert mail.recipients == cases.EVERYONE


def test_an_email_message(send):
    message = EmailMessage()
    message["To"] = f'"{cases.LONG_NAME}" <ada@example.com>, ana@straße.example'
    message["Cc"] = "Jörg Müller <joerg@example.com>"
    message["Bcc"] = "secret@example.com"
    message["Subject"] = cases.SUBJECT
    for name, value in (cases.EVERYTHING["headers"] | {"Reply-To": "Help <help@example.com>"}).items():
        message[name] = value
    message.set_content(cases.TEXT.encode(), "text", "plain", params={"charset": "utf-8"})
    message.add_alternative(cases.HTML.encode(), "text", "html", params={"charset": "utf-8"})
    message.get_payload()[1].add_related(cases.IMAGE, "image", "png", cid="<logo>")
    message.add_attachment(cases.FILE, "application", "pdf", filename=cases.FILENAME)
    before = message.keys()

    mail = send(raw=message)
    cases.assert_everything_is_whole(mail.message)
    assert (mail.recipients, b"secret" in mail.data, message.keys()) == (cases.EVERYONE, False, before)


def test_an_older_style_message_with_an_envelope_of_its_own(send):
    message = email.mime.text.MIMEText("Grüße", _charset="utf-8")
    message["To"], message["Subject"] = "Jörg <list@example.com>", cases.SUBJECT
    mail = send(raw=message, recipient="ana@example.com")
    assert (mail.recipients, mail.message["To"]) == (["ana@example.com"], "Jörg <list@example.com>")
    assert (mail.message["Subject"], mail.message.get_content()) == (cases.SUBJECT, "Grüße")


@pytest.mark.parametrize(
    ("columns", "error", "text"),
    [
        ({"recipient": None}, notifyd.InvalidMail, "recipient: is empty"),
        ({"cc": ["Okafor, Ada <ada@example.com>"]}, notifyd.InvalidMail, "cc: 'Okafor'"),
        ({"headers": {"Bcc": "eve@example.com"}}, notifyd.InvalidMail, "set by notifyd"),
        ({"body_text": "a\0b"}, notifyd.InvalidMail, "body_text: has a NUL"),
        ({"subject": "\ud800"}, notifyd.InvalidMail, "surrogate"),
        ({"metadata": {"a": "\0"}}, notifyd.InvalidMail, "metadata: has a NUL"),
        ({"metadata": float("nan")}, notifyd.InvalidMail, "metadata: is not JSON"),
        ({"priority": 40000}, notifyd.InvalidMail, "priority: must be from -32768 to 32767"),
        ({"retries_left": -1}, notifyd.InvalidMail, "retries_left"),
        ({"send_after": datetime.fromisoformat("2030-01-01")}, notifyd.InvalidMail, "needs a time zone"),
        ({"idempotency_key": "k" * 2001}, notifyd.InvalidMail, "over the limit"),
        ({"raw": b"Subject: a\n\nb", "body_text": "b"}, notifyd.InvalidMail, "body_text would not be sent"),
        ({"template": "../x"}, notifyd.InvalidMail, "template: '../x' is not a name"),
        ({"subject": 5}, TypeError, "subject: can't be of type int"),
        ({"attachments": [notifyd.Attachment("a", "text")]}, TypeError, "content must be bytes"),
        ({"body": "Hello"}, TypeError, "unknown keyword 'body'"),
    ],
)
def test_bad_input_is_refused_before_the_connection_is_touched(columns, error, text):
    with pytest.raises(error, match=text):
        notifyd.enqueue(None, **{"recipient": "ana@example.com"} | columns)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_it_starts_nothing_and_imports_only_the_applications_own_driver(site, driver):
    program = f"""
import logging, sys, threading, {driver}, notifyd.testing
notifyd.enqueue({driver}.connect({site.url!r}), recipient="ana@example.com")
heavy = "structlog sqlalchemy psycopg psycopg2 asyncpg pydantic apscheduler django".split()
print(threading.active_count(), logging.root.handlers, logging.root.level, *set(heavy) & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"1 [] 30 {driver}\n"
