"""A row's state, and the one rule that gives it its final status."""

from enum import StrEnum
from typing import Literal, NamedTuple, NotRequired, TypedDict

MAX_ATTEMPTS = 50
SLOW_DOT = 5
"""After this many seconds, a hand-over counts as unanswered."""


class Status(StrEnum):
    INCOMPLETE = "incomplete"
    DONE = "done"
    PARTIAL = "partial"
    REJECTED = "rejected"
    EXPIRED = "expired"
    UNCERTAIN = "uncertain"
    CANCELLED = "cancelled"
    DUPLICATE = "duplicate"
    MERGED = "merged"
    SUPPRESSED = "suppressed"


RecipientStatus = Literal["pending", "deferred", "uncertain", "sent", "rejected", "skipped", "suppressed"]


class Fault(TypedDict, total=False):
    """A recipient's latest run of like failures."""

    fault: str
    """The relay, and what its replies seemed to mean."""
    since: str
    last: str
    duration: float
    """Seconds from `since` to `last`. A long gap between two tries counts only in part."""
    repeats: int


class Standing(Fault):
    """Where one address stands: a value of `recipient_status`."""

    status: RecipientStatus
    reply: NotRequired[str]
    may_have_it: NotRequired[bool]
    doubts: NotRequired[list[int]]
    """Which of the row's tries left this recipient in doubt."""
    relay_failed: NotRequired[bool]


class Attempt(TypedDict):
    """An entry of `attempts`."""

    at: str
    claim: str
    relay: str | None
    outcome: str
    reply: str
    redirected_to: NotRequired[str]


class HandOver(TypedDict):
    """What another daemon must know to account for a hand-over that nobody recorded."""

    relay: str
    recipients: list[str]
    receipt_wait: NotRequired[float]


class Row(NamedTuple):
    id: int
    version: str
    """Differs after any UPDATE, by anyone."""
    status: Status
    retries_left: int
    resend_if_uncertain: bool
    uncertain_attempts: int
    attempts: list[Attempt]
    recipient_status: dict[str, Standing]
    last_error: str | None
    message_id: str | None
    date_header: str | None = None
    tag: str | None = None
    tries_spent: int = 0
    abandoned_claims: int = 0
    claim: str | None = None
    hand_over: HandOver | None = None
    awaits_receipt: bool = False
    """Its last try is in doubt, and is not spent until the wait is over."""
    overdue: str | None = None
    """Why it is too late to send, if it is."""
    archived: bool = False
    rendering: dict[str, str] | None = None
    """The subject and bodies from a template, to be stored with this state. Never read back."""

    def owed(self) -> list[str]:
        """The addresses that may still be tried."""
        return [
            address
            for address, standing in self.recipient_status.items()
            if standing["status"] in ("pending", "deferred", "uncertain")
            and (self.resend_if_uncertain or not standing.get("may_have_it"))
        ]


class Change(NamedTuple):
    """A row's next state, which is written only if the stored row is still at `row.version`."""

    row: Row
    wait: float = 0
    """Seconds until the next try; with none, the row keeps its place in the queue."""
    hands_over: bool = False


def concluded(row: Row) -> Row:
    """The row with its final status, if it has come to an end. It never says unsent if it may have been sent."""
    standings = [each for each in row.recipient_status.values() if each["status"] != "skipped"]
    statuses = {each["status"] for each in standings}
    unfinished = row.status is Status.INCOMPLETE and bool(row.owed() or not standings)
    if row.status is Status.DONE or (unfinished and row.retries_left and not row.overdue):
        return row
    if statuses == {"sent"}:
        return row._replace(status=Status.DONE, last_error=None)
    if any(each.get("may_have_it") for each in standings) or (row.uncertain_attempts and "sent" not in statuses):
        status = Status.UNCERTAIN
    elif "sent" in statuses:
        status = Status.PARTIAL
    elif row.status is not Status.INCOMPLETE:
        status = row.status
    else:
        status = Status.EXPIRED if unfinished else Status.REJECTED
    if not unfinished:
        return row._replace(status=status)
    reason = row.overdue or "no tries left"
    return row._replace(status=status, last_error=f"{reason}: {row.last_error}" if row.last_error else reason)
