"""The mail that every system sends: 5 KB of text and HTML. The peers' environment imports this too."""

import json
import random
from pathlib import Path

CONNECTIONS = 8
SENDER = "Shop <shop@example.com>"
SUBJECT = "Your order has been sent"

_WORDS = "your order invoice has been sent and will arrive on Monday thank you for shopping with us parcel".split()  # noqa: SIM905
_LINES = [" ".join(random.Random(line).choices(_WORDS, k=12)) for line in range(37)]

TEXT = "".join(f"{line}\n" for line in _LINES)
HTML = "".join(f"<p>{line}</p>\n" for line in _LINES)

TEMPLATES = Path(__file__).with_name("templates")
DATA = json.dumps({"name": "Ana", "order": 48213, "lines": _LINES})


def mails(count: int, *, to_render: bool = False) -> list[dict[str, str]]:
    """One that is still to be rendered has its data in place of the text."""
    content = {"text": DATA, "html": ""} if to_render else {"text": TEXT, "html": HTML}
    return [{"to": f"user{n}@example.com", "subject": SUBJECT, **content} for n in range(count)]
