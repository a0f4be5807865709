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
from notifyd.transports.smtp.session import Envelope

# Giving a follower back costs the connection. So after a late reply, none is taken for this long.
_NONE_AFTER_A_LATE_REPLY = 60


class _Built(NamedTuple):
    claimed: Claimed
    prepared: Ready | Refuse | Defer
    at: float


class Followers:
    """Belongs to one sender's thread."""

    def __init__(self, slot: Slot, driver: Driver, preparer: Preparer) -> None:
        self._slot = slot
        self._driver = driver
        self._preparer = preparer
        self._follower: Ready | None = None
        self._built_ahead: _Built | None = None
        self._none_until = -math.inf
        self._last_reply_was_quick = False

    @property
    def envelope(self) -> Envelope | None:
        return self._follower.envelope if self._follower else None

    def choose(self, current: Claimed) -> None:
        """Nothing follows a mail that can't be resent: if the next envelope breaks the connection, its 250 is lost.

        Nothing follows a huge mail either, since the slot would still count as carrying one.
        """
        may_follow = current.row.resend_if_uncertain and not current.is_huge and time.monotonic() >= self._none_until
        if may_follow and not self._follower and (claimed := self._driver.call(Dispatcher.follower, self._slot)):
            if isinstance(prepared := self._prepared(claimed), Ready):
                self._follower = prepared
            else:
                self._driver.call(Dispatcher.finished, self._slot, claimed, prepared, time.monotonic())

    def build_ahead(self) -> None:
        is_worth_it = self._follower and self._last_reply_was_quick
        if is_worth_it and (claimed := self._driver.call(Dispatcher.lend, self._slot)):
            self._built_ahead = _Built(claimed, self._preparer.prepare(claimed), time.monotonic())

    def reply_came(self, *, after: float) -> None:
        self._last_reply_was_quick = after < LONGEST_LOAN

    def reply_is_late(self) -> None:
        self._none_until = time.monotonic() + _NONE_AFTER_A_LATE_REPLY
        self.give_back()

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
