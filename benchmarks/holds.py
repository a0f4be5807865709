"""Mail beside 100,000 rows that the relay refuses."""

import time

from benchmarks.operations import BACKLOG, seconds_to_send_one
from benchmarks.scale import Results, share_of_the_plain_rate
from benchmarks.sink import Sink
from benchmarks.systems import Notifyd, cpu_seconds, database_cpu_seconds
from notifyd.demo.postgres import ThrowawayPostgres

_REFUSED = {"recipient": "'refused' || n || '@example.com'"}


def holds(postgres: ThrowawayPostgres) -> Results:
    with Sink() as sink, Notifyd(postgres, sink) as notifyd:
        notifyd.insert(BACKLOG, **_REFUSED)
        notifyd.database.execute("VACUUM ANALYZE notifyd.queue")
        with notifyd.running() as daemon:
            _wait_for_the_hold(notifyd)
            for name, seconds in (("in its first minute", 65), ("after that", 60)):
                own, postgres_own = cpu_seconds(daemon), database_cpu_seconds(notifyd)
                time.sleep(seconds)
                own, postgres_own = cpu_seconds(daemon) - own, database_cpu_seconds(notifyd) - postgres_own
                yield (
                    f"a hold on 100,000 rows, {name}",
                    f"{own / seconds:.1%} of a core; PostgreSQL {postgres_own / seconds:.1%}",
                )
            waits = [seconds_to_send_one(notifyd, sink) for _ in range(50)]
            yield "a new row of the same kind, beside them", f"{1000 * max(waits):.0f} ms at most"

    def hold_another_kind(notifyd: Notifyd) -> None:
        notifyd.insert(BACKLOG, sender="'other@example.com'", **_REFUSED)

    yield "rate beside 100,000 held rows of another kind", share_of_the_plain_rate(postgres, hold_another_kind)

    with Sink() as sink, Notifyd(postgres, sink) as notifyd:
        hold_another_kind(notifyd)
        notifyd.fill(1)
        with notifyd.running():
            _wait_for_the_hold(notifyd)
            held_at = time.monotonic()
            sink.wait_for(1)
            waited = sink.arrivals[0][0] - held_at
            yield "a row of another kind behind them, from the start of the hold", f"{1000 * max(0, waited):.0f} ms"


def _wait_for_the_hold(notifyd: Notifyd) -> None:
    while "mail_held" not in notifyd.log.read_text():
        time.sleep(0.01)
