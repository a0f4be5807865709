"""Which suppression stops which mail. Pure.

Only `blocked` stops a mail that has no category, and notifyd never sets that by itself. So a password reset goes.
"""

from collections.abc import Mapping
from typing import Any

Suppression = Mapping[str, Any]

_IN_WORDS = {"blocked": "is blocked", "bounce": "has bounced as a bad address", "complaint": "has complained"}


def stops(suppression: Suppression, category: str | None) -> bool:
    if suppression["reason"] == "blocked":
        return True
    if not _plain(category):
        return False
    return suppression["reason"] != "unsubscribed" or _plain(suppression["category"]) in ("", _plain(category))


def in_words(suppression: Suppression) -> str:
    """To follow the address."""
    category = (suppression["category"] or "").strip()
    return _IN_WORDS.get(suppression["reason"]) or f"has unsubscribed from {category or 'every category'}"


def _plain(category: str | None) -> str:
    return (category or "").strip().lower()
