import math
import time

import pytest

from notifyd.model.claimed import ALL_MAIL, Scope, Want
from notifyd.store.claims import Claims
from notifyd.store.database import DatabaseDown, DatabaseError
from tests.support.waiting import until
from tests.support.work import rows_read_by

ANY = Want("default", "relay", 100)


@pytest.fixture
def claims(database):
    return Claims(database, lease=30, max_age=86400)


def ids_claimed(site, claims, want):
    ids = [each.row.id for each in claims.claim(want)]
    site.sql("UPDATE notifyd.queue SET claim = NULL WHERE claim IS NOT NULL")
    return ids


def insert_old(site, count, **columns):
    names, values = ", ".join(columns), ", ".join(columns.values())
    site.sql(
        f"INSERT INTO notifyd.queue (recipient, send_after, {names})"
        f" SELECT 'a@example.com', now() - interval '1 h', {values} FROM generate_series(1, {count}) AS n"
    )


def test_each_of_five_columns_makes_a_kind_and_a_senders_name_does_not(site, claims):
    site.insert(sender="shop@example.com"), site.insert(sender="Ana through Shop <Shop@example.com>")
    for column, value in {"return_path": "x", "category": "x", "template": "x", "priority": -1}.items():
        site.insert(sender="shop@example.com", **{column: value})
    site.insert(priority=-1)
    first, second, *others = (each.kind for each in claims.claim(ANY))
    assert (first, len({first, *others})) == (second, 6)


def test_a_claim_obeys_the_holds(site, claims):
    news, plain = site.insert(category="news"), site.insert("bo@a.example.org")
    at_the_domain = site.insert(cc="Cy <cy@A.example>, di@example.com")
    kind = Scope(claims.claim(ANY)[0].kind)
    site.sql("UPDATE notifyd.queue SET claim = NULL")
    then = float(site.value("SELECT extract(epoch FROM now())"))
    newer = site.insert(category="news")

    def claimed(**conditions):
        return ids_claimed(site, claims, ANY._replace(**conditions))

    assert claimed(outside=((kind, then),)) == [plain, at_the_domain, newer]
    assert claimed(outside=((kind, math.inf), (Scope(domain="a.example"), then))) == [plain]
    assert claimed(outside=((ALL_MAIL, then),)) == [newer]
    assert claimed(inside=(((ALL_MAIL, then),), ((kind, math.inf),))) == [news]
    assert claimed(inside=((),)) == claimed(inside=(((Scope(domain="it's %s {x}"), then),),)) == []


@pytest.mark.parametrize("held_priority", [0, 1])
def test_a_claim_reads_no_more_rows_beside_more_held_ones(site, database, held_priority):
    def rows_read_after_adding(count):
        insert_old(site, count, category="'news'", priority=str(held_priority))
        claims = Claims(database, lease=30, max_age=86400)
        want = ANY._replace(outside=((Scope(claims.claim(ANY._replace(limit=1))[0].kind), time.time()),))
        assert claims.claim(want) == []
        claims._held_rows._cursors = {
            key: each._replace(expires_at=math.inf) for key, each in claims._held_rows._cursors.items()
        }
        row_id = site.insert()
        database.close()
        return rows_read_by(database, lambda: claims.claim(want)[0].row.id == row_id)

    few = rows_read_after_adding(2000)
    assert 0 < rows_read_after_adding(20_000) <= few + 2 < 50


def test_a_row_that_turns_up_behind_the_cursor_is_found(site, claims):
    insert_old(site, 2000, category="'news'")
    want = ANY._replace(outside=((Scope(claims.claim(ANY._replace(limit=1))[0].kind), time.time()),))
    assert claims.claim(want) == []
    backdated = site.insert(send_after=site.value("SELECT now() - interval '2 h'"))
    assert [each.row.id for each in until(lambda: claims.claim(want))] == [backdated]


def test_rows_whose_loading_meets_an_outage_are_given_back(site, database, claims, monkeypatch):
    def failing_load(statement, values=None, **options):
        if "small" in (values or ()):
            raise DatabaseDown("gone")
        return execute(statement, values, **options)

    site.insert_many(3)
    execute = database.execute
    with monkeypatch.context() as patch, pytest.raises(DatabaseDown):  # noqa: PT012
        patch.setattr(database, "execute", failing_load)
        claims.claim(ANY)
    assert [each.row.abandoned_claims for each in claims.claim(ANY)] == [0, 0, 0]


def test_a_row_that_cannot_be_loaded_is_set_aside_and_the_others_go(site, database, claims, monkeypatch):
    def failing_load(statement, values=None, **options):
        if "small" in (values or ()) and 2 in values["ids"]:
            raise DatabaseError("invalid byte sequence")
        return execute(statement, values, **options)

    site.insert_many(3)
    execute = database.execute
    monkeypatch.setattr(database, "execute", failing_load)
    assert [each.row.id for each in claims.claim(ANY) + claims.claim(ANY)] == [1, 3]
    assert "invalid byte sequence" in site.json("show", 2)["waiting"]["reason"]


def test_the_check_of_numbers_takes_time_in_step_with_their_count(site):
    def seconds_for(count):
        site.sql(f"CREATE TABLE j{count} AS SELECT jsonb_agg(n % 10) AS data FROM generate_series(1, {count}) AS n")
        query = f"EXPLAIN (ANALYZE, FORMAT JSON) SELECT notifyd.json_text(data) FROM j{count}"
        return min(site.value(query)[0]["Execution Time"] for _ in range(3))

    # The work is done in C, and can't be counted. Quadratic time would make it 400 times as long.
    assert seconds_for(200_000) < 100 * seconds_for(10_000)
    assert site.value("SELECT notifyd.json_text('[1, {\"a\": 0e-200}]')") == '"long number"'


@pytest.mark.parametrize(
    ("route", "priority", "due_in"), [("bulk", "1", "0"), ("default", "n", "1 day")], ids=["other route", "later"]
)
def test_a_claim_reads_no_more_rows_in_a_longer_queue(site, database, route, priority, due_in):
    def rows_read_after_adding(first, last):
        site.sql(
            "INSERT INTO notifyd.queue (recipient, route, priority, send_after)"
            f" SELECT 'a@example.com', %s, {priority}, now() + %s::interval FROM generate_series({first}, {last}) AS n",
            route,
            due_in,
        )
        site.insert()
        return rows_read_by(database, lambda: Claims(database, lease=30, max_age=3600).claim(ANY)[0])

    short = rows_read_after_adding(1, 300)
    assert 0 < rows_read_after_adding(301, 30_000) <= short + 2
