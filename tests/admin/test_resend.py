from tests.support import cases


def test_a_done_mail_goes_again_as_a_new_mail_despite_its_key(site, relay):
    site.insert(bcc="bo@example.com", idempotency_key="invoice-1")
    assert "has not finished" in site.cli("resend", 1, expect=1).stderr
    site.run_once()
    assert "every recipient got it" not in site.cli("retry", 1, expect=1).stderr
    assert site.json("resend", 1)[0]["new_id"] == 2
    assert "as row 2" in site.cli("resend", 1, expect=1).stderr
    site.run_once()
    site.cli("resend", 1, "--to", "cy@example.com")
    site.run_once()
    assert relay.received() == {"ana@example.com": 2, "bo@example.com": 2, "cy@example.com": 1}
    assert (len({mail.header("Message-ID") for mail in relay.mails}), site.row(2).retry_of) == (3, 1)


def test_to_another_address_the_headers_and_the_unsubscribe_link_follow(site, relay):
    (site.directory / "t").mkdir()
    (site.directory / "t/body.txt").write_text("{{ unsubscribe_url }}")
    site.configure(templates={"path": "."}, unsubscribe={"url": "https://example.com/u"}, smtp={"connections": 1})
    site.insert(raw=b"To: ana@example.com\nCc: bo@example.com\nMessage-ID: <1@example.com>\n\nHi")
    site.insert(template="t", body_text=None, category="news")
    site.run_once()
    site.cli("resend", 1, "--to", "a@example.com, b@example.com", expect=2)
    for row_id in (1, 2):
        site.cli("resend", row_id, "--to", "Jörg <cy@example.com>")
    site.run_once()
    raw, templated = (mail.message for mail in relay.mails[2:])
    assert (raw["To"], raw["Cc"], raw["Message-ID"] != "<1@example.com>") == ("Jörg <cy@example.com>", None, True)
    assert f"<{templated.get_content()}>" == cases.literal_header(templated, "List-Unsubscribe")


def test_a_mail_whose_own_time_has_passed_stays_unsent(site, relay):
    site.insert(expires_at="2020-01-01"), site.insert("bo@example.com", retries_left=0)
    site.run_once()
    assert "expires_at has passed" in site.cli("resend", 1, expect=1).stderr
    assert [each["result"] for each in site.json("retry", "--status", "expired", "--keep-expiry")] == [
        "refused",
        "queued",
    ]
    site.run_once()
    assert relay.received() == {"bo@example.com": 1}
