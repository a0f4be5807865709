"""notifyd alone: how quick it is for one mail, and how it bears large tables and large rows."""

import contextlib
import itertools
import random
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median, quantiles

from benchmarks.comparison import ROUND_TRIP, RUNS
from benchmarks.sink import Sink
from benchmarks.systems import Notifyd, cpu_seconds, peak_megabytes
from notifyd.demo.postgres import ThrowawayPostgres

MILLION = 1_000_000

_TURNS, _MAILS_IN_A_TURN = 15, 1000

Results = Iterator[tuple[str, str]]

SENT = {
    "status": "'done'",
    "finished_at": "now() - (n %% 86400) * interval '1 s'",
    "message_id": "'<' || md5(n::text) || '@example.com>'",
    "attempts": """'[{"at": "2030-01-01T00:00:00+00:00", "relay": "sink", "outcome": "sent", "reply": "250 Ok"}]'""",
    "recipient_status": """jsonb_build_object('user' || n || '@example.com', '{"status": "sent"}'::jsonb)""",
}
SEARCHABLE = {"idempotency_key": "'key' || n", "metadata": "jsonb_build_object('order', n, 'year', n / 300000)"}
_BALLAST = {
    "1,000,000 due": {"priority": "-1"},
    "1,000,000 not yet due, at 100 priorities": {"priority": "n %% 100", "send_after": "now() + interval '1 day'"},
    "1,000,000 due on another route": {"route": "'bulk'", "priority": "1"},
    "30,000 not yet due, each at its own priority": {"priority": "n", "send_after": "now() + interval '1 day'"},
    "1,000,000 finished": SENT,
}
_LINES = "repeat(repeat('x', 79) || chr(10), 250000)"
_BASE64 = "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 625000) AS i)"
_HUGE = {
    "body_text": _LINES,
    "raw": f"convert_to('Subject: Hi' || chr(10) || chr(10) || {_LINES}, 'UTF8')",
    "attachments": f"jsonb_build_array(jsonb_build_object('filename', 'a', 'content_base64', {_BASE64}))",
}


def latency(postgres: ThrowawayPostgres) -> Results:
    chance, runs = random.Random(0), []
    with Sink() as sink, Notifyd(postgres, sink) as notifyd, notifyd.idle():
        for _ in range(RUNS):
            delays = []
            for _ in range(200):
                time.sleep(chance.uniform(0.02, 0.1))
                arrived, began = len(sink.arrivals), time.monotonic()
                notifyd.fill(1)
                sink.wait_for(arrived + 1)
                delays.append(1000 * (sink.arrivals[-1][0] - began))
            runs.append((median(delays), quantiles(delays, n=100)[-1]))
    middle, tail = map(median, zip(*runs, strict=True))
    yield "commit to relay, idle daemon", f"median {middle:.1f} ms, p99 {tail:.1f} ms"


def urgent(postgres: ThrowawayPostgres) -> Results:
    for link, delay in (("no delay", 0), ("20 ms round trip", ROUND_TRIP)):
        waits = []
        with Sink(delay) as sink, Notifyd(postgres, sink) as notifyd:
            notifyd.fill(110_000)
            with notifyd.running():
                for run in range(RUNS):
                    sink.wait_for(len(sink.arrivals) + 1000)
                    address, seen, began = f"urgent{run}@example.com", len(sink.arrivals), time.monotonic()
                    notifyd.fill(1, recipient=f"'{address}'", priority="1")
                    while not (arrived := [at for at, whose in sink.arrivals[seen:] if whose == address]):
                        sink.wait_for(len(sink.arrivals) + 1)
                    waits.append(arrived[0] - began)
        yield f"an urgent row behind 100,000, {link}", f"{1000 * median(waits):.0f} ms"


def large_queues(postgres: ThrowawayPostgres) -> Results:
    def add(notifyd: Notifyd, rows: int, columns: dict[str, str]) -> None:
        notifyd.insert(rows, **columns)

    for name, ballast in _BALLAST.items():
        rows = int(name.split()[0].replace(",", ""))
        yield f"rate with {name}", share_of_the_plain_rate(postgres, partial(add, rows=rows, columns=ballast))


def share_of_the_plain_rate(postgres: ThrowawayPostgres, burden: Callable[[Notifyd], object], **columns: str) -> str:
    """Two daemons take short turns, so that a slow spell of the machine falls on both."""
    with _held_daemon(postgres, lambda _: None) as plain, _held_daemon(postgres, burden, **columns) as burdened:
        low, middle, high = quantiles(burdened() / plain() for _ in range(_TURNS))
    return f"{middle:.0%} (quartiles {low:.0%} and {high:.0%})"


@contextlib.contextmanager
def _held_daemon(
    postgres: ThrowawayPostgres, burden: Callable[[Notifyd], object], **columns: str
) -> Iterator[Callable[[], float]]:
    """Gives a function that lets it run for a while and returns the rate. Its janitor has been, so stays away."""
    with Sink() as sink, Notifyd(postgres, sink) as notifyd, notifyd.idle() as daemon:

        def rate() -> float:
            daemon.send_signal(signal.SIGCONT)
            result = sink.rate(_MAILS_IN_A_TURN, after=len(sink.arrivals) + 200)
            daemon.send_signal(signal.SIGSTOP)
            return result

        daemon.send_signal(signal.SIGSTOP)
        burden(notifyd)
        notifyd.fill(2 * _TURNS * _MAILS_IN_A_TURN, **columns)
        notifyd.settle()
        yield rate


def janitor(postgres: ThrowawayPostgres) -> Results:
    rows, runs = 300_000, []
    for _ in range(RUNS):
        with Sink() as sink, Notifyd(postgres, sink) as notifyd:
            notifyd.insert(rows, **SENT)
            notifyd.settle()
            alone = rows / _archiving_time(notifyd, rows)
        with Sink() as sink, Notifyd(postgres, sink) as notifyd:
            notifyd.insert(rows, **SENT)
            notifyd.fill(50_000)
            notifyd.settle()
            beside_a_drain = rows / _archiving_time(notifyd, rows)
            longest_gap = max(later - earlier for (earlier, _), (later, _) in itertools.pairwise(sink.arrivals))
            runs.append((alone, beside_a_drain, sink.rate(len(sink.arrivals)), longest_gap))
    alone, beside_a_drain, mails, longest_gap = map(median, zip(*runs, strict=True))
    yield "janitor, rows a second", f"{alone:,.0f}"
    yield (
        "janitor and processor both flat out",
        f"{beside_a_drain:,.0f} rows and {mails:,.0f} mails a second; longest pause {1000 * longest_gap:.0f} ms",
    )


def _archiving_time(notifyd: Notifyd, last: int) -> float:
    with notifyd.running():
        while not notifyd.value(f"SELECT count(*) FROM notifyd.audit WHERE id = {last}"):
            time.sleep(0.05)
        return float(notifyd.value("SELECT extract(epoch FROM now() - archived_at) FROM notifyd.audit WHERE id = 1"))


def commands(postgres: ThrowawayPostgres) -> Results:
    with Sink() as sink, Notifyd(postgres, sink) as notifyd:
        notifyd.insert(1, table="audit", id="-1", **SENT)
        start_up = {each: median(notifyd.command(*each.split()) for _ in range(RUNS)) for each in ("status", "list")}
        yield "start-up of a command", f"{start_up['status']:.2f} s; with a filter {start_up['list']:.2f} s"
        notifyd.insert(MILLION, table="audit", id="n", **SENT, **SEARCHABLE)
        notifyd.settle()
        message_id = notifyd.value("SELECT message_id FROM notifyd.audit WHERE id = 123456")
        for command in (
            *("status", "show 123456", "list --recipient user123456@example.com", "list --key key123456"),
            *(f"list --message-id {message_id}", "list --metadata order=123456", "list --metadata year=2"),
        ):
            seconds = median(notifyd.command(*command.split()) for _ in range(RUNS))
            seconds -= start_up["list" if command.startswith("list") else "status"]
            yield f"`{command}` on 1,000,000 audit rows, beyond start-up", f"{max(0, seconds):.2f} s"


def memory(postgres: ThrowawayPostgres) -> Results:
    with Sink() as sink, Notifyd(postgres, sink) as notifyd:
        notifyd.fill(100_000)
        with notifyd.running() as daemon:
            for mails in (10_000, 100_000):
                sink.wait_for(mails)
                yield f"peak memory after {mails:,} mails", f"{peak_megabytes(daemon):.0f} MB"
    for column, content in _HUGE.items():
        with Sink() as sink, Notifyd(postgres, sink) as notifyd:
            notifyd.insert(1, **{column: content})
            notifyd.insert(199, **{column: f"(SELECT {column} FROM notifyd.queue WHERE id = 1)"})
            with notifyd.running() as daemon:
                sink.wait_for(200)
                yield f"peak memory, 200 rows with 20 MB in {column}", f"{peak_megabytes(daemon):.0f} MB"


def signing(postgres: ThrowawayPostgres) -> Results:
    def cpu_for_a_mail(*, signed: bool) -> float:
        with Sink() as sink, Notifyd(postgres, sink) as notifyd:
            if signed:
                notifyd.sign()
            with notifyd.idle() as daemon:
                before = cpu_seconds(daemon)
                notifyd.fill(2000)
                sink.wait_for(2000)
                return (cpu_seconds(daemon) - before) / 2000

    added = median(cpu_for_a_mail(signed=True) - cpu_for_a_mail(signed=False) for _ in range(RUNS))
    yield "CPU that DKIM adds to a mail, RSA with 2,048 bits", f"{1000 * added:.1f} ms"


def start_up(postgres: ThrowawayPostgres) -> Results:
    with Sink() as sink, Notifyd(postgres, sink) as notifyd:
        seconds = median(notifyd.command("run", "--once") for _ in range(7))
        yield "start-up: `run --once` with nothing to do", f"{seconds:.2f} s"


def idle(postgres: ThrowawayPostgres) -> Results:
    seconds = 65  # longer than the processor's interval
    with Sink() as sink, Notifyd(postgres, sink) as notifyd, notifyd.idle() as daemon:
        before = cpu_seconds(daemon)
        time.sleep(seconds)
        yield "idle", f"{(cpu_seconds(daemon) - before) / seconds:.2%} of a core, {peak_megabytes(daemon):.0f} MB"


def two_daemons(postgres: ThrowawayPostgres) -> Results:
    rates = []
    with Sink(ROUND_TRIP) as sink, Notifyd(postgres, sink) as notifyd:
        notifyd.fill(30_000)

        def rate_once_started() -> float:
            return median(sink.rate(2000, after=len(sink.arrivals) + 500) for _ in range(RUNS))

        with notifyd.running():
            rates.append(rate_once_started())
            with notifyd.running():
                rates.append(rate_once_started())
    one, two = rates
    yield "two daemons, 20 ms round trip", f"{two:,.0f} mails a second, {two / one:.2f}× one"
