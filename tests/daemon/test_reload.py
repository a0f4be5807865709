"""SIGHUP."""

import signal
from collections import Counter

from tests.support.network import free_port
from tests.support.relay import Relay
from tests.support.waiting import until


def test_a_reload_moves_to_the_new_relay_and_lets_a_slow_send_finish(site, relay, gate):
    site.configure(processor={"lease": "2s", "shutdown_grace": "100ms"})
    relay.on("dot", gate.hold)
    addresses = site.insert_many(200)
    daemon = site.start()
    gate.wait_for(3)
    with Relay() as new:
        site.configure(smtp={"port": new.port})
        daemon.send(signal.SIGHUP)
        assert daemon.wait_for("settings_reloaded")["relays"] == [f"127.0.0.1:{new.port}"]
        until(lambda: len(new.mails) == 197)
        site.let_time_pass(3)  # longer than the lease and the grace
        gate.open()
        assert {(row.status, row.uncertain_attempts) for row in site.drained()} == {("done", 0)}
        assert relay.received() + new.received() == Counter(addresses)
    assert daemon.stop() == 0


def test_reloads_in_mid_drain_repeat_nothing(site, relay):
    site.configure(processor={"lease": "1h"})
    daemon, addresses = site.start(), []
    for reloads in range(1, 4):
        addresses += site.insert_many(200)
        daemon.send(signal.SIGHUP)
        daemon.wait_for("settings_reloaded", reloads)
    assert {(row.status, row.retries_left) for row in site.drained()} == {("done", 29)}
    assert relay.received() == Counter(addresses)


def test_bad_settings_are_logged_and_the_old_ones_stay(site):
    daemon = site.start()
    site.configure(smtp={"hots": "x"})
    daemon.send(signal.SIGHUP)
    assert "did you mean host" in daemon.wait_for("settings_refused")["error"]
    assert site.finished(site.insert()).status == "done"


def test_a_reload_changes_the_log_and_the_intervals_and_names_what_needs_a_restart(site):
    daemon = site.start()
    site.configure(
        log={"level": "debug"}, janitor={"interval": "100ms"}, metrics={"listen": f"127.0.0.1:{free_port()}"}
    )
    site.configure(database={"url": site.url + "x"})
    daemon.send(signal.SIGHUP)
    assert daemon.wait_for("settings_reloaded")["needs_restart"] == ["database.url", "metrics.listen"]
    assert daemon.wait_for("janitor_finished", 3)["level"] == "debug"
    assert site.finished(site.insert()).status == "done"


def test_a_mended_password_ends_the_outage(site, relay):
    relay.extensions.append("AUTH PLAIN")
    relay.script = lambda step: "535 No" if step.stage == "AUTH" and step.session.login[2] == "old" else None
    site.configure(smtp={"username": "shop", "password": "old"})
    row_id = site.insert()
    daemon = site.start()
    daemon.wait_for("relay_down")
    site.configure(smtp={"password": "new"})
    daemon.send(signal.SIGHUP)
    daemon.wait_for("relay_up")
    assert (site.finished(row_id).retries_left, len(daemon.events("relay_down"))) == (29, 1)
