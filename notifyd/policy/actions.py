"""What the dispatcher asks to have done."""

from typing import Literal, NamedTuple

from notifyd.model.claimed import Claimed
from notifyd.policy.outcomes import Outcome
from notifyd.policy.relay import Slot

Event = Literal["relay_down", "relay_up", "relay_slow", "relay_crowded", "route_paused", "route_resumed"]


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
    event: Event
    details: dict[str, object]


class NoteOutage(NamedTuple):
    """Store it for `status`, `show` and `check`. With no reason, there is none."""

    relay: str
    route: str
    reason: str | None
    refuses_mail: bool = False


class WakeRun:
    """There are rows to claim, or a new time at which to call `tick`."""


Action = Send | Check | Record | Announce | NoteOutage | WakeRun
