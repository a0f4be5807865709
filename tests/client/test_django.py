"""Real Django, in a process of its own since its settings are global."""

import pytest

from tests.support import cases
from tests.support.django_project import EVERYDAY_USE, assert_everyday_use_arrived, run_in_django


def in_django(site, program, **settings):
    complaints = run_in_django(site.url, program, settings)
    site.run_once()
    return complaints


def test_everyday_use(empty_site, relay):
    assert_everyday_use_arrived(empty_site, relay, in_django(empty_site, EVERYDAY_USE))


@pytest.mark.parametrize("fail_silently", [False, True])
def test_a_misspelt_column_is_never_silent(site, fail_silently):
    program = f"""
message = mail.EmailMessage("Hi", "Body", None, ["ana@example.com"])
message.notifyd = {{"prority": 1}}
message.send(fail_silently={fail_silently})
"""
    with pytest.raises(AssertionError, match="TypeError: unknown keyword 'prority'"):
        in_django(site, program)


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


def test_in_a_sender_all_before_the_bracket_is_a_name(site, relay):
    names = ["cy@example.org through Shop", "Jörg, Ltd"]
    in_django(
        site, f"for name in {names}: mail.send_mail('Hi', 'Hi', name + ' <shop@example.com>', ['bo@example.com'])"
    )
    authors = {(each.display_name, each.addr_spec) for mail in relay.mails for each in mail.message["From"].addresses}
    assert authors == {(name, "shop@example.com") for name in names}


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
        NOTIFYD_DEFAULTS={"priority": 10},
    )
    assert site.rows()[0].priority == 10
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


def test_recipients_decides_who_gets_it(site, relay):
    in_django(
        site,
        """
class Staged(mail.EmailMessage):
    def recipients(self):
        return ["staging@example.com"]
Staged("Hi", "Body", None, ["ana@example.com"], cc=["bo@example.com"], bcc=["cy@example.com"]).send()
mail.EmailMessage("Hi", "Body", None, ["di@example.com"], bcc=[None, ""]).send()
""",
    )
    assert relay.received() == {"staging@example.com": 1, "di@example.com": 1}
