"""Real Django, in a process of its own since its settings are global."""

import subprocess
import sys

from psycopg.conninfo import conninfo_to_dict

from tests.support.site import ROOT

BACKEND = "notifyd.django.EmailBackend"

_SET_UP = """
import django
from django.conf import settings
settings.configure(**{settings!r})
django.setup()
from django.core import mail
from django.db import connection, transaction
mail.utils.DNS_NAME._fqdn = "app.example"
"""

EVERYDAY_USE = """
import asyncio, logging, notifyd.testing
log = logging.getLogger("django.request")
log.error("Before the tables exist")
notifyd.testing.create_schema(connection)

message = mail.EmailMultiAlternatives("Urgent", "Grüße", None, ["Ana <ana@example.com>"])
message.attach_alternative("<p>Hi</p>", "text/html")
message.attach("a.pdf", b"%PDF")
message.notifyd = {"priority": 10, "metadata": {"order": 7}}
message.send()
[queued] = notifyd.testing.queued(connection)
assert (queued.id, queued.recipients, queued.priority) == (message.notifyd_id, ["ana@example.com"], 10)
assert (queued.body_text.strip(), queued.body_html.strip()) == ("Grüße", "<p>Hi</p>")
assert queued.attachments == [notifyd.Attachment("a.pdf", b"%PDF", "application/pdf")]

with transaction.atomic():
    mail.send_mail("Rolled back", "Body", None, ["bo@example.com"])
    notifyd.enqueue(connection, recipient="bo@example.com", subject="Rolled back too")
    try:
        connection.cursor().execute("SELECT 1 / 0")
    except django.db.Error:
        log.exception("In a broken transaction\\0")
    transaction.set_rollback(True)

async def view():
    mail.send_mail("From async code", "Body", None, ["bo@example.com"])
    await notifyd.enqueue_async(connection, recipient="bo@example.com", subject="Awaited")
asyncio.run(view())
"""


def run_in_django(url, program, settings, *, python=sys.executable, cwd=ROOT):
    """Returns what it wrote to standard error. A deprecation warning is an error."""
    parts = conninfo_to_dict(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.pop("dbname")}
    usual = {
        "DATABASES": {"default": database | {key.upper(): value for key, value in parts.items()}},
        "INSTALLED_APPS": ["django.contrib.admin", "django.contrib.auth", "django.contrib.contenttypes"],
        "TEMPLATES": [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
        "ROOT_URLCONF": "django.contrib.auth.urls",
        "SECRET_KEY": "test",
        "DEFAULT_FROM_EMAIL": "Shop <django@example.com>",
        "SERVER_EMAIL": "server@example.com",
        "ADMINS": ["admin@example.com"] if "MAILERS" in settings else [("Admin", "admin@example.com")],
    } | ({} if "MAILERS" in settings else {"EMAIL_BACKEND": BACKEND})
    warnings = ["-Werror::DeprecationWarning", "-Werror::PendingDeprecationWarning"]
    if "MAILERS" not in settings:  # Django 6.1 warns of the older way to set up mail, which must still work
        warnings += [
            f"-Wignore:{start}" for start in ("The EMAIL_BACKEND setting", "The 'fail_silently'", "Using (name")
        ]
    command = [python, *warnings, "-c", _SET_UP.format(settings=usual | settings) + program]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stderr


def assert_everyday_use_arrived(site, relay, complaints):
    subjects = ["Urgent", "[Django] ERROR: In a broken transaction\\x00", "From async code", "Awaited"]
    assert [(row.subject, row.status) for row in site.rows()] == [(each, "done") for each in subjects]
    assert sorted(mail.message["Subject"] for mail in relay.mails) == sorted(subjects)
    [complaint] = complaints.splitlines()
    assert "'[Django] ERROR: Before the tables exist' was not queued" in complaint
    assert "give AdminEmailHandler a backend of its own" in complaint
