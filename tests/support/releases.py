"""An earlier release, whose own code is taken from git and run here."""

import io
import re
import subprocess
import sys
import tarfile
from urllib.parse import urlsplit

import pytest

from tests.support.site import ROOT, environment

WITH_DJANGO = """
import django
from django.conf import settings
from django.core.mail import send_mail

database = {{"ENGINE": "django.db.backends.postgresql", **{database!r}}}
settings.configure(DATABASES={{"default": database}}, EMAIL_BACKEND="notifyd.django.EmailBackend")
django.setup()
send_mail("Hi", "Hi", "shop@example.com", ["django@example.com"])
"""
WITH_ENQUEUE = """
import notifyd, psycopg
with psycopg.connect({url!r}) as connection:
    notifyd.enqueue(connection, recipient="python@example.com", idempotency_key="k")
"""


class Release:
    def __init__(self, commit, directory):
        try:
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            pytest.skip(f"needs git, and the history with commit {commit}; a shallow clone or an archive has none")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory, filter="data")
        self.directory = directory
        self.launcher = [sys.executable, "-P", "-m", "notifyd"]
        self.variables = {"PYTHONPATH": str(directory)}

    def python(self, *arguments):
        subprocess.run([sys.executable, "-P", *arguments], env=environment(**self.variables), check=True)

    def start(self, site):
        return site.start(launcher=self.launcher, **self.variables)

    def grant(self, site):
        """Makes the roles, with the GRANTs that its manual gives. Returns the URLs of the producer and the daemon."""
        urls = [site.new_role(role) for role in ("app", "notifyd", "notifyd-web")]
        for page in (self.directory / "docs").glob("*.md"):
            for grants in re.findall(r"(?ms)^```sql\n(GRANT.*?)^```", page.read_text()):
                site.sql(grants)
        return urls[:2]

    def queue_by_its_clients(self, producer):
        url = urlsplit(producer)
        database = {"NAME": url.path[1:], "USER": "app", "PASSWORD": "secret", "HOST": url.hostname, "PORT": url.port}
        self.python("-c", WITH_ENQUEUE.format(url=producer))
        self.python("-c", WITH_DJANGO.format(database=database))


def contents(site, *others):
    tables = ("queue", "audit", "leases", "outages", "messages", *others)
    return {table: [row._asdict() for row in site.sql(f"SELECT * FROM notifyd.{table} ORDER BY 1")] for table in tables}


def assert_all_is_kept(before, after):
    for table, rows in before.items():
        assert [{name: new[name] for name in old} for old, new in zip(rows, after[table], strict=True)] == rows
