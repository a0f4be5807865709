"""erase: remove a person."""

import typer

from notifyd.admin.wording import suppression_in_words
from notifyd.cli import output
from notifyd.cli.common import FAILED, AddressArgument, ConfigOption, DryRunOption, JsonOption, complain, open_database
from notifyd.store import suppressions

_RESULTS = {
    "cancelled": "Waiting mail, cancelled and erased",
    "erased": "Finished mail, erased",
    "goes_to_others": "Waiting mail that still goes to its other recipients, and so keeps its content",
    "unlinked": "Other people's mail, with the address taken out of sender, reply_to or return_path",
    "busy": "NOT erased, being locked or in a relay's hands",
}
_IDS_SHOWN = 20


def erase(
    address: AddressArgument, dry_run: DryRunOption = False, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Cancel a person's waiting mail, and remove their address, name and mail content. This can't be undone."""
    from notifyd.admin.erasing.eraser import Eraser

    settings, database = open_database(config)
    results = Eraser(database, address, max_age=settings.retry.max_age, dry_run=dry_run).erase()
    ids = {kind: [row_id for row_id, result in results.items() if result == kind] for kind in _RESULTS}
    kept = suppressions.of_any(database, [address])
    if json:
        output.as_json(ids | {"suppressions": kept, "dry_run": dry_run})
    else:
        output.lines(f"{_RESULTS[kind]}: {_listed(rows)}." for kind, rows in ids.items() if rows)
        if not results:
            output.line(f"No row names {address}.")
        output.lines(
            f"A suppression stays, since an opt-out must be honoured: {suppression_in_words(each)}." for each in kept
        )
        output.line("Nothing was changed: this is a dry run." if dry_run else "Logs and backups are beyond its reach.")
    if ids["busy"]:
        complain("some rows are not erased yet: run this again")
        raise typer.Exit(FAILED)


def _listed(ids: list[int]) -> str:
    more = f" and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
    return f"{'rows' if len(ids) > 1 else 'row'} {', '.join(map(str, ids[:_IDS_SHOWN]))}{more}"
