"""A TCP proxy on loopback that adds a round-trip delay, to put the database at a distance."""

import asyncio
import contextlib
import multiprocessing
import selectors
import socket
from collections.abc import Iterator
from typing import cast


def exact_loop() -> asyncio.AbstractEventLoop:
    """epoll rounds each wait up to a whole millisecond, and select doesn't."""
    return asyncio.SelectorEventLoop(selectors.SelectSelector())


@contextlib.contextmanager
def at_a_distance(port: int, delay: float) -> Iterator[int]:
    """Yields the proxy's port. It has a process of its own, so that the sink can't make it late."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, port, delay))
        proxy.start()
        try:
            yield listener.getsockname()[1]
        finally:
            proxy.kill()
            proxy.join()


def _serve(listener: socket.socket, port: int, delay: float) -> None:
    async def serve() -> None:
        loop = asyncio.get_running_loop()
        while True:
            accepted, _ = await loop.sock_accept(listener)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client, server = _Side(0), _Side(delay)
            client.other, server.other = server, client
            await loop.create_connection(server.itself, "127.0.0.1", port)
            await loop.connect_accepted_socket(client.itself, accepted)

    listener.setblocking(False)
    exact_loop().run_until_complete(serve())


class _Side(asyncio.Protocol):
    other: "_Side"

    def __init__(self, delay: float) -> None:
        self._delay = delay

    def itself(self) -> "_Side":
        return self

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._delay:
            asyncio.get_running_loop().call_later(self._delay, self.other.transport.write, data)
        else:
            self.other.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        asyncio.get_running_loop().call_later(self._delay, self.other.transport.close)
