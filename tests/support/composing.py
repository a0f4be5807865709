import email
import email.policy
import json
from datetime import UTC, datetime

from notifyd.mail.compose import Composer
from notifyd.mail.content import Content
from notifyd.model.addresses import parse_one


def compose(recipient="ana@example.com", *, settings=None, options=None, **columns):
    """Also checks what must hold of every mail on the wire."""
    composer = Composer(**{"sender": parse_one("Shop <shop@example.com>"), "max_size": 25_000_000} | (settings or {}))
    stored = {name: json.dumps(columns[name]) for name in ("headers", "attachments") if name in columns}
    content = Content(recipient, **columns | stored)
    mail = composer.compose(content, now=datetime(2026, 3, 1, tzinfo=UTC), **(options or {}))
    *lines, last = mail.data.split(b"\r\n")
    assert last == b""
    assert not [line for line in lines if len(line) > 998 or b"\r" in line or b"\n" in line or b"\0" in line]
    return mail


def parsed(mail):
    return email.message_from_bytes(mail.data, policy=email.policy.default)
