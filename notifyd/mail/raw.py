"""A finished MIME message, changed no more than it must be to travel."""

import email
import email.encoders
import email.policy
import re

from notifyd.mail.content import HEADER_NAME, InvalidMail
from notifyd.mail.parts import has_long_line

MAX_HEAD_BYTES = 1_000_000

_END_OF_HEAD = re.compile(rb"\r?\n\r?\n|\r\r")
_FIELD = re.compile(HEADER_NAME.encode() + rb":.*\n(?:[ \t].*\n)*")
_AS_IT_IS = email.policy.compat32.clone(max_line_length=None, mangle_from_=False)


class RawMessage:
    def __init__(self, data: bytes, *, ascii_only: bool) -> None:
        head, *rest = _END_OF_HEAD.split(data.removeprefix(b"\xef\xbb\xbf"), maxsplit=1)
        if len(head) > MAX_HEAD_BYTES:
            raise InvalidMail(f"raw: its headers are over the limit of {MAX_HEAD_BYTES} bytes")
        head = _with_lf(head)
        self._fields: list[bytes] = _FIELD.findall(head)
        if not self._fields or b"".join(self._fields) != head:
            raise InvalidMail("raw: must be a MIME message: header lines, an empty line, then the body")
        if problem := _unfit(head, ascii_only):
            raise InvalidMail(f"raw: its headers have {problem}")

        body = rest[0] if rest else b""
        if _unfit(_with_lf(body), ascii_only) or re.search(rb"(?i)\ncontent-transfer-encoding: *binary", data):
            body = self._reencoded(body, ascii_only)
        self._body = _with_lf(body)
        if problem := _unfit(self._body, ascii_only):
            raise InvalidMail(f"raw: its body has {problem}, and can't be encoded afresh")

    def get(self, name: str) -> str | None:
        for field in self._named(name):
            return field.partition(b":")[2].replace(b"\n", b"").strip().decode(errors="replace")
        return None

    def remove(self, *names: str) -> list[bytes]:
        removed = self._named(*names)
        self._fields = [field for field in self._fields if field not in removed]
        return removed

    def as_bytes(self) -> bytes:
        return b"".join([*self._fields, b"\n", self._body]).replace(b"\n", b"\r\n")

    def _named(self, *names: str) -> list[bytes]:
        prefixes = tuple(f"{name.lower()}:".encode() for name in names)
        return [field for field in self._fields if field.lower().startswith(prefixes)]

    def _reencoded(self, body: bytes, ascii_only: bool) -> bytes:
        """With base64 for the parts that need it. Only the two headers that describe the body are touched."""
        describing = self.remove("Content-Type", "Content-Transfer-Encoding")
        message = email.message_from_bytes(b"".join([*describing, b"\n", body]), policy=_AS_IT_IS)
        for part in message.walk():
            if part.get_content_type() == "multipart/signed":
                raise InvalidMail("raw: is signed, and its long lines or 8-bit text can't be sent unchanged")
            encoding = str(part.get("Content-Transfer-Encoding", "")).strip().lower()
            payload = part.get_payload(decode=True)
            if not isinstance(payload, bytes):
                continue
            as_sent = payload if encoding not in ("base64", "quoted-printable") else str(part.get_payload()).encode()
            if encoding == "binary" or _unfit(_with_lf(as_sent), ascii_only):
                del part["Content-Transfer-Encoding"]
                part.set_payload(payload)
                email.encoders.encode_base64(part)
        head, _, body = (b"\n" + message.as_bytes()).partition(b"\n\n")
        self._fields += _FIELD.findall(head + b"\n")
        if self.get("MIME-Version") is None:
            self._fields.append(b"MIME-Version: 1.0\n")
        return body


def _with_lf(data: bytes) -> bytes:
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data if data[-1:] in (b"", b"\n") else data + b"\n"


def _unfit(data: bytes, ascii_only: bool) -> str | None:
    if b"\0" in data:
        return "a NUL byte"
    if has_long_line(data):
        return "a line of over 998 bytes"
    if ascii_only and not data.isascii():
        return "non-ASCII text, which needs SMTPUTF8 or 8BITMIME from the relay"
    return None
