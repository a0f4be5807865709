"""Providers' events: how many a second are recorded, and what they save in a crash."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from base64 import b64encode
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.sink import Sink
from benchmarks.systems import Notifyd
from notifyd.demo.postgres import ThrowawayPostgres

EVENTS = 1000
TURNS = 5
SENDERS = 4

_LOGIN = {"Authorization": f"Basic {b64encode(b'notifyd:bench').decode()}"}
_REPLY = "'250 Ok: queued as id' || md5(n::text)"
_SENT = {
    "status": "'done'",
    "finished_at": "now()",
    "handed_over_at": "now()",
    "tag": "'notifyd-' || md5(n::text)",
    "message_id": "'<' || md5(n::text) || '@example.com>'",
    "attempts": f"jsonb_build_array(jsonb_build_object('outcome', 'sent', 'reply', {_REPLY}))",
    "recipient_status": "jsonb_build_object('user' || n || '@example.com',"
    f" jsonb_build_object('status', 'sent', 'reply', {_REPLY}))",
}


class WithReceipts(Notifyd):
    """The sink stands for Postmark, and reports each mail by webhook."""

    def __init__(self, postgres: ThrowawayPostgres, sink: Sink, *, lease: str) -> None:
        super().__init__(postgres, sink, lease=lease)
        self._sink = sink
        self.environment |= {"NOTIFYD_SMTP__PROVIDER": "postmark", "NOTIFYD_SMTP__RECEIPT_WAIT": "30s"}

    def fill(self, count: int, **columns: str) -> None:
        super().fill(count, **columns)
        self._cleanup = contextlib.ExitStack()
        port, is_over = self._cleanup.enter_context(_web(self)), threading.Event()
        reporting = self._cleanup.enter_context(ThreadPoolExecutor()).submit(self._report, port, is_over)
        self._cleanup.callback(reporting.result)
        self._cleanup.callback(is_over.set)

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        super().__exit__()

    def _report(self, port: int, is_over: threading.Event) -> None:
        reported = 0
        while not is_over.wait(0.1):
            new = self._sink.tags[reported:]
            _post(port, [{"RecordType": "Delivery", "Recipient": to, "Metadata": {"notifyd": tag}} for to, tag in new])
            reported += len(new)


def webhooks(postgres: ThrowawayPostgres) -> Iterator[tuple[str, str]]:
    """A third of the events name their mail by its tag, a third by its Message-ID, and a third by the relay's id."""
    for table in ("queue", "audit"):
        with Sink() as one, Sink() as two, Notifyd(postgres, one) as small, Notifyd(postgres, two) as large:
            for notifyd, rows in ((small, TURNS * EVENTS), (large, 1_000_000)):
                notifyd.insert(rows, table=table, **_SENT, **{"id": "-1 - n"} if table == "audit" else {})
                notifyd.settle()
            with _web(small) as small_port, _web(large) as large_port:
                turns = [(_rate(small, small_port, n), _rate(large, large_port, n)) for n in range(TURNS)]
        few, many = (median(each) for each in zip(*turns, strict=True))
        yield f"webhook events a second, with 5,000 and 1,000,000 rows in `{table}`", f"{few:,.0f} and {many:,.0f}"


def _rate(notifyd: Notifyd, port: int, turn: int) -> float:
    events: list[object] = []
    numbers = f"generate_series({turn * EVENTS}, {(turn + 1) * EVENTS - 1}) AS n"
    for n, name in notifyd.database.execute(f"SELECT n, md5(n::text) FROM {numbers}").fetchall():
        ids = [
            {"Metadata": {"notifyd": f"notifyd-{name}"}},
            {"MessageID": f"{name}@example.com"},
            {"MessageID": f"id{name}"},
        ]
        events.append({"RecordType": "Delivery", "Recipient": f"user{n}@example.com", **ids[n % 3]})
    began = time.monotonic()
    with ThreadPoolExecutor(SENDERS) as pool:
        list(pool.map(lambda start: _post(port, events[start::SENDERS]), range(SENDERS)))
    rate = EVENTS / (time.monotonic() - began)
    if notifyd.value("SELECT count(*) FROM notifyd.feedback") != (turn + 1) * EVENTS:
        raise RuntimeError("an event matched no mail")
    return rate


def _post(port: int, events: list[object]) -> None:
    """One request for each."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for event in events:
            connection.request("POST", "/postmark", json.dumps(event).encode(), _LOGIN)
            if (answer := connection.getresponse().read()) != b"OK\n":
                raise RuntimeError(answer)


@contextlib.contextmanager
def _web(notifyd: Notifyd) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    settings = {"NOTIFYD_WEBHOOKS__LISTEN": f"127.0.0.1:{port}", "NOTIFYD_WEBHOOKS__PASSWORD": "bench"}
    command, log = [str(Path(sys.executable).with_name("notifyd")), "web"], notifyd.log.with_name("web")
    with log.open("w") as file, subprocess.Popen(command, env=notifyd.environment | settings, stderr=file) as web:
        try:
            while "web_started" not in log.read_text():
                if web.poll() is not None:
                    raise RuntimeError(log.read_text())
                time.sleep(0.05)
            yield port
        finally:
            web.terminate()
