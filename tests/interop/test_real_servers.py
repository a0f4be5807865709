"""`make interop`: the hard cases through real Postfix and Mailpit, with TLS and a login."""

import email
import email.policy

import pytest

from tests.interop.servers import PASSWORD, USERNAME, Mailpit, Postfix
from tests.support import cases
from tests.support.waiting import until

only_postfix = pytest.mark.parametrize("server", [Postfix], indirect=True)
only_mailpit = pytest.mark.parametrize("server", [Mailpit], indirect=True)


@pytest.fixture(scope="module", params=[Postfix, Mailpit])
def server(request, authority):
    with request.param(authority) as server:
        yield server


@pytest.fixture(autouse=True, params=["starttls", "tls"])
def _settings(request, site, server, authority):
    login = {"username": USERNAME, "password": PASSWORD, "ca_file": authority.file}
    site.configure(smtp={"security": request.param, "port": server.ports[request.param], **login})


@pytest.fixture
def send(site, server):
    def send(expected=("ana@example.com",), **columns):
        row_id = site.insert(**columns)
        site.run_once()
        row = site.row(row_id)
        assert (row.status, row.last_error) == ("done", None)
        until(lambda: len(server.delivered(row.message_id)) >= len(expected))
        recipients, copies = zip(*server.delivered(row.message_id), strict=True)
        assert sorted(recipients) == sorted(expected)
        return email.message_from_bytes(copies[0], policy=email.policy.default)

    return send


def test_everything_arrives_whole(send):
    cases.assert_everything_is_whole(send(cases.EVERYONE, **cases.EVERYTHING))


def test_subjects_and_line_ends(send):
    message = send(subject="注文 🎉 " * 40 + "one\ntwo\u2028X-Injected: no", body_text=cases.MIXED_LINE_ENDS)
    assert (message["Subject"], message["X-Injected"]) == ("注文 🎉 " * 40 + "one two X-Injected: no", None)
    assert message.get_content() == cases.MIXED_LINE_ENDS


def test_an_international_address(send):
    assert cases.text_of(send(["jörg@example.com"], recipient="jörg@example.com")) == "It works."


def test_a_raw_8bit_message(send):
    head = "To: ana@example.com\nSubject: Raw\nContent-Type: text/plain; charset=utf-8\n\n"
    assert cases.text_of(send(raw=f"{head}{cases.TEXT}\n".encode())) == f"{cases.TEXT}\n"


def test_a_backlog_on_pipelined_connections_arrives_once(site, server):
    site.insert_many(40)
    site.run_once()
    for row in site.rows():
        copies = until(lambda row=row: server.delivered(row.message_id))
        assert [address for address, _ in copies] == [row.recipient]


def test_check_passes_and_tells_of_a_wrong_password(site):
    assert f"TLS verified, logged in as {USERNAME}" in site.cli("check").stdout
    site.configure(smtp={"password": "wrong"})
    assert "login refused (check username and password): 535" in site.cli("check", expect=1).stdout


@only_mailpit
def test_another_parser_reads_the_same(send, server):
    parsed = server.parsed(send(cases.EVERYONE, **cases.EVERYTHING)["Message-ID"])
    assert (parsed["Subject"], parsed["To"][0]["Name"]) == (cases.SUBJECT, cases.LONG_NAME)
    assert (parsed["Text"].replace("\r\n", "\n"), parsed["HTML"]) == (cases.TEXT, cases.HTML)
    assert [(each["FileName"], each["Size"]) for each in parsed["Attachments"]] == [(cases.FILENAME, len(cases.FILE))]


@only_postfix
def test_too_many_recipients_cost_no_try(site, send):
    everyone = [f"user{n}@example.com" for n in range(30)]
    send(everyone, recipient=", ".join(everyone))
    assert [(row.retries_left, len(row.attempts)) for row in site.rows()] == [(29, 2)]


@only_postfix
def test_an_unknown_user_is_final_and_refused_relaying_is_not(site):
    unknown, elsewhere = site.insert("ana@example.com, nobody@example.com"), site.insert("ana@elsewhere.example")
    site.run_once()
    assert (site.row(unknown).status, site.row(elsewhere).status) == ("partial", "incomplete")
    assert "550 5.1.1" in site.row(unknown).last_error
    assert "Relay access denied" in site.row(elsewhere).last_error


@only_postfix
def test_relay_access_denied_after_a_test_mail_to_its_own_domain_rejects_nothing(site, send):
    send()
    for number in range(100):
        site.insert(f"customer{number}@elsewhere.example")
    site.run_once()
    site.make_due()
    site.run_once()
    assert (site.count("queue", "status = 'incomplete' AND retries_left = 28"), site.count("suppressions")) == (100, 0)
    assert "Relay access denied" in site.cli("check", expect=1).stdout


@only_postfix
def test_a_refused_client_is_an_outage_and_refused_recipients_are_not(site, server, send):
    site.configure(processor={"interval": "1s"})
    send()
    with server.refusing_the_client():
        site.insert_many(30)
        daemon = site.start()
        assert "Client host rejected" in daemon.wait_for("relay_down")["error"]
        assert site.count("queue", "status = 'incomplete' AND retries_left = 30") == 30
    assert {(row.status, row.retries_left) for row in site.drained()} == {("done", 29)}

    dead = [site.insert("nobody@example.com") for _ in range(40)]
    assert site.finished(site.insert()).status == "done"
    until(lambda: site.make_due() or site.count("messages", "status = 'rejected'") == len(dead), 60)
    assert len(daemon.events("relay_down")) == 1
