import asyncio
import contextlib
import email.mime.text
import subprocess
import sys
from datetime import UTC, datetime
from email.headerregistry import Address
from email.message import EmailMessage

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import notifyd
from tests.support import cases

COLUMNS = {"recipient": "ana@example.com", "subject": "100% :sure", "headers": {"X-A": "1"}, "idempotency_key": "k"}


@pytest.fixture(params=["psycopg", "Connection", "Session"])
def connection(request, site):
    engine = create_engine(site.url, poolclass=NullPool)
    kinds = {
        "psycopg": lambda: psycopg.connect(site.url, row_factory=dict_row),
        "Connection": engine.connect,
        "Session": lambda: Session(engine),
    }
    with contextlib.closing(kinds[request.param]()) as connection:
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


@pytest.mark.parametrize("kind", ["psycopg", "AsyncConnection", "AsyncSession"])
def test_the_async_forms(site, kind):
    async def use():
        engine = create_async_engine(site.url.replace("postgresql", "postgresql+psycopg"), poolclass=NullPool)
        if kind == "psycopg":
            connection = await psycopg.AsyncConnection.connect(site.url, row_factory=dict_row)
        else:
            connection = await engine.connect() if kind == "AsyncConnection" else AsyncSession(engine)
        with pytest.raises(TypeError, match="enqueue_async"):
            notifyd.enqueue(connection, **COLUMNS)
        ids = {await notifyd.enqueue_async(connection, **COLUMNS) for _ in range(2)}
        assert site.rows() == []
        await connection.commit()
        await connection.close()
        return ids

    assert asyncio.run(use()) == {row.id for row in site.rows()} == {1}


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
        ({"subject": 5}, TypeError, "subject: can't be of type int"),
        ({"attachments": [notifyd.Attachment("a", "text")]}, TypeError, "content must be bytes"),
        ({"body": "Hello"}, TypeError, "unknown keyword 'body'"),
    ],
)
def test_bad_input_is_refused_before_the_connection_is_touched(columns, error, text):
    with pytest.raises(error, match=text):
        notifyd.enqueue(None, **{"recipient": "ana@example.com"} | columns)


def test_importing_starts_nothing_and_leaves_logging_alone():
    program = """
import logging, sys, threading, notifyd
heavy = {"structlog", "sqlalchemy", "psycopg", "pydantic", "apscheduler", "django"} & set(sys.modules)
print(threading.active_count(), logging.root.handlers, logging.root.level, heavy)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 [] 30 set()\n"
