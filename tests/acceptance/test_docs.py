"""The manual's examples are run as they stand, and its reference pages name all that there is."""

import re
import shlex
import subprocess
import sys
import tomllib
from typing import get_args
from urllib.parse import urlsplit

import psycopg
import pytest
import trustme

from notifyd import metrics
from notifyd.config.loading import load_settings
from notifyd.config.settings import DkimSettings, OAuth2Settings, Settings
from notifyd.processor.actions import Event
from notifyd.store.models import Audit
from tests.support.site import ROOT, environment

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
DJANGO_PROJECT = """
import django
from django.conf import settings

database = {{"ENGINE": "django.db.backends.postgresql", **{database!r}}}
settings.configure(DATABASES={{"default": database}}, **{{k: v for k, v in globals().items() if k.isupper()}})
django.setup()
"""


def page(name):
    return (ROOT / "docs" / name).read_text()


def examples(name, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page(name))


@pytest.fixture
def url_of(site):
    """Makes the documented roles, with nothing but the documented grants."""
    for role in ("app", "notifyd"):
        site.sql(f"DROP ROLE IF EXISTS {role}; CREATE ROLE {role} LOGIN PASSWORD 'secret'")
    site.sql("GRANT CREATE ON SCHEMA public TO app")
    for grants in examples("enqueue.md", "sql"):
        if grants.startswith("GRANT"):
            site.sql(grants)
    return lambda role: re.sub("//.*@", f"//{role}:secret@", site.url)


def test_every_way_to_queue_mail_works_with_the_least_grants(site, relay, url_of):
    with psycopg.connect(url_of("app")) as connection:
        for example in examples("enqueue.md", "sql"):
            if not example.startswith("GRANT"):
                connection.execute(example)
    *programs, django_settings, django_program = examples("enqueue.md", "python")
    url = urlsplit(url_of("app"))
    database = {"NAME": url.path[1:], "USER": "app", "PASSWORD": "secret", "HOST": url.hostname, "PORT": url.port}
    in_django = django_settings + DJANGO_PROJECT.format(database=database) + django_program
    for program in [*programs, programs[0], in_django]:  # the one with a key runs twice
        subprocess.run([sys.executable, "-c", program], env=environment(DATABASE_URL=url_of("app")), check=True)

    site.configure(database={"url": url_of("notifyd")}, janitor={"body_retention": "1d", "retention": "2d"})
    site.cli("cancel", 1)
    site.cli("retry", 1)
    site.run_once()
    assert relay.received() == {f"{name}@example.com": 1 for name in "ana bo cy di ed flo gus hal".split()}  # noqa: SIM905
    assert "GRANTs again" not in site.cli("check").stdout
    assert (site.json("check")["ok"], site.json("status")["outcomes"]) == (True, {"cancelled": 1, "done": 7})
    assert site.json("show", site.json("list")[0]["id"], "--body")["retry_of"] == 1


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT recipient FROM notifyd.queue",
        "SELECT body_text FROM notifyd.messages",
        "SELECT id FROM notifyd.audit",
        "UPDATE notifyd.queue SET recipient = 'eve@example.com'",
        "DELETE FROM notifyd.queue",
        "INSERT INTO notifyd.queue (recipient, status) VALUES ('eve@example.com', 'done')",
        "INSERT INTO notifyd.audit (id, status, recipient) VALUES (1, 'done', 'eve@example.com')",
        "UPDATE notifyd.audit SET status = 'done'",
        "DELETE FROM notifyd.audit",
    ],
)
def test_a_producer_can_do_nothing_else(url_of, statement):
    with psycopg.connect(url_of("app")) as connection, pytest.raises(psycopg.errors.InsufficientPrivilege):
        connection.execute(statement)


@pytest.mark.parametrize(
    "example", [each for name in ("providers.md", "deployment.md", "routes.md") for each in examples(name, "toml")]
)
def test_the_settings_examples_load(example, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTIFYD_DATABASE__URL", "postgresql:///app")
    monkeypatch.setenv("NOTIFYD_MAIL__SENDER", "shop@example.com")
    for name in re.findall(r'_file = "(.*?)"', example):
        (tmp_path / name).write_text("secret")
    trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(tmp_path / "dkim.pem")
    (tmp_path / "config.toml").write_text(example)
    assert load_settings(tmp_path / "config.toml").smtp.host == tomllib.loads(example)["smtp"]["host"]


def test_a_mailing_is_stopped_and_corrected_as_the_manual_says(site, relay, url_of):
    site.configure(database={"url": url_of("notifyd")})
    site.configure(routes={"bulk": {"host": "127.0.0.1", "port": relay.port, "security": "none"}})
    insert, correct = examples("routes.md", "sql")
    stop, cancel, go_on = examples("routes.md", "sh")

    def run(commands):
        for command in commands.splitlines():
            site.cli(*shlex.split(command, comments=True)[1:])
        site.run_once()

    for mend in (lambda: site.sql(correct), lambda: run(cancel)):
        with psycopg.connect(url_of("app")) as connection:
            connection.execute(insert)
        run(stop), mend(), run(go_on)
    assert [row.status for row in site.rows()] == ["done", "cancelled"]
    assert [mail.message.get_content() for mail in relay.mails] == ["See https://example.com/right"]


def undocumented(names, text):
    assert len(names) > 3
    return [name for name in names if not re.search(rf"`{re.escape(name)}\W", text) and f"`{name}_" not in text]


def test_every_setting_column_event_and_metric_is_documented():
    tables = {name: field.annotation for name, field in Settings.model_fields.items() if name != "routes"}
    tables |= {"dkim": DkimSettings, "smtp.oauth2": OAuth2Settings}
    keys = [f"{name}.{key}" for name, table in tables.items() for key in table.model_fields]
    source = "".join(path.read_text() for path in (ROOT / "notifyd").rglob("*.py"))
    events = re.findall(r'log\.(?:debug|info|warning|error)\)?\(\s*"(\w+)"', source)
    events += get_args(Event)
    assert undocumented(keys, page("settings.md")) == []
    assert undocumented(Audit.__table__.columns.keys(), page("tables.md")) == []
    assert undocumented(events + [each.name for each in metrics.REGISTRY.collect()], page("logs.md")) == []


def test_links_lead_somewhere():
    links = [path.parent / link for path in PAGES for link in re.findall(r"\]\(([^)#]+)", path.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
