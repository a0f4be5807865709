"""The token in an unsubscribe link. It holds the address and the category, encrypted with a key in the database.

So sending stores nothing for it, every try gives the same token, and a link still works after its row is deleted.
"""

import base64
import functools
import hashlib
import json
import re
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from notifyd.mail.content import InvalidMail
from notifyd.store.database import Database, DatabaseError

MAX_CATEGORY_LENGTH = 60

_TAG_BYTES = 16
# Padding hides the address's length. A multiple of 3 leaves base64 no spare bits, so a token has one spelling.
_PAD_TO = 48
_TOKEN = re.compile(r"(?:[A-Za-z0-9_-]{64}){1,15}")


class Subscription(NamedTuple):
    row_id: int
    address: str
    category: str
    locale: str | None


class LinkTokens:
    """Both methods may raise DatabaseError, until the key has been read and cached."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def make(self, subscription: Subscription) -> str:
        if len(subscription.category) > MAX_CATEGORY_LENGTH or not subscription.category.isprintable():
            raise InvalidMail(f"category: must be one line of up to {MAX_CATEGORY_LENGTH} characters")
        plain = json.dumps(subscription, ensure_ascii=False, separators=(",", ":")).encode()
        plain += b" " * (-(len(plain) + _TAG_BYTES) % _PAD_TO)
        return base64.urlsafe_b64encode(self._cipher.encrypt(plain, None)).decode()

    def read(self, token: str) -> Subscription | None:
        if not _TOKEN.fullmatch(token):
            return None
        try:
            return Subscription(*json.loads(self._cipher.decrypt(base64.urlsafe_b64decode(token), None)))
        except InvalidTag:
            return None

    @functools.cached_property
    def _cipher(self) -> AESSIV:
        if not (secret := self._database.value("SELECT secret FROM notifyd.link_key")):
            raise DatabaseError("notifyd.link_key is empty: restore it from a backup, or older links won't work")
        return AESSIV(hashlib.sha512(secret.encode()).digest())
