"""A TCP proxy on loopback, to break the way to a server that others still need.

proxy = proxy_to(store_url)      # the fixture; give `proxy.url` to the process under test
proxy.stall()                    # connections stay open, and nothing passes
proxy.cut()                      # open connections end; new ones work
proxy.refuse()                   # open connections end, and so does each new one
proxy.resume()
proxy.delay = 0.02               # seconds added to each answer
"""

import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

from tests.support.services import address_of


class Proxy:
    def __init__(self, url, *, delay=0.0, on_traffic=None):
        """`on_traffic(is_answer)` is called each time that either side sends something."""
        self.delay = delay
        self._on_traffic = on_traffic
        self._target = address_of(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = set()
        self._is_refusing = False
        self._flowing = threading.Event()
        self._flowing.set()
        self.port = self._listener.getsockname()[1]
        parts = urlsplit(url)
        login, at, _ = parts.netloc.rpartition("@")
        self.url = parts._replace(netloc=f"{login}{at}127.0.0.1:{self.port}").geturl()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def has_connections(self):
        return bool(self._sockets)

    def stall(self):
        self._flowing.clear()

    def cut(self):
        _shut(*self._sockets)

    def refuse(self):
        self._is_refusing = True
        self.cut()

    def resume(self):
        self._is_refusing = False
        self._flowing.set()

    def close(self):
        self.refuse()
        self._flowing.set()
        _shut(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            pair = {client, server}
            self._sockets |= pair
            if self._is_refusing:
                _shut(*pair)
            answers = threading.Thread(target=self._pump, args=[server, client, True], daemon=True)
            answers.start()
            self._pump(client, server, False)
            answers.join()
            self._sockets -= pair

    def _pump(self, source, sink, is_answer):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if is_answer and self.delay:
                    time.sleep(self.delay)
                if self._on_traffic:
                    self._on_traffic(is_answer)
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()  # A stalled network does not pass on a hang-up either.
        _shut(source, sink)


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
