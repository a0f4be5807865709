"""Content that other senders are known to damage. The suite and `make interop` both read it back."""

import re
from base64 import encodebytes

SUBJECT = "Ihre Bestellung 48213 wurde heute versandt und kommt voraussichtlich übermorgen früh an"
LONG_NAME = "Okafor, Adaeze (Accounts Payable, Northern Region Shared Services Centre, Building 4)"
UNSUBSCRIBE = f"<https://example.com/unsubscribe?token={'0123456789abcdef' * 7}>"
REFERENCES = " ".join(f"<{n}.{'a1b2c3d4' * 10}@mail.example.com>" for n in range(15))
FILENAME = "Jahresübersicht für Müller und Söhne GmbH – März bis Dezember 2025.pdf"
FILE = bytes(range(256)) * 40
IMAGE = b"\x89PNG\r\n\x1a\n\0\0"
TEXT = "Grüße\n.\nFrom Monday\n..two dots \n\nno last line end"
MIXED_LINE_ENDS = "unix\nwindows\r\nold mac\r.\r\nend"
HTML = f'<p>{"Wörter und words. " * 170}</p><img src="cid:logo">'

EVERYTHING = {
    "recipient": f'"{LONG_NAME}" <ada@example.com>; ana@straße.example ,',
    "cc": "Jörg Müller <joerg@example.com>, ada@example.com",
    "bcc": "secret@example.com",
    "reply_to": "Help <help@example.com>",
    "subject": SUBJECT,
    "body_text": TEXT,
    "body_html": HTML,
    "headers": {
        "List-Unsubscribe": UNSUBSCRIBE,
        "List-Unsubscribe-Post": "List-Unsubscribe=One-Click",
        "References": REFERENCES,
        "X-Note": "Grüße 🎉",
    },
    "attachments": [
        {"filename": FILENAME, "content_base64": encodebytes(FILE).decode()},
        {"filename": "logo.png", "content_base64": encodebytes(IMAGE).decode(), "content_id": "logo"},
    ],
}
EVERYONE = ["ada@example.com", "ana@xn--strae-oqa.example", "joerg@example.com", "secret@example.com"]


def text_of(part):
    """Mail's line end is CRLF, whichever the row had."""
    return part.get_content().replace("\r\n", "\n")


def literal_header(message, name):
    return re.sub(r"\r?\n", "", dict(message.raw_items())[name])


def assert_everything_is_whole(message):
    assert message["Subject"] == SUBJECT
    assert [
        (each.display_name, each.addr_spec) for name in ("To", "Cc", "Reply-To") for each in message[name].addresses
    ] == [
        (LONG_NAME, "ada@example.com"),
        ("", "ana@xn--strae-oqa.example"),
        ("Jörg Müller", "joerg@example.com"),
        ("Help", "help@example.com"),
    ]
    assert (literal_header(message, "List-Unsubscribe"), literal_header(message, "References")) == (
        UNSUBSCRIBE,
        REFERENCES,
    )
    assert (message["X-Note"], message["Auto-Submitted"]) == ("Grüße 🎉", "auto-generated")
    assert [part.get_content_type() for part in message.walk()] == [
        *("multipart/mixed", "multipart/alternative", "text/plain"),
        *("multipart/related", "text/html", "image/png", "application/pdf"),
    ]
    _, _, text, _, html, image, file = message.walk()
    assert (text_of(text), text_of(html)) == (TEXT, HTML)
    assert (image["Content-ID"], image.get_content_disposition(), image.get_content()) == ("<logo>", "inline", IMAGE)
    assert (file.get_filename(), file.get_content()) == (FILENAME, FILE)
    assert not any(part.defects for part in message.walk())


# A value other than the default in each column that the queue and the audit table share, but for the id and status.
EVERY_COLUMN = {
    **EVERYTHING,
    **dict.fromkeys(["send_after", "created_at", "handed_over_at", "finished_at"], "2026-01-01"),
    **dict.fromkeys(["retries_left", "priority", "uncertain_attempts", "retry_of"], 7),
    **dict.fromkeys(["sender", "route", "return_path", "idempotency_key", "message_id", "last_error"], "text"),
    **dict.fromkeys(["template", "locale", "digest_key", "category", "date_header", "tag"], "text"),
    "data": {"a": 1},
    "merged_into": 7,
    "expires_at": "2999-01-01",
    "attempts": [{}],
    "recipient_status": {"ana@example.com": {"status": "rejected"}},
    "raw": b"\0",
    "metadata": {"a": 1},
    "resend_if_uncertain": False,
}
