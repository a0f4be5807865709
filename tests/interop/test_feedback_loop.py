"""`make interop`: Postfix bounces a mail that it had accepted, Dovecot holds the bounce, and notifyd reads it."""

from tests.interop.servers import PASSWORD, USERNAME, Postfix
from tests.support.dovecot import Dovecot
from tests.support.waiting import until


def test_the_whole_loop(site, authority):
    with Postfix(authority) as postfix, Dovecot(authority, maildir=postfix.directory / "mail/inbox") as dovecot:
        login = {"username": USERNAME, "password": PASSWORD, "ca_file": authority.file}
        site.configure(
            smtp={"security": "starttls", "port": postfix.ports["starttls"], **login},
            mail={"return_path": "bounces@example.com"},
            feedback={"imap": dovecot.imap() | {"interval": "200ms"}},
        )
        daemon = site.start()
        first = site.finished(site.insert("gone@example.com", category="news"))
        assert first.status == "done"
        assert daemon.wait_for("feedback_received")["id"] == first.id
        assert "Bounced for gone@example.com, which is a bad address" in site.cli("show", first.id).stdout

        assert site.finished(site.insert(first.recipient, category="comments")).status == "suppressed"
        reset = site.finished(site.insert(first.recipient, subject="Reset your password"))
        assert reset.status == "done"
        until(lambda: site.count("feedback", f"row_id = {reset.id}"))
        assert site.count("suppressions") == 1
