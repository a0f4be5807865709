"""What the dispatcher asks to have done."""

from typing import Literal, NamedTuple

from notifyd.claimed import Claimed
from notifyd.processor.outcomes import Outcome
from notifyd.processor.relay import Slot


class Send(NamedTuple):
    slot: Slot
    claimed: Claimed


class Check(NamedTuple):
    """Connect and ask a control question, to learn without any mail whether an outage is over."""

    slot: Slot


class Record(NamedTuple):
    claimed: Claimed
    outcome: Outcome


class Announce(NamedTuple):
    event: Literal["relay_down", "relay_up", "relay_slow", "relay_crowded"]
    relay: str
    details: dict[str, object]


class NoteOutage(NamedTuple):
    """Store it for `status` and `show`. With no reason, there is none."""

    relay: str
    reason: str | None


class WakeRun:
    """There are rows to claim, or a new time at which to call `tick`."""


Action = Send | Check | Record | Announce | NoteOutage | WakeRun
