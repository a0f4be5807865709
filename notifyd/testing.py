"""For an application's tests: make notifyd's tables, and look at the mail that the code under test has queued."""

import json
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from notifyd.client import drivers
from notifyd.client.drivers import Steps
from notifyd.mail import content
from notifyd.mail.reading import read
from notifyd.model import columns

__all__ = ["QueuedMail", "create_schema", "create_schema_async", "queued", "queued_async"]

_SELECTED = [f"CAST({name} AS text)" if kind == "jsonb" else name for name, kind in columns.WRITTEN.items()]
_QUEUED = f"SELECT id, {', '.join(_SELECTED)} FROM notifyd.queue WHERE status = 'incomplete' ORDER BY id"


class QueuedMail(SimpleNamespace):
    """Has `id`, and an attribute for each keyword of `enqueue`.

    For a `raw` mail, such as Django's, the bodies and the attachments are read from the message.
    """

    id: int
    recipients: list[str]
    """The bare addresses in To, Cc and Bcc."""
    subject: str | None
    body_text: str | None
    body_html: str | None
    attachments: list[content.Attachment]


def create_schema(connection: Any) -> None:
    """Make the tables, unless they are there. Takes the same connections as `enqueue`, and doesn't commit."""
    drivers.run(connection, _creating())


async def create_schema_async(connection: Any) -> None:
    await drivers.run_async(connection, _creating())


def queued(connection: Any) -> list[QueuedMail]:
    """The mails that wait to be sent, oldest first. Raises InvalidMail for one that can't be read."""
    return drivers.run(connection, _reading())


async def queued_async(connection: Any) -> list[QueuedMail]:
    return await drivers.run_async(connection, _reading())


def schema_sql() -> str:
    return files("notifyd.client").joinpath("schema.sql").read_text(encoding="utf-8")


def _creating() -> Steps[None]:
    yield schema_sql(), ()


def _reading() -> Steps[list[QueuedMail]]:
    rows = yield _QUEUED, ()
    return [_mail(row_id, dict(zip(columns.WRITTEN, values, strict=True))) for row_id, *values in rows]


def _mail(row_id: int, stored: dict[str, Any]) -> QueuedMail:
    people = content.recipients(content.Content(**{name: stored[name] for name in columns.CONTENT}))
    values = {
        name: json.loads(value) if value and columns.WRITTEN[name] == "jsonb" else value
        for name, value in stored.items()
    }
    if stored["raw"] is None:
        values["attachments"] = content.attachments(stored["attachments"])
    else:
        reading = read(raw := bytes(stored["raw"]))
        values |= {"raw": raw, "body_text": reading.text, "body_html": reading.html, "attachments": reading.attachments}
    return QueuedMail(id=row_id, recipients=people.addresses(), **values)
