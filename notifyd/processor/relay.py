"""How hard a relay may be used right now: its health, its connections and its rate limit."""

import math
import threading
import time

from notifyd import metrics
from notifyd.config.settings import RelaySettings
from notifyd.log import log
from notifyd.rows import Row
from notifyd.smtp.dialer import Dialer

SOON = 0.25
"""A row is claimed only if it can start within this many seconds."""

_FIRST_PAUSE = 1
_CROWDED_FOR = 15
# While this few rows have failed, they may be the cause, and other rows must not be kept waiting long.
_FEW_SUSPECTS = 2


class Relay:
    def __init__(self, settings: RelaySettings, *, longest_pause: float, is_fallback: bool) -> None:
        self.settings = settings
        self.name = settings.name
        self.dialer = Dialer(settings, is_fallback=is_fallback)
        self.outage: str | None = None
        self.has_news = False
        """Whether `outage` has been set or cleared since it was last stored."""
        self.connected: set[object] = set()
        self.busy: set[object] = set()
        self._prober: object = None
        self._longest_pause = longest_pause
        self._lock = threading.Lock()
        self._next_start = self._paused_until = self._crowded_until = self._failed_at = -math.inf
        self._crowded_at = settings.connections
        self._pause: float = 0
        self._suspects: set[int] = set()
        self._has_worked = False
        metrics.relay_up.labels(self.name).set(1)

    def is_usable(self) -> bool:
        """Up; or down, and due for one row to try it."""
        return not self.outage or (self._prober is None and not self.paused_for())

    def may_be_down_for_its_rows(self) -> bool:
        """The outage showed inside transactions, so other rows might go through."""
        return bool(self.outage and self._suspects)

    def paused_for(self) -> float:
        return max(0, self._paused_until - time.monotonic())

    def paced_for(self) -> float:
        return max(0, self._next_start - time.monotonic())

    def connection_limit(self) -> int:
        return self._crowded_at if time.monotonic() < self._crowded_until else self.settings.connections

    def openings(self) -> int:
        """How many more sends could start soon."""
        free = 1 if self.outage else self.connection_limit() - len(self.busy)
        if rate := self.settings.rate_limit:
            free = min(free, math.floor((SOON - self.paced_for()) * rate) + 1)
        return max(0, free)

    def wait_for(self, row: Row) -> float:
        """A row that the relay failed on waits out the pause and a little more, so that another row tries next."""
        earlier = max((each.get("repeats", -1) + 1 for each in row.recipient_status.values()), default=0)
        return max(min(_FIRST_PAUSE * 2.0 ** min(earlier, 32), self._longest_pause), self.paused_for() + 0.1)

    def occupy(self, sender: object) -> None:
        self.busy.add(sender)
        self.connected.add(sender)
        if self.outage:
            self._prober = sender
        self._next_start = max(self._next_start, time.monotonic())
        self.charge(1)

    def vacate(self, sender: object) -> None:
        self.busy.discard(sender)
        if self._prober is sender:
            self._prober = None

    def charge(self, recipients: int) -> None:
        if self.settings.rate_limit:
            with self._lock:
                self._next_start += recipients / self.settings.rate_limit

    def worked(self, *, began: float, took_mail: bool) -> None:
        """A mere answer doesn't end an outage that showed inside a transaction, as a quota does."""
        with self._lock:
            if began < self._failed_at or (self._suspects and not took_mail):
                return
            if self.outage:
                log.info("relay_up", relay=self.name)
                metrics.relay_up.labels(self.name).set(1)
                self._paused_until = self._crowded_until = -math.inf
            was_down, self.outage = bool(self.outage), None
            self.has_news |= was_down or not self._has_worked
            self._has_worked, self._pause = True, 0
            self._suspects.clear()

    def failed(self, reason: str, *, began: float, row_id: int | None = None, broke_off: bool = False) -> None:
        """`row_id` is the row whose transaction it was. The caller has hung up."""
        with self._lock:
            if self.outage and began < self._failed_at:
                return
            others = len(self.connected if row_id is None else self.connected & self.busy)
            if others and not broke_off and not self.outage:
                # It may allow fewer connections than are set. If it is down, the last one will find out.
                self._crowded_at = others
                self._crowded_until = time.monotonic() + min(_CROWDED_FOR, self._longest_pause)
                log.debug("relay_crowded", relay=self.name, connections=others, error=reason)
                return
            first_mishap = broke_off and not self._suspects and not self.outage
            if row_id is not None:
                self._suspects.add(row_id)
            if not first_mishap:
                self._go_down(reason, gently=row_id is not None and len(self._suspects) <= _FEW_SUSPECTS)

    def _go_down(self, reason: str, *, gently: bool) -> None:
        self._pause = min(_FIRST_PAUSE if gently else max(_FIRST_PAUSE, 2 * self._pause), self._longest_pause)
        self._failed_at = time.monotonic()
        self._paused_until = self._failed_at + self._pause
        if not self.outage:
            log.error("relay_down", relay=self.name, error=reason)
            metrics.relay_up.labels(self.name).set(0)
        self.outage, self.has_news = reason, True
