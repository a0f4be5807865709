import re
import shlex

import dkim
import pytest

from notifyd.mail.signing import Signer, SigningKey
from tests.support.composing import compose, parsed
from tests.support.keys import AWKWARD_MAILS, KEYS, record

KINDS = ["rsa", "ed25519"]


def signer(*names, domain="example.com"):
    return [SigningKey(domain, name, KEYS[name]) for name in names]


def verifies(data, index=0):
    return dkim.DKIM(data).verify(index, dnsfunc=lambda name, timeout: record(name.decode().partition(".")[0]).encode())


@pytest.mark.parametrize("key", ["rsa", "ed25519", "bare"])
@pytest.mark.parametrize("columns", AWKWARD_MAILS.values(), ids=AWKWARD_MAILS)
def test_dkimpy_verifies_it_and_not_a_changed_one(key, columns):
    data = compose(**columns, settings={"signer": Signer(signer(key)).signed}).data
    assert verifies(data)
    assert not verifies(data.replace(b"\r\nMessage-ID: <", b"\r\nMessage-ID: <x"))
    with pytest.raises(dkim.ValidationError, match="body hash"):
        verifies(data + b"More\r\n")


def test_the_nearest_domain_signs_once_with_each_algorithm():
    keys = signer("ed25519", domain="com") + signer("rsa", "bare", "ed25519")
    data = compose(settings={"signer": Signer(keys).signed}, sender="a@news.example.com").data
    assert (data.count(b"DKIM-Signature:"), verifies(data, 0), verifies(data, 1)) == (2, True, True)
    assert (data.count(b"d=example.com"), b"s=bare" in data) == (2, True)


EIGHT_BIT = "Content-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: 8bit\n\nGrüße\nAna\n"
MULTIPART = f"Content-Type: multipart/mixed; boundary=b\n\n--b\n{EIGHT_BIT}\n--b--\n"


@pytest.mark.parametrize(
    ("raw", "is_encoded"),
    [
        (EIGHT_BIT, True),
        (MULTIPART, True),
        (MULTIPART.replace("mixed", "signed"), False),
        (f"DKIM-Signature: v=1\n{EIGHT_BIT}", False),
        (f"From: ana@example.org\n{EIGHT_BIT}", False),
    ],
)
def test_an_8_bit_body_is_encoded_if_we_alone_sign_it(raw, is_encoded):
    mail = compose(raw=raw.encode(), settings={"signer": Signer(signer("rsa")).signed})
    text = list(parsed(mail).walk())[-1].get_content()
    assert (mail.data.isascii(), text) == (is_encoded, "Grüße\r\nAna\r\n")
    assert "example.org" in raw or verifies(mail.data)


def test_check_prints_records_that_verify_and_refuses_a_shared_selector(site):
    site.configure(dkim=[{"domain": "example.com", "selector": each, "private_key": KEYS[each]} for each in KINDS])
    for kind, line in zip(KINDS, re.findall(" IN TXT (.*)", site.cli("check").stdout), strict=True):
        strings = shlex.split(line)
        data = compose(settings={"signer": Signer(signer(kind)).signed}).data
        assert max(map(len, strings)) <= 255
        assert dkim.verify(data, dnsfunc=lambda *_, strings=strings, **__: "".join(strings).encode())
    site.configure(dkim=[{"domain": "example.com", "selector": "s", "private_key": KEYS[each]} for each in KINDS])
    assert "two keys have this selector" in site.cli("check", expect=1).stdout
