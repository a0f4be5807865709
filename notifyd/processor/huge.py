"""Bounding the memory that huge mails take, however many connections a relay has."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from notifyd.claimed import HUGE, Claimed

MOST_AT_ONCE = 4

_PATIENCE = 0.5
_M_MMAP_THRESHOLD = -3


class HugeMails:
    """Shared by one relay's senders."""

    def __init__(self) -> None:
        self._room = threading.Semaphore(MOST_AT_ONCE)

    @contextlib.contextmanager
    def room_for(self, claimed: Claimed) -> Iterator[bool]:
        """False if there is none soon. The row should then go back, so that its sender is free for other mail."""
        if claimed.size < HUGE:
            yield True
            return
        _return_large_blocks_when_freed()
        has_room = self._room.acquire(timeout=_PATIENCE)
        try:
            yield has_room
        finally:
            if has_room:
                self._room.release()


@functools.cache
def _return_large_blocks_when_freed() -> None:
    """Left to itself, glibc learns to keep blocks of up to 32 MB, and each thread then holds on to its own."""
    import ctypes

    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
