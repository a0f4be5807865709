"""What the commands share: options, exit codes, and the way in to the database."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from notifyd.config.loading import load_settings
from notifyd.config.settings import Settings
from notifyd.config.values import parse_duration
from notifyd.log import silence_logging
from notifyd.store import reports
from notifyd.store.database import Database
from notifyd.store.fragments import LAST_ID
from notifyd.store.schema import require_current_schema
from notifyd.text import printable

FAILED = 1
MISCONFIGURED = 78


class Failure(Exception):
    """Ends the command with this one line, and exit code 1."""


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def row_id(text: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) <= LAST_ID):
        raise typer.BadParameter(f"'{printable(text)}' is not a row's id")
    return int(text)


def _search_text(text: str) -> str:
    if not text.strip() or not text.strip().isprintable():
        raise typer.BadParameter("must be an address, or a part of one")
    return text.strip()


ConfigOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", readable=False, help="Settings. Else $NOTIFYD_CONFIG, else /etc/notifyd/config.toml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
RecipientOption = Annotated[
    str | None,
    typer.Option(
        parser=_search_text,
        metavar="ADDRESS",
        help="In To, Cc or Bcc: a whole address, or a part such as @example.com.",
    ),
]
SinceOption = Annotated[
    float | None,
    typer.Option(parser=duration, metavar="DURATION", help="Finished, or else created, within this time, such as 2h."),
]


def open_database(config: Path | None) -> tuple[Settings, Database]:
    silence_logging()
    settings = load_settings(config)
    database = Database(settings.database.url, timeout=10)
    require_current_schema(database)
    return settings, database


def current_outages(settings: Settings, database: Database) -> list[reports.Report]:
    """While mail waits, a daemon tries a dead relay once an interval. An older note may be out of date."""
    return reports.outages(database, seen_within=3 * settings.processor.interval + 2 * settings.smtp.timeout)


def complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"notifyd: {printable(message)}", file=sys.stderr)
