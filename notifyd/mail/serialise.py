"""An application's `email` message object as bytes for the raw column."""

import copy
import re
from email.generator import BytesGenerator
from email.headerregistry import AddressHeader, UnstructuredHeader
from email.message import Message
from io import BytesIO

from notifyd.mail import headers
from notifyd.mail.content import HEADER_NAME, InvalidMail, mailboxes


def serialise(message: Message) -> bytes:
    """The standard library writes the body. Its folding would damage the message's own headers, so we write those."""
    body = copy.copy(message)
    head = []
    for name, value in message.items():
        if not name.lower().startswith(("content-", "mime-")):
            head.append(_header(name, value))
            del body[name]  # makes a new list, so the application's message keeps its headers
    written = BytesIO()
    try:
        BytesGenerator(written, mangle_from_=False).flatten(body, linesep="\r\n")
        return "".join(head).encode() + written.getvalue()
    except UnicodeError:
        raise InvalidMail("raw: the message has non-ASCII text in a part with no charset") from None


def _header(name: str, value: object) -> str:
    if not re.fullmatch(HEADER_NAME, name):
        raise InvalidMail(f"raw: {name!r} is not a header name")
    if isinstance(value, AddressHeader) and value.addresses:
        return headers.addresses(name, mailboxes(name, ", ".join(map(str, value.addresses))), ascii_only=False)
    text = re.sub(r"\r?\n(?=[ \t])", "", str(value))
    # The older classes hold values that are encoded already.
    if text.isascii() and text.isprintable() and not isinstance(value, UnstructuredHeader):
        return headers.literal(name, text)
    if name.lower() in ("from", "sender", "to", "cc", "bcc", "reply-to"):
        return headers.addresses(name, mailboxes(name, text), ascii_only=False)
    return headers.custom(name, text)
