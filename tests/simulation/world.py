"""The real dispatcher and policy in virtual time. This stands in for the run, the senders and the writer.

Each stand-in is a generator that yields the seconds that its next step takes.
"""

import heapq
import itertools
import math
import random
from datetime import UTC, datetime

from notifyd.config.settings import Settings
from notifyd.mail.compose import Stamp
from notifyd.model.rows import Status
from notifyd.policy import transitions
from notifyd.policy.actions import Announce, Check, Record, Send, WakeRun
from notifyd.policy.blame import Transaction
from notifyd.policy.controls import Inquiry, needs_control
from notifyd.policy.dispatcher import Dispatcher, Unreachable
from notifyd.policy.outcomes import Defer
from notifyd.policy.replies import Fate, Reply, Stage, Verdict, verdict
from tests.simulation.queue import ModelQueue

STATEMENT = 0.002
POLL = 0.25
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
        self.queue = ModelQueue(random.Random(seed))
        self.now = 0.0
        self.events = []
        """(time, event, the relay's number)"""
        self.tries_spent = []
        """(time, entry)"""
        self._models = {each.name: relay for each, relay in zip(self.settings.smtp.relays, relays, strict=True)}
        self._connections = {}
        self._agenda, self._order = [], itertools.count()
        self._step_at, self._is_stepping, self._is_woken = math.inf, False, False
        self._unwritten = 0
        self._numbers = itertools.count()

    def insert(self, kinds, *, priority=0, domain="example.com"):
        """A row for each kind, such as "good" or "bad". With commas, the row has several recipients."""
        entries = [
            self.queue.insert([f"{each}{next(self._numbers)}@{domain}" for each in kind.split(",")], priority, self.now)
            for kind in kinds
        ]
        self._rows_may_be_due()
        return entries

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

    def _call(self, event, *arguments):
        answer = event(self.dispatcher, self.now, *arguments)
        actions, self.dispatcher.actions = self.dispatcher.actions, []
        for action in actions:
            match action:
                case Send(slot, claimed):
                    self._start(self._send_all(slot, claimed))
                case Check(slot):
                    self._start(self._check(slot))
                case Record(claimed, outcome):
                    self._unwritten += 1
                    self._start(self._write(claimed, outcome), STATEMENT)
                case Announce(event, details):
                    self.events.append((self.now, event, list(self._models).index(details["relay"])))
                case WakeRun():
                    self._wake()
        return answer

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
        if is_poll:
            self._call(Dispatcher.rows_may_be_due)
        for want in self._call(Dispatcher.tick):
            yield STATEMENT
            self._call(Dispatcher.claimed, want, self.queue.claim(want, self.now))
        self._is_stepping = False
        if self._is_woken:
            self._wake()
        elif not self._is_run_over():
            self._wake(max(1e-6, min(POLL, self._call(Dispatcher.seconds_until_tick))))
        else:
            needed = self._call(Dispatcher.seconds_until_needed, {"default": self.queue.seconds_until_due(self.now)})
            self._wake(min(needed + 1e-6 if needed > 0 else POLL, self.settings.processor.interval))

    def _is_run_over(self):
        if self._unwritten or not self._call(Dispatcher.is_idle):
            return False
        return not self._call(Dispatcher.routes_held_back) or self.queue.seconds_until_due(self.now) > 0

    def _write(self, claimed, outcome):
        entry = self.queue.entries[claimed.row.id]
        change = transitions.ended(entry.row, claimed.claim, outcome, self._time(), self.settings.retry)
        if change.row.tries_spent > entry.row.tries_spent and change.row.status is not Status.DONE:
            self.tries_spent.append((self.now, entry))
        self.queue.write(change, self.now)
        self._unwritten -= 1
        if change.row.status is Status.INCOMPLETE or not self._unwritten:
            self._rows_may_be_due()
        yield from ()

    def _time(self):
        return datetime.fromtimestamp(self.now, UTC)

    # The senders.

    def _send_all(self, slot, claimed):
        relay, began = self._models[slot.relay.name], self.now
        self._call(Dispatcher.prepared, slot, len(self.queue.entries[claimed.row.id].recipients))
        while claimed:
            follower, everyone = None, self.queue.entries[claimed.row.id].recipients
            if refusal := (yield from self._connect(slot)):
                self._call(Dispatcher.finished, slot, claimed, Unreachable(str(refusal)), began)
                break
            recipients = transitions.next_recipients(claimed.row, everyone)
            relay.transactions.append((self.now, recipients))
            verdicts = yield from self._offer(slot, recipients)
            dot_sent_at = self.now
            if accepted := [each for each in recipients if each not in verdicts]:
                if relay.pipelining and not verdicts and relay.dot_takes < 1:
                    follower = self._call(Dispatcher.follower, slot)
                verdicts |= dict.fromkeys(accepted, (yield from self._send_dot(slot, accepted)))
            inquiry = yield from self._inquire(slot, verdicts)
            seen = Transaction(at=self._time(), stamp=STAMP, everyone=everyone, verdicts=verdicts, inquiry=inquiry)
            self._call(Dispatcher.finished, slot, claimed, seen, began)
            if follower and slot not in self._connections:
                self._call(Dispatcher.finished, slot, follower, Defer(), -math.inf)
                follower = None
            claimed, began = follower, dot_sent_at
        self._call(Dispatcher.freed, slot, slot in self._connections)

    def _check(self, slot):
        began = self.now
        self._hang_up(slot)
        refusal = yield from self._connect(slot)
        if not refusal and (controls := self._call(Dispatcher.controls, slot, [])):
            answers = yield from self._ask(slot, controls)
            refusal = all(answers) and answers[0].reason
        self._hang_up(slot)
        self._call(Dispatcher.checked, slot, str(refusal) if refusal else None, began)
        self._call(Dispatcher.freed, slot, False)

    def _connect(self, slot):
        relay = self._models[slot.relay.name]
        if slot in self._connections and not any(
            fault.answer(Stage.CONNECT, [], self.now, relay) for fault in relay.faults if hasattr(fault, "end")
        ):
            return None
        self._hang_up(slot)
        yield 3 * relay.round_trip
        if not (refusal := relay.answer(Stage.CONNECT, [], self.now)):
            self._connections[slot] = relay
            relay.connections += 1
        return refusal

    def _hang_up(self, slot):
        if relay := self._connections.pop(slot, None):
            relay.connections -= 1

    def _command(self, slot, stage, addresses):
        """The verdict, or None for yes."""
        relay = self._connections[slot]
        yield relay.round_trip if stage is Stage.MAIL or not relay.pipelining else 0.0001
        if not (refusal := relay.answer(stage, addresses, self.now)):
            return None
        if refusal.code in (0, 421) or stage in (Stage.MAIL, Stage.DATA):
            self._hang_up(slot)
        return verdict(stage, refusal)

    def _offer(self, slot, recipients):
        if refusal := (yield from self._command(slot, Stage.MAIL, [])):
            return dict.fromkeys(recipients, refusal)
        verdicts = {}
        for address in recipients:
            if refusal := (yield from self._command(slot, Stage.RCPT, [address])):
                verdicts[address] = refusal
            if slot not in self._connections:
                return dict.fromkeys(recipients, Verdict(Fate.EXCESS, "not asked")) | verdicts
        accepted = [each for each in recipients if each not in verdicts]
        if all(each.fate is Fate.EXCESS for each in verdicts.values()) and not accepted:
            return {address: each._replace(fate=Fate.TEMPORARY) for address, each in verdicts.items()}
        if accepted and (refusal := (yield from self._command(slot, Stage.DATA, accepted))):
            verdicts |= dict.fromkeys(accepted, refusal)
        return verdicts

    def _send_dot(self, slot, accepted):
        relay, sent_at = self._connections[slot], self.now
        yield STATEMENT + relay.round_trip + min(relay.dot_takes, 1)
        if relay.dot_takes > 1:
            self._call(Dispatcher.dot_is_late, slot, sent_at)
            yield relay.dot_takes - 1
        return (yield from self._command(slot, Stage.DOT, accepted)) or verdict(Stage.DOT, OK)

    def _inquire(self, slot, verdicts):
        refused = [address for address, each in verdicts.items() if needs_control(each)]
        if not refused or not (controls := self._call(Dispatcher.controls, slot, refused)):
            return None
        inquiry = Inquiry(verdicts, controls, "shop@example.com", "shop@example.com")
        while inquiry.question:
            inquiry.hear((yield from self._ask(slot, inquiry.question)))
        return inquiry

    def _ask(self, slot, addresses):
        if refusal := (yield from self._connect(slot)):
            return [verdict(Stage.CONNECT, refusal)] * len(addresses)
        answers, refusal = [], (yield from self._command(slot, Stage.MAIL, []))
        for address in addresses:
            if slot in self._connections:
                refusal = yield from self._command(slot, Stage.RCPT, [address])
            answers.append(refusal)
        return answers
