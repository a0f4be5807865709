"""What each event does to a row. It is pure, so the writer can ask again when the row has changed meanwhile.

A function returns None when there is nothing to write, which is what makes a record safe to repeat.
"""

import random
from datetime import datetime

from notifyd.config.settings import RetrySettings
from notifyd.mail.compose import Stamp
from notifyd.model.rows import (
    MAX_ATTEMPTS,
    Attempt,
    Change,
    HandOver,
    RecipientStatus,
    Row,
    Standing,
    Status,
    concluded,
)
from notifyd.policy.outcomes import Abandon, Defer, Fate, Outcome, Refuse, Ruling, TransactionResult, Withdraw

# A row whose claims keep being abandoned may be what kills the process. At this count it is set apart from
# the rows that were claimed with it, and beyond it it spends tries.
ABANDONED_CLAIMS_FORGIVEN = 3

_WAIT_AFTER_WITHDRAWAL = 1
_STATUS_AFTER: dict[Fate, RecipientStatus] = {
    Fate.SENT: "sent",
    Fate.UNCERTAIN: "uncertain",
    Fate.DEFERRED: "deferred",
    Fate.REJECTED: "rejected",
}

AT_ONCE = 0.001
"""As a wait: the row is due now, behind those that are due already."""

SETTLED = "a receipt showed that the relay had the mail"
UNRECORDED = "the daemon stopped, or lost the database, between the hand-over and the relay's reply"


def next_recipients(row: Row, everyone: list[str]) -> list[str]:
    """The recipients that the current try has not reached yet. For a new try, all who still lack the mail."""
    if not row.recipient_status:
        return everyone
    row = row._replace(recipient_status=_standings(row, everyone))
    owed = row.owed()
    pending = [each for each in owed if row.recipient_status[each]["status"] == "pending"]
    answered = [each for each in owed if row.recipient_status[each]["status"] != "pending"]
    # A recipient at whom the relay failed goes last, as it may end the connection again. That can keep the try open
    # for days, so the deferred recipients then go with it.
    return [each for each in pending if not row.recipient_status[each].get("relay_failed")] or pending + answered


def without_suppressed(row: Row, everyone: list[str], suppressed: dict[str, str]) -> Row:
    """The suppressed recipients are owed nothing more. What has happened to them already stays on record."""
    if not suppressed:
        return row
    standings = _standings(row, everyone)
    for address in suppressed.keys() & row._replace(recipient_status=standings).owed():
        standings[address] = standings[address] | {"status": "suppressed", "reply": suppressed[address]}
    return row._replace(recipient_status=standings)


def handed_over(row: Row, stamp: Stamp, everyone: list[str], hand_over: HandOver) -> Change:
    marked = row._replace(
        message_id=stamp.message_id,
        date_header=stamp.date,
        rendering=stamp.rendering,
        tag=stamp.tag,
        recipient_status=_standings(row, everyone),
        hand_over=hand_over,
    )
    return Change(marked, hands_over=True)


def ended(row: Row, claim: str, outcome: Outcome, at: datetime, retry: RetrySettings) -> Change | None:
    match outcome:
        case TransactionResult():
            return tried(row, outcome, retry)
        case Refuse(status, reason, suppressed):
            return refused(
                without_suppressed(row, [*row.recipient_status, *suppressed], suppressed), claim, status, reason
            )
        case Defer(reason, spends_try=True):
            return failed(row, claim, reason, retry)
        case Defer(reason):
            return released(row, claim, error=reason)
        case Withdraw(refusal):
            return released(row, claim, error=refusal, wait=retry.base_delay if refusal else _WAIT_AFTER_WITHDRAWAL)
        case Abandon():
            return abandoned(row, claim, at, retry)


def tried(row: Row, this: TransactionResult, retry: RetrySettings) -> Change | None:
    seen, outcomes = this.transaction, this.outcomes()
    attempt = _attempt(this, outcomes)
    if row.claim != this.claim:
        return _accepted_late(row, attempt, outcomes["sent"]) if attempt and "sent" in outcomes else None

    standings = _standings(without_suppressed(row, seen.everyone, seen.suppressed), seen.everyone)
    if not _any_pending(standings):  # a new try, which may take several transactions to reach all who are owed
        for address in row._replace(recipient_status=standings).owed():
            standings[address] = standings[address] | {"status": "pending"}
    doubt = _next_doubt(row) if "uncertain" in outcomes else 0
    for address, ruling in this.rulings.items():
        standings[address] = _standing(standings[address], ruling, doubt)
    uncertain = "uncertain" in outcomes
    # The try goes on, at no further cost, while some recipients have had no answer.
    try_is_over = uncertain or not _any_pending(standings)
    row = row._replace(
        message_id=seen.stamp.message_id,
        date_header=seen.stamp.date,
        rendering=None if row.message_id else seen.stamp.rendering,  # else the hand-over has stored it
        recipient_status=standings,
        attempts=_with(row.attempts, attempt),
        uncertain_attempts=row.uncertain_attempts + uncertain,
        abandoned_claims=0,
        last_error=_error(this, standings) or row.last_error,
    )
    if uncertain and (waiting := _awaiting_receipt(row)):
        return waiting
    return _spend_try(row, retry) if try_is_over else _end_claim(row, wait=this.wait)


def released(row: Row, claim: str, *, error: str | None = None, wait: float = 0) -> Change | None:
    """Certainly not sent, and not the row's fault."""
    if row.claim != claim:
        return None
    if row.awaits_receipt:  # it was claimed, so it is due, and no receipt has come
        row = _without_one_try(row)
    return _end_claim(row._replace(last_error=error or row.last_error), wait)


def refused(row: Row, claim: str, status: Status, reason: str) -> Change | None:
    """Ended without a try."""
    if row.claim != claim or row.status is not Status.INCOMPLETE:
        return released(row, claim)
    return _end_claim(row._replace(status=status, last_error=reason))


def failed(row: Row, claim: str, reason: str | None, retry: RetrySettings) -> Change | None:
    """Something unforeseen went wrong with this row before any dot was sent."""
    return _spend_try(row._replace(last_error=reason), retry) if row.claim == claim else None


def abandoned(row: Row, claim: str, at: datetime, retry: RetrySettings) -> Change | None:
    """The claim's owner will not be recording anything, as far as anyone can tell."""
    if row.claim != claim:
        return None
    row = row._replace(abandoned_claims=row.abandoned_claims + 1)
    if row.hand_over:
        standings = _ruled(row, row.hand_over["recipients"], Ruling(Fate.UNCERTAIN, UNRECORDED))
        attempt = Attempt(
            at=at.isoformat(),
            claim=claim,
            relay=row.hand_over["relay"],
            outcome="uncertain",
            reply=UNRECORDED,
        )
        row = row._replace(
            recipient_status=standings,
            attempts=_with(row.attempts, attempt),
            uncertain_attempts=row.uncertain_attempts + 1,
            last_error=None if row.status is Status.DONE else UNRECORDED,
        )
        if waiting := _awaiting_receipt(row):
            return waiting
        change = _spend_try(row, retry)
        return change if row.abandoned_claims >= ABANDONED_CLAIMS_FORGIVEN else change._replace(wait=0)
    if row.abandoned_claims > ABANDONED_CLAIMS_FORGIVEN and row.status is Status.INCOMPLETE:
        reason = f"the daemon died {row.abandoned_claims} times while holding this row, which may be the cause"
        return _spend_try(row._replace(last_error=reason), retry)
    return _end_claim(row, backoff(retry, 0) if row.abandoned_claims == ABANDONED_CLAIMS_FORGIVEN else 0)


def settled(row: Row, address: str | None, at: datetime) -> Change | None:
    """A receipt shows that the relay had the mail for this address, or with none, for some recipient.

    It doesn't say from which try. So it counts for those recipients who were in every try that it may be from.
    """
    standings = row.recipient_status
    # Earlier releases didn't number their doubts.
    unnumbered = {who: [0 if row.uncertain_attempts == 1 else -1 - n] for n, who in enumerate(standings)}
    doubts = {who: set(each.get("doubts", unnumbered[who])) for who, each in standings.items()}
    in_doubt = [who for who, each in standings.items() if each.get("may_have_it")]
    sent = [who for who, each in standings.items() if each["status"] == "sent"]
    tries = set[int]().union(*(doubts[who] for who in in_doubt if who == address or not (address or sent)))
    if not tries or not (proven := [who for who in in_doubt if tries <= doubts[who]]):
        return None
    if not any(tries & doubts[who] for who in sent):  # else somebody may have two copies, which must stay marked
        row = row._replace(uncertain_attempts=max(0, row.uncertain_attempts - 1))
    relay = next((each["relay"] for each in reversed(row.attempts) if each["outcome"] == "uncertain"), None)
    attempt = Attempt(at=at.isoformat(), claim="", relay=relay, outcome="settled", reply=SETTLED)
    return _known_to_be_sent(row._replace(last_error=None) if proven == in_doubt else row, proven, attempt)


def backoff(retry: RetrySettings, earlier_tries: int) -> float:
    """The jitter keeps rows that failed together from coming back together."""
    return min(retry.base_delay * 2.0 ** min(earlier_tries, 64), retry.max_delay) * random.uniform(0.8, 1)


def _spend_try(row: Row, retry: RetrySettings) -> Change:
    return _end_claim(_without_one_try(row), backoff(retry, row.tries_spent))


def _without_one_try(row: Row) -> Row:
    return row._replace(
        retries_left=max(0, row.retries_left - 1), tries_spent=row.tries_spent + 1, awaits_receipt=False
    )


def _awaiting_receipt(row: Row) -> Change | None:
    """For a row whose hand-over has ended in doubt. None if it is not to wait."""
    wait = row.hand_over and row.hand_over.get("receipt_wait")
    if not wait or row.status is not Status.INCOMPLETE or row.overdue or not row.retries_left:
        return None
    return Change(row._replace(claim=None, hand_over=None, awaits_receipt=True), wait)


def _end_claim(row: Row, wait: float = 0) -> Change:
    row = concluded(row._replace(claim=None, hand_over=None))
    return Change(row, wait if row.status is Status.INCOMPLETE else 0)


def _accepted_late(row: Row, attempt: Attempt, sent: list[str]) -> Change | None:
    """The claim was taken over, and its try spent. The 250 still wins; whatever else has happened stays."""
    if attempt in row.attempts:
        return None
    return _known_to_be_sent(row, sent, attempt)


def _known_to_be_sent(row: Row, addresses: list[str], attempt: Attempt) -> Change:
    standings = _ruled(row, addresses, Ruling(Fate.SENT, attempt["reply"]))
    row = row._replace(recipient_status=standings, attempts=_with(row.attempts, attempt))
    if not row.awaits_receipt or any(each["status"] == "uncertain" for each in standings.values()):
        return Change(concluded(row))
    row = row._replace(awaits_receipt=False) if _any_pending(standings) else _without_one_try(row)
    return Change(concluded(row), AT_ONCE)


def _ruled(row: Row, addresses: list[str], ruling: Ruling) -> dict[str, Standing]:
    known, doubt = row.recipient_status, _next_doubt(row)
    return known | {each: _standing(known.get(each, {"status": "pending"}), ruling, doubt) for each in addresses}


def _next_doubt(row: Row) -> int:
    return 1 + max((max(each.get("doubts", [0])) for each in row.recipient_status.values()), default=0)


def _standings(row: Row, everyone: list[str]) -> dict[str, Standing]:
    """The application may have edited the recipients, but whoever got the mail, or may have, stays on record."""
    known = row.recipient_status
    standings = {address: known.get(address) or {"status": "pending"} for address in everyone}
    for address in known.keys() - standings.keys():
        if known[address]["status"] == "sent":
            standings[address] = known[address]
        elif known[address].get("may_have_it"):
            standings[address] = known[address] | {"status": "rejected", "reply": "no longer a recipient"}
    return standings


def _any_pending(standings: dict[str, Standing]) -> bool:
    return any(each["status"] == "pending" for each in standings.values())


def _standing(before: Standing, ruling: Ruling, doubt: int) -> Standing:
    if before["status"] == "sent":
        return before
    standing: Standing = {"status": _STATUS_AFTER.get(ruling.fate, "pending"), "reply": ruling.reason}
    if ruling.fate is Fate.EXCUSED:
        standing = {**before, **standing, "relay_failed": True}
    if ruling.fault and ruling.fate is not Fate.REJECTED:
        standing = {**standing, **ruling.fault}
    if ruling.fate is Fate.UNCERTAIN or (before.get("may_have_it") and ruling.fate is not Fate.SENT):
        standing["may_have_it"] = True
    if doubts := before.get("doubts", []) + [doubt] * (ruling.fate is Fate.UNCERTAIN):
        standing["doubts"] = doubts
    return standing


def _attempt(this: TransactionResult, outcomes: dict[str, list[str]]) -> Attempt | None:
    for outcome, addresses in outcomes.items():
        reply = this.rulings[addresses[0]].reason
        at = this.transaction.at.isoformat()
        attempt = Attempt(at=at, claim=this.claim, relay=this.relay, outcome=outcome, reply=reply)
        if this.transaction.redirected_to:
            attempt["redirected_to"] = this.transaction.redirected_to
        return attempt
    return None


def _with(attempts: list[Attempt], attempt: Attempt | None) -> list[Attempt]:
    return [*attempts, attempt][-MAX_ATTEMPTS:] if attempt else attempts


def _error(this: TransactionResult, standings: dict[str, Standing]) -> str | None:
    """What went wrong in this transaction, or else why somebody was refused earlier."""
    for address, (fate, reason, *_) in this.rulings.items():
        if fate is Fate.EXCUSED:
            return f"relay {this.relay}: {reason}"
        if fate not in (Fate.SENT, Fate.LATER):
            return (
                f"{address}: {reason}"
                if len(this.transaction.everyone) > 1 and f"'{address}'" not in reason
                else reason
            )
    refusals = (
        f"{address}: {each.get('reply')}"
        for address, each in standings.items()
        if each["status"] in ("rejected", "suppressed")
    )
    return next(refusals, None)
