"""A page gets a fixed time for all its statements, so that no search can hold the database for long."""

import time
from collections.abc import Mapping
from typing import Any

from flask import g

from notifyd.store.database import Database, Found, Script

PAGE_SECONDS = 0.75
_LEAST = 0.05


def start_the_clock(seconds: float = PAGE_SECONDS) -> None:
    g.deadline = time.monotonic() + seconds


def seconds_left() -> float:
    return float(g.deadline - time.monotonic())


class TimeLimitedDatabase(Database):
    def execute(self, statement: str, values: Mapping[str, Any] | None = None, *, slow: bool = False) -> list[Found]:
        """Raises TimedOut."""
        milliseconds = int(1000 * max(seconds_left(), _LEAST))
        settings = f"SET LOCAL statement_timeout = {milliseconds}; SET LOCAL jit = off; SET TRANSACTION READ ONLY;"
        return super().execute(Script(settings + statement), values)
