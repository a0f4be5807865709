"""Model relays with faults and words drawn at random. A failing seed replays exactly. SEEDS=1000 tries more."""

import os
import random

import pytest

from notifyd.policy.replies import Stage
from tests.policy.simulation.checks import (
    DAY,
    HOUR,
    MINUTE,
    STAGES,
    assert_good_mail_went_once,
    busiest_minute,
    seconds_until_finished,
    statuses,
    warmed_up,
)
from tests.policy.simulation.relays import (
    DROP,
    SILENCE,
    ConnectionCap,
    Dislike,
    Greylisting,
    Limit,
    ModelRelay,
    OnlyCountedAddresses,
    OnlyItsOwnDomain,
    Refusal,
    SenderRefusal,
    reply,
)

CODES = [421, 432, 450, 451, 452, 454, 501, 530, 550, 551, 552, 553, 554]
DETAILS = ["", "0.0", "1.1", "1.2", "2.2", "4.5", "5.3", "7.0", "7.1", "7.9"]
WORDS = ["zorp blick", "Rate limit exceeded", "No such user", "mailbox unavailable", "Sending paused", "Relay denied"]


def any_refusal(chance):
    code, detail = chance.choice(CODES), chance.choice(DETAILS)
    return reply(f"{code} {f'{code // 100}.{detail} ' if detail else ''}{chance.choice(WORDS)}")


def any_relay(chance):
    return ModelRelay(round_trip=chance.choice([0.001, 0.02, 0.08]), pipelining=chance.random() < 0.6)


def any_limit(chance):
    stage = chance.choice(STAGES)
    count, window = chance.choice([(10, MINUTE), (1, 6), (1, 0.1), (5, 1), (2, 0.3), (30, 10)])
    counts_at = chance.choice([stage, Stage.DOT])
    return Limit(stage, any_refusal(chance), count, window, slides=chance.random() < 0.6, counts_at=counts_at)


def finish_good_mail(world, *relays):
    seconds_until_finished(world, [entry for entry in world.queue.entries if entry.is_good], at_most=6 * HOUR)
    assert_good_mail_went_once(world, *relays)


def refusal_of_the_account(seed):
    chance = random.Random(seed)
    relay, lasts = any_relay(chance), chance.choice([3, 20, 200])
    fallbacks = [ModelRelay()] * (chance.random() < 0.3)
    world = warmed_up(relay, *fallbacks, seed=seed, connections=chance.choice([1, 3, 8]))
    start = world.now + chance.choice([0, 0.1])
    stage = chance.choice([Stage.CONNECT, *STAGES])
    relay.faults.append(Refusal(stage, any_refusal(chance), start=start, end=start + lasts))
    world.insert(["good"] * 30 + ["good,good,good"] * 5)
    world.run_until(start + lasts)
    before_the_end = len(relay.accepted) + sum(len(each.accepted) for each in fallbacks)
    world.run_for(MINUTE + 5)

    assert_good_mail_went_once(world, relay, *fallbacks)
    assert len({entry.row.id for _, entry in world.tries_spent}) <= 5 + world.settings.smtp.connections
    if lasts > MINUTE and relay.onsets:
        assert len(world.times_of("relay_down")) <= 1
        assert not fallbacks or before_the_end == 46
        assert sum(time < start + lasts for time, _ in relay.transactions) <= 350 + lasts / 6
    return world


def rolling_limit(seed):
    chance = random.Random(seed)
    relay = any_relay(chance)
    world = warmed_up(relay, seed=seed, connections=chance.choice([1, 3, 8]))
    relay.faults.append(any_limit(chance))
    world.insert(["good"] * 25 + ["good,good"] * 3)
    finish_good_mail(world, relay)
    assert len({entry.row.id for _, entry in world.tries_spent}) <= (5 + world.settings.smtp.connections) * relay.onsets
    return world


def trouble_with_recipients(seed):
    chance = random.Random(seed)
    relay = any_relay(chance)
    world = warmed_up(relay, seed=seed, connections=chance.choice([1, 3, 8]))
    relay.faults.append(Dislike(Stage.RCPT, DROP if chance.random() < 0.2 else any_refusal(chance)))
    names = ["bad"] * 20 + ["good"] * 5 + ["good,bad,good"] + ["bad"] * 5
    if chance.random() < 0.5:
        chance.shuffle(names)
    entries = world.insert(names)
    world.run_for(50)
    assert_good_mail_went_once(world, relay)
    world.run_for(50)
    assert not world.events
    assert all(entry.row.tries_spent for entry in entries)
    return world


def mixture(seed):
    chance = random.Random(seed)
    relays = [any_relay(chance) for _ in range(chance.choice([1, 1, 2]))]
    world = warmed_up(*relays, seed=seed, connections=chance.choice([1, 3, 8]))
    dislikes = [
        Dislike(Stage.RCPT, any_refusal(chance), "dead"),
        Dislike(chance.choice(STAGES[2:]), any_refusal(chance)),
    ]
    for relay in relays:
        start = chance.uniform(10, 100)
        outage = Refusal(chance.choice([Stage.CONNECT, *STAGES]), any_refusal(chance), start=start, end=start + 90)
        cap = ConnectionCap(Stage.CONNECT, any_refusal(chance), 2)
        relay.faults += chance.sample([outage, any_limit(chance), cap], 2) + dislikes
        relay.dot_takes = chance.choice([0, 0, 3])
    for _ in range(5):
        names = chance.choices(["good", "good,good", "dead", "bad"], [10, 2, 2, 1], k=6)
        world.insert(names, priority=chance.choice([0, 0, 5]), domain=chance.choice(["example.com", "example.org"]))
        world.run_for(chance.uniform(0, 60))
    finish_good_mail(world, *relays)
    return world


def relays_that_fool_one_witness(seed):
    """Each fault passes, so all mail is good but that to dead addresses."""
    chance = random.Random(seed)
    relays = [any_relay(chance) for _ in range(chance.choice([1, 1, 2]))]
    world = warmed_up(*relays, seed=seed, connections=chance.choice([1, 3, 8]), domain="own.example")
    for relay in relays:
        faults = [
            OnlyItsOwnDomain(Stage.RCPT, reply("554 5.7.1 Relay access denied")),
            OnlyCountedAddresses(Stage.RCPT, reply("550 5.4.5 Daily user sending quota exceeded")),
            Refusal(Stage.DOT, reply("554 5.6.0 Message content rejected")),
            SenderRefusal(Stage.MAIL, reply("553 5.7.1 Sender address rejected: not owned by user")),
            SenderRefusal(Stage.DOT, reply("554 5.2.252 SendAsDenied")),
            Greylisting(Stage.RCPT, reply("450 4.2.0 Greylisted"), "1"),
            Dislike(Stage.RCPT, SILENCE, "@silent."),
        ]
        relay.speaks_nonsense = chance.random() < 0.5
        for fault in chance.sample(faults, 3):
            fault.start = chance.uniform(0, 100)
            fault.end = fault.start + (MINUTE if fault.reply.text.startswith("5.6.0") else chance.uniform(30, 400))
            relay.faults.append(fault)
        relay.faults.append(Dislike(Stage.RCPT, reply("550 5.1.1 No such user"), "dead"))
    for _ in range(8):
        world.insert(
            chance.choices(["good", "good,good", "dead"], [10, 1, 1], k=chance.choice([1, 12])),
            sender=chance.choice(["shop", "shop", "refused"]),
            priority=chance.choice([0, 0, 10]),
            domain=chance.choice(["own.example", "example.org", "example.org", "silent.example"]),
        )
        world.run_for(chance.uniform(0, 40))
    finish_good_mail(world, *relays)
    return world


SCENARIOS = [refusal_of_the_account, rolling_limit, trouble_with_recipients, mixture, relays_that_fool_one_witness]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "30"))))
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_rules_hold(scenario, seed):
    scenario(seed)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_seed_replays_exactly(scenario):
    first, second = scenario(1), scenario(1)
    assert (first.events, first.queue.entries) == (second.events, second.queue.entries)


def test_a_week():
    relay, fallback = ModelRelay(), ModelRelay()
    world = warmed_up(relay, fallback)
    chance = random.Random(0)
    dislikes = [Dislike(Stage.RCPT, reply("550 5.1.1 zorp"), "dead"), Dislike(Stage.DOT, reply("554 5.7.9 zorp"))]
    relay.faults += [
        Refusal(Stage.DOT, reply("554 zorp"), start=DAY, end=DAY + 3 * HOUR),
        Refusal(Stage.RCPT, reply("550 zorp"), start=3 * DAY, end=3 * DAY + HOUR),
        Refusal(Stage.CONNECT, DROP, start=4 * DAY, end=4 * DAY + HOUR),
        Limit(Stage.DOT, reply("554 5.7.0 zorp"), 10, MINUTE, start=5 * DAY),
        *dislikes,
    ]
    fallback.faults += [Refusal(Stage.MAIL, reply("451 zorp"), start=DAY + HOUR / 2, end=DAY + 1.5 * HOUR), *dislikes]
    while world.now < 7 * DAY:
        burst = chance.choice([1] * 30 + [40])
        world.insert(chance.choices(["good", "dead", "bad"], [200, 6, 1], k=burst), priority=chance.choice([0, 5]))
        world.run_for(chance.expovariate(1 / 600))
    world.run_for(HOUR)

    assert_good_mail_went_once(world, relay, fallback)
    assert sum(DAY <= time < DAY + 3 * HOUR for time in world.times_of("relay_down")) == 1
    assert busiest_minute(relay.refusals, DAY + 2 * HOUR, DAY + 3 * HOUR) <= 20
    dead = [entry for entry in world.queue.entries if entry.recipients[0].startswith("dead")]
    assert set(statuses(dead)) == {"rejected"}
    assert len(world.times_of("relay_up", 1)) == len(world.times_of("relay_down", 1)) >= 1
