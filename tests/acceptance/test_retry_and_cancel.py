from concurrent.futures import ThreadPoolExecutor

import pytest


def test_retry_makes_a_waiting_row_due_and_wakes_the_daemon(site, relay):
    relay.on("RCPT", "451 4.3.0 Try later", times=1)
    row_id = site.insert()
    site.start().wait_for("message_deferred")
    assert site.cli("retry", row_id).stdout == f"row {row_id}: is due now\n"
    assert (site.finished(row_id).status, site.count("messages")) == ("done", 1)


def test_retry_sends_a_new_row_to_those_who_did_not_get_it(site, relay):
    relay.on("RCPT", "550 5.1.1 No such user", to="bo@example.com", times=1)
    row_id = site.insert("ana@example.com, bo@example.com", idempotency_key="invoice-1", metadata={"order": 1})
    site.run_once()
    record = site.row(row_id)
    [result] = site.json("retry", row_id)
    site.run_once()

    copy = site.row(result["new_id"])
    assert (copy.status, copy.retry_of, copy.metadata, site.row(row_id)) == ("done", row_id, {"order": 1}, record)
    assert [mail.recipients for mail in relay.mails] == [["ana@example.com"], ["bo@example.com"]]
    assert copy.message_id != record.message_id
    assert f"already retried as row {copy.id}" in site.cli("retry", row_id, expect=1).stderr
    assert "every recipient got it" in site.cli("retry", copy.id, expect=1).stderr
    assert site.json("show", row_id)["retried_as"] == copy.id


@pytest.mark.parametrize("ended", [{"status": "uncertain"}, {"retries_left": 0}, {"expires_at": "2020-01-01"}])
def test_retry_of_a_row_that_is_still_in_the_queue_keeps_its_key(site, relay, ended):
    site.cli("retry", site.insert(idempotency_key="k", **ended))
    site.run_once()
    site.insert(idempotency_key="k")
    site.run_once()
    assert ([row.status for row in site.rows()][1:], len(relay.mails)) == (["done", "duplicate"], 1)


def test_retrying_the_same_filter_twice_sends_once(site, relay):
    for status in ("expired", "expired", "rejected", "uncertain", "cancelled", "done"):
        site.insert(f"{status}@example.com", status=status)
    site.run_once()
    assert [each["id"] for each in site.json("retry", "--since", "1h", "--dry-run")] == [1, 2, 3]
    assert site.count("queue") == 0

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: site.cli("retry", "--status", "expired"), range(2)))
    site.run_once()
    site.cli("retry", "--status", "expired")
    site.run_once()
    assert relay.received() == {"expired@example.com": 2}


def test_only_a_retry_by_id_sends_a_scheduled_row_early(site):
    failed, scheduled = site.insert(next_try_at="2999-01-01"), site.insert(send_after="2999-01-01")
    assert [each["id"] for each in site.json("retry", "--status", "incomplete")] == [failed]
    site.cli("retry", scheduled)
    assert site.json("status")["due"] == 2


def test_retry_refuses_a_purged_row_and_one_whose_key_has_been_used_since(site):
    superseded = site.insert(status="expired", idempotency_key="k")
    site.run_once()
    site.insert(idempotency_key="k")
    assert "used by row 2" in site.cli("retry", superseded, expect=1).stderr
    site.configure(janitor={"body_retention": 0})
    purged = site.insert(status="expired")
    site.run_once()
    assert "body was purged" in site.cli("retry", purged, expect=1).stderr
    assert site.count("queue") == 0


def test_cancel(site, relay):
    first, second = site.insert(), site.insert("bo@example.com")
    assert site.cli("cancel", first).stdout == f"row {first}: cancelled\n"
    site.run_once()
    assert (site.row(first).status, relay.received()) == ("cancelled", {"bo@example.com": 1})
    results = site.json("cancel", first, second, expect=1)
    assert [each["detail"] for each in results] == ["was cancelled already", "too late: it is done already"]


def test_cancel_says_when_the_relay_has_the_mail(site, relay, gate):
    relay.on("dot", gate.hold)
    row_id = site.insert()
    site.start()
    gate.wait_for()
    assert "too late: the relay has it" in site.cli("cancel", row_id, expect=1).stderr
    gate.open()
    assert site.finished(row_id).status == "done"


def test_cancel_says_who_has_had_the_mail(site, relay):
    relay.on("RCPT", "451 4.3.0 Try later", to="bo@example.com")
    row_id = site.insert("ana@example.com, bo@example.com")
    site.run_once()
    assert "too late for ana@example.com" in site.cli("cancel", row_id, expect=1).stderr
    assert site.row(row_id).status == "partial"


def test_cancel_does_not_hang_on_a_locked_row(site):
    row_id = site.insert()
    with site.transaction("SELECT FROM notifyd.queue FOR UPDATE"):
        assert "locked" in site.cli("cancel", row_id, expect=1).stderr
