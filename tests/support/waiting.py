import threading
import time


def until(condition, timeout=40):
    """Wait for a truthy value, and return it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s"
        time.sleep(0.02)
    return value


class Gate:
    """Holds the threads that reach it until the test opens it."""

    def __init__(self):
        self.arrivals = 0
        self._open = threading.Event()

    def hold(self):
        self.arrivals += 1
        self._open.wait(120)

    def wait_for(self, arrivals=1):
        until(lambda: self.arrivals >= arrivals)

    def open(self):
        self._open.set()
