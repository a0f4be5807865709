"""Loopback ports, a server that can stop and start on one, and a proxy that can go silent."""

import contextlib
import itertools
import os
import socket
import threading

# Below the ephemeral range, where no outgoing connection can take a port while its server is down.
_PORTS = itertools.cycle(range(400))
_FIRST_PORT = 10000 + os.getpid() % 50 * 400


def free_port():
    while True:
        port = _FIRST_PORT + next(_PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


class Server:
    """Calls `serve(socket)` in a thread for each connection."""

    def __init__(self):
        self.port = free_port()
        self.sockets = set()
        self._listener = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._acceptor = threading.Thread(target=self._accept, args=(self._listener,), daemon=True)
        self._acceptor.start()

    def stop(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.drop_connections()

    def drop_connections(self):
        for sock in list(self.sockets):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                sock, _ = listener.accept()
                self.sockets.add(sock)
                threading.Thread(target=self._serve_and_close, args=(sock,), daemon=True).start()

    def _serve_and_close(self, sock):
        with sock, contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.serve(sock)
        self.sockets.discard(sock)


class Proxy(Server):
    """While `silent`, it swallows everything, and the connections that it did that to never recover."""

    def __init__(self, target_port):
        super().__init__()
        self.target_port = target_port
        self.silent = False
        self.swallow_answer_to = None

    def reroute(self, url):
        return url.replace(f":{self.target_port}/", f":{self.port}/")

    def serve(self, client):
        dead = threading.Event()
        with socket.create_connection(("127.0.0.1", self.target_port)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(server, client, dead), daemon=True).start()
            self._pump(client, server, dead)

    def _pump(self, source, sink, dead):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if self.silent:
                    dead.set()
                if dead.is_set():
                    continue
                if self.swallow_answer_to and self.swallow_answer_to in data:
                    self.swallow_answer_to = None
                    dead.set()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
