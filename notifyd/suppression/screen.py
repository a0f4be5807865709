"""Looking recipients up just before their mail is built."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from notifyd.mail import content as columns
from notifyd.mail.content import Content, InvalidMail
from notifyd.model.claimed import Claimed
from notifyd.store import suppressions
from notifyd.store.database import Database, Found
from notifyd.suppression import rules

_FRESH_FOR = 0.25
_MOST_AHEAD = 2000


class Screen:
    """Shared by all senders. A query for each mail would cost a round trip, so each one covers the rows to come."""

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
                answers = suppressions.of_each(self._database, {*addresses, *self._to_come()} - self._known.keys())
                self._known |= {address: (now, found) for address, found in answers.items()}
            found = [(address, each) for address in addresses for each in self._known[address][1]]
        return {address: rules.in_words(each) for address, each in found if rules.stops(each, category)}

    def _to_come(self) -> Iterator[str]:
        count = 0
        for claimed in self._claimed_rows():
            if (row := claimed.content) and count < _MOST_AHEAD:
                with contextlib.suppress(InvalidMail):
                    addresses = _addresses(row["recipient"], row["cc"], row["bcc"])
                    count += len(addresses)
                    yield from addresses


@functools.lru_cache(maxsize=512)
def _addresses(recipient: str | None, cc: str | None, bcc: str | None) -> list[str]:
    return columns.recipients(Content(recipient, cc, bcc)).addresses()
