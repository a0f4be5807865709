import json

import pytest

from tests.support.composing import compose, parsed

TAG = "notifyd-" + "ab" * 16
OLD = "notifyd-" + "0" * 32


@pytest.mark.parametrize("source", ["headers", "raw", "relay"])
@pytest.mark.parametrize(
    ("provider", "name", "own", "merged"),
    [
        ("ses", "X-SES-MESSAGE-TAGS", f"a=1,b=2, notifyd={OLD}", f"a=1, b=2, notifyd={TAG}"),
        ("postmark", "X-PM-Metadata-notifyd", OLD, TAG),
        ("mailgun", "X-Mailgun-Variables", '{"name": "Zoë"}', json.dumps({"name": "Zoë", "notifyd": TAG})),
        ("mailgun", "X-Mailgun-Variables", "not JSON", "not JSON"),
        ("sendgrid", "X-SMTPAPI", '{"category": "a"}', json.dumps({"category": "a", "unique_args": {"notifyd": TAG}})),
        ("sendgrid", "X-SMTPAPI", '{"unique_args": {"a": 1}}', json.dumps({"unique_args": {"a": 1, "notifyd": TAG}})),
        ("sendgrid", "X-SMTPAPI", "[1]", "[1]"),
        ("brevo", "X-Mailin-custom", "order:1", f"order:1|notifyd:{TAG}"),
        ("resend", "X-Notifyd-Tag", OLD, TAG),
    ],
)
def test_the_tag_joins_what_the_mail_has_already(source, provider, name, own, merged):
    settings = {"provider": provider, "headers": {name.lower(): own} if source == "relay" else {}}
    columns = {
        "headers": {"headers": {name.upper(): own}},
        "raw": {"raw": f"{name}: {own}\n\nHi".encode()},
        "relay": {},
    }
    message = parsed(compose(settings=settings, options={"tag": TAG}, **columns[source]))
    assert [each.strip() for each in message.get_all(name)] == [merged]
    assert message.get_all("X-Notifyd-Tag") == [TAG]
