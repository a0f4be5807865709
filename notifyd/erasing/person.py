"""Recognising one person in a row, however the address is written, and taking them out of it. Pure."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from notifyd.addresses import AddressError, Mailbox, parse_what_can_be, spellings
from notifyd.columns import PURGED
from notifyd.mail import headers
from notifyd.mail.content import InvalidMail
from notifyd.mail.raw import RawMessage
from notifyd.rows import Standing

Columns = dict[str, Any]

ERASED = "(erased)"
RECIPIENT_COLUMNS = ("recipient", "cc", "bcc")
ADDRESS_COLUMNS = (*RECIPIENT_COLUMNS, "reply_to", "sender", "return_path")
CONTENT_COLUMNS = (*PURGED, "subject", "headers", "metadata", "digest_key")
OTHER_TEXTS = ("message_id", "template", "category", "locale", "route")

_CODES = re.compile(r"[245]\d\d(?:[ -][245]\.\d{1,3}\.\d{1,3})?")
_SHORTEST_NAME = 3


class Person:
    def __init__(self, address: str) -> None:
        """The address is as it goes on the wire."""
        self.address = address
        forms = {form for each in spellings(address) for form in (each, quote(each), quote(each, safe="@"))}
        self._address_pattern = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
        # Not within joana@example.com or ana@example.com.au, and not so as to break an escape in JSON.
        self._whole = re.compile(rf"(?<![\w.+\\-])(?:{self._address_pattern})(?![\w-]|\.\w)", re.IGNORECASE)

    def is_in(self, text: str | None) -> bool:
        """For an address column. An entry that is no address, as a rejected row has, may still name the person."""
        mailboxes, unusable = _parsed(text)
        if unusable:
            return bool(self._whole.search(text or "")) or any(map(self._is, mailboxes))
        return any(map(self._is, mailboxes))

    def is_recipient_of(self, row: Columns) -> bool:
        return any(map(self.is_in, [*(row[name] for name in RECIPIENT_COLUMNS), *row["recipient_status"]]))

    def others_in(self, row: Columns) -> list[str]:
        found = (each for name in RECIPIENT_COLUMNS for each in _parsed(row[name])[0])
        return [each.address for each in found if not self._is(each)]

    def taken_out_of(self, row: Columns, *, keeps_content: bool) -> Columns:
        """The columns to change. With `keeps_content`, only what names the person goes from the content."""
        people = [each for name in ADDRESS_COLUMNS for each in _parsed(row[name])[0] if self._is(each)]
        names = [rf"\b{re.escape(each.name)}\b" for each in people if len(each.name) >= _SHORTEST_NAME]
        # A key such as welcome-ana@example.com has no gap before the address.
        in_a_key = re.compile(self._address_pattern, re.IGNORECASE)
        in_a_reply = re.compile("|".join([self._whole.pattern, *names]), re.IGNORECASE)
        is_alone = self.is_recipient_of(row) and not self.others_in(row)

        def reply(text: Any, *, is_own: bool) -> Any:
            """A relay may name somebody in any way, so of a reply about this person only the codes stay."""
            if not (is_own and isinstance(text, str)):
                return _redacted(text, in_a_reply)
            return f"{codes[0]} {ERASED}" if (codes := _CODES.search(text)) else ERASED

        changed: Columns = {name: self._without(row[name]) for name in ADDRESS_COLUMNS if self.is_in(row[name])}
        changed |= {name: _redacted(row[name], in_a_key) for name in OTHER_TEXTS}
        changed["last_error"] = reply(row["last_error"], is_own=is_alone)
        changed["attempts"] = [
            each | {"reply": reply(each.get("reply"), is_own=is_alone)} if isinstance(each, dict) else each
            for each in row["attempts"]
        ]
        changed["recipient_status"] = {}
        labels = (label for n in itertools.count(1) if (label := f"(erased {n})") not in row["recipient_status"])
        for address, standing in row["recipient_status"].items():
            is_own = self.is_in(address)
            told = {"reply": reply(standing["reply"], is_own=is_own)} if "reply" in standing else {}
            changed["recipient_status"][next(labels) if is_own else address] = (
                _ended(standing) if is_own else standing
            ) | told
        if in_a_key.search(row["idempotency_key"] or ""):  # any other key must go on stopping a second mail
            changed["idempotency_key"] = None
        if not keeps_content:
            return changed | dict.fromkeys(CONTENT_COLUMNS)
        # A name may be an ordinary word, or a key of the JSON, so only the address goes.
        changed |= {name: self.redacted(row[name]) for name in CONTENT_COLUMNS if name != "raw"}
        return changed | {"raw": row["raw"] and self._out_of_headers(row["raw"])}

    def redacted(self, text: str | None) -> str | None:
        return text and self._whole.sub(ERASED, text)

    def _is(self, mailbox: Mailbox) -> bool:
        return mailbox.address.lower().replace('"', "") == self.address.lower().replace('"', "")

    def _without(self, text: str) -> str | None:
        """Entries that are no address go too, as one may be a half of the person's name."""
        others = [each for each in _parsed(text)[0] if not self._is(each)]
        return ", ".join(map(_written, others)) or None

    def _out_of_headers(self, data: bytes) -> bytes:
        with contextlib.suppress(InvalidMail):
            message, kept = RawMessage(data, ascii_only=False), ""
            for name in ("To", "Cc", "Bcc", "Reply-To"):
                if self.is_in(text := message.get(name)):
                    message.remove(name)
                    kept += headers.encoded(name, self._without(text or "") or "", ascii_only=False)
            return kept.encode() + message.as_bytes()
        return data


def _parsed(text: str | None) -> tuple[list[Mailbox], Mapping[str, str]]:
    try:
        return parse_what_can_be(text or "")
    except AddressError as error:
        return [], {"": str(error)}


def _written(mailbox: Mailbox) -> str:
    name = re.sub(r'(["\\])', r"\\\1", mailbox.name)
    return f'"{name}" <{mailbox.address}>' if name else mailbox.address


def _ended(standing: Standing) -> Standing:
    """Nothing more is owed to somebody who has been erased."""
    if standing["status"] not in ("pending", "deferred", "uncertain"):
        return standing
    return {"status": "rejected", "may_have_it": True} if standing.get("may_have_it") else {"status": "skipped"}


def _redacted(value: Any, pattern: re.Pattern[str]) -> Any:
    return pattern.sub(ERASED, value) if isinstance(value, str) else value
