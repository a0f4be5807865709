import itertools

import psycopg
from pydantic import SecretStr

from notifyd.demo.postgres import ThrowawayPostgres
from notifyd.store.database import Database
from notifyd.store.migrations import migrate
from tests.support.network import free_port


class Postgres(ThrowawayPostgres):
    """A server on which each test gets a database of its own, cloned from a migrated template."""

    def __init__(self):
        super().__init__(port=free_port())
        self._numbers = itertools.count()

    def __enter__(self):
        super().__enter__()
        self.execute("CREATE DATABASE migrated")
        database = Database(SecretStr(self.url("migrated")))
        migrate(database, wake_on_insert=True)
        database.close()
        return self

    def execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self, template="migrated"):
        name = f"test{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.url(name)

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
