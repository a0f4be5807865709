"""What a daemon tells others about itself and its relays: in the log, and in the database for `status` and `check`."""

import contextlib
import math
import threading
import time
import uuid
from collections.abc import Iterator

from notifyd.config.settings import Settings
from notifyd.policy.actions import RelayState
from notifyd.policy.holds import Hold
from notifyd.runtime import metrics
from notifyd.runtime.log import log
from notifyd.store import routes
from notifyd.store.database import Database, DatabaseError
from notifyd.store.relay_history import note_trouble

_LEVELS = {"relay_down": "error", "mail_held": "warning"}


class Notes:
    def __init__(self, database: Database, settings: Settings, earlier: "Notes | None") -> None:
        """`earlier` is from before a reload."""
        self._database = database
        self._settings = settings
        self._id = uuid.uuid4()
        self._renew_at = -math.inf
        self._lock = threading.Lock()
        self._unwritten: dict[str, RelayState] = {}
        names = [relay.name for relay in settings.relays]
        known = dict(earlier._states) if earlier else {}
        self._states: dict[str, RelayState] = {name: known[name] for name in names if name in known}
        metrics.relay_up.clear()  # of the relays that a reload has removed
        for name in names:
            metrics.relay_up.labels(name).set(not (name in known and known[name].down_because))

    def relay_changed(self, state: RelayState) -> None:
        """Any thread may call this. It doesn't wait for the database."""
        with self._lock:
            for event, details in events_between(self._states.get(state.relay), state):
                getattr(log, _LEVELS.get(event, "info"))(event, relay=state.relay, route=state.route, **details)
            self._states[state.relay] = self._unwritten[state.relay] = state
        metrics.relay_up.labels(state.relay).set(not state.down_because)

    def write(self) -> None:
        """Notes count as out of date unless they are renewed, so this must be called in each processor.interval."""
        interval = self._settings.processor.interval
        if is_time_to_renew := time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + interval / 2
            self._announce_daemon(for_seconds=2 * interval + self._settings.processor.lease)
        with self._lock:
            states, self._unwritten = self._unwritten, {}
            if is_time_to_renew:
                states |= {name: each for name, each in self._states.items() if each.down_because or each.holds}
        for state in states.values():
            holds = list(map(_stored, state.holds))
            note_trouble(self._database, state.relay, state.route, state.down_because, state.is_reachable, holds)

    def daemon_stopped(self) -> None:
        if self._renew_at > -math.inf and self._database.up_for():
            self._announce_daemon(for_seconds=0)

    def _announce_daemon(self, *, for_seconds: float) -> None:
        """So that `status` and `show` can name the routes that no daemon has. No mail depends on it."""
        with contextlib.suppress(DatabaseError):
            routes.announce_daemon(self._database, self._id, self._settings.all_routes, for_seconds=for_seconds)


def events_between(before: RelayState | None, after: RelayState) -> Iterator[tuple[str, dict[str, object]]]:
    old, new = ({hold.scope: hold for hold in each} for each in (before.holds if before else (), after.holds))
    for scope, hold in (old | new).items():
        if (scope in new) != (scope in old):
            yield "mail_held" if scope in new else "mail_released", _described(hold)
    if bool(after.down_because) != bool(before and before.down_because):
        yield ("relay_down", {"error": after.down_because}) if after.down_because else ("relay_up", {})


def _described(hold: Hold) -> dict[str, object]:
    return {"error": hold.error, **({"domain": hold.scope.domain} if hold.scope.domain else {"kind": hold.kind})}


def _stored(hold: Hold) -> dict[str, object]:
    return _described(hold) | {"kind_hash": hold.scope.kind, "since": hold.since, "covers_until": hold.covers_until}
