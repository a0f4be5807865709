import pytest

from notifyd.model.addresses import parse_one
from tests.support.composing import compose


@pytest.mark.parametrize(
    ("recipients", "envelope"),
    [
        ("ana@example.com, bo@example.com", ["staging@example.org"]),
        ("Bo <BO@Example.org>, Cy@example.net", ["BO@example.org", "Cy@example.net"]),
        ("bo@example.org, ana@example.com, staging@example.org", ["bo@example.org", "staging@example.org"]),
        ('bo@sub.example.org, bo@myexample.org, "bo@example.org" <a@example.com>', ["staging@example.org"]),
    ],
)
def test_only_the_exceptions_pass(recipients, envelope):
    settings = {"redirect_to": parse_one("staging@example.org"), "redirect_except": ["@example.org", "cy@example.net"]}
    assert compose(recipients, settings=settings).recipients == envelope


def test_everything_says_that_the_redirect_is_on(site, relay):
    site.configure(mail={"redirect_to": "staging@example.org", "redirect_except": "@Example.NET, bo@example.com"})
    site.insert(), site.insert("bo@example.com", cc="cy@example.net")
    assert "It will be redirected to staging@example.org" in site.cli("show", 1).stdout
    assert "all mail goes to staging@example.org, but for @example.net, bo@example.com" in site.cli("check").stdout
    assert site.start().wait_for("daemon_started")["redirect_to"] == "staging@example.org"
    site.drained()
    assert sorted(relay.received()) == ["bo@example.com", "cy@example.net", "staging@example.org"]
    site.configure(mail={"redirect_to": None})
    assert "redirect_except needs redirect_to" in site.cli("check", expect=78).stdout
    site.configure(mail={"redirect_except": None})
    assert ["Redirected to staging@example.org" in site.cli("show", each).stdout for each in (1, 2)] == [True, False]
