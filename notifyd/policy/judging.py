"""What one transaction means for its row and for its relay. This is where `blame.py` and `holds.py` meet."""

from notifyd.model.addresses import domain_of
from notifyd.model.claimed import Claimed
from notifyd.policy.blame import control_passed
from notifyd.policy.holds import Failure
from notifyd.policy.outcomes import Fate, Ruling, Transaction, TransactionResult
from notifyd.policy.relay import Relay
from notifyd.policy.replies import Meaning

_TO_THE_BACK = 0.001
"""Any wait puts a row behind those that are due already."""


def judge(relay: Relay, claimed: Claimed, this: Transaction, *, began: float, now: float) -> TransactionResult:
    holds, sent, failure = relay.holds, this.sent(), _failure(claimed, this)
    timed_out = failure is not None and failure.verdict.meaning is Meaning.TIMEOUT
    passed = failure is not None and control_passed(failure.verdict, this)

    hold = failure and holds.holding(claimed, domain_of(failure.address) if timed_out else None, now)
    if probed := holds.probed_by(claimed):
        # A control proves only that the relay takes envelopes again.
        if sent or (passed and not probed.fails_after_rcpt and not (timed_out and probed.scope.domain)):
            holds.release(probed)
            relay.blame.recovered_at, hold = this.at.timestamp(), None
        elif failure:
            holds.probe_failed(probed, failure, now)

    rulings = relay.blame.rule(claimed.row, this, is_held=bool(hold), is_down=bool(relay.down_because))

    if sent:
        relay.worked_at = max(relay.worked_at, began)
        relay.blame.accepted_at = max(relay.blame.accepted_at, began + claimed.clock_offset)
        relay.controls.add(sent, claimed.row.id)
        holds.accepted(claimed, sent, began=began)
    elif failure and not hold:
        fate = rulings[failure.address].fate
        is_proven = fate is Fate.REJECTED and failure.verdict.meaning is not Meaning.BAD_ADDRESS
        if not is_proven:
            holds.failed(failure, spent_a_try=fate is not Fate.EXCUSED, control_passed=passed, now=now)
    if this.inquiry and not this.inquiry.passed:
        relay.controls.put_last(this.inquiry.refused_controls)

    wait = _TO_THE_BACK if hold else _step_aside(relay, rulings)
    return TransactionResult(claim=claimed.claim, relay=relay.name, transaction=this, rulings=rulings, wait=wait)


def _failure(claimed: Claimed, this: Transaction) -> Failure | None:
    """If nobody got the mail, the failure that says most about the relay."""
    failed = [(address, verdict) for address, verdict in this.verdicts.items() if verdict.is_failure]
    if not failed or this.sent():
        return None
    address, verdict = min(failed, key=lambda each: (control_passed(each[1], this), each[1].meaning != Meaning.TIMEOUT))
    refusals = 1 + (len(this.inquiry.refused_controls) if this.inquiry else 0)
    return Failure(
        claimed=claimed, kind=this.kind, address=address, verdict=verdict, refusals=refusals, at=this.at.timestamp()
    )


def _step_aside(relay: Relay, rulings: dict[str, Ruling]) -> float:
    """How long a row that spends no try waits. With a fallback it doesn't, so that a hold soon takes it there."""
    repeats = [each.fault["repeats"] if each.fault else 0 for each in rulings.values() if each.fate is Fate.EXCUSED]
    return min(2.0 ** min(max(repeats), 32), relay.longest_pause) if repeats and not relay.has_fallback else 0
