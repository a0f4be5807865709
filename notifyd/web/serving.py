"""The listeners. Waitress reads and writes without threads, so a slow client holds only its own connection."""

import logging
import resource
import socket
import threading

from flask import Flask
from waitress.channel import HTTPChannel
from waitress.server import TcpWSGIServer

from notifyd.config.values import Endpoint

MAX_REQUEST_BYTES = 16_384
MAX_CONNECTIONS = 2000
REQUEST_SECONDS = 15


class _Channel(HTTPChannel):
    """Makes the timeout cover a whole request. Waitress's own starts again with each byte."""

    def handle_read(self) -> None:
        began, unfinished = self.last_activity, self.request
        super().handle_read()
        if unfinished is not None and self.request is unfinished:
            self.last_activity = began


class _Server(TcpWSGIServer):
    channel_class = _Channel


def start(app: Flask, address: Endpoint) -> int:
    """Returns the port. Each listener has its own threads, so a slow search can't keep anyone from unsubscribing.

    Raises OSError if the address can't be bound.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (enough := min(3 * MAX_CONNECTIONS, hard)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (enough, hard))
    logging.getLogger("waitress.queue").disabled = True  # it warns whenever a request waits for a thread
    listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    server = _Server(
        app,
        map={},
        _sock=listener,
        bind_socket=False,
        sockinfo=(listener.family, listener.type, listener.proto, listener.getsockname()),
        max_request_header_size=MAX_REQUEST_BYTES,
        max_request_body_size=app.config["MAX_CONTENT_LENGTH"] or MAX_REQUEST_BYTES,
        connection_limit=MAX_CONNECTIONS,
        channel_timeout=REQUEST_SECONDS,
        cleanup_interval=1,
        asyncore_use_poll=True,
        log_socket_errors=False,
        ident="",
    )
    threading.Thread(target=server.run, name=app.name, daemon=True).start()
    return int(listener.getsockname()[1])
