"""`make interop`: OpenDKIM verifies what the daemon signs. It reads the public keys from a file, and not from DNS."""

import subprocess

import pytest

from tests.support.keys import AWKWARD_MAILS, KEYS, record


@pytest.mark.parametrize("key", ["rsa", "ed25519"])
def test_opendkim_verifies_each_mail_and_not_a_changed_one(site, relay, key):
    site.configure(dkim=[{"domain": "example.com", "selector": key, "private_key": KEYS[key]}])
    for columns in AWKWARD_MAILS.values():
        site.insert(**columns)
    site.run_once()
    (site.directory / "keys").write_text(f"{key}._domainkey.example.com {record(key)}\n")
    (site.directory / "opendkim.conf").write_text(f"Mode v\nTestPublicKeys {site.directory}/keys\n")

    def verdict(data):
        (site.directory / "mail").write_bytes(data)
        command = ["opendkim", "-x", "opendkim.conf", "-t", "mail"]
        return subprocess.run(command, cwd=site.directory, capture_output=True, text=True).stdout

    assert [" succeeded" in verdict(mail.data) for mail in relay.mails] == [True] * len(AWKWARD_MAILS)
    assert " failed" in verdict(relay.mails[0].data + b"More\r\n")
