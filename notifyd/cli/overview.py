"""status and list."""

from typing import Annotated

import typer

from notifyd.cli import output
from notifyd.cli.common import ConfigOption, Failure, JsonOption, duration, open_database
from notifyd.cli.filters import takes_filter
from notifyd.cli.wording import holdups_in_words
from notifyd.config.values import DEFAULT_ROUTE
from notifyd.filters import Filter
from notifyd.holdups import Holdups
from notifyd.rows import SLOW_DOT
from notifyd.store import reports
from notifyd.store.routes import EVERY_ROUTE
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
    by_route, holdups = reports.queue_figures(database), Holdups(database, settings)
    report = reports.in_all(by_route.values()) | reports.last_day(database)
    names = dict.fromkeys([*settings.all_routes, *list(by_route)[: reports.MAX_ROUTES_SHOWN], *holdups.pauses])
    report["routes"] = {
        name: (by_route.get(name) or reports.in_all([])) | holdups.of(name) for name in names if name != EVERY_ROUTE
    }
    report["relays_down"] = holdups.outages
    report["relays_slow"] = reports.unanswered_dots(database, for_at_least=SLOW_DOT)
    if json:
        output.as_json(report)
    else:
        _print_status(report)
    age = report["oldest_due_age_s"] or 0
    if max_delay is not None and age > max_delay:
        raise Failure(f"a row has been due for {output.span(age)}, and --max-delay is {output.span(max_delay)}")


@takes_filter
def list_rows(
    wanted: Filter,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="At most this many rows.")] = 50,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Rows of the queue and the audit table, newest first."""
    from notifyd.store import search  # SQLAlchemy is slow to import

    _, database = open_database(config)
    rows = search.newest(database, wanted, limit)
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
    outcomes = ", ".join(f"{count} {status}" for status, count in report["outcomes"].items())
    routes = report["routes"]
    output.table(
        [
            ["due", report["due"]],
            ["waiting", report["waiting"]],
            ["in flight", report["in_flight"]],
            ["oldest due", _age(report)],
            ["last day", outcomes or "nothing finished"],
            *(holdup for name, route in routes.items() for holdup in holdups_in_words(name, route).items()),
            *(
                ["relay slow", f"{slow['relay']}: {slow['dots']} unanswered, for up to {output.span(slow['oldest_s'])}"]
                for slow in report["relays_slow"]
            ),
        ]
    )
    if list(routes) != [DEFAULT_ROUTE] or report["paused"]:
        output.line()
        output.table(
            [[name, *(route[state] for state in reports.QUEUE_STATES), _age(route)] for name, route in routes.items()],
            header=["route", "due", "waiting", "in flight", "paused", "oldest due"],
        )
    if report["errors"]:
        output.line()
        output.table([[each["count"], each["error"]] for each in report["errors"]], header=["rows", "commonest errors"])


def _age(figures: reports.Report) -> str:
    return "none" if figures["oldest_due_age_s"] is None else output.span(figures["oldest_due_age_s"])
