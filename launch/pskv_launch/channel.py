"""Messages between the launcher and an agent: marked JSON lines over two pipes, never blocking."""

from __future__ import annotations

import contextlib
import json
import os
import select
from collections.abc import Iterable
from typing import Any, Callable

Message = dict[str, Any]

# Login shells print banners on the same pipe, so only what follows this mark is a message.
MARK = b"\x1epskv "
READ_BYTES = 1 << 16
NOISE_BYTES = 4096


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, (list, tuple)):
        return [_map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    return value


# Strings travel as their bytes, one character each, as the two ends may differ in locale.
def _to_wire(text: str) -> str:
    return os.fsencode(text).decode("latin-1")


def _from_wire(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


def read_available(fd: int) -> bytes | None:
    """What a non-blocking descriptor holds: None for nothing yet, and empty at its end."""
    try:
        return os.read(fd, READ_BYTES)
    except BlockingIOError:
        return None
    except OSError:  # a terminal ends with EIO, a socket with ECONNRESET
        return b""


def wait_for(readers: Iterable[int], writers: Iterable[int], timeout_s: float) -> set[int]:
    """The descriptors that are ready, after at most the timeout."""
    poll = select.poll()
    for fd in readers:
        poll.register(fd, select.POLLIN)
    for fd in writers:
        poll.register(fd, select.POLLOUT)
    return {fd for fd, _ in poll.poll(timeout_s * 1000)}


class Channel:
    """One end of the conversation. It borrows the descriptors."""

    def __init__(self, read_fd: int, write_fd: int) -> None:
        self.read_fd = read_fd
        self.write_fd = write_fd
        self.ended = False
        self.unsent = bytearray()
        self.noise = b""
        self._partial = b""
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)

    def send(self, op: str, **fields: Any) -> None:
        line = json.dumps(_map_strings({"op": op, **fields}, _to_wire))
        self.unsent += MARK + line.encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        """Writes what the pipe will take. A peer that has gone shows up in receive()."""
        try:
            with contextlib.suppress(BlockingIOError):
                while self.unsent:
                    del self.unsent[: os.write(self.write_fd, self.unsent)]
        except OSError:
            self.unsent.clear()

    def receive(self) -> list[Message]:
        data = read_available(self.read_fd)
        if data is None:
            return []
        self.ended = not data
        *lines, self._partial = (self._partial + data).split(b"\n")
        messages = []
        for line in lines:
            noise, mark, text = line.partition(MARK)
            if noise:
                self.noise = (self.noise + noise + b"\n")[-NOISE_BYTES:]
            if mark:
                messages.append(_map_strings(json.loads(text), _from_wire))
        return messages
