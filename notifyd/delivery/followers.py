"""The mail that a sender sends next. Its envelope shares a round trip with the current dot.

While a reply is on its way, the sender has nothing else to do, so it builds the mail after that. The dispatcher still
owns that row, and takes it back if the sender is held up.
"""

import math
import time
from typing import NamedTuple

from notifyd.delivery.driver import Driver
from notifyd.delivery.prepare import Preparer, Ready
from notifyd.model.claimed import Claimed
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.outcomes import Defer, Refuse
from notifyd.policy.ready import LONGEST_LOAN
from notifyd.policy.relay import Slot
from notifyd.transports.interface import Envelope


class _Built(NamedTuple):
    claimed: Claimed
    prepared: Ready | Refuse | Defer
    at: float


class Followers:
    """Belongs to one sender's thread. Only SMTP takes any."""

    def __init__(self, slot: Slot, driver: Driver, preparer: Preparer) -> None:
        self._slot = slot
        self._driver = driver
        self._preparer = preparer
        self._follower: Ready | None = None
        self._built_ahead: _Built | None = None
        self.taken_at = -math.inf

    def take(self) -> Envelope | None:
        if claimed := self._driver.call(Dispatcher.follower, self._slot):
            if isinstance(prepared := self._prepared(claimed), Ready):
                self._follower, self.taken_at = prepared, time.monotonic()
                return prepared.envelope
            self._driver.call(Dispatcher.finished, self._slot, claimed, prepared, time.monotonic())
        return None

    def build_ahead(self) -> None:
        if claimed := self._driver.call(Dispatcher.lend, self._slot):
            self._built_ahead = _Built(claimed, self._preparer.prepare(claimed), time.monotonic())

    def reply_is_late(self, dot_sent_at: float) -> None:
        self.give_back()
        self._driver.call(Dispatcher.dot_is_late, self._slot, dot_sent_at)

    def pop(self) -> Ready | None:
        ready, self._follower = self._follower, None
        return ready

    def give_back(self) -> None:
        if ready := self.pop():
            self._driver.call(Dispatcher.finished, self._slot, ready.claimed, Defer(), -math.inf)

    def _prepared(self, claimed: Claimed) -> Ready | Refuse | Defer:
        """An older mail is built again, since its recipient may have been suppressed meanwhile."""
        built, self._built_ahead = self._built_ahead, None
        if built and built.claimed is claimed and time.monotonic() - built.at < LONGEST_LOAN:
            return built.prepared
        return self._preparer.prepare(claimed)
