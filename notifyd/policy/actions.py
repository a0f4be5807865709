"""What the dispatcher asks to have done."""

from typing import Literal, NamedTuple

from notifyd.model.claimed import Claimed
from notifyd.policy.holds import Hold
from notifyd.policy.outcomes import Outcome
from notifyd.policy.relay import Slot

Event = Literal["relay_slow", "relay_crowded", "route_paused", "route_resumed"]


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


class RelayState(NamedTuple):
    """Tell the log what has changed, and store it for `status`, `show` and `check`."""

    relay: str
    route: str
    down_because: str | None
    is_reachable: bool
    holds: tuple[Hold, ...]
    has_worked: bool


class WakeRun:
    """There are rows to claim, or a new time at which to call `tick`."""


Action = Send | Check | Record | Announce | RelayState | WakeRun
