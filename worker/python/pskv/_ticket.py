"""The handle of a request in flight."""

from __future__ import annotations

import math
import os
import threading
import time
from typing import Generic, TypeVar

from . import _arguments, _core
from ._errors import ArgumentError, ForkedError, PendingError, SetbackError

_Result_co = TypeVar("_Result_co", covariant=True)
_MAX_TIMEOUT_S = 1e9


def check_process(owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        raise ForkedError(
            f"the store belongs to process {owner_pid}, and cannot be used in a forked child: "
            "call it from the parent"
        )


def timeout_seconds(timeout: float) -> float:
    timeout_s = _arguments.number(timeout, "timeout")
    if math.isnan(timeout_s):
        raise ArgumentError("timeout must be a number, not nan")
    return min(max(timeout_s, 0), _MAX_TIMEOUT_S)


class Ticket(Generic[_Result_co]):
    """A request in flight. Leave its arrays alone until it is done.

    It keeps them alive, and the request goes on if the ticket is dropped.
    """

    __slots__ = ("_lock", "_pid", "_request", "_result")

    def __init__(self, request: _core.Request, result: _Result_co, pid: int) -> None:
        self._request = request
        self._result = result
        self._pid = pid
        self._lock = threading.Lock()

    def wait(self, timeout: float | None = None) -> _Result_co:
        """Returns what the blocking call would, or raises its error, as often as it is called.

        After `timeout` seconds it raises PendingError. That, like Ctrl-C, leaves the ticket valid.
        """
        check_process(self._pid)
        try:
            if timeout is None:
                with self._lock:
                    self._request.wait(-1)
            else:
                self._wait_for(timeout_seconds(timeout))
        except SetbackError as error:
            error.result = self._result
            raise
        return self._result

    def done(self) -> bool:
        """Whether `wait` would return, or raise the request's error, at once."""
        check_process(self._pid)
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return self._request.done()
        finally:
            self._lock.release()

    def _wait_for(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        if not self._lock.acquire(timeout=timeout_s):
            raise PendingError("the request is not done yet")
        try:
            self._request.wait(max(0, math.ceil(1000 * (deadline - time.monotonic()))))
        finally:
            self._lock.release()
