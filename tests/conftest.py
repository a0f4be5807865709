import contextlib
import os
import shutil
import ssl

import pytest
import trustme
from hypothesis import HealthCheck, settings

from notifyd.store.database import Database
from tests.support.api import DUMMY_AWS
from tests.support.postgres import Postgres
from tests.support.relay import Relay
from tests.support.site import Site
from tests.support.waiting import Gate

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# A developer's own settings could point at a real relay.
for name in [name for name in os.environ if name.startswith(("NOTIFYD_", "AWS_"))]:
    del os.environ[name]
os.environ |= DUMMY_AWS
os.environ["PATH"] += ":/usr/sbin"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not {"postgres", "relay"} & set(item.fixturenames):
            item.add_marker("unit")


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def relay():
    with Relay() as server:
        yield server


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


@contextlib.contextmanager
def _site(postgres, template, relay, directory):
    url = postgres.new_database(template)
    with contextlib.closing(Site(url, relay.port, directory)) as site:
        yield site
    postgres.drop_database(url)
    for daemon in site.daemons:
        log = daemon.log.read_text()
        print(log[-5000:])
        assert '"traceback"' not in log


@pytest.fixture
def site(postgres, relay, tmp_path):
    with _site(postgres, "migrated", relay, tmp_path) as site:
        yield site


@pytest.fixture
def empty_site(postgres, relay, tmp_path):
    """Before `notifyd migrate`."""
    with _site(postgres, "template0", relay, tmp_path) as site:
        yield site


@pytest.fixture
def database(site):
    with contextlib.closing(Database(site.settings.database.url)) as database:
        yield database


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """A certificate authority, with its certificate in `.file` and servers' contexts from `.context(name)`."""
    ca = trustme.CA()
    ca.file = str(tmp_path_factory.mktemp("tls") / "ca.pem")
    ca.cert_pem.write_to_path(ca.file)

    def context(name="127.0.0.1"):
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ca.issue_cert(name).configure_cert(server)
        return server

    ca.context = context
    return ca


@pytest.fixture
def browser():
    """The system's Chromium, which can reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
