"""How fast a working relay may be used: its rate limit, and how many connections it takes. Pure."""

import math

SOON = 0.25
"""A row is claimed only if it can start within this many seconds."""

_CROWDED_FOR = 15


class Pacing:
    def __init__(self, *, connections: int, rate: float | None, longest_pause: float) -> None:
        self.next_start = -math.inf
        self._connections = connections
        self._rate = rate
        self._crowded_for = min(_CROWDED_FOR, longest_pause)
        self._crowded_at = connections
        self._crowded_until = -math.inf

    @property
    def is_limited(self) -> bool:
        return self._rate is not None

    def connections(self, now: float) -> int:
        return self._crowded_at if now < self._crowded_until else self._connections

    def starts_soon(self, now: float) -> int:
        """How many sends the rate limit lets start within SOON."""
        if not self._rate:
            return self._connections
        return max(0, math.floor((SOON - max(0, self.next_start - now)) * self._rate) + 1)

    def started(self, now: float) -> None:
        """Pays for one recipient. The mail isn't built yet, so `charge` follows for the others."""
        self.next_start = max(self.next_start, now)
        self.charge(1)

    def charge(self, recipients: int) -> None:
        if self._rate:
            self.next_start += recipients / self._rate

    def crowded(self, connections: int, now: float) -> None:
        """The relay may allow fewer connections than are set."""
        self._crowded_at, self._crowded_until = connections, now + self._crowded_for

    def uncrowd(self) -> None:
        self._crowded_until = -math.inf
