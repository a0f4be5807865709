import psycopg
import pytest

from tests.support.network import free_port

FUNCTIONS = ["cancel(1)", "cancel_key('k')", "opt_out('a@b', 'c')", "opt_in('a@b', 'c')", "opt_outs('a@b')"]


def test_only_a_producer_may_call_the_functions(site):
    site.configure(web={"listen": f"127.0.0.1:{free_port()}", "actions": True})
    for kind in ("producer", "daemon", "web"):
        url = site.new_role(role := f'a "{kind}"; %s')
        site.cli("grant", kind, role)
        with psycopg.connect(url, autocommit=True) as connection:
            for call in FUNCTIONS:
                if kind == "producer":
                    connection.execute(f"SELECT notifyd.{call}")
                else:
                    with pytest.raises(psycopg.errors.InsufficientPrivilege):
                        connection.execute(f"SELECT notifyd.{call}")


def test_the_rights_follow_the_settings_and_need_neither_a_database_nor_a_secret(site):
    def granted():
        sql = site.cli("grant", "daemon", "d", "--sql").stdout
        return [name for name in ("usage", "link_key", "mailboxes", "refresh_tokens") if f"notifyd.{name}" in sql]

    site.configure(database={"url": None, "url_file": "unreadable"})
    assert granted() == []
    site.configure(smtp={"limits": ["9 messages/d"]}, unsubscribe={"url": "https://example.com/u"})
    assert granted() == ["usage", "link_key"]
    site.configure(feedback={"imap": {"host": "imap.example.com", "oauth2": {"client_secret_file": "unreadable"}}})
    assert granted() == ["usage", "link_key", "mailboxes", "refresh_tokens"]


def test_what_cannot_be_granted_is_refused(site):
    url = site.new_role("app")
    assert "there is no role 'ap'" in site.cli("grant", "producer", "ap", expect=1).stderr
    assert "nothing to serve" in site.cli("grant", "web", "app", expect=1).stderr
    site.cli("grant", "producer", "public", "--sql", expect=2)
    site.cli("grant", "daemon", "app")
    assert "schema's owner" in site.cli("grant", "producer", "app", "--database", url, expect=1).stderr


def test_send_works_under_a_producers_role(site, relay):
    url = site.new_role("app")
    site.sql(site.cli("grant", "producer", "app", "--sql").stdout)
    site.start()
    site.configure(database={"url": url})
    mail = ["--to", "ana@example.com", "--subject", "Hi", "--body", "Hi", "--from", "Cy <cy@example.org>"]
    for said in ("Queued as row 1.", "Row 1 has this key already."):
        assert site.cli("send", *mail, "--priority", "7", "--key", "k", "--wait").stdout == f"{said}\nSent.\n"
    assert "notifyd grant daemon" in site.cli("cancel", "1", expect=1).stderr
    assert ([each.mail_from for each in relay.mails], site.row(1).priority) == (["cy@example.org"], 7)
