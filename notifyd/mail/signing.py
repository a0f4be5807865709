"""DKIM signatures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

# RFC 8058 gives one-click unsubscribing only where the signature covers both List-Unsubscribe headers.
_SIGNED = frozenset(
    [
        *(b"from", b"sender", b"to", b"cc", b"reply-to", b"subject", b"date", b"message-id"),
        *(b"in-reply-to", b"references", b"auto-submitted", b"feedback-id"),
        *(b"mime-version", b"content-type", b"content-transfer-encoding"),
        *(b"list-id", b"list-unsubscribe", b"list-unsubscribe-post"),
    ]
)
_MOST_OF_ONE_NAME = 10


@dataclass(frozen=True)
class SigningKey:
    domain: str
    selector: str
    pem: str = field(repr=False)


def signature(message: bytes, sender_domain: str, keys: Sequence[SigningKey]) -> bytes:
    """The header to put in front: by the key of the sender's domain or its nearest parent, else nothing."""
    fitting = [key for key in keys if f".{sender_domain}".endswith(f".{key.domain}")]
    if not fitting:
        return b""
    import dkim  # slow to import, and seldom needed

    key = max(fitting, key=lambda each: len(each.domain))
    signer = dkim.DKIM(message)
    present = Counter(name.lower() for name, _ in signer.headers if name.lower() in _SIGNED)
    names = [name for name, count in present.items() for _ in range(min(count, _MOST_OF_ONE_NAME))]
    # From once more than it appears, so that nobody can add a second one.
    header: bytes = signer.sign(
        key.selector.encode(), key.domain.encode(), key.pem.encode(), include_headers=[*names, b"from"]
    )
    return header
