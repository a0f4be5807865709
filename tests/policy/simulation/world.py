"""The real dispatcher and policy in virtual time. This stands in for the processor's run, the senders and the writer.

Each stand-in is a generator that yields the seconds that its next step takes.
"""

import heapq
import itertools
import math
import random
from datetime import UTC, datetime

from notifyd.config.settings import Settings
from notifyd.delivery.notes import events_between
from notifyd.mail.compose import Stamp
from notifyd.model.rows import Status
from notifyd.policy import transitions
from notifyd.policy.actions import Announce, Check, Record, RelayState, Send, WakeRun
from notifyd.policy.controls import Inquiry, needs_control
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.outcomes import Defer, LimitReached, Transaction, TransactionResult, Unreachable
from notifyd.policy.replies import Meaning, Reply, Stage, Verdict, may_have_gone, verdict
from tests.policy.simulation.queue import ModelQueue
from tests.policy.simulation.relays import Command

STATEMENT = 0.002
POLL = 0.25
TIMEOUT = 30
IDLE_CONNECTION_LIFE = 30
OK = Reply(250, "Ok")
STAMP = Stamp("<1@example.com>", "date")


class World:
    """On default settings, but for the number of connections. The first relay is [smtp], the others its fallbacks."""

    def __init__(self, *relays, seed=0, connections=3, **smtp):
        random.seed(seed)  # for the retries' jitter
        first, *others = [{"host": f"relay{n}.example", "connections": connections} for n in range(len(relays))]
        self.settings = Settings(
            database={"url": "postgresql:///none"},
            mail={"sender": "shop@example.com"},
            smtp=first | smtp | {"fallback": others},
        )
        self.dispatcher = Dispatcher(self.settings)
        self.queue = ModelQueue()
        self.now = 0.0
        self.events = []
        """(time, event, the relay's number)"""
        self.states = {}
        self.tries_spent = []
        """(time, entry)"""
        self.suppressed = set()
        self.erased = set()
        self.paused = []
        self.limit_is_full_until = 0
        self.run_ends = []
        self.claims = self.records = 0
        self._models = {each.name: relay for each, relay in zip(self.settings.smtp.relays, relays, strict=True)}
        self._owners = dict.fromkeys(self.dispatcher.relays.values(), self.dispatcher)
        self._connections, self._last_used = {}, {}
        self._agenda, self._order = [], itertools.count()
        self._step_at, self._is_stepping, self._is_woken = math.inf, False, False
        self._unwritten = 0
        self._numbers = itertools.count()

    def insert(self, names, *, domain="example.com", **columns):
        """A row for each name, such as "good" or "bad". With commas, the row has several recipients."""
        entries = [
            self.queue.insert(
                [f"{each}{next(self._numbers)}@{domain}" for each in name.split(",")], self.now, **columns
            )
            for name in names
        ]
        self._rows_may_be_due()
        return entries

    def pause(self, *routes):
        self.paused = list(routes)
        self._wake()

    def reload(self):
        successor = Dispatcher(self.settings)
        self._call(Dispatcher.stop)
        self._call(Dispatcher.hand_on, successor)
        self.dispatcher = successor
        self._owners |= dict.fromkeys(successor.relays.values(), successor)
        self._wake()

    def run_until(self, end):
        while self._agenda and self._agenda[0][0] <= end:
            self.now, _, process = heapq.heappop(self._agenda)
            if (takes := next(process, None)) is not None:
                self._start(process, takes)
        self.now = end

    def run_for(self, seconds):
        self.run_until(self.now + seconds)

    def times_of(self, event, relay=0):
        return [time for time, name, number in self.events if (name, number) == (event, relay)]

    def _start(self, process, delay=0):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), process))

    def _call(self, event, *arguments, dispatcher=None):
        dispatcher = dispatcher or self.dispatcher
        answer = event(dispatcher, self.now, *arguments)
        actions, dispatcher.actions = dispatcher.actions, []
        for action in actions:
            match action:
                case Send(slot, claimed):
                    self._start(self._send_all(slot, claimed))
                case Check(slot):
                    self._start(self._check(slot))
                case Record(claimed, outcome):
                    self._unwritten += 1
                    self.records += 1
                    self._start(self._write(claimed, outcome), STATEMENT)
                case Announce(event, details):
                    self.events.append(
                        (self.now, event, list(self._models).index(details.get("relay", next(iter(self._models)))))
                    )
                case RelayState():
                    number = list(self._models).index(action.relay)
                    changes = events_between(self.states.get(action.relay), action)
                    self.events += [(self.now, event, number) for event, _ in changes]
                    self.states[action.relay] = action
                case WakeRun():
                    self._wake()
        return answer

    def _tell(self, event, slot, *arguments):
        """After a reload, a sender still reports to its own dispatcher."""
        return self._call(event, slot, *arguments, dispatcher=self._owners[slot.relay])

    # The run.

    def _rows_may_be_due(self):
        self.dispatcher.rows_may_be_due(self.now)
        self._wake()

    def _wake(self, delay=0):
        if self._is_stepping:
            self._is_woken = True
        elif self.now + delay < self._step_at:
            self._step_at = self.now + delay
            self._start(self._step(self._step_at, is_poll=delay > 0), delay)

    def _step(self, at, is_poll):
        if at != self._step_at:
            return
        self._step_at, self._is_stepping, self._is_woken = math.inf, True, False
        self._call(Dispatcher.pauses_read, self.paused)
        if is_poll:
            self._call(Dispatcher.rows_may_be_due)
        dispatcher = self.dispatcher
        for want in self._call(Dispatcher.tick):
            if all(want.inside):
                self.claims += 1
                yield STATEMENT
            self._call(Dispatcher.claimed, want, self.queue.claim(want, self.now), dispatcher=dispatcher)
        self._is_stepping = False
        if self._is_woken:
            self._wake()
        elif not self._is_run_over():
            self._wake(max(1e-6, min(POLL, self._call(Dispatcher.seconds_until_tick))))
        else:
            self.run_ends.append(self.now)
            self._call(Dispatcher.give_back_all)
            needed = self._call(Dispatcher.seconds_until_needed, {"default": self.queue.seconds_until_due(self.now)})
            self._wake(min(needed + 1e-6 if needed > 0 else POLL, self.settings.processor.interval))

    def _is_run_over(self):
        if self._unwritten or not self._call(Dispatcher.is_idle):
            return False
        return not self._call(Dispatcher.routes_worth_waiting_for) or self.queue.seconds_until_due(self.now) > 0

    def _write(self, claimed, outcome):
        entry = self.queue.entries[claimed.row.id]
        change = transitions.ended(entry.row, claimed.claim, outcome, self._time(), self.settings.retry)
        if change.row.tries_spent > entry.row.tries_spent and change.row.status is not Status.DONE:
            self.tries_spent.append((self.now, entry))
        if isinstance(outcome, TransactionResult):
            self.suppressed |= {address for address, ruling in outcome.rulings.items() if ruling.is_bad_address}
        self.queue.write(change, self.now)
        self._unwritten -= 1
        if change.row.status is Status.INCOMPLETE and not getattr(outcome, "stays_held", False):
            self._rows_may_be_due()
        elif not self._unwritten:
            self._wake()
        yield from ()

    def _time(self):
        return datetime.fromtimestamp(self.now, UTC)

    # The senders.

    def _send_all(self, slot, claimed):
        began = self.now
        self._tell(Dispatcher.prepared, slot, len(self.queue.entries[claimed.row.id].recipients))
        while claimed:
            result, follower, dot_sent_at = yield from self._send(slot, self.queue.entries[claimed.row.id])
            self._tell(Dispatcher.finished, slot, claimed, result, began)
            if follower and slot not in self._connections:
                self._tell(Dispatcher.finished, slot, follower, Defer(), -math.inf)
                follower = None
            claimed, began = follower, dot_sent_at
        self._free(slot)

    def _send(self, slot, entry):
        """Returns the result, the follower, and when that began."""
        relay, follower = self._models[slot.relay.name], None
        if self.now < self.limit_is_full_until:
            return LimitReached(self.limit_is_full_until - self.now), None, None
        if refusal := (yield from self._connect(slot)):
            return Unreachable(str(refusal)), None, None
        recipients = transitions.next_recipients(entry.row, entry.recipients)
        relay.transactions.append((self.now, recipients))
        verdicts = yield from self._offer(slot, entry.sender, recipients)
        dot_sent_at = self.now
        if accepted := [each for each in recipients if each not in verdicts]:
            if relay.pipelining and not verdicts and relay.dot_takes < 1 and entry.size == 1:
                follower = self._tell(Dispatcher.follower, slot)
            if follower:
                self._tell(Dispatcher.lend, slot)
            verdicts |= dict.fromkeys(accepted, (yield from self._send_dot(slot, entry.sender, accepted)))
        inquiry = yield from self._inquire(slot, entry.sender, verdicts)
        kind = {"sender": entry.sender, "priority": entry.priority}
        seen = Transaction(
            at=self._time(), stamp=STAMP, kind=kind, everyone=entry.recipients, verdicts=verdicts, inquiry=inquiry
        )
        return seen, follower, dot_sent_at

    def _check(self, slot):
        self._hang_up(slot)
        refusal = yield from self._connect(slot)
        self._hang_up(slot)
        self._tell(Dispatcher.checked, slot, str(refusal) if refusal else None)
        self._free(slot)

    def _free(self, slot):
        self._last_used[slot] = self.now
        self._start(self._hang_up_if_idle(slot, self.now), IDLE_CONNECTION_LIFE)
        self._tell(Dispatcher.freed, slot, slot in self._connections)

    def _hang_up_if_idle(self, slot, since):
        if self._last_used[slot] == since and not slot.is_busy:
            self._hang_up(slot)
            self._tell(Dispatcher.hung_up, slot)
        yield from ()

    def _connect(self, slot):
        relay = self._models[slot.relay.name]
        if slot in self._connections and not relay.is_gone(self.now):
            return None
        self._hang_up(slot)
        yield 3 * relay.round_trip
        if not (refusal := relay.answer(Command(Stage.CONNECT, "", [], self.now))):
            self._connections[slot] = relay
            relay.connections += 1
            relay.most_connections = max(relay.most_connections, relay.connections)
        return refusal

    def _hang_up(self, slot):
        if relay := self._connections.pop(slot, None):
            relay.connections -= 1

    def _command(self, slot, stage, sender, addresses):
        """The verdict, or None for yes."""
        relay = self._connections[slot]
        yield relay.round_trip if stage is Stage.MAIL or not relay.pipelining else 0.0001
        if not (refusal := relay.answer(Command(stage, sender, addresses, self.now))):
            return None
        if refusal.timed_out:
            yield TIMEOUT
        if refusal.code in (0, 421) or stage in (Stage.MAIL, Stage.DATA):
            self._hang_up(slot)
        if stage is Stage.DOT and verdict(stage, refusal).meaning is Meaning.ACCOUNT:
            self._hang_up(slot)
        return verdict(stage, refusal)

    def _offer(self, slot, sender, recipients):
        if refusal := (yield from self._command(slot, Stage.MAIL, sender, recipients)):
            return dict.fromkeys(recipients, refusal)
        verdicts = {}
        for address in recipients:
            if refusal := (yield from self._command(slot, Stage.RCPT, sender, [address])):
                verdicts[address] = refusal
            if slot not in self._connections:
                return dict.fromkeys(recipients, Verdict(Meaning.LATER, "not asked")) | verdicts
        accepted = [each for each in recipients if each not in verdicts]
        if all(each.meaning is Meaning.LATER for each in verdicts.values()) and not accepted:
            return {address: each._replace(meaning=Meaning.TEMPORARY) for address, each in verdicts.items()}
        if accepted and (refusal := (yield from self._command(slot, Stage.DATA, sender, accepted))):
            verdicts |= dict.fromkeys(accepted, refusal)
        return verdicts

    def _send_dot(self, slot, sender, accepted):
        relay, sent_at = self._connections[slot], self.now
        yield STATEMENT + relay.round_trip + min(relay.dot_takes, 1)
        if relay.dot_takes > 1:
            self._tell(Dispatcher.dot_is_late, slot, sent_at)
            yield relay.dot_takes - 1
        return (yield from self._command(slot, Stage.DOT, sender, accepted)) or verdict(Stage.DOT, OK)

    def _inquire(self, slot, sender, verdicts):
        if may_have_gone(verdicts) or not any(each.is_failure for each in verdicts.values()):
            return None
        if slot.relay.worked_at > -math.inf and slot.relay.blame.accepted_at == -math.inf:  # it has been reloaded
            accepted = self._models[slot.relay.name].accepted[-50:]
            self._tell(Dispatcher.recalled, slot, [(0, [address], at) for at, address in accepted])
        refused = {address: each for address, each in verdicts.items() if needs_control(each)}
        if not refused or not (controls := self._tell(Dispatcher.controls, slot, refused, self.erased)):
            return None
        inquiry = Inquiry(refused, list(controls))
        while inquiry.question:
            inquiry.hear((yield from self._ask(slot, sender, inquiry.question)))
        return inquiry

    def _ask(self, slot, sender, addresses):
        self._models[slot.relay.name].named.update(addresses)
        if refusal := (yield from self._connect(slot)):
            return [verdict(Stage.CONNECT, refusal)] * len(addresses)
        answers, refusal = [], (yield from self._command(slot, Stage.MAIL, sender, addresses))
        for address in addresses:
            if slot in self._connections:
                refusal = yield from self._command(slot, Stage.RCPT, sender, [address])
            answers.append(refusal)
        return answers
