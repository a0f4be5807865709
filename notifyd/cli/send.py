"""send: queue one mail from the shell."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from notifyd.cli import output
from notifyd.cli.common import ConfigOption, Failure, JsonOption, duration, open_database, route_name
from notifyd.cli.wording import holdups_in_words
from notifyd.config.settings import DEFAULT_MAX_SIZE, CommonSettings
from notifyd.holdups import Holdups
from notifyd.mail.content import Attachment, InvalidMail
from notifyd.producer import enqueue
from notifyd.rows import Status
from notifyd.store import reports
from notifyd.store.database import SLOW_STATEMENT_TIMEOUT, Database


def send(
    to: Annotated[list[str], typer.Option(metavar="ADDRESS", help="A recipient. May be repeated.")],
    subject: Annotated[str, typer.Option(help="The subject.")],
    body: Annotated[str | None, typer.Option(help="The body. Else it is read from standard input.")] = None,
    html: Annotated[bool, typer.Option("--html", help="The body is HTML.")] = False,
    attach: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="A file to attach. May be repeated."),
    ] = None,
    route: Annotated[str | None, typer.Option(parser=route_name, metavar="NAME", help="Else [smtp] sends it.")] = None,
    return_path: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Where its bounces go.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the outcome, and exit 1 unless it is done.")] = False,
    timeout: Annotated[
        float | None,
        typer.Option(parser=duration, metavar="DURATION", help="How long --wait waits; 90s by default."),
    ] = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Queue one mail, for the daemon to send."""
    settings, database = open_database(config)
    files, max_size = attach or [], settings.mail.max_size if settings.mail else DEFAULT_MAX_SIZE
    size = sum(path.stat().st_size for path in files) * 4 // 3
    if size > max_size:
        raise Failure(f"the attachments come to {size:,} bytes in base64, and mail.max_size is {max_size:,}")
    text = _read_body(max_size) if body is None else body
    try:
        with database.connection(SLOW_STATEMENT_TIMEOUT) as connection:
            row_id = enqueue(
                connection,
                recipient=to,
                subject=subject,
                route=route,
                return_path=return_path,
                body_text=None if html else text,
                body_html=text if html else None,
                attachments=[Attachment(path.name, path.read_bytes()) for path in files] or None,
            )
    except InvalidMail as error:
        raise Failure(str(error)) from None

    if not json:
        output.line(f"Queued as row {row_id}.")
    if wait:
        _report(settings, database, _outcome(database, row_id, 90 if timeout is None else timeout), json)
    elif json:
        output.as_json({"id": row_id, "status": Status.INCOMPLETE, "last_error": None})


def _read_body(limit: int) -> str:
    if sys.stdin.isatty():
        print("Type the body, and end it with Ctrl-D.", file=sys.stderr)
    data = sys.stdin.buffer.read(limit + 1)
    if len(data) > limit:
        raise Failure(f"the body is over mail.max_size, which is {limit:,} bytes")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Failure("the body on standard input is not UTF-8") from None


def _outcome(database: Database, row_id: int, timeout: float) -> reports.Report:
    deadline = time.monotonic() + timeout
    while story := reports.story(database, row_id):
        if story["status"] != Status.INCOMPLETE or time.monotonic() >= deadline:
            return story
        time.sleep(0.1)
    raise Failure(f"row {row_id} has been deleted")


def _report(settings: CommonSettings, database: Database, story: reports.Report, json: bool) -> None:
    status, error = story["status"], story["last_error"]
    if json:
        output.as_json({"id": story["id"], "status": status, "last_error": error})
    if status == Status.INCOMPLETE:
        reasons = [error, *holdups_in_words(story["route"], Holdups(database, settings).of(story["route"])).values()]
        reason = next(filter(None, reasons), "is `notifyd run` running?")
        raise Failure(f"row {story['id']} is not sent yet, and stays in the queue: {reason}")
    if status != Status.DONE:
        raise Failure(f"row {story['id']} is {status}" + (f": {error}" if error else ""))
    if not json:
        output.line(" ".join(["Sent:", *(attempt["reply"] for attempt in story["attempts"][-1:])]))
