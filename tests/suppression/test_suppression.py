import itertools

import pytest

from tests.support.waiting import until

STOPS = {
    ("unsubscribed", "News"): ["news"],
    ("unsubscribed", None): ["news", "comments"],
    ("bounce", None): ["news", "comments"],
    ("complaint", "news"): ["news", "comments"],
    ("blocked", None): ["news", "comments", None, " "],
}


def suppress(site, address, category=None, reason="unsubscribed"):
    site.sql(
        "INSERT INTO notifyd.suppressions (address, category, reason) VALUES (%s, %s, %s)", address, category, reason
    )


def test_what_each_reason_stops_and_that_only_a_block_stops_essential_mail(site, relay):
    expected = {}
    for number, ((reason, category), stopped) in enumerate(STOPS.items()):
        suppress(site, f"User{number}@Example.com", category, reason)
        for each in ("news", "comments", None, " "):
            row_id = site.insert(f"uSER{number}@example.com", category=each)
            expected[row_id] = ("suppressed", 30) if each in stopped else ("done", 29)
    events = site.run_once()
    assert {row.id: (row.status, row.retries_left) for row in site.rows()} == expected
    assert (len(relay.mails), sum(each["event"] == "message_suppressed" for each in events)) == (9, 11)
    assert site.json("status")["errors"] == []


def test_however_either_side_writes_the_address(site, relay):
    forms = ["Jörg <jörg@straße.example>", " JÖRG@xn--strae-oqa.example\n"]
    forms += ["mailto:jörg@straße.example", "jörg@straße.example (Jörg)\xa0"]
    for number, (listed, written) in enumerate(itertools.product(forms, forms)):
        suppress(site, listed, str(number))
        site.insert(written, category=str(number))
    site.run_once()
    assert ({row.status for row in site.rows()}, relay.mails) == ({"suppressed"}, [])


@pytest.mark.parametrize("body", ["small", "x\n" * 50_000], ids=["small", "large"])
def test_each_recipient_is_checked_at_each_try(site, relay, body):
    suppress(site, "bo@example.com")
    relay.on("RCPT", "451 4.2.0 Later", to="cy@example.com")
    row_id = site.insert("ana@example.com, bo@example.com", bcc="cy@example.com", category="news", body_text=body)
    [event] = [each for each in site.run_once() if each["event"] == "message_suppressed"]
    assert event["recipients"] == ["bo@example.com"]
    suppress(site, "cy@example.com"), suppress(site, "ana@example.com")
    site.make_due()
    site.run_once()
    row = site.row(row_id)
    assert (row.status, relay.received()) == ("partial", {"ana@example.com": 1})
    assert [each["status"] for _, each in sorted(row.recipient_status.items())] == ["sent", "suppressed", "suppressed"]


def test_it_takes_effect_for_rows_that_wait_digests_included(site, relay):
    site.start()
    site.finished(site.insert(category="news"))
    site.insert(category="news", digest_key="k", send_after="2999-01-01", idempotency_key="k")
    site.insert(category="news", digest_key="k", send_after="2999-01-01")
    site.cli("suppressions", "add", "Ana <ANA@example.com>", "--category", "news")
    site.let_time_pass(0.25)  # for which an answer is used again
    site.cli("retry", 2)
    assert [row.status for row in site.drained()] == ["done", "merged", "merged", "suppressed"]
    assert "ana@example.com has unsubscribed from news" in site.cli("show", 4).stdout

    site.cli("suppressions", "remove", "ana@example.com")
    site.let_time_pass(0.25)
    site.cli("retry", 4)
    assert (site.drained()[-1].status, len(relay.mails)) == ("done", 2)


def test_only_a_clear_bad_address_at_rcpt_suppresses(site, relay):
    replies = {"gone": "550 5.1.1 No such user", "full": "552 5.2.2 Mailbox full", "spam": "550 5.7.1 Spam"}
    for name, reply in replies.items():
        relay.on("RCPT", reply, to=f"{name}@example.com")
    daemon = site.start()
    site.finished(site.insert())
    for name in replies:
        site.insert(f"{name}@example.com")
    until(lambda: len(daemon.events("message_rejected") + daemon.events("message_deferred")) == 3)
    assert [(each["address"], each["reason"]) for each in site.json("suppressions", "list")] == [
        ("gone@example.com", "bounce")
    ]
    assert site.finished(site.insert("gone@example.com", category="news")).status == "suppressed"
    relay.behave()
    assert site.finished(site.insert("gone@example.com")).status == "done"


def test_the_commands(site):
    assert "Added: ana@example.com is blocked" in site.cli("suppressions", "add", "ana@example.com", "--block").stdout
    assert "Already there" in site.cli("suppressions", "add", "ANA@example.com", "--block").stdout
    suppress(site, "joana@example.com", "news")

    def listed(*arguments):
        return [each["address"] for each in site.json("suppressions", "list", *arguments)]

    assert listed() == listed("ana@") == ["joana@example.com", "ana@example.com"]
    assert listed("Ana@example.com") == listed("--reason", "blocked") == ["ana@example.com"]
    assert "ana@example.com is blocked, since 20" in site.cli("list", "--recipient", "ana@example.com").stdout
    site.cli("suppressions", "add", "nobody", expect=2)
    site.cli("suppressions", "remove", "joana@example.com", "--category", "other", expect=1)
    site.cli("suppressions", "remove", "joana@example.com", "--category", "NEWS")
    assert listed() == ["ana@example.com"]
