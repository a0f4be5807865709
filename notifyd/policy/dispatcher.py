"""The one owner of all scheduling state. Events come in as calls, each with the time; actions go out in `actions`.

It has no lock, socket, SQL or clock. `driver.py` supplies those, and the tests' simulation supplies its own.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from notifyd.config.settings import Settings
from notifyd.model.claimed import Claimed, Want
from notifyd.policy.actions import Action, Announce, Check, Event, NoteOutage, Record, Send, WakeRun
from notifyd.policy.blame import Ruling, Transaction
from notifyd.policy.health import State, Trouble
from notifyd.policy.outcomes import Defer, Outcome, Try
from notifyd.policy.relay import Relay, Slot
from notifyd.policy.replies import Fate, Stage
from notifyd.policy.route import Route


@dataclass(frozen=True, slots=True)
class Unreachable:
    reason: str


@dataclass(frozen=True, slots=True)
class LimitReached:
    wait: float
    error: str | None = None


Result = Transaction | Unreachable | LimitReached | Outcome


class Dispatcher:
    def __init__(self, settings: Settings) -> None:
        self.actions: list[Action] = []
        self._longest_pause = settings.processor.interval
        self._routes = {
            name: Route(name, each, longest_pause=self._longest_pause) for name, each in settings.all_routes.items()
        }
        self.relays = [relay for route in self._routes.values() for relay in route.relays]
        self._is_stopped = False

    # From the run, which claims.

    def rows_may_be_due(self, _now: float) -> None:
        for route in self._routes.values():
            route.may_have_due_rows = True

    def pauses_read(self, _now: float, paused: Collection[str]) -> None:
        for route in self._routes.values():
            if route.is_paused != (route.name in paused):
                route.is_paused = not route.is_paused
                event: Event = "route_paused" if route.is_paused else "route_resumed"
                self.actions.append(Announce(event, {"route": route.name}))
                self._give_back(route.take_all())

    def tick(self, now: float) -> list[Want]:
        """Does whatever was only waiting for time to pass. Returns what to claim, each to be passed to `claimed`."""
        for route in self._routes.values():
            route.end_old_loans(now)
            self._start_sends(route, now)
            self._give_back(route.take_stale(now))
            for relay in route.standbys():
                self._start_check(relay, now)
        for relay in self.relays:
            was_slow, relay.is_slow = relay.is_slow, relay.is_held_by_slow_dots(now)
            if relay.is_slow and not was_slow:
                self._announce("relay_slow", relay, connections=len(relay.busy_since()))
        return [] if self._is_stopped else [want for route in self._routes.values() if (want := route.want(now))]

    def claimed(self, now: float, want: Want, rows: list[Claimed]) -> None:
        route = self._routes[want.route]
        route.add(want, rows)
        self._start_sends(route, now)
        if rows:
            self._wake_run_if_needed(route, now)
        elif (relay := route.next_relay(now)) and relay.health.state is State.UNREACHABLE:
            self._start_check(relay, now)

    def route_is_empty(self, now: float, name: str) -> None:
        """The rows that made a relay seem down are gone, cancelled perhaps, and no others are left to try it with."""
        if relay := self._routes[name].next_relay(now):
            self._start_check(relay, now)

    def is_idle(self, _now: float) -> bool:
        return all(route.is_idle() for route in self._routes.values())

    def seconds_until_tick(self, now: float) -> float:
        return min(route.seconds_until_tick(now) for route in self._routes.values())

    def routes_held_back(self, now: float) -> list[str]:
        return [route.name for route in self._routes.values() if route.is_held_back(now)]

    def seconds_until_needed(self, now: float, due_in: Mapping[str, float]) -> float:
        """`due_in` has, for each route, the seconds until a row is due."""
        routes = self._routes.values()
        checks = [relay.probe_at - now for route in routes for relay in route.standbys() if relay.health.has_outage]
        return min([*(max(due_in[route.name], route.seconds_until_usable(now)) for route in routes), *checks])

    def give_back_all(self, _now: float) -> None:
        for route in self._routes.values():
            self._give_back(route.take_all())

    def stop(self, now: float) -> None:
        """Start no further send."""
        self._is_stopped = True
        self.give_back_all(now)

    def hand_on(self, now: float, successor: "Dispatcher") -> None:
        """After a reload, what was known of a route or a relay stays known. An outage gets a probe at once."""
        for name in self._routes.keys() & successor._routes:
            successor._routes[name].is_paused = self._routes[name].is_paused
        earlier = {relay.name: relay for relay in self.relays}
        for relay in successor.relays:
            if known := earlier.get(relay.name):
                relay.health.go_on_from(known.health, now)
                relay.pacing.go_on_from(known.pacing)

    # From the senders.

    def prepared(self, _now: float, slot: Slot, recipients: int) -> None:
        slot.relay.pacing.charge(recipients - 1)

    def follower(self, now: float, slot: Slot) -> Claimed | None:
        route = self._routes[slot.relay.route]
        if not (claimed := route.follower(slot, now)):
            self._start_sends(route, now)
        self._wake_run_if_needed(route, now)
        return claimed

    def lend(self, now: float, slot: Slot) -> Claimed | None:
        return self._routes[slot.relay.route].lend(slot, now)

    def dot_is_late(self, _now: float, slot: Slot, sent_at: float) -> None:
        slot.dot_sent_at = sent_at

    def controls(self, _now: float, slot: Slot, refused: list[str]) -> list[str]:
        return slot.relay.blame.controls.choose(refused)

    def recalled(self, _now: float, slot: Slot, accepted: list[tuple[list[str], float]], guesses: int) -> None:
        """What the database remembers: mail that the relay accepted, or else rows rejected on a first guess."""
        slot.relay.blame.guesses += guesses
        for addresses, at in accepted:
            slot.relay.blame.note_accepted(addresses, at)

    def finished(self, now: float, slot: Slot, claimed: Claimed, result: Result, began: float) -> None:
        """One row's send has ended. The slot stays busy until `freed`, as a follower may be under way."""
        relay = slot.relay
        if isinstance(result, Transaction):
            slot.dot_sent_at, slot.busy_since = None, now
            result = self._judge(slot, claimed, result, began, now)
        elif isinstance(result, Unreachable):
            self._could_not_connect(slot, result.reason, began, now)
            result = Defer(f"relay {relay.name}: {result.reason}")
        elif isinstance(result, LimitReached):
            relay.pacing.limit_reached(result.wait, now)
            self._give_back(self._routes[relay.route].take_all())
            result = Defer(result.error)
        elif relay.health.has_outage and began >= relay.health.since:
            relay.health.was_not_asked(now)
        self.actions.append(Record(claimed, result))

    def checked(self, now: float, slot: Slot, failure: str | None, began: float) -> None:
        if failure:
            self._could_not_connect(slot, failure, began, now)
        else:
            slot.relay.health.worked(began=began)
            self._announce_change(slot.relay, had_outage=True)

    def freed(self, now: float, slot: Slot, is_connected: bool) -> None:
        route = self._routes[slot.relay.route]
        route.end_loan(slot)
        route.may_have_due_rows |= slot.has_huge_mail  # the last claims may have passed over huge rows
        slot.busy_since, slot.dot_sent_at, slot.is_connected, slot.has_huge_mail = None, None, is_connected, False
        self._start_sends(route, now)
        self._wake_run_if_needed(route, now)

    def hung_up(self, _now: float, slot: Slot) -> None:
        if slot.busy_since is None:
            slot.is_connected = False

    def _start_sends(self, route: Route, now: float) -> None:
        if self._is_stopped or route.is_paused:
            self._give_back(route.take_all())
        while start := route.next_start(now):
            relay, claimed = start
            if claimed.is_huge and not relay.has_room_for_a_huge_mail():
                self._give_back([claimed])
            else:
                self.actions.append(Send(relay.occupy_slot(now, for_huge_mail=claimed.is_huge), claimed))
                relay.pacing.started(now)

    def _start_check(self, relay: Relay, now: float) -> None:
        if relay.health.has_outage and relay.openings(now) and not self._is_stopped:
            self.actions.append(Check(relay.occupy_slot(now)))

    def _give_back(self, rows: list[Claimed]) -> None:
        self.actions += [Record(claimed, Defer()) for claimed in rows]

    def _wake_run_if_needed(self, route: Route, now: float) -> None:
        if route.needs_attention(now):
            self.actions.append(WakeRun())

    def _judge(self, slot: Slot, claimed: Claimed, this: Transaction, began: float, now: float) -> Try:
        relay, route = slot.relay, self._routes[slot.relay.route]
        health, had_outage = relay.health, relay.health.has_outage
        ruling = relay.blame.rule(claimed, this, during_outage=had_outage)
        if this.sent():
            health.worked(began=began)
            self._announce_change(relay, had_outage)
        elif ruling.trouble:
            health.failed(ruling.trouble, began=began, now=now, may_search=route.working_relay() in (relay, None))
            self._after_trouble(slot, ruling, ruling.trouble, this, now)
            self._announce_change(relay, had_outage)
        elif this.inquiry:
            health.answered(began=began, now=now)
            self._announce_change(relay, had_outage)
        else:
            health.was_not_asked(now)
        return Try(
            claim=claimed.claim,
            relay=relay.name,
            at=this.at,
            stamp=this.stamp,
            everyone=this.everyone,
            verdicts=ruling.verdicts,
            faults=ruling.faults,
            suppressed=this.suppressed,
            wait=self._step_aside(route, relay, ruling),
        )

    def _after_trouble(self, slot: Slot, ruling: Ruling, trouble: Trouble, this: Transaction, now: float) -> None:
        relay, route = slot.relay, self._routes[slot.relay.route]
        if relay.health.has_outage:
            relay.blame.note_outage(ruling, this.at.timestamp())
        elif len(relay.health.failed_rows) > 1:
            self._give_back(route.take_all())  # they lie beside the rows that failed, so make poor probes
        # Some relays refuse a surplus connection only when it is used; Microsoft 365 does so with 432.
        refuses_connection = trouble.stage is Stage.MAIL or trouble.reason.startswith("432")
        if refuses_connection and not trouble.spends_try and (others := len(relay.busy_since()) - 1):
            self._crowd(relay, others, trouble.reason, now)

    def _step_aside(self, route: Route, relay: Relay, ruling: Ruling) -> float:
        """How long a row that spends no try waits, so that other rows are tried first."""
        free = [address for address, verdict in ruling.verdicts.items() if verdict.fate is Fate.RELAY]
        repeats = [ruling.faults[address]["repeats"] for address in free]
        if not repeats or (ruling.trouble and relay.health.has_outage):
            return 0  # in an outage the probes are paced, and the row keeps its place
        if ruling.trouble and not max(repeats) and relay is not route.relays[-1]:
            return 0  # with no other row to try, its second failure brings in the fallback
        return min(2.0 ** min(max(repeats), 32), self._longest_pause)

    def _could_not_connect(self, slot: Slot, reason: str, began: float, now: float) -> None:
        relay, had_outage = slot.relay, slot.relay.health.has_outage
        slot.is_connected = False
        others = sum(each.is_connected for each in relay.slots)
        if others and not had_outage:  # if the relay is down, the last of them will find out
            self._crowd(relay, others, reason, now)
        else:
            relay.health.could_not_connect(reason, began=began, now=now)
            self._announce_change(relay, had_outage)

    def _crowd(self, relay: Relay, connections: int, reason: str, now: float) -> None:
        relay.pacing.crowded(connections, now)
        self._announce("relay_crowded", relay, connections=connections, error=reason)

    def _announce_change(self, relay: Relay, had_outage: bool) -> None:
        health = relay.health
        if health.has_outage:
            if not had_outage:
                self._announce("relay_down", relay, error=health.reason)
            self.actions.append(NoteOutage(relay.name, relay.route, health.reason, health.state is State.DOWN))
        elif health.state is State.UP and (had_outage or not relay.has_worked):
            if had_outage:
                relay.pacing.uncrowd()
                self._announce("relay_up", relay)
            relay.has_worked = True  # an earlier daemon may have left a note
            self.actions.append(NoteOutage(relay.name, relay.route, None))

    def _announce(self, event: Event, relay: Relay, **details: object) -> None:
        if not self._is_stopped:  # after a reload, its successor speaks for the relay
            self.actions.append(Announce(event, {"relay": relay.name, "route": relay.route, **details}))
