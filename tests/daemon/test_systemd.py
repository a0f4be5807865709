import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.network import free_port
from tests.support.site import NOTIFYD, ROOT, environment
from tests.support.waiting import until

UNIT = ROOT / "deploy/notifyd.service"


@pytest.fixture(params=["path", "abstract"])
def systemd(request, tmp_path_factory):
    address = f"@notifyd-{os.getpid()}" if request.param == "abstract" else str(tmp_path_factory.mktemp("s") / "n")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(re.sub("^@", "\0", address))
        sock.settimeout(30)
        yield sock, {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "300000"}


def received(sock):
    """The next message that is not a status line."""
    return next(message for message in iter(lambda: sock.recv(999), b"") if not message.startswith(b"STATUS="))


def test_the_status_line_tells_of_the_queue_and_of_refused_settings(site, systemd):
    sock, variables = systemd
    site.insert(send_after="infinity")
    daemon = site.start(**variables)
    until(lambda: sock.recv(999) == b"STATUS=sending; 1 waiting")
    site.configure(smtp={"pasword": "x"})
    daemon.send(signal.SIGHUP)
    until(lambda: re.match(rb"STATUS=sending; 1 waiting; the new settings were refused.*pasword", sock.recv(999)))
    site.configure(smtp={"pasword": None})
    daemon.send(signal.SIGHUP)
    until(lambda: sock.recv(999) == b"STATUS=sending; 1 waiting")


def test_the_watchdog_is_fed_while_the_database_and_the_relay_are_dead(site, relay, systemd):
    sock, variables = systemd
    relay.stop()
    site.configure(database={"url": f"postgresql://127.0.0.1:{free_port()}/none"})
    daemon = site.start(**variables)
    assert [received(sock) for _ in range(6)] == [b"READY=1"] + [b"WATCHDOG=1"] * 5
    daemon.process.terminate()
    until(lambda: sock.recv(99) == b"STOPPING=1\nEXTEND_TIMEOUT_USEC=40000000")
    assert daemon.process.wait(30) == 0


def test_the_watchdog_starves_when_a_job_is_wedged(site, systemd):
    sock, variables = systemd
    daemon = site.start(launcher=[sys.executable, ROOT / "tests/support/with_bugs.py"], **variables)
    assert [received(sock) for _ in range(2)] == [b"READY=1", b"WATCHDOG=1"]
    site.insert(subject="wedge")
    sock.settimeout(0.5)

    def starved():
        try:
            return not sock.recv(99)
        except TimeoutError:
            return daemon.events("job_wedged")

    assert until(starved)[0]["threads"][0].startswith("sender")


def test_lines_for_the_journal_carry_their_priority(site):
    site.insert("not an address")
    with (site.directory / "journal").open("w+") as journal:
        stream = os.fstat(journal.fileno())
        env = environment(JOURNAL_STREAM=f"{stream.st_dev}:{stream.st_ino}")
        subprocess.run([NOTIFYD, "run", "--once", "--config", site.config], stderr=journal, env=env, check=True)
        journal.seek(0)
        assert [(line[:3], json.loads(line[3:])["level"]) for line in journal][:2] == [
            ("<4>", "warning"),
            ("<6>", "info"),
        ]


def test_libraries_lines_are_json_too():
    program = """
import logging, warnings
from notifyd.runtime.log import LogSettings, configure_logging
configure_logging(LogSettings(level="debug"))
logging.getLogger("sqlalchemy.engine").info("a statement with its parameters")
logging.getLogger("apscheduler").error("two\\nlines")
warnings.warn("careful")
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr.splitlines()
    events = [(event["event"], event["level"], event["logger"]) for event in map(json.loads, lines)]
    assert events == [("library_message", "error", "apscheduler"), ("library_message", "warning", "py.warnings")]


def test_wrong_settings_are_one_json_line_and_exit_78(site):
    site.configure(smtp={"pasword": "hunter2"})
    event = json.loads(site.cli("run", expect=78).stderr)
    assert (event["event"], event["level"]) == ("daemon_failed", "error")
    assert event["error"] == f"{site.config}: smtp.pasword: unknown key; did you mean password?"
    assert "RestartPreventExitStatus=78\n" in UNIT.read_text()


each_unit = pytest.mark.parametrize("unit", [UNIT, UNIT.with_stem("notifyd-web")], ids=lambda unit: unit.stem)


@each_unit
def test_the_unit_verifies(tmp_path, unit):
    (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/notifyd/bin/notifyd", NOTIFYD))
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / unit.name], capture_output=True, text=True)
    assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr


@each_unit
def test_the_unit_is_hardened(unit):
    report = subprocess.check_output(["systemd-analyze", "security", "--offline=true", unit], text=True)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 2.0


def test_each_line_starts_with_its_event_and_level(site):
    site.insert()
    assert site.cli("run", "--once").stderr.startswith('{"event": "message_sent", "level": "info", ')


@pytest.mark.parametrize("then", ["read", "never read"])
def test_a_log_that_nobody_reads_holds_up_neither_mail_nor_a_stop(site, relay, then):
    relay.on("dot", "250 " + "🎉" * 490)  # 6 KB in each line, which fills the buffer
    site.insert_many(800)
    with subprocess.Popen(
        [NOTIFYD, "run", "--config", site.config], stderr=subprocess.PIPE, env=environment()
    ) as daemon:
        try:
            assert {row.status for row in site.drained()} == {"done"}
            daemon.terminate()
            events = [json.loads(line) for line in daemon.stderr] if then == "read" else []
            assert daemon.wait(30) == 0
        finally:
            daemon.kill()
    if then == "read":
        dropped = sum(event["count"] for event in events if event["event"] == "log_lines_dropped")
        assert 0 < 800 - sum(event["event"] == "message_sent" for event in events) <= dropped
