"""From release 0.1.0."""

import subprocess
from collections import Counter

import psycopg
import pytest

from notifyd.config.loading import load_settings
from notifyd.model.rows import Status
from tests.support import cases
from tests.support.releases import Release, assert_all_is_kept, contents
from tests.support.site import NOTIFYD
from tests.support.waiting import until

RELEASED_STATUSES = ["done", "partial", "rejected", "expired", "uncertain", "cancelled", "duplicate"]


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release("b8db00b", tmp_path_factory.mktemp("release"))


@pytest.fixture
def site(empty_site, release):
    release.python("-m", "notifyd", "migrate", "--config", empty_site.config)
    assert empty_site.value("SELECT version_num FROM notifyd.alembic_version") == "0001"
    return empty_site


def make_large(site):
    site.sql(
        "INSERT INTO notifyd.audit (id, status, recipient) SELECT -generate_series(1, 30000), 'done', 'a@example.com'"
    )


def migrating(site):
    return subprocess.Popen([NOTIFYD, "migrate", "--config", site.config], stderr=subprocess.PIPE, text=True)


def test_every_value_survives_and_the_queue_drains(site, release, relay, gate):
    site.configure(processor={"lease": "1s"})
    names = {row[0] for row in site.sql("SELECT attname FROM pg_attribute WHERE attrelid = 'notifyd.audit'::regclass")}
    old_columns = {name: value for name, value in cases.EVERY_COLUMN.items() if name in names}

    def insert_finished(first):
        for number, status in enumerate(RELEASED_STATUSES, first):
            own = {"idempotency_key": f"key{number}", "retry_of": number, "uncertain_attempts": 0, "status": status}
            site.insert(**old_columns | own)

    insert_finished(100)
    relay.on("RCPT", "451 4.3.0 Try later", to="deferred@example.com", times=1)
    relay.on("RCPT", "554 5.7.1 Not now", to="unclear@example.com", times=1)
    relay.on("DATA", gate.hold, to="claimed@example.com", times=1)
    relay.on("dot", lambda: gate.hold() or "451 4.3.0 Gone", to="handed-over@example.com", times=1)
    daemon = release.start(site)
    daemon.wait_for("janitor_finished")
    site.insert("deferred@example.com, sent@example.com"), site.insert("unclear@example.com")
    daemon.wait_for("message_deferred", 2)
    site.insert("claimed@example.com"), site.insert("handed-over@example.com")
    gate.wait_for(2)
    daemon.kill()
    gate.open()
    insert_finished(200)
    site.insert("waiting@example.com")
    site.sql("INSERT INTO notifyd.outages (relay, reason) VALUES ('old.example:25', 'gone')")
    before = contents(site)
    assert {row["status"] for row in before["queue"]} == {Status.INCOMPLETE, *RELEASED_STATUSES}
    assert [row["status"] for row in before["audit"]] == RELEASED_STATUSES
    assert [bool(row["hand_over"]) for row in before["queue"] if row["claim"]] == [False, True]

    site.cli("migrate")
    assert_all_is_kept(before, contents(site))

    relay.on("RCPT", "451 4.3.0 Try later", to="unclear@example.com", times=1)
    site.configure(janitor={"interval": "200ms"})
    site.start()
    until(lambda: site.make_due() or not site.count("queue"))
    names = ["sent", "deferred", "unclear", "claimed", "handed-over", "waiting"]
    assert relay.received() == Counter(f"{name}@example.com" for name in names)
    assert [row.recipient for row in site.rows() if row.uncertain_attempts] == ["handed-over@example.com"]


@pytest.mark.parametrize("granted", ["before the upgrade", "on the new schema"])
def test_the_releases_grants_settings_and_clients_work_unchanged(site, release, relay, granted):
    if granted == "on the new schema":
        site.cli("migrate")
    producer, daemon = release.grant(site)
    site.sql("CREATE VIEW own_view AS SELECT id FROM notifyd.messages")
    site.cli("migrate")
    assert load_settings(release.directory / "config.example.toml").smtp.name == "smtp.example.com:587"

    site.insert(status="cancelled", idempotency_key="k")
    release.queue_by_its_clients(producer)
    site.configure(database={"url": daemon})
    if granted == "before the upgrade":  # the daemon's role gets the new tables too
        site.configure(smtp={"limits": ["100 messages/d"]})
        site.cli("pause"), site.cli("resume")
    site.sql("INSERT INTO notifyd.suppressions (address, reason) VALUES ('eve@example.com', 'blocked')")
    site.insert("eve@example.com")
    site.cli("cancel", site.insert())
    site.cli("retry", "--status", "cancelled")
    site.run_once()
    assert relay.received() == Counter(["python@example.com", "django@example.com", "ana@example.com"])
    assert (site.json("check")["ok"], site.json("status")["outcomes"]["done"]) == (True, 3)


def test_only_the_owner_may_upgrade_and_only_daemons_get_the_link_key(site, release):
    _, daemon = release.grant(site)
    site.sql("GRANT SELECT ON notifyd.audit TO app")
    assert "as the schema's owner" in site.cli("migrate", "--database", daemon, expect=1).stderr
    site.cli("migrate")
    may_read = "SELECT has_table_privilege(%s, 'notifyd.link_key', 'SELECT')"
    assert [site.value(may_read, role) for role in ("notifyd", "app")] == [True, False]


def test_a_released_daemon_that_is_left_running_finishes_its_sends_and_touches_no_new_row(site, release, relay, gate):
    site.configure(janitor={"interval": "200ms"}, processor={"interval": "200ms", "lease": "1s"})
    relay.on("dot", gate.hold, times=1)
    in_flight = site.insert()
    daemon = release.start(site)
    gate.wait_for()
    site.cli("migrate")
    assert site.count("leases", "ends_at > now()") == 1
    gate.open()
    assert site.finished(in_flight).status == "done"

    site.insert(route="bulk"), site.insert(return_path="bounces@example.com", status="cancelled")
    until(lambda: {event["job"] for event in daemon.events("job_failed")} == {"processor", "janitor"})
    assert "this daemon is older than the schema" in daemon.events("job_failed")[-1]["error"]
    assert (len(relay.mails), site.count("queue", "route IS NOT NULL OR return_path IS NOT NULL")) == (1, 2)


def test_a_released_janitor_that_is_left_running_cannot_purge(site, release):
    site.configure(janitor={"interval": "200ms", "body_retention": "1s"})
    daemon = release.start(site)
    site.cli("migrate")
    site.sql("INSERT INTO notifyd.audit (id, status, body_text, data) VALUES (1, 'done', 'secret', '{}')")
    until(lambda: any(event["job"] == "janitor" for event in daemon.events("job_failed")))
    assert site.row(1).purged_at is None
    site.run_once()
    assert (site.row(1).body_text, site.row(1).data) == (None, None)


@pytest.mark.parametrize("change", ["the upgrade", "wake_on_insert"])
def test_beside_an_open_transaction_migrate_waits_and_inserts_do_not(site, change):
    if change == "wake_on_insert":
        site.cli("migrate")
        site.configure(processor={"wake_on_insert": False})
    with site.transaction("INSERT INTO notifyd.queue (recipient) VALUES ('ana@example.com')") as application:
        migration = migrating(site)
        assert f"open transaction of process {application.info.backend_pid}" in migration.stderr.readline()
        until(site.blocked_sessions)
        site.insert()  # would never return, if it had to wait for the open transaction
        assert migration.poll() is None
    migration.communicate()
    assert migration.returncode == 0
    assert site.json("check")["ok"]


def test_an_upgrade_that_is_interrupted_while_it_builds_indexes_can_be_run_again(site, relay):
    make_large(site)
    with psycopg.connect(site.url) as report:
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        report.execute("SELECT 1")  # an old snapshot, for which a concurrent build waits
        with migrating(site) as migration:
            assert "building indexes" in migration.stderr.readline()
            [builder] = until(site.blocked_sessions)
            site.insert()
            migration.kill()
        site.sql("SELECT pg_terminate_backend(%s, 10000)", builder)
    invalid = "SELECT count(*) FROM pg_index WHERE NOT indisvalid"
    assert site.value(invalid) == 1
    assert "run `notifyd migrate`" in site.cli("status", expect=78).stderr

    with migrating(site) as first, migrating(site) as second:
        assert (first.wait(), second.wait(), site.value(invalid)) == (0, 0, 0)
    site.run_once()
    assert len(relay.mails) == 1
