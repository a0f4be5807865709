"""Any text in any field reads back the same through the standard library's parser, or is refused with a reason."""

import re
from base64 import b64encode

from hypothesis import given, settings
from hypothesis import strategies as st

from notifyd import InvalidMail
from tests.support.cases import text_of
from tests.support.composing import compose, parsed

FRAGMENTS = [
    *("\r\n", "\n", "\r", "\u2028", " ", "\t", '"', "\\", ",", ";", "<", ">", "(", ")", "@", ":", ".", "=", "%", "'"),
    *("=?utf-8?q?a?=", "Bcc: eve@example.com", "\r\n.\r\n", "From ", "ana@example.com", "x" * 70, "y" * 990, "ü🎉"),
]
STORABLE = st.characters(codec="utf-8", exclude_characters="\0")
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(STORABLE, max_size=10), max_size=12).map("".join)
thorough = settings(max_examples=150)

USUAL_HEADERS = {"From", "To", "Date", "Message-ID", "Auto-Submitted", "MIME-Version", "Content-Type"}


def spaced(text):
    return " ".join(f"{text}|".splitlines())[:-1]


def read_back(*extra_headers, **columns):
    """The message, which has gained no header and no recipient. None if it was refused."""
    try:
        mail = compose(**columns)
    except InvalidMail as refusal:
        reason = str(refusal)
    else:
        message = parsed(mail)
        assert sorted(set(message.keys()) - {"Content-Transfer-Encoding"}) == sorted([*USUAL_HEADERS, *extra_headers])
        assert (mail.recipients, mail.data.isascii()) == (["ana@example.com"], True)
        return message
    assert (reason.startswith(tuple(columns)), reason.isprintable()) == (True, True)
    return None


@thorough
@given(texts)
def test_subject(text):
    assert read_back("Subject", subject=text)["Subject"] == spaced(text)


@thorough
@given(texts, texts)
def test_bodies(text, html):
    message = read_back(body_text=text, body_html=html)
    bodies = [text_of(part) for part in message.walk() if not part.is_multipart()]
    assert bodies == ([body.replace("\r\n", "\n") for body in (text, html) if body] or [""])


@thorough
@given(texts)
def test_header_value(text):
    message = read_back("X-Note", headers={"X-Note": text})
    assert message["X-Note"] == text if message else spaced(text) != text


@thorough
@given(texts)
def test_header_name(text):
    message = read_back(f"X{text}", headers={f"X{text}": "value"})
    assert message[f"X{text}"] == "value" if message else not re.fullmatch("[!-9;-~]{0,75}", text)


@thorough
@given(texts)
def test_display_name(text):
    quoted = text.replace("\\", "\\\\").replace('"', '\\"')
    if message := read_back(recipient=f'"{quoted}" <ana@example.com>'):
        [address] = message["To"].addresses
        # The parser itself collapses the spaces in an encoded name.
        assert address.display_name.split() == re.sub(r"[\x00-\x1f\x7f]", " ", spaced(text)).split()
        assert address.addr_spec == "ana@example.com"
    else:
        assert len(text.encode()) > 400


@thorough
@given(texts, st.binary(max_size=300))
def test_attachment(name, content):
    filename = f"a{name}z"
    if message := read_back(attachments=[{"filename": filename, "content_base64": b64encode(content).decode()}]):
        [part] = message.iter_attachments()
        assert (part.get_filename(), part.get_payload(decode=True)) == (filename, content)
    else:
        assert len(filename) > 255 or spaced(filename) != filename


@thorough
@given(st.sampled_from(["content_type", "content_id"]), texts)
def test_attachment_labels(key, text):
    if message := read_back(attachments=[{"filename": "a", "content_base64": "aGk=", key: text}]):
        [part] = message.iter_attachments()
        assert set(part.keys()) - {"Content-ID"} == {"Content-Type", "Content-Disposition", "Content-Transfer-Encoding"}


@settings(max_examples=400)
@given(st.sampled_from(["recipient", "cc", "bcc", "sender", "reply_to"]), texts, texts)
def test_an_address_column_never_smuggles_a_command_or_a_header(column, before, after):
    text = f"{before[:40]}bo@example.com{after[:40]}"
    try:
        mail = compose(**{column: text})
    except InvalidMail:
        return
    assert all(
        address.isprintable() and not set(address) & set("<>") for address in [mail.return_path, *mail.recipients]
    )
    assert len(mail.recipients) <= 1 + text.count("@")
    assert set(parsed(mail).keys()) <= USUAL_HEADERS | {"Cc", "Reply-To", "Content-Transfer-Encoding"}


@thorough
@given(texts, texts, st.booleans())
def test_raw(head, body, ascii_only):
    try:
        mail = compose(raw=f"Subject: {head}\r\n\r\n{body}".encode(), options={"ascii_only": ascii_only})
    except InvalidMail:
        return
    assert (mail.recipients, "Bcc" in parsed(mail)) == (["ana@example.com"], False)
    assert mail.data.isascii() or not ascii_only
