"""The state of the queue and of each route, for `status` and for the first page."""

from notifyd.admin import reports
from notifyd.admin.holdups import Holdups
from notifyd.admin.reports import Report
from notifyd.config.settings import CommonSettings
from notifyd.model.rows import SLOW_DOT
from notifyd.store.database import Database
from notifyd.store.routes import EVERY_ROUTE


def queue_state(database: Database, settings: CommonSettings) -> Report:
    by_route, holdups = reports.queue_figures(database), Holdups(database, settings)
    with_rows = list(by_route)[: reports.MAX_ROUTES_SHOWN]
    names = dict.fromkeys([*(settings.all_routes or sorted(holdups.served)), *with_rows, *holdups.pauses])
    return reports.in_all(by_route.values()) | {
        "routes": {
            name: (by_route.get(name) or reports.in_all([])) | holdups.of(name) for name in names if name != EVERY_ROUTE
        },
        "relays_down": holdups.outages,
        "holds": holdups.holds,
        "relays_slow": reports.unanswered_dots(database, for_at_least=SLOW_DOT),
    }
