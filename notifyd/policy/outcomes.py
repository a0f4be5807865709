"""What a sender reports, and the ways in which a claim can end."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from typing import NamedTuple

from notifyd.mail.compose import Stamp
from notifyd.model.rows import Fault, Status
from notifyd.policy.controls import Inquiry, needs_control
from notifyd.policy.replies import Meaning, Stage, Verdict, Verdicts

Kind = dict[str, str | int | None]
"""A mail's kind as people see it: its sender, return_path, category, template and priority."""


class Failure(NamedTuple):
    """Of a transaction in which nobody got the mail."""

    address: str
    verdict: Verdict
    control_passed: bool
    refusals: int
    """With those of its control question."""
    kind: Kind
    at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Transaction:
    """What a sender saw in one transaction: SMTP's, or a request to an API."""

    at: datetime
    stamp: Stamp
    kind: Kind
    everyone: list[str]
    """All of the row's recipients, whether or not they are in this transaction."""
    verdicts: Verdicts
    inquiry: Inquiry | None = None
    """None if there was nothing to ask, or no control to ask with."""
    suppressed: dict[str, str] = field(default_factory=dict)
    """Recipients who were left out, each with the reason."""
    redirected_to: str | None = None

    def sent(self) -> list[str]:
        return [address for address, verdict in self.verdicts.items() if verdict.meaning is Meaning.SENT]

    def control_passed(self, verdict: Verdict) -> bool:
        """A recipient who got the mail is as good as a control."""
        return needs_control(verdict) and bool(self.sent() or (self.inquiry and self.inquiry.passed))

    def failure(self) -> Failure | None:
        """If nobody got the mail: what ended the transaction."""
        failed = [(address, verdict) for address, verdict in self.verdicts.items() if verdict.is_failure]
        if not failed or self.sent():
            return None
        address, verdict = min(failed, key=lambda each: (each[1].stage is Stage.RCPT, bool(each[1].codes)))
        refusals = 1 + (len(self.inquiry.refused_controls) if self.inquiry else 0)
        return Failure(address, verdict, self.control_passed(verdict), refusals, self.kind, self.at.timestamp())


class Fate(StrEnum):
    """What a transaction costs a recipient. The first four end that recipient's try, and are named in the log."""

    SENT = auto()
    UNCERTAIN = auto()
    DEFERRED = auto()
    REJECTED = auto()
    EXCUSED = auto()
    """It failed, and that costs no try."""
    LATER = auto()
    """It goes in a further transaction."""


class Ruling(NamedTuple):
    fate: Fate
    reason: str
    fault: Fault | None = None
    """None if the failure is no evidence about this recipient, as when the relay is down."""
    is_bad_address: bool = False


@dataclass(frozen=True, slots=True)
class TransactionResult:
    """A transaction, once it has been decided whose fault each failure is."""

    claim: str
    relay: str
    transaction: Transaction
    rulings: dict[str, Ruling]
    wait: float = 0
    """How long the row steps aside, if it spends no try."""
    stays_held: bool = False
    """So there is no need to look for due rows again."""

    def outcomes(self) -> dict[str, list[str]]:
        """The recipients whose try is over, by fate, the most important first."""
        grouped: dict[Fate, list[str]] = {}
        for address, ruling in self.rulings.items():
            grouped.setdefault(ruling.fate, []).append(address)
        return {str(fate): grouped[fate] for fate in _ENDS_A_TRY if fate in grouped}


_ENDS_A_TRY = (Fate.SENT, Fate.UNCERTAIN, Fate.DEFERRED, Fate.REJECTED)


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
    """The hand-over wasn't confirmed, so no dot was sent. It may still have been committed, and must be undone."""

    refusal: str | None = None
    """PostgreSQL's words, if it refused the hand-over."""


class Abandon:
    """The send raised an unexpected error. The row is treated as if this daemon had died."""


@dataclass(frozen=True, slots=True)
class Unreachable:
    """No connection, TLS or login."""

    reason: str


@dataclass(frozen=True, slots=True)
class LimitReached:
    wait: float
    error: str | None = None


Outcome = TransactionResult | Refuse | Defer | Withdraw | Abandon
"""What is recorded."""
Result = Transaction | Unreachable | LimitReached | Outcome
"""What a sender reports."""
