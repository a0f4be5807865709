"""The rules of docs/guarantees.md, "Whose fault", against model relays. A failing seed replays exactly."""

import random
from collections import Counter

import pytest

from notifyd.model.rows import Status
from notifyd.policy.controls import Inquiry
from notifyd.policy.replies import Stage
from tests.simulation.relays import DROP, ConnectionCap, Dislike, Limit, ModelRelay, Refusal, reply
from tests.simulation.world import World

MINUTE, HOUR, DAY = 60, 3600, 86400
STAGES = [Stage.MAIL, Stage.RCPT, Stage.DATA, Stage.DOT]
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


def warmed_up(*relays, **options):
    """A world whose first relay has accepted mail before."""
    world = World(*relays, **options)
    world.insert(["good"])
    world.run_for(10)
    assert relays[0].accepted
    return world


def statuses(entries):
    return Counter(entry.row.status.value for entry in entries)


def assert_good_mail_went_once(world, *relays):
    good = [each for entry in world.queue.entries for each in entry.recipients if each.startswith("good")]
    assert Counter(address for relay in relays for _, address in relay.accepted) == Counter(good)


def busiest_minute(times):
    return max((sum(start <= each <= start + MINUTE for each in times[n : n + 99]) for n, start in enumerate(times)))


def refusal_of_the_account(seed):
    chance = random.Random(seed)
    relay, lasts = any_relay(chance), chance.choice([3, 20, 200])
    fallbacks = [ModelRelay()] * (chance.random() < 0.3)
    world = warmed_up(relay, *fallbacks, seed=seed, connections=chance.choice([1, 3, 8]))
    start = world.now + chance.choice([0, 0.1])
    relay.faults.append(Refusal(chance.choice([Stage.CONNECT, *STAGES]), any_refusal(chance), start, start + lasts))
    world.insert(["good"] * 30 + ["good,good,good"] * 5)
    world.run_until(start + lasts)
    before_the_end = len(relay.accepted) + sum(len(each.accepted) for each in fallbacks)
    world.run_for(5 * MINUTE)

    assert_good_mail_went_once(world, relay, *fallbacks)
    assert len({entry.row.id for _, entry in world.tries_spent}) <= 5
    if lasts > MINUTE and relay.onsets:
        assert len(world.times_of("relay_down")) <= 1
        assert not fallbacks or before_the_end == 46
        probes = [time for time, _ in relay.transactions if start + MINUTE < time < start + lasts]
        assert not probes or busiest_minute(probes) <= 12
    return world


def rolling_limit(seed):
    chance = random.Random(seed)
    relay = any_relay(chance)
    world = warmed_up(relay, seed=seed, connections=chance.choice([1, 3, 8]))
    relay.faults.append(any_limit(chance))
    world.insert(["good"] * 25 + ["good,good"] * 3)
    world.run_for(2 * HOUR)
    assert_good_mail_went_once(world, relay)
    assert len(world.tries_spent) <= 5 * relay.onsets
    return world


def trouble_with_recipients(seed):
    chance = random.Random(seed)
    relay = any_relay(chance)
    world = warmed_up(relay, seed=seed, connections=chance.choice([1, 3, 8]))
    relay.faults.append(Dislike(Stage.RCPT, DROP if chance.random() < 0.2 else any_refusal(chance)))
    kinds = ["bad"] * 20 + ["good"] * 5 + ["good,bad,good"] + ["bad"] * 5
    if chance.random() < 0.5:
        chance.shuffle(kinds)
    entries = world.insert(kinds)
    world.run_for(50)
    assert_good_mail_went_once(world, relay)
    world.run_for(50)
    assert not world.times_of("relay_down")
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
        outage = Refusal(chance.choice([Stage.CONNECT, *STAGES]), any_refusal(chance), start, start + 90)
        relay.faults += chance.sample([outage, any_limit(chance), ConnectionCap(any_refusal(chance), 2)], 2) + dislikes
        relay.dot_takes = chance.choice([0, 0, 3])
    for _ in range(5):
        kinds = chance.choices(["good", "good,good", "dead", "bad"], [10, 2, 2, 1], k=6)
        world.insert(kinds, priority=chance.choice([0, 0, 5]), domain=chance.choice(["example.com", "example.org"]))
        world.run_for(chance.uniform(0, 60))
    while not all(entry.finished for entry in world.queue.entries if entry.is_good) and world.now < 2 * HOUR:
        world.run_for(MINUTE)
    assert_good_mail_went_once(world, *relays)
    return world


SCENARIOS = [refusal_of_the_account, rolling_limit, trouble_with_recipients, mixture]


@pytest.mark.parametrize("seed", range(75))
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_rules_hold(scenario, seed):
    scenario(seed)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_seed_replays_exactly(scenario):
    first, second = scenario(1), scenario(1)
    assert (first.events, first.queue.entries) == (second.events, second.queue.entries)


def test_without_the_control_question_the_rules_break(monkeypatch):
    monkeypatch.setattr("notifyd.policy.controls.Controls.choose", lambda *_: [])
    with pytest.raises(AssertionError):
        trouble_with_recipients(0)


def test_with_a_control_question_that_always_passes_good_mail_is_rejected(monkeypatch):
    def hear(inquiry, _answers):
        inquiry.passed, inquiry.confirmed, inquiry.question = ["good"], set(inquiry._verdicts), []

    monkeypatch.setattr(Inquiry, "hear", hear)
    relay = ModelRelay([Refusal(Stage.RCPT, reply("550 zorp"), 10, 13)])
    world = warmed_up(relay)
    entries = world.insert(["good"] * 20)
    world.run_for(MINUTE)
    assert statuses(entries) == {"rejected": 20}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("refusal", ["554 zorp", "550 5.1.1 zorp", "451 zorp", "421 zorp"])
def test_a_lasting_refusal_is_one_outage_and_urgent_rows_are_still_tried(stage, refusal):
    relay = ModelRelay([Refusal(stage, reply(refusal), 10, 10 * MINUTE)])
    world = warmed_up(relay)
    entries = world.insert(["good"] * 100)
    world.run_for(5 * MINUTE)
    [urgent] = world.insert(["good"], priority=1)
    world.run_for(5)
    assert urgent.recipients in [recipients for _, recipients in relay.transactions]
    world.run_for(10 * MINUTE)
    assert (len(world.times_of("relay_down")), len(world.times_of("relay_up"))) == (1, 1)
    assert statuses(entries) == {"done": 100}


def test_a_relay_that_hangs_up_at_the_third_recipient_still_gets_all_of_them():
    relay = ModelRelay([Limit(Stage.RCPT, reply("421 zorp"), 2, 0.01, counts_at=Stage.RCPT)])
    world = warmed_up(relay)
    world.insert([",".join(["good"] * 6)])
    world.run_for(10 * MINUTE)
    assert_good_mail_went_once(world, relay)


def test_throttled_domains_that_fill_the_controls_are_no_outage():
    relay = ModelRelay()
    world = warmed_up(relay)
    domains = [f"m{n}.example" for n in range(4)]
    for domain in domains:
        world.insert(["bad"], domain=domain)
    world.run_for(5)
    relay.faults.append(Dislike(Stage.RCPT, reply("451 4.7.0 Rate limit exceeded for this destination")))
    for domain in domains:
        world.insert(["bad"] * 50, domain=domain)
        good = world.insert(["good"] * 5)
    world.run_for(30)
    assert (statuses(good), world.events) == ({"done": 5}, [])


def test_a_short_refusal_does_not_stop_the_search_among_bad_rows():
    refusal = reply("554 zorp")
    world = warmed_up(ModelRelay([Refusal(Stage.DOT, refusal, 10, 13), Dislike(Stage.DOT, refusal)]))
    world.insert(["good"] * 20)
    world.run_for(2 * MINUTE)
    entries = world.insert((["bad"] * 15 + ["good"]) * 20)
    world.run_for(3 * MINUTE)
    assert statuses(entries)["done"] == 20


def test_a_row_that_a_limit_never_has_room_for_is_not_rejected():
    relay = ModelRelay([Dislike(Stage.DOT, reply("554 zorp"), "wide")])
    world = warmed_up(relay)
    [wide] = world.insert([",".join(["wide"] * 8)])
    for _ in range(200):
        world.insert(["good"])
        world.run_for(30)
    assert (wide.row.status, wide.row.tries_spent > 6) == ("incomplete", True)


def test_a_list_of_dead_addresses_is_rejected_promptly():
    world = warmed_up(ModelRelay([Dislike(Stage.RCPT, reply("550 zorp"))]))
    entries = world.insert(["bad"] * 500)
    world.run_for(20)
    assert (statuses(entries), world.events) == ({"rejected": 500}, [])


def test_a_new_site_that_begins_with_dead_addresses_loses_five_to_the_guess():
    world = World(ModelRelay([Dislike(Stage.RCPT, reply("550 5.1.1 No such user"))]))
    entries = world.insert(["bad"] * 50)
    world.run_for(5 * MINUTE)
    assert (statuses(entries)["rejected"], len(world.times_of("relay_down"))) == (5, 1)
    world.insert(["good"])
    world.run_for(20)
    assert (statuses(entries), len(world.times_of("relay_up"))) == ({"rejected": 50}, 1)


@pytest.mark.parametrize("stage", [Stage.DATA, Stage.DOT])
@pytest.mark.parametrize("refusal", [reply("554 zorp"), reply("451 4.7.0 Rate limit exceeded"), DROP], ids=str)
@pytest.mark.parametrize("bad_priority", [0, 1])
def test_good_rows_among_many_that_fail_go_within_minutes(stage, refusal, bad_priority):
    relay = ModelRelay([Dislike(stage, refusal)])
    world = warmed_up(relay)
    world.insert(["bad"] * 150, priority=bad_priority)
    good = world.insert(["good"] * 20)
    world.insert(["bad"] * 150, priority=bad_priority)
    for wait in (3, 40, 100):
        world.run_for(wait)
        [urgent] = world.insert(["good"], priority=2)
        world.run_for(5)
        assert urgent.row.status is Status.DONE
    world.run_for(MINUTE)
    assert statuses(good) == {"done": 20}


@pytest.mark.parametrize("stage", [Stage.DATA, Stage.DOT])
def test_a_few_rows_that_keep_failing_between_accepted_mails_spend_tries_and_are_rejected(stage):
    world = warmed_up(ModelRelay([Dislike(stage, reply("554 5.7.9 Message not accepted for policy reasons"))]))
    bad = world.insert(["bad"] * 3)
    for _ in range(80):
        world.insert(["good"])
        world.run_for(30)
    assert ([(each.row.status, each.row.tries_spent) for each in bad], world.events) == ([("rejected", 6)] * 3, [])


def test_with_no_other_mail_a_failing_row_is_never_rejected():
    world = warmed_up(ModelRelay([Dislike(Stage.DOT, reply("554 zorp"))]))
    [bad] = world.insert(["bad"])
    world.run_for(7 * DAY)
    assert (bad.row.status, bad.row.tries_spent) == ("expired", 30)


def test_a_fallback_rejects_nothing_and_is_seen_to_recover_without_mail():
    first = ModelRelay([Refusal(Stage.CONNECT, DROP, 0, 100)])
    fallback = ModelRelay([Refusal(Stage.CONNECT, DROP, 30, 500), Dislike(Stage.RCPT, reply("550 5.1.1 zorp"))])
    world = World(first, fallback)
    entries = world.insert(["good"] * 5 + ["bad"] * 5)
    world.run_for(40)
    entries += world.insert(["good"])
    world.run_for(10 * MINUTE)
    assert statuses(entries) == {"done": 11}
    assert (len(world.times_of("relay_down", 1)), [500 < each < 570 for each in world.times_of("relay_up", 1)]) == (
        1,
        [True],
    )


def test_unanswered_dots_are_announced_once_they_take_up_every_connection():
    world = World(ModelRelay(dot_takes=100))
    world.insert(["good"] * 2)
    world.run_for(30)
    assert world.events == []
    world.insert(["good"])
    world.run_for(30)
    assert [35 <= time < 36 for time in world.times_of("relay_slow")] == [True]


def test_a_week():
    relay, fallback = ModelRelay(), ModelRelay()
    world = warmed_up(relay, fallback)
    chance, limit = random.Random(0), Limit(Stage.DOT, reply("554 5.7.0 zorp"), 10, MINUTE)
    dislikes = [Dislike(Stage.RCPT, reply("550 zorp"), "dead"), Dislike(Stage.DOT, reply("554 5.7.9 zorp"))]
    relay.faults += [
        Refusal(Stage.DOT, reply("554 zorp"), 1 * DAY, 2 * DAY),
        Refusal(Stage.RCPT, reply("550 zorp"), 3 * DAY, 3 * DAY + 6 * HOUR),
        Refusal(Stage.CONNECT, DROP, 4 * DAY, 4 * DAY + HOUR),
        *dislikes,
    ]
    fallback.faults += [Refusal(Stage.MAIL, reply("451 zorp"), 1.5 * DAY, 1.6 * DAY), *dislikes]
    while world.now < 7 * DAY:
        if world.now > 5 * DAY and limit not in relay.faults:
            relay.faults.append(limit)
        burst = chance.choice([1] * 30 + [40])
        world.insert(chance.choices(["good", "dead", "bad"], [200, 6, 1], k=burst), priority=chance.choice([0, 5]))
        world.run_for(chance.expovariate(1 / 600))
    world.run_for(HOUR)

    assert_good_mail_went_once(world, relay, fallback)
    assert sum(DAY <= time < 2 * DAY for time in world.times_of("relay_down")) == 1
    assert busiest_minute([time for time, _ in relay.transactions if 1.1 * DAY < time < 1.5 * DAY]) <= 12
    dead = [entry for entry in world.queue.entries if entry.recipients[0].startswith("dead")]
    assert set(statuses(dead)) == {"rejected"}
    assert len(world.times_of("relay_up", 1)) == len(world.times_of("relay_down", 1)) >= 1
