"""Structured logs on standard error: one line for each event, libraries' lines included."""

import functools
import logging
import os
import sys
import threading
import traceback
from types import SimpleNamespace
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from notifyd.config.settings import LogSettings
from notifyd.model.text import excerpt
from notifyd.runtime.logbuffer import LogBuffer

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()

_SYSLOG_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3}
_PROCESSORS: list[Processor] = []


def configure_logging(settings: LogSettings) -> None:
    """May be called again, for a new level or format."""
    console = settings.format == "console" or (settings.format == "auto" and sys.stderr.isatty())
    render: Processor = (
        structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), repr_native_str=True)
        if console
        else structlog.processors.JSONRenderer()
    )
    # The logger keeps the list that it was first given, so that list is changed and not replaced.
    _PROCESSORS[:] = [
        _from_level(settings.level),
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        _describe_exception,
        _with_priority(render) if _stderr_is_journal() else render,
    ]
    output = SimpleNamespace(**dict.fromkeys(_SYSLOG_PRIORITIES, _buffer().write))
    structlog.configure(processors=_PROCESSORS, logger_factory=lambda *_: output, cache_logger_on_first_use=True)
    # Below WARNING, libraries log statements and their parameters.
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryLines()], force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda _type, error, _traceback: log.error("crashed", exc_info=error)
    threading.excepthook = lambda crash: log.error("crashed", exc_info=crash.exc_value)


def silence_logging() -> None:
    """For commands that report in their own words."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    logging.disable()


def dropped_lines() -> int:
    return _buffer().dropped


@functools.cache
def _buffer() -> LogBuffer:
    return LogBuffer(on_dropped=lambda count: log.error("log_lines_dropped", count=count))


def _from_level(lowest: str) -> Processor:
    def keep_or_drop(_logger: Any, level: str, event: EventDict) -> EventDict:
        if _SYSLOG_PRIORITIES[level] > _SYSLOG_PRIORITIES[lowest]:
            raise structlog.DropEvent
        return {"event": event["event"], "level": level, **event}  # first, as `systemctl status` cuts lines short

    return keep_or_drop


class _LibraryLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write = log.error if record.levelno >= logging.ERROR else log.warning
        error = record.exc_info[1] if record.exc_info else None
        write("library_message", logger=record.name, message=excerpt(record.getMessage()), exc_info=error)


def _describe_exception(_logger: Any, _level: str, event: EventDict) -> EventDict:
    """The type and the frames only: an unforeseen exception's text may quote a body or a secret."""
    error = event.pop("exc_info", None)
    if isinstance(error, BaseException):
        frames = traceback.extract_tb(error.__traceback__)[-20:]
        event["exception"] = type(error).__name__
        event["traceback"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
    return event


def _with_priority(render: Processor) -> Processor:
    """journald takes a leading <N> as the line's priority, and strips it."""
    return lambda logger, level, event: f"<{_SYSLOG_PRIORITIES[level]}>{render(logger, level, event)!s}"


def _stderr_is_journal() -> bool:
    if "JOURNAL_STREAM" not in os.environ:
        return False
    stderr = os.fstat(sys.stderr.fileno())
    return os.environ["JOURNAL_STREAM"] == f"{stderr.st_dev}:{stderr.st_ino}"
