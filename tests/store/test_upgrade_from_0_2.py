"""From release 0.2.0."""

import shutil
from collections import Counter

import pytest

from notifyd.config.loading import load_settings
from tests.support.network import free_port
from tests.support.releases import Release, assert_all_is_kept, contents
from tests.support.waiting import until
from tests.support.web import LOGIN, PASSWORD, fetch, start_web

COMMENT = {"ticket": "#7", "url": "https://example.com/7", "author": "Flo", "text": "Hi"}
LATER_TABLES = ("pauses", "suppressions", "feedback", "link_key", "usage")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release("2c8420e", tmp_path_factory.mktemp("release"))


@pytest.fixture
def site(empty_site, release):
    release.python("-m", "notifyd", "migrate", "--config", empty_site.config)
    assert empty_site.value("SELECT version_num FROM notifyd.alembic_version") == "0002"
    return empty_site


def test_a_site_in_full_use_goes_on_with_its_settings_grants_clients_and_links(site, release, relay):
    producer, daemon = release.grant(site)
    link, pages = (f"127.0.0.1:{free_port()}" for _ in range(2))
    shutil.copytree(release.directory / "notifyd/demo/templates", site.directory / "templates")
    site.configure(
        database={"url": daemon},
        smtp={"limits": ["100 messages/d"]},
        routes={"bulk": {"host": "127.0.0.1", "port": relay.port, "security": "none"}},
        templates={"path": "templates"},
        unsubscribe={"url": f"http://{link}", "listen": link},
        web={"listen": pages, "password": PASSWORD},
    )
    relay.on("RCPT", "451 4.3.0 Try later", to="deferred@example.com", times=1)
    site.insert(category="news"), site.insert("deferred@example.com"), site.insert("paused@example.com", route="bulk")
    for _ in range(2):
        item = {"template": "comments", "data": COMMENT, "subject": None, "body_text": None}
        site.insert("digest@example.com", digest_key="k", send_after="2999-01-01", **item)
    for command in (
        ["pause", "--route", "bulk"],
        ["suppressions", "add", "eve@example.com", "--block"],
        ["run", "--once"],
    ):
        release.python("-m", "notifyd", *command, "--config", site.config)
    before = contents(site, *LATER_TABLES)

    site.cli("migrate", "--database", site.url)
    assert_all_is_kept(before, contents(site, *LATER_TABLES))
    assert load_settings(release.directory / "config.example.toml").smtp.name == "smtp.example.com:587"
    site.configure(database={"url": daemon.replace("notifyd:", "notifyd-web:", 1)})
    start_web(site)
    sent_link = relay.mails[0].message["List-Unsubscribe"].strip("<> ")
    assert [fetch(sent_link, method).status for method in ("GET", "POST")] == [200, 200]
    assert [fetch(f"http://{pages}/{path}", headers=LOGIN).status for path in ("", "mail/1", "search")] == [200] * 3

    site.configure(database={"url": daemon})
    release.queue_by_its_clients(producer)
    site.insert(category="news"), site.insert("eve@example.com")
    site.cli("retry", 2, 4)
    site.run_once()
    assert relay.received() == Counter(
        f"{name}@example.com" for name in ("ana", "deferred", "digest", "python", "django")
    )
    assert "2 new comments on #7" in [mail.message["Subject"] for mail in relay.mails]
    site.cli("resume", "--route", "bulk")
    site.run_once()
    assert (relay.received()["paused@example.com"], "notifyd grant" in site.cli("check").stdout) == (1, False)
    assert not site.value("SELECT has_function_privilege('app', 'notifyd.cancel'::regproc, 'EXECUTE')")


def test_a_daemon_that_is_left_running_exits(site, release):
    site.configure(janitor={"interval": "200ms"})
    daemon = release.start(site)
    site.cli("migrate")
    assert until(daemon.process.poll) == 78


def test_data_that_an_older_janitor_left_is_purged(site):
    site.sql(
        "INSERT INTO notifyd.audit (id, status, data, purged_at)"
        " VALUES (1, 'done', '{}', now()), (2, 'done', '{}', NULL)"
    )
    site.cli("migrate")
    assert [row.data for row in site.rows()] == [None, {}]
