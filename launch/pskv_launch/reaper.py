"""Finds and ends every descendant of this process, however it has detached itself."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from typing import NamedTuple

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_LIMIT_S = 5.0

_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4


def adopt_orphans() -> None:
    """Makes orphaned descendants children of this process rather than of init."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


class Status(NamedTuple):
    state: bytes  # the letter that `ps` shows
    parent: int
    group: int
    handled: int  # bit N - 1 is set if signal N has a handler


def status_of(pid: int) -> Status | None:
    """None for a process that is gone."""
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        return Status(fields[0], int(fields[1]), int(fields[2]), int(fields[31]))
    return None


def _descendants() -> dict[int, Status]:
    children: dict[int, dict[int, Status]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if status := status_of(pid):
            children.setdefault(status.parent, {})[pid] = status
    found: dict[int, Status] = {}
    parents = [os.getpid()]
    while parents:
        generation = children.pop(parents.pop(), {})
        found.update(generation)
        parents += generation
    return found


def handlers_of(number: int) -> dict[int, int]:
    """The descendants that have a handler for a signal, and the process group of each."""
    return {pid: s.group for pid, s in _descendants().items() if s.handled >> (number - 1) & 1}


def signal_descendants(number: int) -> None:
    """Signals every descendant. A frozen one could not act on the signal, so it is killed."""
    for pid, status in _descendants().items():
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL if status.state in b"Tt" else number)


def kill_descendants() -> None:
    """Kills and reaps until no child is left, which after adopt_orphans() means no descendant."""
    deadline = time.monotonic() + _KILL_LIMIT_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                signal_descendants(signal.SIGKILL)
                time.sleep(0.01)
