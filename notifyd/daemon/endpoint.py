"""/metrics and /healthz."""

import socket
import threading
from collections.abc import Callable, Iterator
from functools import partial
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from notifyd.admin import reports
from notifyd.admin.queue_state import Holdups
from notifyd.admin.wording import held_mail_in_words
from notifyd.config.settings import Settings
from notifyd.config.values import Endpoint
from notifyd.runtime import metrics, pulse
from notifyd.runtime.log import dropped_lines
from notifyd.store import suppressions
from notifyd.store.database import Database, DatabaseError
from notifyd.store.routes import EVERY_ROUTE


class _QueueFigures(Collector):
    def __init__(self, database: Database, settings: Callable[[], Settings]) -> None:
        self._database = database
        self._settings = settings

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("notifyd_log_lines_dropped", "Log lines that nobody read.", value=dropped_lines())
        up = partial(GaugeMetricFamily, "notifyd_database_up", "Whether this scrape could read the queue.")
        try:
            by_route, paused_for = reports.queue_figures(self._database), reports.paused_for(self._database)
            came_back = suppressions.feedback_of_last_day(self._database)
            holds = Holdups(self._database, self._settings()).holds
        except DatabaseError:
            yield up(value=0)
            return
        yield up(value=1)
        queue = reports.in_all(by_route.values())
        depth = GaugeMetricFamily("notifyd_queue_depth", "Incomplete rows.", labels=["state"])
        for state in reports.QUEUE_STATES:
            depth.add_metric([state], queue[state])
        yield depth
        age = queue["oldest_due_age_s"] or 0
        yield GaugeMetricFamily("notifyd_oldest_due_age_seconds", "How long a row has been due.", value=age)
        yield from self._for_each_route(by_route, paused_for)
        feedback = GaugeMetricFamily("notifyd_feedback_last_day", "Reports that matched a mail.", labels=["kind"])
        for kind in suppressions.KINDS:
            feedback.add_metric([kind], came_back.get(kind, 0))
        yield feedback
        yield self._holds(holds)

    def _holds(self, holds: list[reports.Report]) -> Metric:
        named = {(hold["relay"], held_mail_in_words(hold)): 1 for hold in holds}
        without = {(relay.name, ""): 0 for relay in self._settings().relays if relay.name not in dict(named.keys())}
        held = GaugeMetricFamily(
            "notifyd_mail_held", "1 for each hold; 0 if a relay has none.", labels=["relay", "mail"]
        )
        for labels, value in (named | without).items():
            held.add_metric(labels, value)
        return held

    def _for_each_route(self, by_route: dict[str, reports.Report], paused_for: dict[str, float]) -> Iterator[Metric]:
        depth = GaugeMetricFamily("notifyd_route_queue_depth", "Incomplete rows.", labels=["route", "state"])
        age = GaugeMetricFamily(
            "notifyd_route_oldest_due_age_seconds", "How long a row has been due.", labels=["route"]
        )
        paused = GaugeMetricFamily("notifyd_route_paused_seconds", "0 unless it is paused.", labels=["route"])
        for route in {*self._settings().all_routes, *list(by_route)[: reports.MAX_ROUTES_SHOWN], *paused_for} - {
            EVERY_ROUTE
        }:
            figures = by_route.get(route) or reports.in_all([])
            for state in reports.QUEUE_STATES:
                depth.add_metric([route, state], figures[state])
            age.add_metric([route], figures["oldest_due_age_s"] or 0)
            paused.add_metric([route], max(paused_for.get(route, 0), paused_for.get(EVERY_ROUTE, 0)))
        yield from (depth, age, paused)


class MetricsServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: Endpoint, database: Database, settings: Callable[[], Settings]) -> None:
        """Raises OSError if the address can't be had."""
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.queue_figures = _QueueFigures(database, settings)
        super().__init__(address, _Handler)
        threading.Thread(target=self.serve_forever, args=(60,), name="metrics", daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up is no news, and the default would print a traceback into the log."""


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 10

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                body = generate_latest(metrics.REGISTRY) + generate_latest(self.server.queue_figures)
                self._answer(200, body, CONTENT_TYPE_LATEST)
            case "/healthz" if wedged := pulse.wedged():
                self._answer(503, f"wedged: {', '.join(wedged)}\n".encode())
            case "/healthz":
                self._answer(200, b"ok\n")
            case _:
                self._answer(404, b"try /metrics or /healthz\n")

    def log_message(self, format: str, *args: Any) -> None:
        """An idle daemon is silent."""

    def _answer(self, status: int, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
