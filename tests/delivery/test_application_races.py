"""The application and the janitor, at work on rows that the daemon is sending."""

import sys
import threading

import pytest

from tests.support.site import ROOT
from tests.support.waiting import until

ways_to_stop = pytest.mark.parametrize(
    ("change", "status"),
    [("status = 'cancelled'", "cancelled"), ("status = 'done'", "done"), ("retries_left = 0", "expired")],
)


@pytest.fixture(autouse=True)
def _busy_janitor(site):
    site.configure(janitor={"interval": "100ms"}, log={"level": "debug"})


def archived(site, row_id):
    until(lambda: site.count("audit", f"id = {row_id}"))
    return site.row(row_id)


def let_the_janitor_pass(daemon):
    daemon.wait_for("janitor_finished", len(daemon.events("janitor_finished")) + 2)


@ways_to_stop
def test_a_claimed_row_that_is_stopped_does_not_go(site, relay, gate, change, status):
    relay.on("DATA", gate.hold)
    row_id = site.insert()
    site.start()
    gate.wait_for()
    site.sql(f"UPDATE notifyd.queue SET {change}")
    gate.open()
    assert (archived(site, row_id).status, relay.mails) == (status, [])


@ways_to_stop
def test_a_row_that_is_stopped_too_late_is_recorded_as_gone(site, relay, gate, change, status):
    relay.on("dot", gate.hold)
    row_id = site.insert()
    daemon = site.start()
    gate.wait_for()
    site.sql(f"UPDATE notifyd.queue SET {change}")
    let_the_janitor_pass(daemon)
    gate.open()
    row = archived(site, row_id)
    assert (row.status, row.attempts[0]["outcome"], len(relay.mails)) == ("done", "sent", 1)


def test_a_claimed_row_that_is_edited_goes_as_edited(site, relay, gate):
    relay.on("DATA", gate.hold)
    row_id = site.insert()
    site.start()
    gate.wait_for()
    site.sql("UPDATE notifyd.queue SET recipient = 'bo@example.com'")
    gate.open()
    assert (archived(site, row_id).status, relay.received()) == ("done", {"bo@example.com": 1})


@pytest.mark.parametrize("stage", ["before the claim", "DATA", "dot"])
def test_a_locked_row_holds_up_only_itself(site, relay, gate, stage):
    site.configure(smtp={"connections": 1}, processor={"lease": "2s"})
    relay.on(stage, gate.hold, times=1)
    row_id = site.insert(priority=9)
    if stage != "before the claim":
        site.start()
        gate.wait_for()
    with site.transaction("SELECT FROM notifyd.queue FOR UPDATE"):
        gate.open()
        site.start()
        site.insert_many(50)
        until(lambda: site.count("audit") == 50)
        site.let_time_pass(3)
        assert relay.received()["ana@example.com"] == (stage == "dot")
    row = archived(site, row_id)
    assert (row.status, row.retries_left, row.uncertain_attempts) == ("done", 29, 0)
    assert relay.received()["ana@example.com"] == 1


def test_a_row_whose_record_the_database_refuses_holds_up_only_itself(site, relay):
    site.sql("ALTER TABLE notifyd.queue ADD CONSTRAINT odd CHECK (status <> 'done' OR recipient LIKE 'user%')")
    row_id = site.insert()
    site.insert_many(50)
    daemon = site.start()
    until(lambda: site.count("audit") == 50)
    site.sql("ALTER TABLE notifyd.queue DROP CONSTRAINT odd")
    assert (archived(site, row_id).status, len(relay.mails)) == ("done", 51)
    assert len(daemon.events("record_refused")) == 1


@pytest.mark.parametrize(("reply", "status"), [(None, "done"), ("451 4.3.0 Try later", "expired")])
@pytest.mark.parametrize("end", ["last try", "expires_at"])
def test_the_janitor_leaves_a_row_alone_while_its_hand_over_is_open(site, relay, gate, end, reply, status):
    relay.on("dot", lambda: gate.hold() or reply)
    row_id = site.insert(retries_left=1 if end == "last try" else 30)
    daemon = site.start()
    gate.wait_for()
    if end == "expires_at":
        site.sql("UPDATE notifyd.queue SET expires_at = now()")
    let_the_janitor_pass(daemon)
    assert site.count("queue", "status = 'incomplete'") == 1
    gate.open()
    assert archived(site, row_id).status == status


def test_a_row_that_expires_before_its_hand_over_does_not_go(site, relay, gate):
    relay.on("DATA", gate.hold)
    site.start()
    row_id = site.insert(expires_at=site.value("SELECT now() + interval '2 s'"))
    gate.wait_for()
    until(lambda: site.count("queue", "expires_at < now()"))
    gate.open()
    assert (archived(site, row_id).status, relay.mails) == ("expired", [])


def test_one_key_is_one_mail_even_while_the_janitor_moves_the_first(site, relay):
    site.sql("""
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
        CREATE TRIGGER stall BEFORE INSERT ON notifyd.audit FOR EACH ROW EXECUTE FUNCTION stall()
    """)
    again = (
        "INSERT INTO notifyd.queue (recipient, idempotency_key) VALUES ('ana@example.com', 'k') ON CONFLICT DO NOTHING"
    )

    def insert_again():
        with site.transaction(again):
            pass

    site.insert(idempotency_key="k")
    insert_again()
    with site.transaction("SELECT pg_advisory_xact_lock(1)"):
        site.start()
        until(site.blocked_sessions)
        threading.Thread(target=insert_again).start()
        until(lambda: len(site.blocked_sessions()) == 2)
    until(lambda: site.count("audit") == 2)
    assert ([row.status for row in site.rows()], len(relay.mails)) == (["done", "duplicate"], 1)


def test_a_key_is_free_again_only_if_its_mail_certainly_did_not_go(site, relay):
    statuses = ["done", "partial", "uncertain", "rejected", "expired", "cancelled"]
    for number, status in enumerate(statuses):
        site.insert(f"old{number}@example.com", status=status, idempotency_key=status)
    site.run_once()
    for status in statuses:
        site.insert(f"{status}@example.com", idempotency_key=status)
    site.run_once()
    assert sorted(relay.received()) == ["cancelled@example.com", "expired@example.com", "rejected@example.com"]
    assert site.count("audit", "status = 'duplicate'") == 3


def test_a_row_that_raises_while_being_built_suffers_alone(site, relay):
    site.configure(retry={"base_delay": "10ms"})
    broken = site.insert(subject="break", body_text="a private body", retries_left=2)
    site.insert_many(20)
    daemon = site.start(launcher=[sys.executable, ROOT / "tests/support/with_bugs.py"])
    assert (archived(site, broken).status, len(site.drained()), len(relay.mails)) == ("expired", 21, 20)
    assert "KeyError while building" in site.row(broken).last_error
    assert daemon.wait_for("row_failed")["exception"] == "KeyError"
    assert "private" not in daemon.log.read_text()
    daemon.kill()
    daemon.log.write_text("")  # the traceback was expected
