"""Lets threads share the pure dispatcher: one call at a time, with the clock, and its actions carried out."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Concatenate, ParamSpec, TypeVar

from notifyd.delivery.notes import Notes
from notifyd.delivery.recorder import Recorder
from notifyd.policy.actions import Action, Announce, Check, Record, RelayState, Send, WakeRun
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.relay import Slot
from notifyd.runtime import metrics
from notifyd.runtime.log import log

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

Inbox = SimpleQueue[Send | Check | None]
"""A sender's work. None tells it to stop."""

_LEVELS = {"relay_slow": "warning", "relay_crowded": "debug", "route_paused": "warning"}


class Driver:
    def __init__(self, dispatcher: Dispatcher, recorder: Recorder, notes: Notes, wake_run: Callable[[], None]) -> None:
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._notes = notes
        self._wake_run = wake_run
        self._lock = threading.Lock()
        self.inboxes: dict[Slot, Inbox] = {}
        for relay in dispatcher.relays.values():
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

    def _carry_out(self, action: Action) -> None:
        match action:
            case Record(claimed, outcome):
                self._recorder.record(claimed, outcome)
            case Send() | Check():
                self.inboxes[action.slot].put(action)
            case WakeRun():
                self._wake_run()
            case RelayState():
                self._notes.relay_changed(action)
            case Announce(event, details):
                getattr(log, _LEVELS.get(event, "info"))(event, **details)
