"""Looking recipients up just before their mail is built."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from notifyd.claimed import Claimed
from notifyd.mail import content as columns
from notifyd.mail.content import Content, InvalidMail
from notifyd.store import suppressions
from notifyd.store.database import Database, Found
from notifyd.suppression import rules

_FRESH_FOR = 0.25
_MOST_AHEAD = 2000


class Screen:
    """Shared by all senders. A query for each mail would cost a round trip, so each one covers the rows to come."""

    def __init__(self, database: Database, held_rows: Callable[[], Iterable[Claimed]]) -> None:
        self._database = database
        self._held_rows = held_rows
        self._lock = threading.Lock()
        self._known: dict[str, list[Found]] = {}
        self._known_at = -math.inf

    def stopped(self, addresses: list[str], category: str | None) -> dict[str, str]:
        """Those who must not get this mail, each with the reason. Raises DatabaseError."""
        with self._lock:
            if (now := time.monotonic()) - self._known_at > _FRESH_FOR or not self._known.keys() >= set(addresses):
                self._known = suppressions.of_each(self._database, {*addresses, *self._to_come()})
                self._known_at = now
            found = [(address, each) for address in addresses for each in self._known[address]]
        return {address: rules.in_words(each) for address, each in found if rules.stops(each, category)}

    def _to_come(self) -> Iterator[str]:
        count = 0
        for claimed in self._held_rows():
            if (row := claimed.content) and count < _MOST_AHEAD:
                with contextlib.suppress(InvalidMail):
                    addresses = _addresses(row["recipient"], row["cc"], row["bcc"])
                    count += len(addresses)
                    yield from addresses


@functools.lru_cache(maxsize=256)
def _addresses(recipient: str | None, cc: str | None, bcc: str | None) -> list[str]:
    return columns.recipients(Content(recipient, cc, bcc)).addresses()
