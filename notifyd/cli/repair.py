"""retry and cancel."""

from dataclasses import asdict
from typing import Annotated

import typer

from notifyd.cli import output
from notifyd.cli.common import (
    FAILED,
    ConfigOption,
    JsonOption,
    RecipientOption,
    SinceOption,
    complain,
    open_database,
    row_id,
)
from notifyd.repairs import Repairs, Result
from notifyd.rows import Status
from notifyd.store import reports, wakeups

# Resending an uncertain or a cancelled mail is a decision, so a filter must name those.
_RETRIED_BY_DEFAULT = [Status.INCOMPLETE, Status.PARTIAL, Status.REJECTED, Status.EXPIRED]


def retry(
    ids: Annotated[
        list[int] | None, typer.Argument(parser=row_id, metavar="[ID]...", help="Rows; or use a filter.")
    ] = None,
    status: Annotated[
        list[Status] | None,
        typer.Option(case_sensitive=False, help="May be repeated. Else: incomplete, partial, rejected and expired."),
    ] = None,
    recipient: RecipientOption = None,
    since: SinceOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")] = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Make waiting rows due now, and queue finished ones again.

    A finished row is copied to a new one, for the recipients who did not get it. No row is copied twice.
    A filter passes over rows that are scheduled for later.
    """
    if bool(ids) == bool(status or recipient or since is not None):
        raise typer.BadParameter("give either ids, or a filter: --status, --recipient or --since")
    settings, database = open_database(config)
    statuses = [each.value for each in status or _RETRIED_BY_DEFAULT]
    chosen = ids or reports.matching(database, reports.Filter(statuses=statuses, recipient=recipient, since=since))
    repairs = Repairs(database, max_age=settings.retry.max_age)
    results = [repairs.retry(each, dry_run=dry_run) for each in dict.fromkeys(chosen)]
    if settings.processor.wake_on_insert and not dry_run:
        wakeups.wake_daemons(database)
    _report(results, json=json, refusal_fails=bool(ids))


def cancel(
    ids: Annotated[list[int], typer.Argument(parser=row_id, metavar="ID...", help="The rows to cancel.")],
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Stop rows from being sent. Exits 1 if it comes too late."""
    settings, database = open_database(config)
    repairs = Repairs(database, max_age=settings.retry.max_age)
    _report([repairs.cancel(each) for each in dict.fromkeys(ids)], json=json, refusal_fails=True)


def _report(results: list[Result], *, json: bool, refusal_fails: bool) -> None:
    failed = [each for each in results if refusal_fails and each.result == "refused"]
    if json:
        output.as_json([asdict(each) for each in results])
    elif not results:
        output.line("No rows match.")
    else:
        for each in results:
            say = complain if refusal_fails and each.result == "refused" else output.line
            say(f"row {each.id}: {each.detail}")
    if failed:
        raise typer.Exit(FAILED)
