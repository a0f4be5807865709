"""What operators ask. Rows come back as JSON, which has room for any time that PostgreSQL can hold."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from notifyd.store.database import Database
from notifyd.store.fragments import ADDRESSEES, CONTENT_SIZE

Report = dict[str, Any]

_LAST_DAY = "finished_at > now() - interval '1 day'"
_RECENT_ROWS = 5000

_QUEUE_FIGURES = """
    SELECT count(*) FILTER (WHERE claim IS NULL AND due_at <= now()) AS due,
        count(*) FILTER (WHERE claim IS NULL AND due_at > now()) AS waiting,
        count(claim) AS in_flight,
        extract(epoch FROM now() - min(GREATEST(due_at, 'epoch')) FILTER (WHERE due_at <= now()))::float
            AS oldest_due_age_s
    FROM notifyd.queue WHERE status = 'incomplete' AND retries_left > 0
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
        (SELECT last_error FROM notifyd.audit WHERE status <> 'done' AND {_LAST_DAY} AND last_error IS NOT NULL
         ORDER BY id DESC LIMIT 10000)
        UNION ALL
        (SELECT last_error FROM notifyd.queue WHERE last_error IS NOT NULL AND ({_LAST_DAY}) IS NOT FALSE LIMIT 10000)
    ) AS failed GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 5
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

_BRIEF = """
    id, status, substr(recipient, 1, 1000) AS recipient, substr(subject, 1, 1000) AS subject, created_at,
    finished_at, archived_at, retries_left, uncertain_attempts, last_error, message_id, retry_of
"""
_TEXTS = ", ".join(
    f"substr({name}, 1, 100000) AS {name}" for name in ("recipient", "cc", "bcc", "reply_to", "sender", "subject")
)
_STORY = f"""
    SELECT to_json(story) FROM (
        SELECT id, status, {_TEXTS}, priority, retries_left, resend_if_uncertain, idempotency_key,
            metadata::text,
            created_at, send_after, expires_at, handed_over_at, finished_at, archived_at, purged_at,
            message_id, last_error, attempts, recipient_status, uncertain_attempts, retry_of,
            (SELECT min(id + 0) FROM notifyd.messages WHERE retry_of = %(id)s) AS retried_as,
            {CONTENT_SIZE} AS size,
            (SELECT json_build_object(
                'until', due_at, 'due', due_at <= now(), 'scheduled', send_after > now(),
                'overdue', expires_at <= now(), 'claimed', claim IS NOT NULL, 'handed_over', hand_over IS NOT NULL,
                'lease_ends_at', (SELECT ends_at FROM notifyd.leases WHERE claim = queue.claim AND ends_at > now())
            ) FROM notifyd.queue WHERE id = %(id)s AND status = 'incomplete') AS waiting
        FROM notifyd.messages WHERE id = %(id)s
    ) AS story
"""
_BODIES = "SELECT body_text, body_html, headers::text, attachments::text, raw FROM notifyd.messages WHERE id = %(id)s"


@dataclass(frozen=True, kw_only=True)
class Filter:
    statuses: list[str]
    recipient: str | None = None
    """A whole address, or else any part of the address columns."""
    since: float | None = None
    """Seconds ago. A row counts by when it finished, or while it hasn't, by when it was created."""

    def where(self) -> tuple[str, dict[str, Any]]:
        conditions = ["true"]
        if self.statuses:
            conditions.append("status = ANY(%(statuses)s::text[])")
        if self.since is not None:
            cutoff = "now() - make_interval(secs => %(since)s)"
            conditions.append(f"(finished_at >= {cutoff} OR finished_at IS NULL AND created_at >= {cutoff})")
        if self.is_by_address():
            conditions.append(f"{ADDRESSEES} @> ARRAY[lower(%(recipient)s)]")
        elif self.recipient:
            conditions.append("strpos(lower(concat_ws(',', recipient, cc, bcc)), lower(%(recipient)s)) > 0")
        return " AND ".join(conditions), vars(self)

    def is_by_address(self) -> bool:
        local_part, _, domain = (self.recipient or "").partition("@")
        return bool(local_part) and "." in domain.strip(".") and " " not in local_part


def queue_figures(database: Database) -> Report:
    return dict(database.execute(_QUEUE_FIGURES)[0])


def last_day(database: Database) -> Report:
    return {
        "outcomes": {row["status"]: row["count"] for row in database.execute(_OUTCOMES, slow=True)},
        "errors": [dict(row) for row in database.execute(_ERRORS, slow=True)],
    }


def outages(database: Database, *, seen_within: float) -> list[Report]:
    return [row["outage"] for row in database.execute(_OUTAGES, {"seen_within": seen_within})]


def unanswered_dots(database: Database, *, for_at_least: float) -> list[Report]:
    return [dict(row) for row in database.execute(_UNANSWERED, {"for": for_at_least})]


def newest(database: Database, wanted: Filter, limit: int) -> list[Report]:
    where, values = wanted.where()

    def among(source: str) -> list[Report]:
        statement = f"""
            SELECT to_json(brief) AS brief FROM (
                SELECT {_BRIEF} FROM notifyd.messages
                WHERE id = ANY(ARRAY(SELECT id FROM {source} ORDER BY id DESC LIMIT %(limit)s)) ORDER BY id DESC
            ) AS brief
        """
        return [row["brief"] for row in database.execute(statement, values | {"limit": limit}, slow=True)]

    if not wanted.is_by_address():
        return among(f"notifyd.messages WHERE {where}")
    # The planner can't tell a frequent address from a rare one. A frequent one fills the list from the
    # newest rows; for a rare one, OFFSET 0 keeps it to the index.
    recent = among(f"(SELECT * FROM notifyd.messages ORDER BY id DESC LIMIT {_RECENT_ROWS}) AS recent WHERE {where}")
    return (
        recent if len(recent) == limit else among(f"(SELECT id FROM notifyd.messages WHERE {where} OFFSET 0) AS every")
    )


def matching(database: Database, wanted: Filter) -> list[int]:
    """Leaves out rows that are scheduled for later, which a retry by filter must not send early."""
    where, values = wanted.where()
    where += " AND (status <> 'incomplete' OR send_after <= now())"
    return sorted(
        row["id"] for row in database.execute(f"SELECT id FROM notifyd.messages WHERE {where}", values, slow=True)
    )


def story(database: Database, row_id: int) -> Report | None:
    found = database.value(_STORY, {"id": row_id})
    return _parsed(found, "metadata") if found else None


def bodies(database: Database, row_id: int) -> Report:
    found = database.execute(_BODIES, {"id": row_id}, slow=True)
    return _parsed(dict(found[0]), "headers", "attachments") if found else {}


def _parsed(report: Report, *columns: str) -> Report:
    """PostgreSQL takes JSON that Python won't, such as 1e9000. That stays text."""
    for name in columns:
        with contextlib.suppress(ValueError, RecursionError):
            report[name] = report[name] and json.loads(report[name])
    return report
