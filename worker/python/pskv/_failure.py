"""Failing is not finishing: an uncaught exception aborts the job, and gives it the reason.

The exit status would abort it too, but only after other threads have ended, and they may be
waiting for the job.
"""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import traceback
from types import TracebackType

from . import _core

_MAX_REASON_BYTES = 400


def as_reason(text: str) -> str:
    """`text` as one line that fits in an error message."""
    encoded = " ".join(text.replace("\0", " ").split()).encode(errors="backslashreplace")
    if len(encoded) <= _MAX_REASON_BYTES:
        return encoded.decode()
    return encoded[:_MAX_REASON_BYTES].decode(errors="ignore") + "..."


def describe(exception: BaseException) -> str:
    return as_reason("".join(traceback.format_exception_only(type(exception), exception)))


@functools.cache
def install_hooks() -> None:
    main_hook, thread_hook = sys.excepthook, threading.excepthook

    # The traceback is printed first, as a launcher soon ends the processes of a failed job.
    def on_uncaught(
        kind: type[BaseException], exception: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            main_hook(kind, exception, trace)
        finally:
            at_a_prompt = hasattr(sys, "ps1") or sys.flags.inspect
            if not at_a_prompt:
                _abort_all(exception)

    def on_uncaught_in_thread(args: threading.ExceptHookArgs) -> None:
        try:
            thread_hook(args)
        finally:
            # A thread that never used a store is not one that the job waits for.
            exception = args.exc_value
            if exception is not None and is_failure(exception) and _core.thread_has_called():
                _abort_all(exception)

    sys.excepthook, threading.excepthook = on_uncaught, on_uncaught_in_thread
    atexit.register(_remember_last_exception)


def is_failure(exception: BaseException) -> bool:
    return not (isinstance(exception, SystemExit) and exception.code in (None, 0))


def _abort_all(exception: BaseException) -> None:
    for store in _core.kept_stores():
        store.abort(describe(exception))


def _remember_last_exception() -> None:
    """Keeps the reason when the program has replaced our sys.excepthook."""
    exception = getattr(sys, "last_value", None)
    if exception is not None:
        _core.set_exit_reason(describe(exception))
