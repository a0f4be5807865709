"""Matching what came back to the mail that was sent, and recording it."""

import contextlib

from notifyd.addresses import AddressError, parse_one
from notifyd.feedback.reading import Report, read_reports
from notifyd.log import log
from notifyd.store import suppressions
from notifyd.store.database import Database


def take_in(database: Database, mail: bytes) -> list[tuple[Report, int | None]]:
    """Each report in the mail, with the row that it matched. Safe to repeat. Raises DatabaseError."""
    return [(report, _record(database, report)) for report in read_reports(mail)]


def _record(database: Database, report: Report) -> int | None:
    address = report.address
    with contextlib.suppress(AddressError):
        address = address and parse_one(address).address
    found = suppressions.record_feedback(
        database, report._asdict() | {"address": address, "relay_ids": list(report.relay_ids)}
    )
    facts = {"kind": report.kind, "status": report.status, "message_id": report.message_id}
    if not found:
        log.warning("feedback_ignored", address=address, **facts)
        return None
    if found["is_new"]:
        log.info(
            "feedback_received", id=found["row_id"], address=found["recipient"], bad_address=report.bad_address, **facts
        )
    return int(found["row_id"])
