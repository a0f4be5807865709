"""Real Django, in a process of its own since its settings are global."""

import subprocess
import sys

from psycopg.conninfo import conninfo_to_dict

from tests.support import cases

SET_UP = """
import django
from django.conf import settings
settings.configure(
    DATABASES={{"default": {database!r}}},
    INSTALLED_APPS=["django.contrib.admin", "django.contrib.auth", "django.contrib.contenttypes"],
    TEMPLATES=[{{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}}],
    ROOT_URLCONF="django.contrib.auth.urls",
    SECRET_KEY="test",
    DEFAULT_FROM_EMAIL="Shop <django@example.com>",
    EMAIL_BACKEND="notifyd.django.EmailBackend",
)
django.setup()
from django.core import mail
from django.db import connection, transaction
mail.utils.DNS_NAME._fqdn = "app.example"
"""


def in_django(site, program):
    url = conninfo_to_dict(site.url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.pop("dbname")}
    database |= {key.upper(): value for key, value in url.items()}
    result = subprocess.run([sys.executable, "-c", SET_UP.format(database=database) + program], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    site.run_once()


def test_send_mail_joins_the_atomic_block(site, relay):
    in_django(
        site,
        """
with transaction.atomic():
    mail.send_mail("Rolled back", "Body", None, ["ana@example.com"])
    transaction.set_rollback(True)
with transaction.atomic():
    assert mail.send_mail("Bad", "Body", None, ["not an address"], fail_silently=True) == 0
    assert mail.send_mail("Committed", "Grüße", None, ["bo@example.com"], html_message="<p>Hi</p>") == 1
""",
    )
    [mail] = relay.mails
    assert (mail.mail_from, mail.recipients, mail.message["Subject"]) == (
        "django@example.com",
        ["bo@example.com"],
        "Committed",
    )
    assert [part.get_content().strip() for part in mail.message.iter_parts()] == ["Grüße", "<p>Hi</p>"]
    assert [(row.subject, row.message_id) for row in site.rows()] == [("Committed", mail.message["Message-ID"])]


def test_a_password_reset(site, relay):
    in_django(
        site,
        """
from django.core.management import call_command
from django.contrib.auth.forms import PasswordResetForm
from django.contrib.auth.models import User
call_command("migrate", verbosity=0)
User.objects.create_user("ana", "ana@example.com", "old password")
form = PasswordResetForm({"email": "ana@example.com"})
assert form.is_valid()
form.save(domain_override="shop.example")
""",
    )
    [mail] = relay.mails
    assert mail.recipients == ["ana@example.com"]
    assert "http://shop.example/reset/" in mail.message.get_content()


def test_copies_headers_and_attachments_through_an_ascii_only_relay(site, relay):
    relay.extensions = []
    in_django(
        site,
        """
from tests.support import cases
message = mail.EmailMessage(
    cases.SUBJECT, cases.TEXT, None, ["Jörg <joerg@example.com>"], cc=["bo@example.com"], bcc=["secret@example.com"],
    headers={"List-Unsubscribe": cases.UNSUBSCRIBE},
)
message.attach(cases.FILENAME, cases.FILE)
message.send()
""",
    )
    [mail] = relay.mails
    assert mail.recipients == ["joerg@example.com", "bo@example.com", "secret@example.com"]
    assert (mail.data.isascii(), b"secret" in mail.data) == (True, False)
    assert (mail.message["Subject"], mail.message["To"]) == (cases.SUBJECT, "Jörg <joerg@example.com>")
    assert cases.literal_header(mail.message, "List-Unsubscribe") == cases.UNSUBSCRIBE
    text, file = mail.message.iter_parts()
    assert (cases.text_of(text).rstrip("\n"), file.get_filename(), file.get_content()) == (
        cases.TEXT,
        cases.FILENAME,
        cases.FILE,
    )
