"""What the dispatcher asks to have done."""

from typing import Literal, NamedTuple

from notifyd.model.claimed import Claimed
from notifyd.policy.outcomes import Outcome
from notifyd.policy.relay import Slot

Event = Literal[
    "relay_down",
    "relay_up",
    "relay_slow",
    "relay_crowded",
    "mail_held",
    "mail_released",
    "route_paused",
    "route_resumed",
]


class Send(NamedTuple):
    slot: Slot
    claimed: Claimed


class Check(NamedTuple):
    """Connect and log in, to learn without any mail whether an outage is over."""

    slot: Slot


class Record(NamedTuple):
    claimed: Claimed
    outcome: Outcome


class Announce(NamedTuple):
    event: Event
    details: dict[str, object]


class NoteTrouble(NamedTuple):
    """Store a relay's state for `status`, `show` and `check`."""

    relay: str
    route: str
    down_because: str | None
    refuses_mail: bool
    holds: list[dict[str, object]]


class WakeRun:
    """There are rows to claim, or a new time at which to call `tick`."""


Action = Send | Check | Record | Announce | NoteTrouble | WakeRun
