"""Counting what PostgreSQL reads, for tests of growth."""

import contextlib


def rows_read_by(database, work):
    with database.connection(30) as connection, connection.transaction():
        database.connection = lambda _: contextlib.nullcontext(connection)
        work()
        del database.connection
        [(read,)] = connection.execute(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_all_tables WHERE relname = 'queue'"
        )
    database.close()
    return read
