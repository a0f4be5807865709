"""The mail that every system sends: 5 KB of text and HTML. The peers' environment imports this too."""

import random

CONNECTIONS = 8
SENDER = "Shop <shop@example.com>"
SUBJECT = "Your order has been sent"

_WORDS = "your order invoice has been sent and will arrive on Monday thank you for shopping with us parcel".split()  # noqa: SIM905
_LINES = [" ".join(random.Random(line).choices(_WORDS, k=12)) for line in range(37)]

TEXT = "".join(f"{line}\n" for line in _LINES)
HTML = "".join(f"<p>{line}</p>\n" for line in _LINES)


def mails(count: int) -> list[dict[str, str]]:
    return [{"to": f"user{n}@example.com", "subject": SUBJECT, "text": TEXT, "html": HTML} for n in range(count)]
