"""Finds and ends every descendant of this process, however it has detached itself."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time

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


def _descendants() -> dict[int, bytes]:
    """Each descendant's id, and its state letter."""
    children: dict[int, list[tuple[int, bytes]]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{entry}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            children.setdefault(int(parent), []).append((int(entry), state))
    found: dict[int, bytes] = {}
    parents = [os.getpid()]
    while parents:
        for pid, state in children.pop(parents.pop(), []):
            found[pid] = state
            parents.append(pid)
    return found


def signal_descendants(number: int) -> None:
    """Signals them all. A frozen one could not act on it, so it is killed."""
    for pid, state in _descendants().items():
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL if state in b"Tt" else number)


def kill_descendants() -> None:
    """Kills and reaps until no child is left, which after adopt_orphans() means no descendant."""
    deadline = time.monotonic() + _KILL_LIMIT_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                signal_descendants(signal.SIGKILL)
                time.sleep(0.01)
