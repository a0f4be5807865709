"""status and list."""

from typing import Annotated

import typer

from notifyd.cli import output
from notifyd.cli.common import (
    ConfigOption,
    Failure,
    JsonOption,
    RecipientOption,
    SinceOption,
    current_outages,
    duration,
    open_database,
)
from notifyd.rows import SLOW_DOT, Status
from notifyd.store import reports
from notifyd.text import excerpt


def status(
    max_delay: Annotated[
        float | None,
        typer.Option(parser=duration, metavar="DURATION", help="Exit 1 if a row has been due for longer, such as 15m."),
    ] = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """The queue now, and the last day's outcomes and errors."""
    settings, database = open_database(config)
    report = reports.queue_figures(database) | reports.last_day(database)
    report["relays_down"] = current_outages(settings, database)
    report["relays_slow"] = reports.unanswered_dots(database, for_at_least=SLOW_DOT)
    if json:
        output.as_json(report)
    else:
        _print_status(report)
    age = report["oldest_due_age_s"] or 0
    if max_delay is not None and age > max_delay:
        raise Failure(f"a row has been due for {output.span(age)}, and --max-delay is {output.span(max_delay)}")


def list_rows(
    status: Annotated[
        list[Status] | None,
        typer.Option(case_sensitive=False, help="Only rows with this status. May be repeated."),
    ] = None,
    recipient: RecipientOption = None,
    since: SinceOption = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="At most this many rows.")] = 50,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Rows of the queue and the audit table, newest first."""
    _, database = open_database(config)
    wanted = reports.Filter(statuses=[each.value for each in status or []], recipient=recipient, since=since)
    rows = reports.newest(database, wanted, limit)
    if json:
        output.as_json(rows)
    elif not rows:
        output.line("No rows match.")
    else:
        output.table(map(_cells, rows), header=["id", "status", "created", "recipient", "subject", "last error"])


def _cells(row: reports.Report) -> list[object]:
    texts = [
        excerpt(row[name] or "", limit) for name, limit in (("recipient", 60), ("subject", 60), ("last_error", 200))
    ]
    return [row["id"], row["status"], output.moment(row["created_at"]), *texts]


def _print_status(report: reports.Report) -> None:
    age = report["oldest_due_age_s"]
    outcomes = ", ".join(f"{count} {status}" for status, count in report["outcomes"].items())
    output.table(
        [
            ["due", report["due"]],
            ["waiting", report["waiting"]],
            ["in flight", report["in_flight"]],
            ["oldest due", "none" if age is None else output.span(age)],
            ["last day", outcomes or "nothing finished"],
            *(
                [
                    "relay down",
                    f"{outage['relay']} since {output.moment(outage['since'])}: {outage['reason']}",
                ]
                for outage in report["relays_down"]
            ),
            *(
                ["relay slow", f"{slow['relay']}: {slow['dots']} unanswered, for up to {output.span(slow['oldest_s'])}"]
                for slow in report["relays_slow"]
            ),
        ]
    )
    if report["errors"]:
        output.line()
        output.table([[each["count"], each["error"]] for each in report["errors"]], header=["rows", "commonest errors"])
