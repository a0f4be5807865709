"""Mail that keeps failing is held, and other mail goes past it."""

import itertools

import pytest

from notifyd.policy.replies import Stage
from tests.policy.simulation.checks import (
    HOUR,
    MINUTE,
    STAGES,
    assert_good_mail_went_once,
    busiest_minute,
    event_names,
    seconds_to_send,
    seconds_until_finished,
    statuses,
    warmed_up,
    with_good_mail,
)
from tests.policy.simulation.relays import (
    DROP,
    SILENCE,
    Dislike,
    Greylisting,
    ModelRelay,
    Refusal,
    SenderRefusal,
    reply,
)
from tests.policy.simulation.world import World

ZORP = reply("554 zorp")
REFUSALS_OF_A_SENDER = [
    SenderRefusal(Stage.MAIL, reply("553 5.7.1 Sender address rejected: not owned by user")),
    SenderRefusal(Stage.RCPT, reply("553 5.7.1 Sender address rejected: not owned by user")),
    SenderRefusal(Stage.DOT, reply("554 5.2.252 SendAsDenied")),
]


def gaps(times):
    return [round(later - earlier) for earlier, later in itertools.pairwise(times)]


def tried_at(relay, since=0):
    return [time for time, _ in relay.transactions if time > since]


@pytest.mark.parametrize("nonsense", [False, True])
@pytest.mark.parametrize("fault", REFUSALS_OF_A_SENDER, ids=lambda fault: fault.stage)
def test_a_refused_sender_holds_up_no_other_mail(fault, nonsense):
    relay = ModelRelay([fault, Greylisting(Stage.RCPT, reply("450 4.2.0 Greylisted"))], speaks_nonsense=nonsense)
    world = warmed_up(relay)
    refused = world.insert(["held"] * 400, sender="refused")
    [reset] = world.insert(["grey"], priority=10)
    assert with_good_mail(world, 3 * MINUTE) < 0.5
    assert reset.finished - reset.created < MINUTE + 1
    assert event_names(world) == ["mail_held", "relay_down", "relay_up"]
    assert (statuses(refused), sum(each.row.tries_spent for each in refused) <= 5) == ({"incomplete": 400}, True)


def test_a_refused_probe_is_not_taken_for_a_surplus_connection():
    world = warmed_up(ModelRelay([SenderRefusal(Stage.MAIL, reply("421 zorp"))]))
    world.insert(["held"] * 20, sender="refused")
    world.run_for(20)
    seconds_until_finished(world, world.insert(["good"] * 600))
    assert [time for time in world.times_of("relay_crowded") if time > 30] == []


def test_a_sender_is_held_although_other_mail_goes_between_its_failures():
    world = warmed_up(ModelRelay([SenderRefusal(Stage.DOT, ZORP)]))
    for _ in range(200):
        world.insert(["held"], sender="refused")
        assert with_good_mail(world, 1) < 0.5
    assert event_names(world) == ["mail_held", "relay_down", "relay_up"]


def test_failures_with_accepted_mail_of_their_kind_between_them_are_no_hold():
    world = warmed_up(ModelRelay([Dislike(Stage.DOT, ZORP)]), connections=1)
    for sender in "abcdef":
        world.insert((["bad"] * 4 + ["good"]) * 3, sender=sender)
    world.run_for(30)
    assert world.events == []


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("refusal", ["554 zorp", "550 5.1.1 zorp", "451 zorp", "421 zorp"])
@pytest.mark.parametrize(("kinds", "rows"), [(1, 40), (3, 10), (20, 6), (100, 1)])
def test_a_lasting_refusal_is_one_outage_with_few_probes(stage, refusal, kinds, rows):
    relay = ModelRelay([Refusal(stage, reply(refusal), start=10, end=5 * MINUTE)], round_trip=0.001)
    world = warmed_up(relay)
    entries = [each for kind in range(kinds) for each in world.insert(["good"] * rows, sender=f"shop{kind}")]
    world.run_until(4 * MINUTE)
    assert len(world.tries_spent) <= 5 + 3
    assert len(relay.refusals) < 450
    assert busiest_minute(relay.refusals, 3 * MINUTE, 4 * MINUTE) <= 12
    [urgent] = world.insert(["good"], priority=1)
    world.run_for(1)
    assert urgent.recipients in [recipients for _, recipients in relay.transactions]
    world.run_until(5 * MINUTE)
    assert seconds_until_finished(world, [*entries, urgent]) < MINUTE
    assert (len(world.times_of("relay_down")), len(world.times_of("relay_up"))) == (1, 1)
    assert statuses(entries) == {"done": kinds * rows}


@pytest.mark.parametrize("kinds", [1, 40])
def test_mail_that_keeps_coming_in_an_outage_widens_the_hold(kinds):
    relay = ModelRelay([Refusal(Stage.DOT, ZORP, start=10, end=10 * MINUTE)])
    world = warmed_up(relay, connections=1)
    entries = []
    while world.now < 10 * MINUTE:
        entries += world.insert(["good"], sender=f"shop{len(entries) % kinds}")
        world.run_for(1)
    assert busiest_minute(relay.refusals, 5 * MINUTE, 10 * MINUTE) <= 18
    assert (len(world.tries_spent), len(world.times_of("relay_down"))) == (5, 1)
    assert seconds_until_finished(world, entries) < MINUTE


def test_new_mail_of_the_same_kind_goes_past_and_a_new_fault_is_a_new_outage():
    relay = ModelRelay([Refusal(Stage.DOT, ZORP, start=100, end=200), Dislike(Stage.DOT, ZORP)])
    world = warmed_up(relay)
    world.insert(["bad"] * 400)
    world.run_for(2)
    assert with_good_mail(world, 80) < 0.5
    assert event_names(world) == ["mail_held", "relay_down", "relay_up"]
    with_good_mail(world, 50)
    assert event_names(world)[3:] == ["relay_down"]


def test_a_widened_hold_delays_newer_rows_only_for_its_pause():
    world = warmed_up(ModelRelay([Dislike(Stage.DOT, ZORP)]))
    waits = []
    for bursts in (2, 3):
        for _ in range(bursts):
            world.run_for(10)
            world.insert(["bad"] * 200)
        world.run_for(0.5)
        waits.append(seconds_to_send(world))
    assert (0.5 < waits[0] < 2, 3.5 < waits[1] < 5) == (True, True)


@pytest.mark.parametrize("stage", [Stage.DATA, Stage.DOT])
def test_good_rows_among_bad_ones_of_their_kind_wait_their_turn(stage):
    world = warmed_up(ModelRelay([Dislike(stage, ZORP)]))
    world.insert(["bad"] * 150)
    good = world.insert(["good"] * 20)
    world.insert(["bad"] * 150)
    assert 25 < seconds_until_finished(world, good) < 40


def test_a_good_kind_behind_many_bad_kinds_is_soon_found():
    world = warmed_up(ModelRelay([SenderRefusal(Stage.DOT, ZORP)]))
    for _, kind in itertools.product(range(50), range(10)):
        world.insert(["bad"], sender=f"refused{kind}")
    assert seconds_until_finished(world, world.insert(["good"] * 20)) < 5


def test_the_hold_on_all_mail_probes_only_the_rows_that_no_other_hold_has():
    relay = ModelRelay([SenderRefusal(Stage.DOT, ZORP)])
    world = warmed_up(relay)
    for kind in range(8):
        world.insert(["bad"] * 20, sender=f"refused{kind}")
    good = world.insert(["good"])
    assert seconds_until_finished(world, good) < 5


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [(reply("451 Rate limit exceeded"), [1, 2, 4, 6, 6, 6, 6]), (DROP, [1, 2, 4, 8, 16, 32, 60])],
    ids=["the account", "doubt"],
)
def test_after_some_replies_the_next_probe_waits(refusal, expected):
    relay = ModelRelay([Refusal(Stage.DOT, refusal, start=10, end=300), Refusal(Stage.DOT, refusal, start=400)])
    world = warmed_up(relay, connections=1)
    for start in (10, 400):
        world.run_until(start)
        world.insert(["good"] * 30)
        world.run_for(200)
        assert [gap for gap in gaps(tried_at(relay, start)[4:]) if gap][:7] == expected


@pytest.mark.parametrize("obstacle", ["no connection", "a full limit"])
def test_no_probe_is_claimed_while_none_could_go(obstacle):
    relay = ModelRelay([Refusal(Stage.DOT, ZORP, start=10)])
    world = warmed_up(relay)
    world.insert(["good"] * 20)
    world.run_for(5)
    relay.faults += [Refusal(Stage.CONNECT, DROP)] * (obstacle == "no connection")
    world.limit_is_full_until = HOUR * (obstacle == "a full limit")
    records = world.records
    world.run_for(2 * MINUTE)
    assert world.records - records < 20


def test_probes_go_one_at_a_time():
    relay = ModelRelay([Refusal(Stage.DOT, ZORP, start=10)], dot_takes=3)
    world = warmed_up(relay)
    world.insert(["good"] * 30)
    world.run_for(MINUTE)
    assert set(gaps(tried_at(relay, 30))) == {3}


def test_an_accepted_probe_gives_each_other_hold_one_at_once():
    world = warmed_up(ModelRelay([SenderRefusal(Stage.DOT, ZORP, end=5 * MINUTE)]))
    entries = []
    for kind in range(12):
        entries += world.insert(["good"] * 6, sender=f"refused{kind}")
        with_good_mail(world, 1)
    world.run_until(5 * MINUTE)
    assert len(world.times_of("mail_held")) == 12
    seconds_until_finished(world, entries)
    released = world.times_of("mail_released")
    assert (len(released), released[-1] - released[0] < 2) == (12, True)


def test_holds_take_turns():
    relay = ModelRelay([SenderRefusal(Stage.DOT, ZORP, "refused for ever"), SenderRefusal(Stage.DOT, ZORP, end=200)])
    world = warmed_up(relay)
    world.insert(["bad"] * 50, sender="refused for ever")
    good = world.insert(["good"] * 50, sender="refused")
    assert seconds_until_finished(world, good) < 210


def test_a_dead_address_does_not_end_a_hold_that_began_at_the_dot():
    world = warmed_up(ModelRelay([Dislike(Stage.RCPT, reply("550 5.1.1 zorp")), Refusal(Stage.DOT, ZORP, start=10)]))
    entries = world.insert(["good"] * 20 + ["bad"] * 5)
    world.run_for(MINUTE)
    assert (statuses(entries), event_names(world)) == ({"incomplete": 25}, ["mail_held", "relay_down"])


@pytest.mark.parametrize("refusal", [ZORP, reply("550 5.4.5 zorp")], ids=str)
def test_held_rows_go_to_the_fallback_and_so_does_new_mail_that_fails(refusal):
    relay, fallback = ModelRelay([Refusal(Stage.DOT, refusal, start=10, end=5 * MINUTE)]), ModelRelay()
    world = warmed_up(relay, fallback)
    world.insert(["good"] * 50)
    world.run_for(5)
    assert len(fallback.accepted) >= 45
    assert with_good_mail(world, 280, every=10) < 1
    world.run_until(6 * MINUTE + 1)
    taken = len(fallback.accepted)
    with_good_mail(world, 10)
    assert (len(fallback.accepted), event_names(world)) == (
        taken,
        ["mail_held", "relay_down", "relay_up", "mail_released"],
    )
    assert_good_mail_went_once(world, relay, fallback)


def test_a_slow_fallback_with_held_rows_holds_up_no_other_mail():
    relay, fallback = ModelRelay([SenderRefusal(Stage.DOT, ZORP)]), ModelRelay(dot_takes=3)
    world = warmed_up(relay, fallback)
    world.insert(["held"] * 300, sender="refused")
    assert with_good_mail(world, 30) < 0.5
    assert {address[:4] for _, address in fallback.accepted} == {"held"}


def test_a_relay_stays_down_when_the_held_rows_are_cancelled():
    relay = ModelRelay([Refusal(Stage.DOT, ZORP, start=10, end=10 * MINUTE)])
    world = warmed_up(relay)
    entries = world.insert(["good"] * 20)
    world.run_for(100)
    world.queue.cancel(entries)
    claims = world.claims
    world.run_until(10 * MINUTE)
    assert event_names(world) == ["mail_held", "relay_down"]
    assert world.claims - claims < 25 * MINUTE
    with_good_mail(world, 3)
    assert event_names(world)[2:] == ["relay_up", "mail_released"]


def test_an_empty_hold_ends_a_minute_after_its_last_failure_if_other_mail_goes():
    world = warmed_up(ModelRelay([SenderRefusal(Stage.DOT, ZORP)]))
    entries = world.insert(["bad"] * 5, sender="refused")
    with_good_mail(world, 200)
    assert (len(world.times_of("mail_held")), len(world.tries_spent)) == (1, 5)
    world.queue.cancel(entries)
    with_good_mail(world, 70)
    assert event_names(world)[-1] == "mail_released"


def test_an_empty_hold_ends_as_soon_as_newer_mail_of_its_kind_goes():
    world = warmed_up(ModelRelay([Dislike(Stage.DOT, ZORP)]))
    world.insert(["bad"] * 5)
    world.run_for(2)
    with_good_mail(world, 2)
    assert event_names(world) == ["mail_held", "relay_down", "relay_up", "mail_released"]


def test_mail_that_was_under_way_when_a_hold_began_does_not_end_it():
    world = warmed_up(ModelRelay([Refusal(Stage.MAIL, ZORP, start=11)], dot_takes=3))
    [under_way] = world.insert(["good"])
    world.run_for(1)
    world.insert(["good"] * 5)
    world.run_for(10)
    assert (under_way.row.status, event_names(world)) == ("done", ["mail_held", "relay_down"])


def test_the_hold_on_all_mail_lasts_while_it_has_rows():
    world = warmed_up(ModelRelay([SenderRefusal(Stage.DOT, ZORP)]))
    for _, kind in itertools.product(range(10), range(8)):
        world.insert(["bad"], sender=f"refused{kind}")
    world.run_for(1)
    with_good_mail(world, 20)
    assert event_names(world) == ["mail_held", "relay_down", "relay_up"]


def test_a_hold_does_not_name_the_recipient_who_may_be_erased():
    world = World(ModelRelay([Refusal(Stage.RCPT, reply("554 <good4@example.com>: No"))]), connections=1)
    world.insert(["good"] * 5)
    world.run_for(1)
    assert [hold.error for state in world.states.values() for hold in state.holds] == ["554 <…>: No"]


def test_a_fallback_gets_no_mail_that_the_first_relay_takes():
    fallback = ModelRelay()
    world = warmed_up(ModelRelay(), fallback)
    seconds_until_finished(world, world.insert(["good"] * 100))
    assert fallback.transactions == []


def test_a_fallbacks_hold_ends_once_the_fallback_is_not_needed():
    first, fallback = (
        ModelRelay([Refusal(Stage.CONNECT, DROP, start=10, end=30)]),
        ModelRelay([Refusal(Stage.DOT, ZORP)]),
    )
    world = warmed_up(first, fallback)
    seconds_until_finished(world, world.insert(["good"] * 20))
    world.run_for(2 * MINUTE)
    assert (len(world.times_of("relay_down", 1)), len(world.times_of("relay_up", 1))) == (1, 1)


@pytest.mark.parametrize("stage", [Stage.MAIL, Stage.RCPT], ids=["pipelined", "RCPT"])
@pytest.mark.parametrize("connections", [3, 8])
def test_a_domain_that_never_answers_is_held_after_one_timeout_and_takes_one_connection(stage, connections):
    relay = ModelRelay([Dislike(stage, SILENCE, "@silent", end=20 * MINUTE)])
    world = warmed_up(relay, connections=connections)
    seconds_to_send(world, domain="other.example")
    silent = world.insert(["good"] * 12, domain="silent.example")
    assert seconds_to_send(world) < 31
    silent += [each for n in range(2) for each in world.insert(["good"] * 12, domain=f"silent{n}.example")]
    world.run_for(3 * MINUTE)
    assert with_good_mail(world, 10 * MINUTE, every=5) < 0.5
    probes = [time for time, recipients in relay.transactions if "@silent" in recipients[0] and time > 5 * MINUTE]
    assert (min(gaps(probes)) >= 60, len(world.times_of("mail_held"))) == (True, 3)
    assert 3 <= len(world.tries_spent) <= 15
    world.run_until(20 * MINUTE)
    assert seconds_until_finished(world, silent) < 95


def test_a_silent_domain_is_no_control_for_itself():
    world = warmed_up(ModelRelay([Dislike(Stage.RCPT, SILENCE, "@silent", start=10)]), domain="silent.example")
    world.insert(["good"] * 12, domain="silent.example")
    assert seconds_to_send(world) < 31


def test_a_silent_domain_delays_no_other_holds_probes():
    relay = ModelRelay([Dislike(Stage.RCPT, SILENCE, "@silent"), Refusal(Stage.DOT, ZORP, start=50, end=300)])
    world = warmed_up(relay)
    world.insert(["bad"] * 12, domain="silent.example")
    world.run_until(50)
    good = world.insert(["good"] * 20)
    assert seconds_until_finished(world, good) < 260
    assert max(gaps([time for time, recipients in relay.transactions if time > 50 and "good" in recipients[0]])) <= 12


def test_a_relay_that_answers_no_rcpt_at_all_is_down():
    world = warmed_up(ModelRelay([Refusal(Stage.RCPT, SILENCE, start=10)]))
    for n in range(20):
        world.insert(["good"], domain=f"m{n}.example")
    world.run_for(3 * MINUTE)
    assert (event_names(world), world.tries_spent) == (["mail_held", "relay_down"], [])


def test_a_run_goes_on_while_its_probes_are_untried_rows():
    world = warmed_up(ModelRelay([Dislike(Stage.DOT, ZORP)]))
    world.insert(["bad"] * 30)
    world.run_for(20)
    assert 14 < min(end for end in world.run_ends if end > 10) < 17


def test_a_hold_outlives_a_reload_and_gets_a_probe_at_once():
    relay = ModelRelay([Refusal(Stage.DOT, DROP, start=10, end=200)])
    world = warmed_up(relay)
    entries = world.insert(["good"] * 20)
    world.run_until(200)
    world.reload()
    assert seconds_until_finished(world, entries) < 65
    assert world.times_of("relay_up")[0] < 200.2
    assert event_names(world) == ["mail_held", "relay_down", "mail_released", "relay_up"]
