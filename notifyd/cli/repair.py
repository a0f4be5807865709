"""retry and cancel."""

from collections import Counter
from dataclasses import replace
from typing import Annotated

import typer

from notifyd.admin.filters import Filter
from notifyd.admin.repairs.actions import BUSY, Repairs, Result
from notifyd.cli import output
from notifyd.cli.common import FAILED, ConfigOption, DryRunOption, JsonOption, complain, open_database, row_id
from notifyd.cli.filter_options import takes_filter
from notifyd.model.rows import Status
from notifyd.store import wakeups
from notifyd.store.database import Database

# Resending an uncertain or a cancelled mail is a decision, so a filter must name those.
_RETRIED_BY_DEFAULT = (Status.INCOMPLETE, Status.PARTIAL, Status.REJECTED, Status.EXPIRED)
_IN_A_TOTAL = {"due": "due now", "queued": "queued again", "cancelled": "cancelled", "refused": "refused"}

Ids = Annotated[list[int] | None, typer.Argument(parser=row_id, metavar="ID", hidden=True)]


@takes_filter
def retry(
    wanted: Filter,
    ids: Ids = None,
    dry_run: DryRunOption = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Make waiting rows due now, and queue finished ones again.

    Give ids, or a filter.
    A finished row is copied to a new one, for the recipients who did not get it. No row is copied twice.
    A filter passes over rows that are scheduled for later. Unless it has --status, it takes those that are
    incomplete, partial, rejected or expired.
    """
    _require_ids_or_filter(ids, wanted)
    settings, database = open_database(config)
    chosen = _chosen(database, ids, replace(wanted, statuses=wanted.statuses or _RETRIED_BY_DEFAULT), scheduled=False)
    results = Repairs(database, max_age=settings.retry.max_age, dry_run=dry_run).retry(chosen)
    if settings.processor.wake_on_insert and not dry_run:
        wakeups.wake_daemons(database)
    _report(results, json=json, dry_run=dry_run, by_id=bool(ids))


@takes_filter
def cancel(
    wanted: Filter,
    ids: Ids = None,
    dry_run: DryRunOption = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Stop rows from being sent, the next to go first.

    Give ids, or a filter. Exits 1 if it comes too late for a row that is named by id,
    or if a locked row could not be cancelled.
    """
    _require_ids_or_filter(ids, wanted)
    settings, database = open_database(config)
    chosen = _chosen(database, ids, replace(wanted, statuses=wanted.statuses or (Status.INCOMPLETE,)), scheduled=True)
    results = Repairs(database, max_age=settings.retry.max_age, dry_run=dry_run).cancel(chosen)
    _report(results, json=json, dry_run=dry_run, by_id=bool(ids))
    if any(each.detail == BUSY for each in results):
        raise typer.Exit(FAILED)


def _require_ids_or_filter(ids: list[int] | None, wanted: Filter) -> None:
    if bool(ids) == bool(wanted):
        raise typer.BadParameter("give either ids, or a filter such as --status, --route or --since")


def _chosen(database: Database, ids: list[int] | None, wanted: Filter, *, scheduled: bool) -> list[int]:
    if ids:
        return list(dict.fromkeys(ids))
    from notifyd.admin import search  # SQLAlchemy is slow to import

    return search.matching(database, wanted, scheduled=scheduled)


def _report(results: list[Result], *, json: bool, dry_run: bool, by_id: bool) -> None:
    failed = {each for each in results if by_id and each.result == "refused"}
    if json:
        output.as_json([each._asdict() for each in results])
    elif not results:
        output.line("No rows match.")
    else:
        for each in sorted(failed):
            complain(f"row {each.id}: {each.detail}")
        output.lines(f"row {each.id}: {each.detail}" for each in results if each not in failed)
        if len(results) > 1 or not by_id:
            output.line(_total(results) + (" Nothing was changed: this is a dry run." if dry_run else ""))
    if failed:
        raise typer.Exit(FAILED)


def _total(results: list[Result]) -> str:
    counts = Counter[str](each.result for each in results)
    parts = [f"{counts[result]} {words}" for result, words in _IN_A_TOTAL.items() if result in counts]
    return f"Total: {', '.join(parts)}."
