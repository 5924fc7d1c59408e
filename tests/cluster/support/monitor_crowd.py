"""Badly behaved HTTP clients."""

import contextlib
import itertools
import threading

from harness import PATIENCE_S
from monitoring import PATHS


class Crowd:
    """Idle, dripping, deaf and oversized clients, and pollers, until the `with` ends."""

    def __init__(self, endpoint, size):
        self.answers = 0
        self._endpoint = endpoint
        self._size = size
        self._gathered = threading.Event()
        self._over = threading.Event()
        tasks = [self._loiter, self._flood, self._poll, self._poll]
        self._threads = [threading.Thread(target=task) for task in tasks]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        assert self._gathered.wait(PATIENCE_S)
        return self

    def __exit__(self, *exception):
        self._over.set()
        for thread in self._threads:
            thread.join()

    def _loiter(self):
        with contextlib.ExitStack() as stack:
            drippers = []
            for number in range(self._size):
                client = stack.enter_context(contextlib.closing(self._endpoint.connect()))
                client.connect()
                if number % 5 in (1, 2):
                    client.send(b"GET /status HTTP/1.1\r\nHost: localhost\r\nSlow: ")
                    drippers.append(client)
                elif number % 5 == 3:  # each wants a page of its own, and never reads it
                    client.request("GET", f"/keys?limit=256&offset={number}")
            self._gathered.set()
            while not self._over.wait(0.2):
                for client in drippers:
                    with contextlib.suppress(OSError):
                        client.send(b"x")

    def _flood(self):
        starts = [
            b"GET /",
            b"GET / HTTP/1.1\r\nA: ",
            b"POST / HTTP/1.1\r\nContent-Length: 9999999\r\n\r\n",
        ]
        for start in itertools.cycle(starts):
            with (
                contextlib.suppress(OSError),
                contextlib.closing(self._endpoint.connect()) as client,
            ):
                client.send(start + b"x" * (1 << 20))
            if self._over.wait(0.1):
                return

    def _poll(self):
        for path in itertools.cycle([*PATHS, "/keys?match=absent"]):
            # With more clients than it keeps, it may drop one that has yet to ask.
            with contextlib.suppress(OSError):
                self.answers += self._endpoint.request(path).status == 200
            if self._over.wait(0.02):
                return
