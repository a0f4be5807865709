"""Matching a bounce or a complaint to the mail that was sent, and recording it."""

import contextlib

from notifyd.feedback.bounces import Report, read_reports
from notifyd.model.addresses import AddressError, parse_one
from notifyd.runtime.log import log
from notifyd.store import suppressions
from notifyd.store.database import Database, Found


def record_reports(database: Database, mail: bytes) -> list[tuple[Report, int | None]]:
    """Each report in the mail, with the row that it matched. Safe to repeat. Raises DatabaseError."""
    return [(report, _record(database, report)) for report in read_reports(mail)]


def _record(database: Database, report: Report) -> int | None:
    found = _match(database, report, report.address)
    if not found and report.final_address:
        found = _match(database, report, report.final_address)
    facts = {"kind": report.kind, "status": report.status, "message_id": report.message_id}
    if not found:
        log.warning("feedback_ignored", address=report.address, **facts)
        return None
    if found["is_new"]:
        log.info(
            "feedback_received", id=found["row_id"], address=found["recipient"], bad_address=report.bad_address, **facts
        )
    return int(found["row_id"])


def _match(database: Database, report: Report, address: str | None) -> Found | None:
    with contextlib.suppress(AddressError):
        address = address and parse_one(address).address
    values = report._asdict() | {"address": address, "relay_ids": list(report.relay_ids)}
    return suppressions.record_feedback(database, values)
