"""What operators ask. Rows come back as JSON, which has room for any time that PostgreSQL can hold."""

import contextlib
import json
from collections.abc import Collection
from typing import Any, Literal

from notifyd import columns
from notifyd.store.database import Database
from notifyd.store.fragments import COLLECTING, CONTENT, CONTENT_SIZE, ROUTE
from notifyd.store.routes import EVERY_ROUTE

Report = dict[str, Any]

QUEUE_STATES = ("due", "waiting", "in_flight", "paused")
MAX_ROUTES_SHOWN = 100
"""A row may name any route, so a bug in an application could make very many."""
MAX_MERGED_SHOWN = 100
HEAD_COLUMNS = [name for name in columns.CONTENT if columns.WRITTEN[name] == "text" and name not in columns.PURGED]

_LAST_DAY = "finished_at > now() - interval '1 day'"
_FAILED = "last_error IS NOT NULL AND status NOT IN ('suppressed', 'merged')"

# A paused route's rows are neither due nor late, and after the pause they are late only from its end.
_QUEUE_FIGURES = f"""
    WITH as_written AS (
        SELECT route, count(*) FILTER (WHERE claim IS NULL AND due_at <= now()) AS due,
            count(*) FILTER (WHERE claim IS NULL AND due_at > now()) AS waiting,
            count(claim) AS in_flight,
            min(GREATEST(due_at, 'epoch')) FILTER (WHERE due_at <= now()) AS oldest
        FROM notifyd.queue WHERE status = 'incomplete' AND retries_left > 0 GROUP BY route
    ),
    by_route AS (
        SELECT {ROUTE} AS name, sum(due)::bigint AS due, sum(waiting)::bigint AS waiting,
            sum(in_flight)::bigint AS in_flight, min(oldest) AS oldest
        FROM as_written GROUP BY 1
    )
    SELECT name, waiting, in_flight,
        CASE WHEN is_paused THEN 0 ELSE due END AS due, CASE WHEN is_paused THEN due ELSE 0 END AS paused,
        CASE WHEN oldest IS NOT NULL AND is_paused IS NOT TRUE
            THEN extract(epoch FROM now() - GREATEST(oldest, resumed_at))::float END AS oldest_due_age_s
    FROM by_route, LATERAL (
        SELECT bool_or(resumed_at IS NULL) AS is_paused, max(resumed_at) AS resumed_at
        FROM notifyd.pauses WHERE route IN (name, '{EVERY_ROUTE}')
    ) AS pause
    ORDER BY by_route.due + waiting + in_flight DESC, name
"""
_PAUSED_FOR = """
    SELECT route, extract(epoch FROM now() - paused_at)::float AS seconds FROM notifyd.pauses WHERE resumed_at IS NULL
"""
_OUTCOMES = f"""
    SELECT status, count(*) FROM (
        SELECT status FROM notifyd.audit WHERE {_LAST_DAY}
        UNION ALL
        SELECT status FROM notifyd.queue WHERE status <> 'incomplete' AND ({_LAST_DAY}) IS NOT FALSE
    ) AS finished GROUP BY status ORDER BY status
"""
# Without the addresses, so that one cause makes one line.
_ERRORS = rf"""
    SELECT regexp_replace(last_error, '[^\s<]+@[^\s>:]+', '…', 'g') AS error, count(*) FROM (
        (SELECT last_error FROM notifyd.audit WHERE status <> 'done' AND {_LAST_DAY} AND {_FAILED}
         ORDER BY id DESC LIMIT 10000)
        UNION ALL
        (SELECT last_error FROM notifyd.queue WHERE {_FAILED} AND ({_LAST_DAY}) IS NOT FALSE LIMIT 10000)
    ) AS failed GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 5
"""
_OUTCOMES_BY_HOUR = f"""
    WITH counted AS (
        SELECT date_bin('1 hour', finished_at, now() - interval '1 day') AS hour, status, count(*) FROM (
            SELECT finished_at, status FROM notifyd.audit WHERE {_LAST_DAY}
            UNION ALL
            SELECT LEAST(finished_at, now() - interval '1 ms'), status FROM notifyd.queue
            WHERE status <> 'incomplete' AND ({_LAST_DAY}) IS NOT FALSE
        ) AS finished WHERE finished_at < now() GROUP BY 1, 2
    )
    SELECT to_char(hour, 'HH24:MI') AS hour,
        coalesce(json_object_agg(status, count) FILTER (WHERE status IS NOT NULL), '{{}}') AS outcomes
    FROM generate_series(now() - interval '1 day', now() - interval '1 hour', '1 hour') AS hours (hour)
        LEFT JOIN counted USING (hour)
    GROUP BY hours.hour ORDER BY hours.hour
"""
_OUTAGES = """
    SELECT to_json(outages) AS outage FROM notifyd.outages
    WHERE seen_at > now() - make_interval(secs => %(seen_within)s) ORDER BY relay
"""

_UNANSWERED = """
    SELECT hand_over ->> 'relay' AS relay, count(*) AS dots,
        extract(epoch FROM now() - min(handed_over_at))::float AS oldest_s
    FROM notifyd.queue JOIN notifyd.leases USING (claim)
    WHERE hand_over IS NOT NULL AND ends_at > now() AND handed_over_at <= now() - make_interval(secs => %(for)s)
    GROUP BY 1 ORDER BY 1
"""

_TEXTS = ", ".join(f"substr({name}, 1, 100000) AS {name}" for name in HEAD_COLUMNS)
_STORY = f"""
    SELECT to_json(story) FROM (
        SELECT id, status, {_TEXTS}, {ROUTE} AS route, priority, retries_left, resend_if_uncertain, idempotency_key,
            metadata::text,
            created_at, send_after, expires_at, handed_over_at, finished_at, archived_at, purged_at,
            message_id, last_error, attempts, recipient_status, uncertain_attempts, retry_of,
            (SELECT min(id + 0) FROM notifyd.messages WHERE retry_of = %(id)s) AS retried_as,
            merged_into, ARRAY(
                SELECT id FROM notifyd.messages WHERE merged_into = %(id)s ORDER BY id + 0 LIMIT {MAX_MERGED_SHOWN}
            ) AS merged_rows,
            (SELECT count(*) FROM notifyd.messages WHERE merged_into = %(id)s) AS merged_count,
            {CONTENT_SIZE} AS size,
            (SELECT json_build_object(
                'until', due_at, 'due', due_at <= now(), 'scheduled', send_after > now(),
                'overdue', expires_at <= now(), 'claimed', claim IS NOT NULL, 'handed_over', hand_over IS NOT NULL,
                'collecting', {COLLECTING},
                'lease_ends_at', (SELECT ends_at FROM notifyd.leases WHERE claim = queue.claim AND ends_at > now())
            ) FROM notifyd.queue WHERE id = %(id)s AND status = 'incomplete') AS waiting
        FROM notifyd.messages WHERE id = %(id)s
    ) AS story
"""
_BODY_COLUMNS = ", ".join(
    f"{name}::text" if columns.WRITTEN[name] == "jsonb" else name for name in CONTENT if name not in HEAD_COLUMNS
)
_BODIES = f"SELECT {_BODY_COLUMNS} FROM notifyd.messages WHERE id = %(id)s"
_CONTENT = f"""
    SELECT id, merged_into, purged_at IS NOT NULL AS is_purged, retry_of IS NOT NULL AS is_retry, {ROUTE} AS route,
        attempts -> -1 ->> 'relay' AS relay, message_id, date_header,
        extract(epoch FROM GREATEST(LEAST(coalesce(handed_over_at, created_at), now()), 'epoch'))::float AS sent,
        {", ".join(f"{sql} AS {name}" for name, sql in CONTENT.items())}
    FROM notifyd.messages WHERE id = %(id)s
"""


def queue_figures(database: Database) -> dict[str, Report]:
    """For each route that has rows, the fullest first."""
    return {row.pop("name"): row for row in database.execute(_QUEUE_FIGURES)}


def in_all(figures: Collection[Report]) -> Report:
    ages = [each["oldest_due_age_s"] for each in figures if each["oldest_due_age_s"] is not None]
    counts = {state: sum(each[state] for each in figures) for state in QUEUE_STATES}
    return counts | {"oldest_due_age_s": max(ages, default=None)}


def paused_for(database: Database) -> dict[str, float]:
    return {row["route"]: row["seconds"] for row in database.execute(_PAUSED_FOR)}


def last_day(database: Database) -> Report:
    return {
        "outcomes": {row["status"]: row["count"] for row in database.execute(_OUTCOMES, slow=True)},
        "errors": commonest_errors(database),
    }


def commonest_errors(database: Database) -> list[Report]:
    return database.execute(_ERRORS, slow=True)


def outcomes_by_hour(database: Database) -> list[Report]:
    return database.execute(_OUTCOMES_BY_HOUR, slow=True)


def id_range(database: Database, table: Literal["messages", "suppressions"]) -> range:
    [found] = database.execute(f"SELECT min(id), max(id) FROM notifyd.{table}")
    return range(0) if found["min"] is None else range(found["min"], found["max"] + 1)


def content(database: Database, row_id: int) -> Report | None:
    """All that it takes to build a row's mail again."""
    return next(iter(database.execute(_CONTENT, {"id": row_id}, slow=True)), None)


def outages(database: Database, *, seen_within: float) -> list[Report]:
    return [row["outage"] for row in database.execute(_OUTAGES, {"seen_within": seen_within})]


def unanswered_dots(database: Database, *, for_at_least: float) -> list[Report]:
    return [dict(row) for row in database.execute(_UNANSWERED, {"for": for_at_least})]


def story(database: Database, row_id: int) -> Report | None:
    found = database.value(_STORY, {"id": row_id})
    return with_json_parsed(found, "metadata") if found else None


def bodies(database: Database, row_id: int) -> Report:
    found = database.execute(_BODIES, {"id": row_id}, slow=True)
    return with_json_parsed(dict(found[0]), "headers", "attachments", "data") if found else {}


def with_json_parsed(report: Report, *columns: str) -> Report:
    """PostgreSQL takes JSON that Python won't, such as 1e9000. That stays text."""
    for name in columns:
        with contextlib.suppress(ValueError, RecursionError):
            report[name] = report[name] and json.loads(report[name])
    return report
