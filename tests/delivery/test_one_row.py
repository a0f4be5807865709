"""Guarantee 5: one row, and whatever an application holds, can't hold up the others."""

import sys

import pytest

from tests.support.site import ROOT
from tests.support.waiting import until


@pytest.mark.parametrize(
    "held", ["SELECT notifyd.report(%s, 'gone@example.com', 'complained')", "LOCK notifyd.suppressions IN SHARE MODE"]
)
def test_a_lock_on_a_bad_address_delays_only_its_suppression(site, relay, held):
    daemon = site.start()
    site.finished(site.insert())
    earlier = site.finished(site.insert("gone@example.com"))
    relay.on("RCPT", "550 5.1.1 No such user", to="gone@example.com")
    with site.transaction(held, *[earlier.message_id] * held.count("%s")):
        assert site.finished(site.insert("gone@example.com")).status == "rejected"
        assert (site.finished(site.insert()).status, site.count("suppressions")) == ("done", 0)
    until(lambda: site.count("suppressions", "reason = 'bounce'"))
    assert {event["level"] for event in daemon.events()} == {"info", "warning"}


def test_a_trigger_that_waits_for_the_applications_lock_delays_only_its_row(site, relay):
    site.sql("""
        CREATE TABLE invoices AS SELECT false AS is_sent;
        CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN UPDATE invoices SET is_sent = true; RETURN NULL; END';
        CREATE TRIGGER mark AFTER UPDATE ON notifyd.queue FOR EACH ROW
            WHEN (NEW.status = 'done' AND NEW.subject = 'Invoice') EXECUTE FUNCTION mark()
    """)
    daemon = site.start()
    with site.transaction("SELECT FROM invoices FOR UPDATE"):
        invoice = site.insert(subject="Invoice")
        until(lambda: relay.mails)
        assert [site.finished(site.insert()).status for _ in range(5)] == ["done"] * 5
    assert (site.finished(invoice).status, len(relay.mails)) == ("done", 6)
    assert {event["level"] for event in daemon.events()} == {"info"}


def test_a_large_row_that_is_slow_to_build_holds_up_no_other_large_one(site, relay):
    site.insert(subject="wedge", body_text="x" * 100_000)
    others = [site.insert(body_text="x" * 100_000) for _ in range(2)]
    site.start(launcher=[sys.executable, ROOT / "tests/support/with_bugs.py"])
    assert [site.finished(each).status for each in others] == ["done"] * 2
