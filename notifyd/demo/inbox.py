"""A local SMTP server, which passes no mail on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import Envelope

from notifyd.demo.postgres import free_port

OnMail = Callable[[list[str], bytes], None]
Refusal = Callable[[str], str | None]


@contextlib.contextmanager
def inbox(on_mail: OnMail, refusal: Refusal = lambda _: None) -> Iterator[int]:
    """Yields its port. `refusal` gives the reply for an address that it doesn't take."""
    handler = _Handler(on_mail, refusal)
    server = Controller(handler, hostname="127.0.0.1", port=free_port(), server_hostname="inbox.example")
    server.start()
    try:
        yield server.port
    finally:
        server.stop()


class _Handler:
    def __init__(self, on_mail: OnMail, refusal: Refusal) -> None:
        self._on_mail = on_mail
        self._refusal = refusal
        self._count = 0

    async def handle_RCPT(self, _server: Any, _session: Any, envelope: Envelope, address: str, _options: Any) -> str:
        if refusal := self._refusal(address):
            return refusal
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server: Any, _session: Any, envelope: Envelope) -> str:
        self._count += 1
        self._on_mail(envelope.rcpt_tos, envelope.original_content or b"")
        return f"250 Queued as LOCAL{self._count}"
