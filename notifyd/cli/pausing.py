"""pause and resume."""

from typing import Annotated

import typer

from notifyd.admin import reports
from notifyd.cli import output
from notifyd.cli.common import ConfigOption, Failure, open_database, route_name
from notifyd.store import routes, wakeups

RouteOption = Annotated[
    str | None, typer.Option(parser=route_name, metavar="NAME", help="Only this route. [smtp] is called default.")
]


def pause(route: RouteOption = None, config: ConfigOption = None) -> None:
    """Stop every daemon's sending, until resume.

    Sends that are under way finish. expires_at and retry.max_age keep running.
    """
    settings, database = open_database(config)
    known = settings.all_routes.keys() | routes.served(database)
    # A misspelt name would leave the mailing running.
    if route and route not in known and route not in reports.queue_figures(database):
        raise Failure(f"no daemon or row has the route {route}; the routes are {', '.join(sorted(known))}")
    is_new = routes.pause(database, route or routes.EVERY_ROUTE)
    wakeups.wake_daemons(database)
    what, again = (f"The route {route}", f"resume --route {route}") if route else ("Every route", "resume")
    output.line(f"{what} {'is paused' if is_new else 'was paused already'}. `notifyd {again}` ends that.")


def resume(route: RouteOption = None, config: ConfigOption = None) -> None:
    """End a pause. With no route, end them all."""
    _, database = open_database(config)
    pauses = routes.pauses(database)
    if route and routes.EVERY_ROUTE in pauses:
        raise Failure("every route is paused, and only `notifyd resume` with no route ends that")
    if routes.resume(database, route or routes.EVERY_ROUTE):
        wakeups.wake_daemons(database)
        output.line(f"The route {route} is resumed." if route else "Every route is resumed.")
    elif pauses:
        output.line(f"The route {route} was not paused. Paused: {', '.join(pauses)}.")
    else:
        output.line("Nothing was paused.")
