"""A sender builds a mail ahead. If the relay then holds that sender up, the mail must not wait for it."""

import pytest

from tests.support.waiting import until

HELD, NEXT = "user20@example.com", "user21@example.com"


@pytest.fixture(autouse=True)
def _a_sender_is_held_up_in_mid_drain(site, relay, gate):
    site.configure(smtp={"connections": 1})
    site.insert_many(40)
    relay.on("RCPT", gate.hold, to=HELD)
    site.start()
    gate.wait_for()


def test_another_daemon_sends_all_the_rest(site, relay):
    site.start()
    until(lambda: len(relay.mails) == 39)
    assert HELD not in relay.received()


def test_a_block_meanwhile_is_obeyed(site, relay, gate):
    until(lambda: site.count("queue", "claim IS NOT NULL") == 1)
    site.cli("suppressions", "add", NEXT, "--block")
    gate.open()
    assert [row.recipient for row in site.drained() if row.status == "suppressed"] == [NEXT]
    assert len(relay.mails) == 39


def test_a_pause_meanwhile_is_obeyed(site, relay, gate):
    site.cli("pause")
    site.daemons[0].wait_for("route_paused")
    gate.open()
    until(lambda: not site.count("queue", "claim IS NOT NULL"))
    assert (len(relay.mails), relay.mails[-1].recipients) == (21, [HELD])
