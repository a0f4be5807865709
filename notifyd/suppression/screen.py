"""Which recipients must not get a mail. They are looked up just before it is built.

Only `blocked` stops a mail that has no category, and notifyd never sets that by itself. So a password reset goes.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from notifyd.mail.content import Content, InvalidMail, recipients_of
from notifyd.model.claimed import Claimed
from notifyd.store import suppressions
from notifyd.store.database import Database, Found

_FRESH_FOR = 0.25
_MOST_AHEAD = 2000
_IN_WORDS = {"blocked": "is blocked", "bounce": "has bounced as a bad address", "complaint": "has complained"}


class Screen:
    """Shared by all senders. A query for each mail would halve the rate, so each one covers the rows to come."""

    def __init__(self, database: Database, claimed_rows: Callable[[], Iterable[Claimed]]) -> None:
        self._database = database
        self._claimed_rows = claimed_rows
        self._lock = threading.Lock()
        self._known: dict[str, tuple[float, list[Found]]] = {}
        """For each address, when it was looked up, and what was found."""

    def stopped(self, addresses: list[str], category: str | None) -> dict[str, str]:
        """Those who must not get this mail, each with the reason. Raises DatabaseError."""
        with self._lock:
            now = time.monotonic()
            if any(address not in self._known or now - self._known[address][0] > _FRESH_FOR for address in addresses):
                self._known = {address: each for address, each in self._known.items() if now - each[0] <= _FRESH_FOR}
                wanted = {*addresses, *itertools.islice(self._to_come(), _MOST_AHEAD)} - self._known.keys()
                self._known |= {
                    who: (now, found) for who, found in suppressions.of_each(self._database, wanted).items()
                }
            found = [(address, each) for address in addresses for each in self._known[address][1]]
        return {address: in_words(each) for address, each in found if _stops(each, category)}

    def _to_come(self) -> Iterator[str]:
        for claimed in self._claimed_rows():
            if claimed.content:
                with contextlib.suppress(InvalidMail):
                    yield from (claimed.recipients or recipients_of(claimed, Content(**claimed.content))).addresses()


def _stops(suppression: Found, category: str | None) -> bool:
    if suppression["reason"] == "blocked":
        return True
    if not _plain(category):
        return False
    return suppression["reason"] != "unsubscribed" or _plain(suppression["category"]) in ("", _plain(category))


def in_words(suppression: Found) -> str:
    """To follow the address."""
    category = (suppression["category"] or "").strip()
    return _IN_WORDS.get(suppression["reason"]) or f"has unsubscribed from {category or 'every category'}"


def _plain(category: str | None) -> str:
    return (category or "").strip().lower()
