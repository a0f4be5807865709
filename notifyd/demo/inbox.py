"""A local SMTP server that takes Ana's mail, greylists Bo once, and doesn't know Cy."""

from typing import Any

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import Envelope

from notifyd.demo.postgres import free_port


class Inbox:
    def __init__(self) -> None:
        self.received: list[Envelope] = []
        self._greylisted = {"bo@example.com"}
        self.server = Controller(self, hostname="127.0.0.1", port=free_port(), server_hostname="inbox.example")

    async def handle_RCPT(self, _server: Any, _session: Any, envelope: Envelope, address: str, _options: Any) -> str:
        if address == "cy@example.com":
            return "550 5.1.1 No such user"
        if address in self._greylisted:
            self._greylisted.remove(address)
            return "451 4.7.1 Greylisted, try again shortly"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server: Any, _session: Any, envelope: Envelope) -> str:
        self.received.append(envelope)
        return f"250 Queued as DEMO{len(self.received)}"
