"""DKIM keys that are made for this run, their DNS records, and mail that is hard to sign."""

from base64 import b64encode

from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from tests.support import cases

_RSA, _ED25519 = rsa.generate_private_key(65537, 2048), ed25519.Ed25519PrivateKey.generate()

KEYS = {
    "rsa": _RSA.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption()).decode(),
    "ed25519": _ED25519.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    "bare": b64encode(_ED25519.private_bytes_raw()).decode(),
}
AWKWARD_MAILS = {
    "everything": cases.EVERYTHING,
    "no body": {"raw": b"Subject:\n"},
    "only empty lines": {"raw": b"Subject: a\n\n\n\n"},
    "spaces": {"raw": b"SUBJECT:  a \t b \n\t c  \nX-To: no\n\n a  \n\n \n\n\n"},
    "repeated headers": {"raw": b"".join(b"Cc: c%d@example.com\n" % n for n in range(12)) + b"\nTo: body\n"},
    "8 bits": {"raw": "Subject: Grüße\n\nGrüße".encode()},
}


def record(selector):
    if selector == "rsa":
        public = _RSA.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        return f"v=DKIM1; p={b64encode(public).decode()}"
    return f"v=DKIM1; k=ed25519; p={b64encode(_ED25519.public_key().public_bytes_raw()).decode()}"
