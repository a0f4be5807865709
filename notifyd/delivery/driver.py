"""Lets threads share the pure dispatcher: one call at a time, with the clock, and its actions carried out."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Concatenate, ParamSpec, TypeVar

from notifyd.delivery.recorder import Recorder
from notifyd.policy.actions import Action, Announce, Check, NoteTrouble, Record, Send, WakeRun
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.relay import Slot
from notifyd.runtime import metrics
from notifyd.runtime.log import log

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

Inbox = SimpleQueue[Send | Check | None]
"""A sender's work. None tells it to stop."""

_LEVELS = {
    "mail_held": "warning",
    "relay_down": "error",
    "relay_slow": "warning",
    "relay_crowded": "debug",
    "route_paused": "warning",
}


class Driver:
    def __init__(self, dispatcher: Dispatcher, recorder: Recorder, wake_run: Callable[[], None]) -> None:
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._wake_run = wake_run
        self._lock = threading.Lock()
        self._trouble_notes: dict[str, NoteTrouble] = {}
        self.inboxes: dict[Slot, Inbox] = {}
        metrics.relay_up.clear()  # of the relays that a reload has removed
        for relay in dispatcher.relays.values():
            metrics.relay_up.labels(relay.name).set(not relay.down_because)
            for outcome in metrics.TRY_OUTCOMES:
                metrics.route_tries.labels(relay.route, outcome)
            self.inboxes |= {slot: SimpleQueue() for slot in relay.slots}

    def call(
        self,
        event: Callable[Concatenate[Dispatcher, float, Arguments], Answer],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Answer:
        """No action waits for a relay or the database, so the lock is held only for a moment."""
        with self._lock:
            answer = event(self._dispatcher, time.monotonic(), *arguments, **keywords)
            actions, self._dispatcher.actions = self._dispatcher.actions, []
            for action in actions:
                self._carry_out(action)
            return answer

    def take_trouble_notes(self) -> list[NoteTrouble]:
        with self._lock:
            notes, self._trouble_notes = self._trouble_notes, {}
            return list(notes.values())

    def _carry_out(self, action: Action) -> None:
        match action:
            case Record(claimed, outcome):
                self._recorder.record(claimed, outcome)
            case Send() | Check():
                self.inboxes[action.slot].put(action)
            case WakeRun():
                self._wake_run()
            case NoteTrouble():
                self._trouble_notes[action.relay] = action
                metrics.relay_up.labels(action.relay).set(not action.down_because)
            case Announce(event, details):
                getattr(log, _LEVELS.get(event, "info"))(event, **details)
