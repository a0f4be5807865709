"""Routes beside each other, and what an operator does to a large queue: pause, cancel, retry and upgrade."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.scale import MILLION, SEARCHABLE, SENT, Results
from benchmarks.sink import Sink
from benchmarks.systems import ROOT, Notifyd
from notifyd.demo.postgres import ThrowawayPostgres, free_port

BACKLOG = 100_000


def routes(postgres: ThrowawayPostgres) -> Results:
    for trouble in ("flat out", "slow", "down", "limited", "paused"):
        with Sink() as sink, Sink(2 if trouble == "slow" else 0) as bulk, Notifyd(postgres, sink) as notifyd:
            route = {"HOST": "127.0.0.1", "PORT": free_port() if trouble == "down" else bulk.port, "SECURITY": "none"}
            route |= {"LIMITS": '["30 messages/m"]'} if trouble == "limited" else {}
            notifyd.environment |= {f"NOTIFYD_ROUTES__BULK__{key}": str(value) for key, value in route.items()}
            notifyd.fill(BACKLOG, route="'bulk'", priority="1")
            if trouble == "paused":
                notifyd.command("pause", "--route", "bulk")
            with notifyd.running():
                _, *waits = (seconds_to_send_one(notifyd, sink) for _ in range(31))
                yield f"a row beside 100,000 on a route that is {trouble}", f"{1000 * max(waits):.0f} ms at most"
                if trouble == "flat out":
                    notifyd.command("pause", "--route", "bulk")
                    age = notifyd.value("SELECT extract(epoch FROM now() - paused_at)::float FROM notifyd.pauses")
                    paused_at = time.monotonic() - age
                    time.sleep(2)
                    yield "from `pause` to the last mail", f"{1000 * (bulk.arrivals[-1][0] - paused_at):.0f} ms"


def seconds_to_send_one(notifyd: Notifyd, sink: Sink) -> float:
    time.sleep(0.1)
    arrived, began = len(sink.arrivals), time.monotonic()
    notifyd.fill(1)
    sink.wait_for(arrived + 1)
    return sink.arrivals[-1][0] - began


def repairs(postgres: ThrowawayPostgres) -> Results:
    with Sink() as sink, Notifyd(postgres, sink) as notifyd:
        notifyd.insert(BACKLOG, next_try_at="now() + interval '1 hour'", idempotency_key="'key' || n")
        for command in ("retry --status incomplete", "cancel --status incomplete", "retry --status cancelled"):
            notifyd.settle()
            yield f"`{command}`, 100,000 rows", f"{notifyd.command(*command.split()):.1f} s"


def upgrade(postgres: ThrowawayPostgres) -> Results:
    with Sink() as sink, Notifyd(postgres, sink) as notifyd, ThreadPoolExecutor() as pool:
        notifyd.run(sys.executable, "-m", "alembic", "--config", str(ROOT / "alembic.ini"), "downgrade", "0001")
        notifyd.insert(MILLION, table="audit", id="-1 - n", **SENT, **SEARCHABLE)
        notifyd.insert(BACKLOG)
        notifyd.settle()
        migration, longest = pool.submit(notifyd.command, "migrate"), 0.0
        while not migration.done():
            began = time.monotonic()
            notifyd.insert(1)
            longest = max(longest, time.monotonic() - began)
            time.sleep(0.01)
        result = f"{migration.result():.0f} s; the slowest INSERT took {1000 * longest:.0f} ms"
        yield "`migrate` from 0001, with 1,000,000 audit rows", result
