"""A TCP relay on loopback that counts bytes, holds them back and cuts connections."""

import contextlib
import math
import socket
import threading


class Proxy:
    """Stands between the workers and one server, which is to be started with `server_env`."""

    def __init__(self, server_port, record=False):
        self._server = ("127.0.0.1", server_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.server_env = {
            "PSKV_SERVER_PORTS": server_port,
            "PSKV_ADVERTISE_PORT": self._listener.getsockname()[1],
        }
        self.relayed_bytes = 0
        self.num_cuts = 0
        self.recording = bytearray() if record else None
        self._changed = threading.Condition()
        self._limit_bytes = math.inf
        self._cut_at_bytes = []
        self._sockets = []
        self._relays = []
        self._acceptor = threading.Thread(target=self._accept)

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self.allow(math.inf)
        _disconnect(self._sockets)
        for relay in self._relays:
            relay.join()
        for each in [self._listener, *self._sockets]:
            each.close()

    def allow(self, more_bytes):
        """Stalls all traffic once about this much more has passed."""
        with self._changed:
            self._limit_bytes = self.relayed_bytes + more_bytes
            self._changed.notify_all()

    def cut_after(self, byte_counts):
        """Cuts every connection, losing what is in transit, as each count of bytes passes."""
        with self._changed:
            self._cut_at_bytes = [self.relayed_bytes + count for count in byte_counts]

    def _accept(self):
        while True:
            try:
                worker, _ = self._listener.accept()
            except OSError:
                return
            try:
                server = socket.create_connection(self._server)
            except OSError:
                worker.close()
                continue
            for source, destination in ((worker, server), (server, worker)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(source)
                self._relays.append(
                    threading.Thread(target=self._relay, args=(source, destination))
                )
                self._relays[-1].start()

    def _relay(self, source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                self._admit(data)
                destination.sendall(data)
        _disconnect([source, destination])
        # Only a close resets a peer that is blocked on a full connection.
        source.close()

    def _admit(self, data):
        with self._changed:
            self._changed.wait_for(lambda: self.relayed_bytes < self._limit_bytes)
            self.relayed_bytes += len(data)
            if self.recording is not None:
                self.recording += data
            if self._cut_at_bytes and self.relayed_bytes >= self._cut_at_bytes[0]:
                del self._cut_at_bytes[0]
                self.num_cuts += 1
                _disconnect(self._sockets)


def _disconnect(sockets):
    for each in list(sockets):
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
