"""Model relays. A relay is a list of faults, and the first that has something to say answers each command."""

import math
from collections import deque
from dataclasses import dataclass, field

from notifyd.policy.replies import Reply, Stage

DROP = Reply(0, "the relay closed the connection")


def reply(text):
    code, _, words = text.partition(" ")
    return Reply(int(code), words)


class Fault:
    def accepted(self, stage, now):
        """The relay has said yes at this stage."""


@dataclass
class Refusal(Fault):
    """Of everything, for a time."""

    stage: Stage
    reply: Reply
    start: float = 0
    end: float = math.inf

    def answer(self, stage, addresses, now, relay):
        return self.reply if stage is self.stage and self.start <= now < self.end else None


@dataclass
class Limit(Fault):
    """`count` in a window that slides, or that starts again at fixed times. Some relays count each RCPT."""

    stage: Stage
    reply: Reply
    count: int
    window: float
    slides: bool = True
    counts_at: Stage = Stage.DOT
    used: deque = field(default_factory=deque)

    def answer(self, stage, addresses, now, relay):
        opened = now - self.window if self.slides else now // self.window * self.window
        while self.used and self.used[0] < opened:
            self.used.popleft()
        return self.reply if stage is self.stage and len(self.used) >= self.count else None

    def accepted(self, stage, now):
        if stage is self.counts_at:
            self.used.append(now)


@dataclass
class Dislike(Fault):
    """Of the addresses that start with `prefix`, or of the mails to them."""

    stage: Stage
    reply: Reply
    prefix: str = "bad"

    def answer(self, stage, addresses, now, relay):
        return self.reply if stage is self.stage and any(each.startswith(self.prefix) for each in addresses) else None


@dataclass
class ConnectionCap(Fault):
    reply: Reply
    connections: int

    def answer(self, stage, addresses, now, relay):
        return self.reply if stage is Stage.CONNECT and relay.connections >= self.connections else None


@dataclass
class ModelRelay:
    faults: list = field(default_factory=list)
    round_trip: float = 0.02
    dot_takes: float = 0
    pipelining: bool = True
    connections: int = 0
    accepted: list = field(default_factory=list)
    """(time, address)"""
    transactions: list = field(default_factory=list)
    """(time, recipients), without the control questions."""
    onsets: int = 0
    _is_refusing: bool = False

    def answer(self, stage, addresses, now):
        """None is yes."""
        for fault in self.faults:
            if refusal := fault.answer(stage, addresses, now, self):
                if isinstance(fault, Refusal | Limit):
                    self.onsets += not self._is_refusing
                    self._is_refusing = True
                return refusal
        for fault in self.faults:
            fault.accepted(stage, now)
        if stage is Stage.DOT:
            self.accepted += [(now, address) for address in addresses]
        if any(isinstance(fault, Refusal | Limit) and fault.stage is stage for fault in self.faults):
            self._is_refusing = False
        return None
