import dkim
import pytest

from notifyd.mail.signing import Signer, SigningKey
from tests.support.composing import compose
from tests.support.keys import AWKWARD_MAILS, KEYS, record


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
