"""Merges the processes' output into whole, prefixed lines, and keeps their log files."""

from __future__ import annotations

import errno
import math
import os
import queue
import re
import signal
import threading
import time

from .channel import wait_for
from .errors import LaunchError

STDOUT = 1
STDERR = 2
OWN_PREFIX = "pskv-launch: "

_BACKLOG_BYTES = 1 << 20
_HOLD_BYTES = 1 << 22
_LINGER_S = 0.5
_ERASE_LINE = b"\r\x1b[K"
_REDRAW = re.compile(rb"\r(?=[^\r\n])")


class _Writer:
    """Writes on a thread, so that a stalled reader cannot keep the launcher from a signal."""

    def __init__(self) -> None:
        self.errors: dict[int, OSError] = {}
        self.queued_bytes = 0
        self.written_bytes = 0
        self._queue: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, fd: int, data: bytes) -> None:
        self.queued_bytes += len(data)
        self._queue.put((fd, data))

    def _run(self) -> None:
        while True:
            fd, data = self._queue.get()
            rest = memoryview(data)
            while rest and fd not in self.errors:
                try:
                    rest = rest[os.write(fd, rest) :]
                except BlockingIOError:
                    wait_for([], [fd], 1.0)
                except OSError as error:
                    self.errors[fd] = error
            self.written_bytes += len(data)


class _Screen:
    """Where one stream, or both, end up: the source with an unfinished line there, and its bar."""

    def __init__(self) -> None:
        self.owner: Source | None = None
        self.bar = b""


class Source:
    """One stream of one process."""

    def __init__(self, fd: int, prefix: bytes, log_fd: int | None) -> None:
        self.fd = fd
        self.prefix = prefix
        self.log_fd = log_fd
        self.held = b""


class Console:
    def __init__(self, prefixes: bool, log_dir: str | None) -> None:
        self._prefixes = prefixes
        self._log_dir = log_dir
        self._logs: dict[str, int] = {}
        self._writer = _Writer()
        self._holding: dict[Source, None] = {}
        self._hurried = False
        self._terminal = {fd: os.isatty(fd) for fd in (STDOUT, STDERR)}
        self._screens = {STDOUT: _Screen(), STDERR: _Screen()}
        if os.path.sameopenfile(STDOUT, STDERR):
            self._screens[STDERR] = self._screens[STDOUT]
        self._own = Source(STDERR, OWN_PREFIX.encode(), None)

    def _log(self, name: str) -> int | None:
        if self._log_dir is None:
            return None
        if name not in self._logs:
            path = os.path.join(self._log_dir, name.replace(" ", "-") + ".log")
            try:
                os.makedirs(self._log_dir, exist_ok=True)
                self._logs[name] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            except OSError as error:
                raise LaunchError(f"cannot write {path}: {error.strerror}") from None
        return self._logs[name]

    def source(self, name: str, fd: int, prefixed: bool = True) -> Source:
        prefix = f"[{name}] " if prefixed and self._prefixes else ""
        return Source(fd, prefix.encode(), self._log(name))

    def columns(self, source: Source) -> int:
        """The width left beside the source's prefix; 0 where it does not go to a terminal."""
        if not self._terminal[source.fd]:
            return 0
        return max((os.get_terminal_size(source.fd).columns or 80) - len(source.prefix), 1)

    def note(self, text: str) -> None:
        """A line from the launcher that reports no failure."""
        self._say(f"note: {text}")

    def _say(self, text: str) -> None:
        self.write(self._own, text.encode(errors="backslashreplace") + b"\n")

    def write(self, source: Source, data: bytes) -> None:
        if source.log_fd is not None:
            self._writer.put(source.log_fd, data)
        lines, newline, rest = (source.held + data).rpartition(b"\n")
        source.held = rest
        if newline:
            self._show(source, lines + newline)
        self._holding[source] = None
        if len(rest) > _HOLD_BYTES or (self._terminal[source.fd] and _REDRAW.search(rest)):
            self.release(source)

    def release(self, source: Source) -> None:
        """Shows an unfinished line without waiting for its end."""
        self._holding.pop(source, None)
        if source.held:
            self._show(source, source.held)
            source.held = b""

    def _show(self, source: Source, data: bytes) -> None:
        screen = self._screens[source.fd]
        whole = data.endswith(b"\n")
        text = data[:-1] if whole else data
        if source.prefix:
            text = _REDRAW.sub(b"\r" + source.prefix, text.replace(b"\n", b"\n" + source.prefix))
            continues = screen.owner is source and not screen.bar.endswith(b"\r")
            if not _REDRAW.match(data) and not (continues or (screen.owner is source and not text)):
                text = source.prefix + text
        text += b"\n" if whole else b""
        if screen.owner not in (None, source):
            if screen.bar and whole and self._terminal[source.fd]:
                # Lines scroll past above a progress bar.
                self._put(source, _ERASE_LINE + text + screen.bar)
                return
            text = b"\n" + text
        screen.owner = None if whole else source
        screen.bar = b"" if whole or b"\r" not in text else text[max(text.rfind(b"\r", 0, -1), 0) :]
        self._put(source, text)

    def _put(self, source: Source, text: bytes) -> None:
        if source is self._own or not self._hurried or self._backlog_bytes() < 16 * _BACKLOG_BYTES:
            self._writer.put(source.fd, text)

    def _backlog_bytes(self) -> int:
        return self._writer.queued_bytes - self._writer.written_bytes

    def full(self) -> bool:
        return not self._hurried and self._backlog_bytes() > _BACKLOG_BYTES

    def hurry(self) -> None:
        """From now on, drops output rather than wait for a reader that has stalled."""
        self._hurried = True

    def broken(self) -> LaunchError | None:
        """Why standard output can no longer be written, if so."""
        error = self._writer.errors.get(STDOUT)
        if error is None:
            return None
        status = 128 + signal.SIGPIPE if error.errno == errno.EPIPE else 1
        return LaunchError(f"stopped, as output cannot be written: {error.strerror}", status)

    def _wait_until_written(self, signals: list[int]) -> None:
        """Waits for a slow reader; after a signal, only briefly."""
        deadline = math.inf
        while self._backlog_bytes() and time.monotonic() < deadline:
            if signals:
                deadline = min(deadline, time.monotonic() + _LINGER_S)
            time.sleep(0.002)

    def close(self, cause: LaunchError | None, signals: list[int]) -> int:
        """Shows all that is held, then the cause as the last line. Returns the exit status."""
        for source in list(self._holding):
            self.release(source)
        for screen in self._screens.values():
            screen.bar = b""
            if screen.owner:
                self._show(screen.owner, b"\n")
        self._wait_until_written(signals)
        for name, fd in self._logs.items():
            if fd in self._writer.errors:
                self.note(f"the log of {name} is incomplete: {self._writer.errors[fd].strerror}")
        cause = cause or self.broken()
        if cause:
            self._say(str(cause))
        self._wait_until_written(signals)
        return cause.status if cause else 0
