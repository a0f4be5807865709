"""Giving a huge mail's memory back to the system."""

import contextlib
import functools

_M_MMAP_THRESHOLD = -3


@functools.cache
def return_large_blocks_when_freed() -> None:
    """Left to itself, glibc learns to keep blocks of up to 32 MB, and each thread then holds on to its own."""
    import ctypes

    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
