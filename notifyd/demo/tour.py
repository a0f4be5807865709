"""`notifyd demo`: queues mail that is delivered, retried, rejected, rendered and merged, and shows the results."""

import contextlib
import signal
import sys
import textwrap
import threading
from collections.abc import Callable

import psycopg
from pydantic import SecretStr

from notifyd.admin import search
from notifyd.admin.filters import Filter
from notifyd.demo.inbox import inbox
from notifyd.demo.postgres import DemoError, ThrowawayPostgres
from notifyd.demo.process import EXAMPLE_TEMPLATES, LocalDaemon, relay_settings
from notifyd.mail.reading import Reading, read
from notifyd.store import migrations
from notifyd.store.database import Database

_WAIT_SECONDS = 60
_INSERT = """\
INSERT INTO notifyd.queue (recipient, subject, body_text) VALUES
    ('ana@example.com', 'Hello', 'It works.'),
    ('bo@example.com', 'Invoice 48213', 'Thank you for your order.'),
    ('cy@example.com', 'Welcome', 'Glad to have you.');

INSERT INTO notifyd.queue (recipient, template, locale, data) VALUES
    ('di@example.com', 'reset', 'de', '{"name": "Di", "url": "https://example.com/reset/3f9a1c"}');

INSERT INTO notifyd.queue (recipient, template, category, digest_key, send_after, data)
SELECT 'ed@example.com', 'comments', 'comments', 'ticket-7', now() + interval '2 seconds', jsonb_build_object(
    'ticket', '#7', 'url', 'https://example.com/tickets/7', 'author', 'Flo', 'text', 'Comment ' || n
) FROM generate_series(1, 3) AS n;"""
_SETTINGS = {"processor.interval": "2s", "retry.base_delay": "1s", "janitor.interval": "2s"}


def tour(say: Callable[[str], None], table: Callable[..., None]) -> None:
    """`say` may be given several lines."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers are cleaned up
    say("Starting a throwaway PostgreSQL, a local inbox and the daemon.")
    mails: dict[str, Reading] = {}
    greylisted = {"bo@example.com": "451 4.7.1 Greylisted, try again shortly"}

    def refusal(address: str) -> str | None:
        return "550 5.1.1 No such user" if address == "cy@example.com" else greylisted.pop(address, None)

    with contextlib.ExitStack() as cleanup:
        url = cleanup.enter_context(ThrowawayPostgres()).url()
        database = Database(SecretStr(url))
        migrations.migrate(database, wake_on_insert=True)
        port = cleanup.enter_context(inbox(lambda to, data: mails.update({to[0]: read(data)}), refusal))
        settings = _SETTINGS | {"database.url": url, "templates.path": str(EXAMPLE_TEMPLATES)}
        daemon = cleanup.enter_context(LocalDaemon(settings | relay_settings("smtp", port, "inbox")))

        say(f"\nAn application commits this:\n\n{_INSERT}\n\nThe daemon logs:\n")
        with psycopg.connect(url) as application:
            application.execute(_INSERT)
        _follow(daemon, say, until=lambda: not database.value("SELECT count(*) FROM notifyd.queue"))

        say("")
        subjects = [[to, dict(mail.headers)["Subject"]] for to, mail in mails.items()]
        table(subjects, header=["the inbox has mail for", "subject"])
        for title, to in (("The templated mail", "di@example.com"), ("The digest", "ed@example.com")):
            say(f"\n{title}, as text:\n\n{textwrap.indent((mails[to].text or '').strip(), '    ')}")
        say("\nnotifyd.audit:")
        columns = ["id", "recipient", "status", "retries_left", "last_error"]
        rows = reversed(search.newest(database, Filter(), limit=100))
        table([[row[name] for name in columns] for row in rows], header=columns)
    say("\nAll stopped and deleted again.")


def _follow(daemon: LocalDaemon, say: Callable[[str], None], *, until: Callable[[], bool]) -> None:
    deadline = threading.Timer(_WAIT_SECONDS, daemon.stop)
    deadline.daemon = True
    deadline.start()
    for event in daemon.events():
        shown = [f"{name}={event[name]}" for name in ("id", "count", "reply", "error", "archived") if name in event]
        say(f"  {event['timestamp'][11:23]}  {event['event']:17} {'  '.join(shown)}".rstrip())
        if "archived" in event and until():
            return
    raise DemoError("the daemon stopped before the rows were archived")
