"""A loopback SMTP server that offers PIPELINING and STARTTLS, can add a round-trip delay, and notes each arrival.

It refuses mail to addresses that start with "refused".
"""

import asyncio
import re
import ssl
import threading
import time
from collections import Counter
from typing import Self, cast

from benchmarks.distance import exact_loop

_END_OF_DATA = b"\r\n.\r\n"
_TAG = re.compile(rb"notifyd-[0-9a-f]{32}")
_REPLIES = {
    b"EHLO": b"250-sink.example\r\n250-PIPELINING\r\n250-8BITMIME\r\n250-STARTTLS\r\n250 SIZE 0\r\n",
    b"DATA": b"354 Go ahead\r\n",
    b"QUIT": b"221 Bye\r\n",
}


class Sink:
    def __init__(self, delay: float = 0, tls: ssl.SSLContext | None = None) -> None:
        self.delay = delay
        self.tls = tls
        self.arrivals: list[tuple[float, str]] = []
        self.tags: list[tuple[str, str]] = []
        """The recipient and the tag of each mail that has one."""
        self._loop = exact_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._server = self._loop.run_until_complete(self._loop.create_server(lambda: _Session(self), "127.0.0.1", 0))
        self.port: int = self._server.sockets[0].getsockname()[1]

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        self._loop.close()

    def wait_for(self, count: int, *, patience: float = 60) -> None:
        """Raises TimeoutError when nothing has come for `patience` seconds."""
        began = time.monotonic()
        while len(self.arrivals) < count:
            if time.monotonic() - max([began, *(at for at, _ in self.arrivals[-1:])]) > patience:
                raise TimeoutError(f"only {len(self.arrivals)} of {count} mails arrived")
            time.sleep(0.01)

    def copies(self) -> Counter[str]:
        return Counter(address for _, address in list(self.arrivals))

    def rate(self, count: int, *, after: int = 0) -> float:
        """Mails a second, from the first to the last of `count` mails, none of which may be a repeat."""
        self.wait_for(after + count)
        if max(self.copies().values()) > 1:
            raise RuntimeError("a mail arrived twice")
        return (count - 1) / (self.arrivals[after + count - 1][0] - self.arrivals[after][0])


class _Session(asyncio.Protocol):
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._unread = b""
        self._recipient = ""
        self._in_data = False
        self._tag: re.Match[bytes] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._answer(b"220 sink.example\r\n")

    def data_received(self, data: bytes) -> None:
        self._unread += data
        replies = b""
        while True:
            piece, found, rest = self._unread.partition(_END_OF_DATA if self._in_data else b"\r\n")
            self._tag = (self._tag or _TAG.search(piece, 0, 2000)) if self._in_data else None
            if not found:
                break
            self._unread = rest
            replies += self._accept() if self._in_data else self._obey(piece)
        if self._in_data:
            self._unread = self._unread[-len(_END_OF_DATA) :]
        if replies:
            self._answer(replies)

    def _obey(self, command: bytes) -> bytes:
        verb = command[:4].upper()
        self._in_data = verb == b"DATA"
        if verb == b"STAR":
            self._handshake = asyncio.get_running_loop().create_task(self._start_tls())
            return b""
        if verb == b"RCPT":
            self._recipient = command.partition(b"<")[2].partition(b">")[0].decode()
        return _REPLIES.get(verb, b"250 Ok\r\n")

    async def _start_tls(self) -> None:
        assert self._sink.tls
        await asyncio.sleep(2 * self._sink.delay)  # this reply's round trip, and the handshake's
        self._write(b"220 Go ahead\r\n")
        secure = await asyncio.get_running_loop().start_tls(self._transport, self, self._sink.tls, server_side=True)
        self._transport = cast(asyncio.Transport, secure)

    def _accept(self) -> bytes:
        self._in_data = False
        if self._recipient.startswith("refused"):
            return b"554 5.7.1 Refused\r\n"
        self._sink.arrivals.append((time.monotonic(), self._recipient))
        if self._tag:
            self._sink.tags.append((self._recipient, self._tag[0].decode()))
        return b"250 Queued\r\n"

    def _answer(self, replies: bytes) -> None:
        if self._sink.delay:
            asyncio.get_running_loop().call_later(self._sink.delay, self._write, replies)
        else:
            self._write(replies)

    def _write(self, replies: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(replies)
