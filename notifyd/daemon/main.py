"""The daemon's life, from the schema check to the last record."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from importlib.metadata import version

from notifyd import pulse
from notifyd.config.settings import Settings
from notifyd.daemon import systemd
from notifyd.daemon.schedule import Job, Schedule
from notifyd.janitor import Janitor
from notifyd.log import log
from notifyd.processor.run import Processor
from notifyd.store import wakeups
from notifyd.store.database import Database, DatabaseDown
from notifyd.store.schema import SchemaError, require_current_schema

_WATCH_EVERY = 1
_GRACE_AFTER_A_CRASH = 3
_LOOK_FOR_RESUME_EVERY = 0.5
_SHORTEST_STATEMENT_TIMEOUT = 5


class ThreadDied(Exception):
    pass


class Daemon:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Half a lease, so that a record which met a silent server can be repeated before anyone takes over.
        timeout = max(settings.processor.lease / 2, _SHORTEST_STATEMENT_TIMEOUT)
        self.database = Database(settings.database.url, timeout=timeout)
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        self._janitor = Janitor(self.database, settings)
        self._processor = Processor(self.database, settings, self._thread_died)
        self._wedged: list[str] = []
        for number in (signal.SIGTERM, signal.SIGINT):
            # A handler may interrupt code that holds the event's own lock, so another thread sets it.
            signal.signal(number, lambda *_: threading.Thread(target=self._stop).start())

    def run_once(self) -> None:
        """Each job once. Raises SchemaError, DatabaseError and ThreadDied."""
        require_current_schema(self.database)

        def both_jobs() -> None:
            try:
                log.info("processor_finished", **self._processor.run_once())
                self._janitor.run_once()
            except Exception as error:
                self._fail(error)
            self._stop()

        worker = threading.Thread(target=both_jobs, daemon=True)
        worker.start()
        self._stopping.wait()
        self._wind_down(worker)

    def run(self) -> None:
        """Until SIGTERM or SIGINT. Raises SchemaError, ThreadDied, or DatabaseError if the schema may not be read."""
        processor = Job("processor", self._settings.processor.interval, self._process)
        janitor = Job("janitor", self._settings.janitor.interval, self._tidy)
        schedule = Schedule([processor, janitor])

        checked = self._schema_is_checked()
        systemd.notify("READY=1")
        log.info(
            "daemon_started",
            version=version("notifyd"),
            processor_interval_s=processor.interval,
            janitor_interval_s=janitor.interval,
            relays=[relay.name for relay in self._settings.relays],
            routes=list(self._settings.all_routes),
        )
        while not checked and self._feed_watchdog_and_wait():
            checked = self._schema_is_checked()
        if checked:
            schedule.start()
            self._listen(processor)
        while self._feed_watchdog_and_wait():
            schedule.follow_the_clock()

        schedule.stop()
        self._wind_down(processor)
        log.info("daemon_stopped")

    def _process(self) -> float | None:
        with self._ending_on_a_newer_schema():
            self._processor.run_once()
        if self._settings.processor.wake_on_insert:
            return self._processor.seconds_until_needed()
        return _LOOK_FOR_RESUME_EVERY if self._processor.paused_routes else None

    def _tidy(self) -> None:
        with self._ending_on_a_newer_schema():
            self._janitor.run_once()

    @contextlib.contextmanager
    def _ending_on_a_newer_schema(self) -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            self._fail(error)

    def _listen(self, job: Job) -> None:
        def wake() -> None:
            self._processor.wake()
            job.wake()

        if self._settings.processor.wake_on_insert:
            url = self._settings.database.listen_url or self._settings.database.url
            threading.Thread(target=wakeups.listen, args=(url, wake, self._stopping), daemon=True).start()

    def _schema_is_checked(self) -> bool:
        """A database that is away is no reason to exit: systemd would soon give up restarting."""
        try:
            require_current_schema(self.database)
        except DatabaseDown:
            return False
        return True

    def _feed_watchdog_and_wait(self) -> bool:
        """Feed the watchdog unless a thread is wedged, and pause. False when it is time to stop."""
        wedged, watchdog = pulse.wedged(), systemd.watchdog_interval()
        if wedged and not self._wedged:
            log.error("job_wedged", threads=wedged)
        self._wedged = wedged
        if watchdog and not wedged:
            systemd.notify("WATCHDOG=1")
        return not self._stopping.wait(min(_WATCH_EVERY, watchdog or _WATCH_EVERY))

    def _thread_died(self, name: str) -> None:
        """Its rows would be held for ever. After an exit, their leases run out and a daemon takes them over."""
        self._fail(ThreadDied(f"a thread died: {name}"))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._stop()

    def _stop(self) -> None:
        self._processor.stop()
        self._janitor.stop()
        self._stopping.set()

    def _wind_down(self, processor: threading.Thread) -> None:
        """The janitor isn't waited for: each of its statements is all or nothing."""
        grace = self._settings.processor.shutdown_grace
        grace = min(grace, _GRACE_AFTER_A_CRASH) if isinstance(self._failure, ThreadDied) else grace
        deadline = time.monotonic() + grace
        systemd.notify("STOPPING=1", f"EXTEND_TIMEOUT_USEC={int((grace + 10) * 1e6)}")
        if processor.is_alive():
            processor.join(grace)
        self._processor.close(max(0, deadline - time.monotonic()))
        if self._failure:
            raise self._failure
