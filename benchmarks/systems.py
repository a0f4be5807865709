"""The systems under test. Each gets a fresh database on the same server, and sends to the sink that it is given."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import psycopg
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from benchmarks import workload
from benchmarks.sink import Sink
from notifyd.demo.postgres import ThrowawayPostgres

ROOT = Path(__file__).parents[1]

Process = subprocess.Popen[bytes]


class System:
    worker: list[str]

    def __init__(self, postgres: ThrowawayPostgres, sink: Sink) -> None:
        self._postgres = postgres
        self._name = f"bench{sink.port}"
        self.url = postgres.url(self._name)
        # A developer's own settings could point at a real relay.
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("NOTIFY")}

    def __enter__(self) -> Self:
        self._on_the_server(f"CREATE DATABASE {self._name}")
        self.database = psycopg.connect(self.url, autocommit=True)
        self._directory = tempfile.TemporaryDirectory()
        self.log = Path(self._directory.name, "log")
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()
        self._directory.cleanup()
        self._on_the_server(f"DROP DATABASE {self._name} WITH (FORCE)")

    def _on_the_server(self, statement: str) -> None:
        with psycopg.connect(self._postgres.url(), autocommit=True) as server:
            server.execute(statement)

    def fill(self, count: int) -> None:
        raise NotImplementedError

    def make_real(self, ca_file: Path, database_port: int) -> None:
        """From now on mail is rendered, goes by STARTTLS, and comes from a database behind that port."""
        raise NotImplementedError

    def _url_on(self, port: int) -> str:
        return self.url.replace(f":{self._postgres.port}/", f":{port}/")

    def settle(self) -> None:
        """So that writing out the set-up doesn't fall into the measurement."""
        self.database.execute("CHECKPOINT")

    def run(self, *command: str) -> None:
        result = subprocess.run(command, env=self.environment, cwd=self._directory.name, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stderr)

    @contextlib.contextmanager
    def running(self) -> Iterator[Process]:
        with self.log.open("a") as log:
            process = subprocess.Popen(
                self.worker, env=self.environment, cwd=self._directory.name, stderr=log, process_group=0
            )
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Peer(System):
    def __init__(self, postgres: ThrowawayPostgres, sink: Sink, *, module: str, tuned: bool = False) -> None:
        super().__init__(postgres, sink)
        self._program = [str(ROOT / "build/peers/bin/python"), "-m", f"benchmarks.peers.{module}"]
        self.worker = [*self._program, "work"]
        self.environment |= {"PYTHONPATH": str(ROOT), "DATABASE_URL": self.url, "SINK_PORT": str(sink.port)}
        self.environment["TUNED"] = str(int(tuned))

    def fill(self, count: int) -> None:
        self.run(*self._program, "fill", str(count))

    def make_real(self, ca_file: Path, database_port: int) -> None:
        self.environment |= {"REAL": "1", "SSL_CERT_FILE": str(ca_file), "DATABASE_URL": self._url_on(database_port)}


class Notifyd(System):
    def __init__(self, postgres: ThrowawayPostgres, sink: Sink, *, lease: str = "30s") -> None:
        super().__init__(postgres, sink)
        self._program = str(Path(sys.executable).with_name("notifyd"))
        self.worker = [self._program, "run"]
        self._inserted = 0
        self.environment |= {
            "NOTIFYD_CONFIG": os.devnull,
            "NOTIFYD_DATABASE__URL": self.url,
            "NOTIFYD_MAIL__SENDER": workload.SENDER,
            "NOTIFYD_SMTP__HOST": "127.0.0.1",
            "NOTIFYD_SMTP__PORT": str(sink.port),
            "NOTIFYD_SMTP__SECURITY": "none",
            "NOTIFYD_SMTP__CONNECTIONS": str(workload.CONNECTIONS),
            "NOTIFYD_PROCESSOR__LEASE": lease,
        }

    def __enter__(self) -> Self:
        super().__enter__()
        self.command("migrate")
        return self

    def command(self, *arguments: str) -> float:
        """Returns the seconds that it took."""
        began = time.monotonic()
        self.run(self._program, *arguments)
        return time.monotonic() - began

    def fill(self, count: int, **columns: str) -> None:
        if "NOTIFYD_TEMPLATES__PATH" in self.environment:
            self.insert(count, subject="NULL", body_text="NULL", template="'order'", data="%(data)s::jsonb", **columns)
        else:
            self.insert(count, body_text="%(text)s", body_html="%(html)s", **columns)

    def make_real(self, ca_file: Path, database_port: int) -> None:
        self.sign()
        self.environment |= {
            "NOTIFYD_DATABASE__URL": self._url_on(database_port),
            "NOTIFYD_SMTP__SECURITY": "starttls",
            "NOTIFYD_SMTP__CA_FILE": str(ca_file),
            "NOTIFYD_TEMPLATES__PATH": str(workload.TEMPLATES),
        }

    def sign(self) -> None:
        pem = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        key = {"domain": "example.com", "selector": "bench", "private_key": pem.decode()}
        self.environment["NOTIFYD_DKIM"] = json.dumps([key])

    def insert(self, count: int, *, table: str = "queue", **columns: str) -> None:
        """Small rows, each to an address of its own. `columns` are SQL, in which `n` is the row's number."""
        columns = {
            "recipient": "'user' || n || '@example.com'",
            "subject": "%(subject)s",
            "body_text": "'Hi'",
        } | columns
        values = {"subject": workload.SUBJECT, "text": workload.TEXT, "html": workload.HTML, "data": workload.DATA}
        self.database.execute(
            f"INSERT INTO notifyd.{table} ({', '.join(columns)}) SELECT {', '.join(columns.values())}"
            f" FROM generate_series({self._inserted}::bigint, {self._inserted + count - 1}) AS n",
            values,
        )
        self._inserted += count

    def value(self, query: str) -> Any:
        return self.database.execute(query).fetchall()[0][0]

    @contextlib.contextmanager
    def idle(self) -> Iterator[Process]:
        """A daemon that is listening, and whose jobs have had their first run."""
        with self.running() as daemon:
            while not self.value(_HAS_COME_TO_REST):
                if daemon.poll() is not None:
                    raise RuntimeError(self.log.read_text())
                time.sleep(0.1)
            yield daemon


_HAS_COME_TO_REST = """
    SELECT bool_or(query = 'LISTEN notifyd') AND bool_and(state = 'idle' AND state_change < now() - interval '0.5 s')
    FROM pg_stat_activity WHERE application_name = 'notifyd' AND datname = current_database()
"""


def peak_megabytes(process: Process) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 / 1e6


def cpu_seconds(process: Process) -> float:
    return _cpu_seconds(process.pid)


def database_cpu_seconds(notifyd: Notifyd) -> float:
    """Of the daemon's open connections."""
    pids = notifyd.value("SELECT array_agg(pid) FROM pg_stat_activity WHERE application_name = 'notifyd'")
    return sum(map(_cpu_seconds, pids))


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
