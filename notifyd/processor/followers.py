"""The mails that a sender has in hand beyond the one that it is sending. Neither has been handed over.

The follower's envelope shares a round trip with the current dot. The mail after it is built while the reply is on its
way, when the sender has nothing else to do.
"""

import math
import time
from collections.abc import Callable

from notifyd.claimed import HUGE, Claimed
from notifyd.processor.prepare import Ready
from notifyd.smtp.session import Envelope

# Giving a follower back costs the connection. So after a late reply, none is taken for this long.
_NONE_AFTER_A_LATE_REPLY = 60
# A mail that is built ahead waits for two replies, and a pause or a stop must not wait long for it.
_QUICK_REPLY = 0.2


class Followers:
    """Belongs to one sender's thread."""

    def __init__(self, take: Callable[[], Ready | None], give_back: Callable[[Claimed], None]) -> None:
        self._take = take
        self._give_back = give_back
        self._follower: Ready | None = None
        self._built_ahead: Ready | None = None
        self._none_until = -math.inf
        self._last_reply_was_quick = False

    @property
    def envelope(self) -> Envelope | None:
        return self._follower.envelope if self._follower else None

    def choose(self, current: Claimed) -> None:
        """A relay that chokes on the next envelope may lose this 250, so nothing follows a mail that can't be resent.

        Nor does anything follow a huge one, whose room other senders may be waiting for.
        """
        may_follow = current.row.resend_if_uncertain and current.size < HUGE and time.monotonic() >= self._none_until
        if may_follow and not self._follower:
            self._follower = self.pop() or self._take()

    def build_ahead(self) -> None:
        if self._follower and self._last_reply_was_quick and not self._built_ahead:
            self._built_ahead = self._take()

    def reply_is_late(self) -> None:
        self._none_until = time.monotonic() + _NONE_AFTER_A_LATE_REPLY
        self.give_back_all()

    def reply_came(self, *, after: float, is_acceptance: bool) -> None:
        self._last_reply_was_quick = is_acceptance and after < _QUICK_REPLY
        if self._built_ahead and not self._last_reply_was_quick:
            self._give_back(self._built_ahead.claimed)
            self._built_ahead = None

    def pop(self) -> Ready | None:
        """The one to send next."""
        if ready := self._follower:
            self._follower = None
        else:
            ready, self._built_ahead = self._built_ahead, None
        return ready

    def give_back_all(self) -> None:
        while ready := self.pop():
            self._give_back(ready.claimed)
