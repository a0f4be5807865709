"""What one transaction means for its row and for its relay. This is where `blame.py` and `holds.py` meet."""

from notifyd.model.claimed import Claimed
from notifyd.policy.outcomes import Fate, Transaction, TransactionResult
from notifyd.policy.relay import WORTH_WAITING, Relay
from notifyd.policy.replies import Meaning
from notifyd.policy.transitions import AT_ONCE


def judge(relay: Relay, claimed: Claimed, this: Transaction, *, began: float, now: float) -> TransactionResult:
    sent, failure = this.sent(), this.failure()
    hold = relay.holds.holding(claimed, failure, now)
    if hold and hold.scope == claimed.probe_for:
        # A control proves only that the relay takes envelopes again.
        takes_envelopes = failure and failure.control_passed and failure.verdict.meaning is not Meaning.TIMEOUT
        if sent or (takes_envelopes and not hold.fails_after_rcpt):
            relay.holds.release(hold)
            relay.blame.recovered_at, hold = this.at.timestamp(), None
        elif failure:
            relay.holds.probe_failed(hold, claimed, failure, now)

    rulings = relay.blame.rule(claimed.row, this, is_held=bool(hold), is_down=bool(relay.down_because))

    if sent:
        relay.accepted(claimed, sent, began=began)
    elif failure and not hold:
        ruling = rulings[failure.address]
        if ruling.fate is not Fate.REJECTED or ruling.is_bad_address:  # which may have had no control
            relay.holds.failed(claimed, failure, spent_a_try=ruling.fate is not Fate.EXCUSED, now=now)
    if failure and (rest := failure.verdict.retry_after):
        relay.pacing.rest(rest, now)
        if rest > WORTH_WAITING:  # so that people are told, and a fallback takes over
            relay.holds.hold_all(failure, rest, now)
    if this.inquiry and not this.inquiry.passed:
        relay.controls.put_last(this.inquiry.refused_controls)

    # A row that spends no try steps aside. With a fallback it doesn't, so that a hold soon takes it there.
    repeats = [each.fault["repeats"] if each.fault else 0 for each in rulings.values() if each.fate is Fate.EXCUSED]
    wait = min(2.0 ** min(max(repeats), 32), relay.longest_pause) if repeats and not relay.has_fallback else 0
    wait, stays_held = (AT_ONCE, not relay.has_fallback) if hold else (wait, False)
    return TransactionResult(claimed.claim, relay.name, this, rulings, wait, stays_held)
