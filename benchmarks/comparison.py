"""notifyd beside its peers: mails a second, and what ten kills cost."""

import contextlib
import random
import ssl
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import trustme

from benchmarks.distance import at_a_distance
from benchmarks.receipts import WithReceipts
from benchmarks.sink import Sink
from benchmarks.systems import Notifyd, Peer, System
from notifyd.demo.postgres import ThrowawayPostgres

RUNS = 3
ROUND_TRIP = 0.02
DATABASE_ROUND_TRIP = 0.002
KILLS = 10

MakeSystem = Callable[[ThrowawayPostgres, Sink], System]

PEERS: dict[str, MakeSystem] = {
    "django-post_office": partial(Peer, module="with_post_office"),
    "django-mailer": partial(Peer, module="with_mailer"),
    "PgQueuer": partial(Peer, module="with_pgqueuer"),
    "Procrastinate": partial(Peer, module="with_procrastinate"),
}
TUNED_PEERS: dict[str, MakeSystem] = {
    "django-post_office, tuned": partial(Peer, module="with_post_office", tuned=True),
    "PgQueuer, tuned": partial(Peer, module="with_pgqueuer", tuned=True),
}


def drain_rate(postgres: ThrowawayPostgres, make: MakeSystem, *, mails: int, delay: float = 0) -> float:
    with Sink(delay) as sink, make(postgres, sink) as system:
        system.fill(mails)
        system.settle()
        with system.running():
            return sink.rate(mails)


def real_rate(postgres: ThrowawayPostgres, make: MakeSystem, *, mails: int) -> float:
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with (
        at_a_distance(postgres.port, DATABASE_ROUND_TRIP) as port,
        authority.cert_pem.tempfile() as ca_file,
        Sink(ROUND_TRIP, tls) as sink,
        make(postgres, sink) as system,
    ):
        system.make_real(Path(ca_file), port)
        system.fill(mails)
        system.settle()
        with system.running():
            return sink.rate(mails)


LINKS: dict[str, Callable[[ThrowawayPostgres, MakeSystem], float]] = {
    "no delay": partial(drain_rate, mails=4000),
    "20 ms round trip": partial(drain_rate, mails=1000, delay=ROUND_TRIP),
    "real mail": partial(real_rate, mails=1000),
}


def rates(postgres: ThrowawayPostgres) -> Iterator[tuple[str, str]]:
    for link, rate in LINKS.items():
        systems = {"notifyd": Notifyd, **PEERS, **TUNED_PEERS}
        # In turns, so that a slow spell of the machine doesn't fall on one system.
        runs = [[rate(postgres, make) for make in systems.values()] for _ in range(RUNS)]
        by_system = dict(zip(systems, zip(*runs, strict=True), strict=True))
        for name, each in by_system.items():
            yield f"mails a second, {link}: {name}", f"{median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})"
        for kind, peers in (("peer", PEERS), ("tuned peer", TUNED_PEERS)):
            ratio = median(by_system["notifyd"]) / max(median(by_system[name]) for name in peers)
            yield f"notifyd over the fastest {kind}, {link}", f"{ratio:.1f}×"


def kills(postgres: ThrowawayPostgres) -> Iterator[tuple[str, str]]:
    mails = 5000
    systems: dict[str, MakeSystem] = {
        "notifyd": partial(Notifyd, lease="2s"),
        "notifyd, with receipts": partial(WithReceipts, lease="2s"),
        **PEERS,
        **TUNED_PEERS,
    }
    for name, make in systems.items():
        chance = random.Random(0)
        with Sink() as sink, make(postgres, sink) as system:
            system.fill(mails)
            for _ in range(KILLS):
                with system.running():
                    sink.wait_for(len(sink.arrivals) + chance.randrange(100, 400))
                    time.sleep(chance.random() / 20)
            with system.running(), contextlib.suppress(TimeoutError):
                # A system may put off rows that several kills have caught, so missing mail gets long to come.
                while True:
                    sink.wait_for(len(sink.arrivals) + 1, patience=40 if len(sink.copies()) == mails else 300)
            copies = sink.copies()
            result = f"{mails - len(copies)} lost, {copies.total() - len(copies)} repeated"
            if isinstance(system, Notifyd):
                marks = system.value("SELECT json_object_agg(recipient, uncertain_attempts) FROM notifyd.messages")
                result += f", {sum(count - 1 > marks[address] for address, count in copies.items())} of them unmarked"
        yield f"{KILLS} kills: {name}", result
