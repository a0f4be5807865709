"""Three rows go in: one is delivered, one retried and one rejected. Then the audit table has them all."""

import contextlib
import email
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psycopg
from pydantic import SecretStr

from notifyd.demo.inbox import Inbox
from notifyd.demo.postgres import DemoError, ThrowawayPostgres
from notifyd.filters import Filter
from notifyd.store import migrations, search
from notifyd.store.database import Database

_PATIENCE = 60
_INSERT = """\
INSERT INTO notifyd.queue (recipient, subject, body_text) VALUES
    ('ana@example.com', 'Reset your password', 'Follow this link.'),
    ('bo@example.com', 'Invoice 48213', 'Thank you for your order.'),
    ('cy@example.com', 'Welcome', 'Glad to have you.');"""
_SETTINGS = """
database.url = "{url}"
mail.sender = "Demo <demo@example.com>"
smtp = {{ host = "127.0.0.1", port = {port}, security = "none" }}
processor.interval = "2s"
retry.base_delay = "1s"
janitor.interval = "2s"
"""


def tour(say: Callable[[str], None], table: Callable[..., None]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are cleaned up
    say("Starting a throwaway PostgreSQL, a local inbox and the daemon.")
    with contextlib.ExitStack() as cleanup:
        postgres = cleanup.enter_context(ThrowawayPostgres())
        database = Database(SecretStr(postgres.url()))
        migrations.migrate(database, wake_on_insert=True)
        inbox = Inbox()
        inbox.server.start()
        cleanup.callback(inbox.server.stop)
        events = cleanup.enter_context(_daemon(_SETTINGS.format(url=postgres.url(), port=inbox.server.port)))

        for line in [
            "",
            "An application commits this:",
            "",
            *_INSERT.splitlines(),
            "",
            "The daemon logs:",
            "",
        ]:
            say(line)
        with psycopg.connect(postgres.url()) as application:
            inserted = application.execute(_INSERT).rowcount
        _follow(events, say, until_archived=inserted)

        say("")
        mails = [(each.rcpt_tos[0], email.message_from_bytes(each.original_content or b"")) for each in inbox.received]
        table([[to, mail["Subject"]] for to, mail in mails], header=["the inbox has mail for", "subject"])
        say("")
        say("notifyd.audit:")
        rows = search.newest(database, Filter(), inserted)
        columns = ["id", "recipient", "status", "retries_left", "last_error"]
        table([[row[name] for name in columns] for row in reversed(rows)], header=columns)
    say("")
    say("All stopped and deleted again.")


@contextlib.contextmanager
def _daemon(settings: str) -> Iterator[Iterator[str]]:
    """Yields the lines of its log."""
    # The user's own NOTIFYD_ variables could point at a real relay.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("NOTIFYD_")}
    with tempfile.TemporaryDirectory(prefix="notifyd-demo-") as directory:
        config = Path(directory, "config.toml")
        config.write_text(settings)
        command = [sys.executable, "-m", "notifyd", "run", "--config", str(config)]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as daemon:
            deadline = threading.Timer(_PATIENCE, daemon.kill)
            deadline.start()
            try:
                yield iter(daemon.stderr or [])
            finally:
                daemon.terminate()
                daemon.wait()
                deadline.cancel()


def _follow(events: Iterator[str], say: Callable[[str], None], *, until_archived: int) -> None:
    for line in events:
        event = json.loads(line)
        shown = [f"{name}={event[name]}" for name in ("id", "reply", "error", "archived") if name in event]
        say(f"  {event['timestamp'][11:23]}  {event['event']:17} {'  '.join(shown)}".rstrip())
        until_archived -= event.get("archived", 0)
        if not until_archived:
            return
    raise DemoError("the daemon stopped before the rows were archived")
