"""The one owner of all scheduling state. Events come in as calls, each with the time; actions go out in `actions`.

It has no lock, socket, SQL or clock. `delivery/driver.py` supplies those, and the tests' simulation supplies its own.
"""

import math
from collections.abc import Collection, Mapping

from notifyd.config.settings import Settings
from notifyd.model.claimed import Claimed, Want
from notifyd.policy.actions import Action, Announce, Check, Event, Record, RelayState, Send, WakeRun
from notifyd.policy.judging import judge
from notifyd.policy.outcomes import Defer, LimitReached, Outcome, Result, Transaction, Unreachable
from notifyd.policy.relay import Relay, Slot
from notifyd.policy.replies import Meaning, Stage, Verdicts

# A limit may have room sooner than expected, if a send that is under way fails.
_LONGEST_WAIT_FOR_ROOM = 10


class Dispatcher:
    def __init__(self, settings: Settings) -> None:
        self.actions: list[Action] = []
        self.relays: dict[str, Relay] = {}
        for route, first in settings.all_routes.items():
            for own in first.relays:
                earlier = [relay for relay in self.relays.values() if relay.route == route]
                self.relays[own.name] = Relay(own, route, earlier, settings)
        self._states = {name: _state_of(relay) for name, relay in self.relays.items()}
        self._paused: set[str] = set()
        self._is_stopped = False

    # From the processor's run, which claims.

    def rows_may_be_due(self, _now: float) -> None:
        for relay in self.relays.values():
            relay.may_have_due_rows = True

    def pauses_read(self, _now: float, paused: Collection[str]) -> None:
        for route in dict.fromkeys(relay.route for relay in self.relays.values()):
            if (route in paused) != (route in self._paused):
                self.actions.append(Announce("route_paused" if route in paused else "route_resumed", {"route": route}))
        self._paused = set(paused)

    def tick(self, now: float) -> list[Want]:
        """Does whatever was only waiting for time to pass. Returns what to claim, each to be passed to `claimed`."""
        for relay in self.relays.values():
            self._give_back(relay, relay.ready.take_stale(now))
            self._start_sends(relay, now)
            was_slow, relay.is_slow = relay.is_slow, relay.waits_for_slow_dots(now)
            if relay.is_slow and not was_slow:
                self._announce("relay_slow", relay, connections=len(relay.busy))
            self._report(relay, now)
        return [want for relay in self._active() for want in relay.wants(now)]

    def claimed(self, now: float, want: Want, rows: list[Claimed]) -> None:
        relay = self.relays[want.relay]
        if want.probe_for is None:
            relay.may_have_due_rows |= len(rows) == want.limit
        elif (hold := relay.holds.by_scope.get(want.probe_for)) and rows:
            relay.holds.probe_claimed(hold, now)
        elif hold:
            is_needed = all(each.down_because for each in (relay, *relay.earlier))
            relay.holds.found_no_probe(hold, is_needed=is_needed, now=now)
            self._report(relay, now)
        relay.ready.add(rows)
        self._start_sends(relay, now)
        if rows:
            self._wake_run_if_needed(relay, now)
        elif relay.outage and relay.openings(now):
            self.actions.append(Check(relay.occupy_slot()))

    def is_idle(self, now: float) -> bool:
        is_probing = any(relay.is_probing_quickly(now) for relay in self._active())
        return not is_probing and all(relay.is_idle() for relay in self.relays.values())

    def routes_worth_waiting_for(self, now: float) -> set[str]:
        return {relay.route for relay in self._active() if relay.is_worth_waiting_for(now)}

    def reachable_routes(self, _now: float) -> set[str]:
        return {relay.route for relay in self._active() if not relay.outage}

    def seconds_until_tick(self, now: float) -> float:
        return min(relay.seconds_until_tick(now) for relay in self.relays.values())

    def seconds_until_needed(self, now: float, due_in: Mapping[str, float]) -> float:
        """`due_in` has, for each route, the seconds until a row is due."""
        return min((relay.seconds_until_needed(now, due_in[relay.route]) for relay in self._active()), default=math.inf)

    def give_back_all(self, _now: float) -> None:
        for relay in self.relays.values():
            self._give_back(relay, relay.ready.take_all())

    def stop(self, now: float) -> None:
        """Start no further send."""
        self._is_stopped = True
        self.give_back_all(now)

    def hand_on(self, _now: float, successor: "Dispatcher") -> None:
        """After a reload."""
        successor._paused = self._paused
        for name in self.relays.keys() & successor.relays:
            successor.relays[name].go_on_from(self.relays[name])

    # From the senders.

    def prepared(self, _now: float, slot: Slot, recipients: int) -> None:
        slot.relay.pacing.charge(recipients - 1)

    def follower(self, now: float, slot: Slot) -> Claimed | None:
        """A row to follow a busy sender's dot. Unless a more urgent one has come, it is the one that was lent."""
        relay = slot.relay
        relay.ready.end_loan(slot)
        self._start_sends(relay, now)
        claimed = relay.ready.take(now) if relay.has_a_follower(now) else None
        self._wake_run_if_needed(relay, now)
        return claimed

    def lend(self, now: float, slot: Slot) -> Claimed | None:
        """The likely next follower, to be built ahead."""
        slot.relay.ready.end_loan(slot)
        return slot.relay.ready.lend(slot, now) if slot.relay.has_a_follower(now) else None

    def dot_is_late(self, _now: float, slot: Slot, sent_at: float) -> None:
        slot.dot_sent_at = sent_at

    def recalled(self, _now: float, slot: Slot, accepted: list[tuple[int, list[str], float]]) -> None:
        """Mail from before a restart, or from other daemons: each row's id, its recipients, and when it went."""
        for row_id, addresses, at in accepted:
            slot.relay.controls.add(addresses, row_id)
            slot.relay.blame.accepted_at = max(slot.relay.blame.accepted_at, at)

    def controls(self, _now: float, slot: Slot, refused: Verdicts, unusable: Collection[str]) -> dict[str, int]:
        slot.relay.controls.forget(unusable)
        return slot.relay.controls.choose(refused)

    def finished(self, now: float, slot: Slot, claimed: Claimed, result: Result, began: float) -> None:
        """One row's send has ended. The slot stays busy until `freed`, as a follower may be under way."""
        relay = slot.relay
        if isinstance(result, Transaction):
            slot.dot_sent_at = relay.outage = None
            if not claimed.probe_for and _may_be_a_surplus_connection(result.verdicts) and len(relay.busy) > 1:
                self._crowd(relay, len(relay.busy) - 1, next(iter(result.verdicts.values())).reason, now)
            result = judge(relay, claimed, result, began=began, now=now)
        elif isinstance(result, Unreachable):
            self._could_not_connect(slot, result.reason, now)
            result = Defer(f"relay {relay.name}: {result.reason}")
        elif isinstance(result, LimitReached):
            relay.pacing.rest(min(result.wait, _LONGEST_WAIT_FOR_ROOM), now)
            self._give_back(relay, relay.ready.take_all())
            result = Defer(result.error)
        self._record(relay, claimed, result)
        self._report(relay, now)

    def checked(self, now: float, slot: Slot, failure: str | None) -> None:
        if failure:
            self._could_not_connect(slot, failure, now)
        else:
            slot.relay.outage = None
        self._report(slot.relay, now)

    def freed(self, now: float, slot: Slot, is_connected: bool) -> None:
        relay = slot.relay
        relay.ready.end_loan(slot)
        relay.may_have_due_rows |= slot.has_huge_mail  # the last claims may have passed over huge rows
        slot.dot_sent_at, slot.is_connected, slot.has_huge_mail = None, is_connected, False
        relay.busy.discard(slot)
        self._start_sends(relay, now)
        self._wake_run_if_needed(relay, now)

    def hung_up(self, _now: float, slot: Slot) -> None:
        slot.is_connected = slot in slot.relay.busy

    def _active(self) -> list[Relay]:
        return [relay for relay in self.relays.values() if not self._is_stopped and relay.route not in self._paused]

    def _start_sends(self, relay: Relay, now: float) -> None:
        if self._is_stopped or relay.route in self._paused:
            self._give_back(relay, relay.ready.take_all())
        while relay.ready.rows and relay.openings(now) and now >= relay.pacing.next_start:
            claimed = relay.ready.take(now)
            if claimed.is_huge and not relay.has_room_for_a_huge_mail():
                self._give_back(relay, [claimed])
            else:
                self.actions.append(Send(relay.occupy_slot(for_huge_mail=claimed.is_huge), claimed))
                relay.pacing.started(now)

    def _give_back(self, relay: Relay, rows: list[Claimed]) -> None:
        for claimed in rows:
            self._record(relay, claimed, Defer())

    def _record(self, relay: Relay, claimed: Claimed, outcome: Outcome) -> None:
        if claimed.probe_for:
            relay.holds.probe_ended(claimed.probe_for)
        self.actions.append(Record(claimed, outcome))

    def _wake_run_if_needed(self, relay: Relay, now: float) -> None:
        """To claim, to end the run, or to set its timer."""
        if relay.pacing.is_limited or (relay.may_have_due_rows and relay.room(now)) or relay.is_idle():
            self.actions.append(WakeRun())

    def _could_not_connect(self, slot: Slot, reason: str, now: float) -> None:
        relay, slot.is_connected = slot.relay, False
        others = sum(each.is_connected for each in relay.slots)
        if others and not relay.outage:  # if the relay is down, the last of them will find out
            self._crowd(relay, others, reason, now)
        else:
            relay.could_not_connect(reason, now)

    def _crowd(self, relay: Relay, connections: int, reason: str, now: float) -> None:
        relay.pacing.crowded(connections, now)
        self._announce("relay_crowded", relay, connections=connections, error=reason)

    def _report(self, relay: Relay, now: float) -> None:
        before, state = self._states[relay.name], _state_of(relay)
        if state == before or self._is_stopped:  # after a reload, the successor speaks for the relay
            return
        self._states[relay.name] = state
        self.actions += [state, WakeRun()]
        self.rows_may_be_due(now)
        if state.holds or state.down_because:  # the ready rows may be held now, or belong to a fallback
            self._give_back(relay, relay.ready.take_all())
        elif before.down_because:
            relay.pacing.uncrowd()

    def _announce(self, event: Event, relay: Relay, **details: object) -> None:
        self.actions.append(Announce(event, {"relay": relay.name, "route": relay.route, **details}))


def _state_of(relay: Relay) -> RelayState:
    holds = tuple(relay.holds.by_scope.values())
    return RelayState(relay.name, relay.route, relay.down_because, not relay.outage, holds, relay.worked_at > -math.inf)


def _may_be_a_surplus_connection(verdicts: Verdicts) -> bool:
    """Some relays refuse one only when it is used. Microsoft 365 does so with 432."""
    meaning, _, stage, codes, _ = next(iter(verdicts.values()))
    return meaning is Meaning.ACCOUNT and (stage is Stage.MAIL or (stage is Stage.DOT and codes.startswith("432")))
