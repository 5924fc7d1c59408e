"""A port forwarder that damages what it relays: relay.py FAULT PORT TARGET_PORT, on one host.

"change" flips a bit in the first large frame, and "replay" sends its message twice. "version" makes
each end seem to speak protocol 99. It reads ZeroMQ's framing, and nothing that is sealed.
"""

import contextlib
import socket
import sys
import threading

GREETING_BYTES = 64
MORE, LONG, COMMAND = 1, 2, 4
LARGE_BYTES = 10000


def messages(stream):
    """Each message as a list of (flags and size, body)."""
    message = []
    while flags := stream.read(1):
        size = stream.read(8 if flags[0] & LONG else 1)
        message.append((flags + size, bytearray(stream.read(int.from_bytes(size, "big")))))
        if not flags[0] & MORE:
            yield message
            message = []


def relay(source, sink, fault, once):
    with contextlib.suppress(OSError), source.makefile("rb") as stream:
        # Each end waits for part of the other's greeting before it sends the rest.
        for _ in range(GREETING_BYTES):
            sink.sendall(stream.read(1))
        said_hello = False
        for message in messages(stream):
            head, body = message[-1]
            copies = 1
            if fault == "version" and not said_hello and not head[0] & COMMAND:
                said_hello = True
                body[1:5] = (99).to_bytes(4, "little")
            elif len(body) > LARGE_BYTES and fault and once.acquire(blocking=False):
                body[len(body) // 2] ^= fault == "change"
                copies += fault == "replay"
            sink.sendall(b"".join(head + body for head, body in message) * copies)
    for end in (source, sink):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def main(fault, port, target_port):
    once = threading.Lock()
    with socket.create_server(("", port)) as listener:
        while True:
            near, _ = listener.accept()
            with contextlib.suppress(ConnectionRefusedError):
                far = socket.create_connection(("127.0.0.1", target_port))
                back = fault if fault == "version" else None
                threading.Thread(target=relay, args=(near, far, fault, once)).start()
                threading.Thread(target=relay, args=(far, near, back, once)).start()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
