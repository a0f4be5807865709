"""`limits`, judged by what the relay got. Time passes by moving the stored counts into the past."""

from collections import Counter

from tests.support.site import assert_delivered_once_at_no_cost
from tests.support.waiting import until


def let_an_hour_pass(site):
    site.sql("UPDATE notifyd.usage SET ends_at = ends_at - interval '61 min'")
    site.sql("UPDATE notifyd.reservations SET held_until = held_until - interval '61 min'")


def test_no_window_holds_more_across_three_daemons_and_a_kill(site, relay, gate):
    site.configure(smtp={"limits": ["10 messages/h", "35 recipients/2h"]}, processor={"lease": "1s"})
    relay.script = lambda step: gate.hold() if step.stage == "dot" and len(relay.mails) >= 3 else None
    for n in range(40):
        site.insert(", ".join(f"user{n}.{each}@example.com" for each in range(1 + n % 3)))
    killed = site.start()
    gate.wait_for(3)
    daemons = [site.start() for _ in range(2)]
    killed.kill()
    gate.open()

    def sent_when_the_limit_is_reached():
        until(
            lambda: (
                site.json("status")["routes"]["default"]["limit_reached"]
                and not site.count("queue", "claim IS NOT NULL")
            )
        )
        return len(relay.mails), relay.received().total()

    assert sent_when_the_limit_is_reached()[0] == 10
    let_an_hour_pass(site)
    site.sql("DELETE FROM notifyd.leases")
    for daemon in daemons:  # a new one looks at once, and these would wait ten seconds
        daemon.stop()
    daemons = [site.start() for _ in range(3)]
    until(lambda: len(relay.mails) > 10)
    mails, recipients = sent_when_the_limit_is_reached()
    assert (10 < mails <= 20, 30 < recipients <= 35) == (True, True)


def test_a_limit_outlives_the_run_and_says_until_when(site, relay):
    site.configure(smtp={"limits": ["2 messages/m", "100 recipients/d"]})
    site.insert_many(10)
    for _ in range(3):
        site.run_once()
    assert (len(relay.mails), site.count("queue", "retries_left = 30 AND last_error IS NULL")) == (2, 8)
    reached = site.json("status")["routes"]["default"]["limit_reached"]
    last = "(SELECT max(handed_over_at) FROM notifyd.audit)"
    assert 50 < site.value(f"SELECT extract(epoch FROM %s::timestamptz - {last})", reached["until"]) < 70
    assert "has reached its limit of 2 messages/m, until 20" in site.cli("show", 10).stdout
    assert "has reached its limit" in site.cli("check").stdout


def test_a_limit_on_messages_does_not_count_recipients(site, relay):
    site.configure(smtp={"limits": ["30 messages/h"]})
    for n in range(30):
        site.insert(", ".join(f"user{n}.{each}@example.com" for each in range(8)))
    site.run_once()
    assert len(relay.mails) == 30


def test_a_mail_to_more_people_than_the_limit_goes_in_parts_at_one_try(site, relay):
    site.configure(smtp={"limits": ["4 recipients/h"]})
    addresses = [f"user{n}@example.com" for n in range(10)]
    site.insert(", ".join(addresses))
    for parts in (1, 2, 3):
        site.run_once()
        assert len(relay.mails) == parts
        let_an_hour_pass(site)
    assert [len(mail.recipients) for mail in relay.mails] == [4, 4, 2]
    assert_delivered_once_at_no_cost(site, relay, addresses)


def test_what_the_relay_refused_does_not_count(site, relay):
    site.configure(smtp={"limits": ["2 messages/d"], "connections": 1})
    relay.on("dot", "451 4.3.0 Try later", times=2)
    site.insert_many(6)
    site.run_once()
    assert Counter((row.status, row.retries_left) for row in site.rows()) == {
        ("incomplete", 29): 2,
        ("done", 29): 2,
        ("incomplete", 30): 2,
    }


def test_a_send_whose_daemon_died_counts(site, relay, gate):
    site.configure(smtp={"limits": ["1 message/h"]}, processor={"lease": "1s"})
    relay.on("dot", gate.hold, times=1)
    site.insert()
    daemon = site.start()
    gate.wait_for()
    daemon.kill()
    until(lambda: not site.count("leases", "ends_at > now()"))
    site.run_once(), site.run_once()
    assert (relay.count("DATA"), site.row(1).uncertain_attempts) == (1, 1)
