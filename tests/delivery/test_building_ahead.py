"""A sender builds a mail ahead. If the relay then holds that sender up, the mail must not wait for it."""

from types import SimpleNamespace

import pytest

from notifyd.config.settings import Settings
from notifyd.delivery import followers
from notifyd.policy.actions import Record
from notifyd.policy.dispatcher import Dispatcher
from notifyd.policy.outcomes import Refuse
from tests.policy.simulation.queue import ModelQueue
from tests.support.waiting import until


class HeldUpSender:
    """It has sent row 0's dot with row 1's envelope, and has built row 2 ahead."""

    def __init__(self):
        settings = Settings(
            database={"url": "postgresql:///none"},
            mail={"sender": "shop@example.com"},
            smtp={"host": "relay.example", "connections": 1},
        )
        self.now, self.built, self.dispatcher = 0, [], Dispatcher(settings)
        queue = ModelQueue()
        for n in range(3):
            queue.insert([f"user{n}@example.com"], 0)
        [want] = self.call(Dispatcher.tick)
        self.call(Dispatcher.claimed, want, queue.claim(want._replace(limit=3), 0))
        slot, _ = self.dispatcher.actions[0]
        self.followers = followers.Followers(slot, self, self)
        self.followers.take()
        self.followers.build_ahead()
        assert self.built == [1, 2]

    def call(self, event, *arguments):
        return event(self.dispatcher, self.now, *arguments)

    def prepare(self, claimed):
        self.built.append(claimed.row.id)
        return followers.Ready(claimed, None, None, {}, ())

    def given_back(self):
        return [action.claimed.row.id for action in self.dispatcher.actions if isinstance(action, Record)]


@pytest.fixture
def sender(monkeypatch):
    sender = HeldUpSender()
    monkeypatch.setattr(followers, "time", SimpleNamespace(monotonic=lambda: sender.now))
    sender.followers.build_ahead()  # again, on the test's clock
    sender.built.clear()
    return sender


def test_the_mail_that_was_built_ahead_follows_without_being_built_again(sender):
    sender.followers.pop()
    sender.followers.take()
    assert (sender.followers.pop().claimed.row.id, sender.built) == (2, [])


def test_it_goes_back_to_the_queue_if_its_sender_is_held_up(sender):
    sender.now = 1
    sender.call(Dispatcher.tick)
    assert sender.given_back() == [2]


def test_a_block_meanwhile_is_obeyed(sender):
    sender.now, sender.prepare = 0.5, lambda _: Refuse("suppressed", "is blocked")
    sender.followers.pop()
    sender.followers.take()
    assert (sender.followers.pop(), sender.dispatcher.actions[-1].outcome.reason) == (None, "is blocked")


def test_a_pause_meanwhile_is_obeyed(sender):
    sender.call(Dispatcher.pauses_read, ["default"])
    sender.followers.pop()
    sender.followers.take()
    assert (sender.followers.pop(), sender.given_back()) == (None, [2])


def test_another_daemon_sends_all_the_rest(site, relay, gate):
    site.configure(smtp={"connections": 1}, processor={"lease": "1h", "interval": "200ms"})
    site.insert_many(40)
    relay.on("RCPT", gate.hold, to="user20@example.com")
    site.start()
    gate.wait_for()
    site.start()
    until(lambda: len(relay.mails) == 39)
    assert "user20@example.com" not in relay.received()
