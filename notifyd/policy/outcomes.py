"""The ways in which a claim can end."""

from dataclasses import dataclass, field
from datetime import datetime

from notifyd.mail.compose import Stamp
from notifyd.model.rows import Fault, Status
from notifyd.policy.replies import Fate, Verdict

_OUTCOMES = {Fate.SENT: "sent", Fate.UNCERTAIN: "uncertain", Fate.TEMPORARY: "deferred", Fate.FINAL: "rejected"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Try:
    """One SMTP transaction, once it has been decided whose fault each refusal is."""

    claim: str
    relay: str
    at: datetime
    stamp: Stamp
    everyone: list[str]
    """All of the row's recipients, whether or not they are in this transaction."""
    verdicts: dict[str, Verdict]
    faults: dict[str, Fault] = field(default_factory=dict)
    suppressed: dict[str, str] = field(default_factory=dict)
    """Recipients who were left out, each with the reason."""
    wait: float = 0
    """How long the row steps aside, if it spends no try."""

    def outcomes(self) -> dict[str, list[str]]:
        """The recipients by outcome, the most important first. Those who got no answer have none."""
        grouped: dict[str, list[str]] = {outcome: [] for outcome in _OUTCOMES.values()}
        for address, verdict in self.verdicts.items():
            if outcome := _OUTCOMES.get(verdict.fate):
                grouped[outcome].append(address)
        return {outcome: addresses for outcome, addresses in grouped.items() if addresses}


@dataclass(frozen=True, slots=True)
class Refuse:
    """There is no mail to send, so the row ends without a try."""

    status: Status
    reason: str
    suppressed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Defer:
    """Certainly not sent. The row goes back to the queue."""

    reason: str | None = None
    spends_try: bool = False


@dataclass(frozen=True, slots=True)
class Withdraw:
    """The hand-over wasn't confirmed, so no dot went. Its mark may be there all the same, and must go."""

    refusal: str | None = None
    """PostgreSQL's words, if it refused the mark."""


class Abandon:
    """A bug struck during the send. The row is accounted for as if this daemon had died with it."""


Outcome = Try | Refuse | Defer | Withdraw | Abandon
