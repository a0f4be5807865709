"""The line to PostgreSQL: statements with a deadline, errors with no data in them, one log line per outage."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import psycopg
from psycopg.conninfo import conninfo_to_dict
from pydantic import SecretStr
from sqlalchemy import Connection, Executable, RowMapping, create_engine
from sqlalchemy.exc import DBAPIError

from notifyd import pulse
from notifyd.log import log
from notifyd.text import excerpt

SLOW_STATEMENT_TIMEOUT = 120

# The URL may override these. Without them, Linux takes hours to notice a peer that has vanished.
_CONNECTION_DEFAULTS = {
    "application_name": "notifyd",
    "connect_timeout": 5,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


class DatabaseError(Exception):
    """PostgreSQL refused a statement."""


class DatabaseDown(DatabaseError):
    """There was no answer, so a statement may or may not have been committed."""


class ImpatientConnection(psycopg.Connection[Any]):
    """Gives up on a server that has gone silent. Keepalives can't see that when a proxy answers them."""

    timeout: float | None = 10

    def wait(self, gen: Any, interval: float = 0.5, timeout: float | None = None) -> Any:
        if timeout is not None or self.timeout is None:
            return super().wait(gen, interval, timeout)
        deadline = time.monotonic() + self.timeout
        try:
            return super().wait(gen, interval, self.timeout)
        except Exception:
            if time.monotonic() < deadline:
                raise
        # Else statements that wait for a table lock would pile up on the server.
        with contextlib.suppress(psycopg.Error):
            self.cancel_safe(timeout=0.5)
        self.close()
        raise psycopg.OperationalError(f"no answer within {self.timeout:g} s")


def connect(url: SecretStr) -> ImpatientConnection:
    options: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url.get_secret_value())
    options["client_encoding"] = "utf8"
    # A prepared statement is connection state, which a pooler in transaction mode loses.
    return ImpatientConnection.connect(autocommit=True, prepare_threshold=None, **options)


def explain(error: psycopg.Error) -> str:
    """Leaves out PostgreSQL's DETAIL, which quotes the row."""
    return excerpt(error.diag.message_primary or str(error))


class Database:
    def __init__(self, url: SecretStr, *, timeout: float = SLOW_STATEMENT_TIMEOUT) -> None:
        self._timeout = timeout
        self._engine = create_engine(
            "postgresql+psycopg://",
            creator=lambda: connect(url),
            isolation_level="AUTOCOMMIT",
            max_overflow=-1,
            pool_use_lifo=True,
            hide_parameters=True,
            use_native_hstore=False,
        )
        self._lock = threading.Lock()
        self._down = False
        self._changed_at = -math.inf

    def execute(
        self, statement: Executable, values: Mapping[str, Any] | None = None, *, slow: bool = False
    ) -> Sequence[RowMapping]:
        """Run and commit one statement."""
        timeout = SLOW_STATEMENT_TIMEOUT if slow else self._timeout
        pulse.beat(waiting_up_to=timeout)
        with self.connection(timeout) as connection:
            result = connection.execute(statement, values)
            return result.mappings().all() if result.returns_rows else []

    def value(self, statement: Executable, values: Mapping[str, Any] | None = None, *, slow: bool = False) -> Any:
        """The first column of the first row, or None."""
        rows = self.execute(statement, values, slow=slow)
        return next(iter(rows[0].values())) if rows else None

    @contextlib.contextmanager
    def connection(self, timeout: float | None) -> Iterator[Connection]:
        began = time.monotonic()
        connected = False
        try:
            with self._engine.connect() as connection:
                connected = True
                driver: Any = connection.connection.driver_connection
                driver.timeout = timeout
                yield connection
        except DBAPIError as error:
            reason = explain(cast(psycopg.Error, error.orig))
            if connected and not error.connection_invalidated:
                raise DatabaseError(f"the database refused: {reason}") from None
            self._note(began, failure=reason)
            raise DatabaseDown(f"can't reach the database: {reason}") from None
        self._note(began, failure=None)

    def up_for(self) -> float:
        """Seconds since the last outage that this process saw."""
        return 0 if self._down else time.monotonic() - self._changed_at

    def close(self) -> None:
        self._engine.dispose()

    def _note(self, began: float, *, failure: str | None) -> None:
        with self._lock:
            # A statement that began before the last change is old news.
            if self._down == bool(failure) or began < self._changed_at:
                return
            self._down, self._changed_at = bool(failure), time.monotonic()
        if failure:
            log.error("database_down", error=failure)
        else:
            log.info("database_up")
