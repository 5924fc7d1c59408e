"""How a store ends. Failing is not finishing: the job goes on after a close, but not an abort."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from . import _core, _handlers
from ._errors import Error, SetbackError

if TYPE_CHECKING:
    from ._store import Store

_MAX_REASON_BYTES = 400
# How long a worker that closed in an `except` block has to show that it is failing.
_DOUBT_S = 3

# The endings of the stores that are part of a job, and have not ended.
_in_jobs: list[Ending] = []


class Ending:
    """Ends one store, with a close or an abort."""

    def __init__(self, core: _core.Store) -> None:
        self.checks: list[Callable[[], object]] = []
        self.store: Store | None = None  # while it is in a job, even if the program drops it
        self._core = core
        self._pid = os.getpid()
        # A store that is opened inside a handler has nothing to do with that exception.
        self._earlier_exception = sys.exc_info()[1]

    def watch_process(self, store: Store) -> None:
        """From now on, the way in which the process ends decides how the store does."""
        self.store = store
        self._core.keep_until_exit()
        _in_jobs.append(self)
        _install_hooks()

    def abort(self, reason: str) -> None:
        self._forget()
        self._core.abort(_as_reason(reason))

    def finish(self) -> None:
        """Closes the store, unless a check raises."""
        if self._is_ours():
            self._run_checks()
            self._forget()
        self._core.close()

    def leave_block(self, exception: BaseException | None) -> None:
        # A generator that is dropped cannot tell whether its consumer failed; the exit will.
        if not self._is_ours() or isinstance(exception, GeneratorExit):
            return
        if exception is not None and _is_failure(exception):
            self.abort(_describe(exception))
        else:
            self.finish()

    def close(self) -> bool:
        """Store.close, which the program may be calling to clean up after a failure.

        Returns False if success or failure is not known yet: the exit then ends the store.
        """
        if self not in _in_jobs:
            self.finish()
            return True
        if not threading.current_thread().is_alive():  # as in an atexit handler
            return False
        _, exception, trace = sys.exc_info()
        if exception is None or exception is self._earlier_exception or not _is_failure(exception):
            self.finish()
        elif _is_passing(exception, trace):
            self.abort(_describe(exception))
        elif self._has_failed() or not _exit_will_be_seen():
            self.finish()
        else:
            self._run_checks()
            self._close_later()
            return False
        return True

    def _has_failed(self) -> bool:
        try:
            self._core.report(())
        except Error:
            return True
        return False

    def _run_checks(self) -> None:
        checks, self.checks = self.checks, []
        try:
            for check in checks:
                check()
        except BaseException as error:
            self.abort(_describe(error))
            raise

    def _close_later(self) -> None:
        if threading.main_thread().is_alive():
            timer = threading.Timer(_DOUBT_S, self._close_unless_exiting)
            timer.daemon = True
            timer.start()

    def _close_unless_exiting(self) -> None:
        try:
            if threading.main_thread().is_alive():
                self.finish()
        except SetbackError as error:
            print(f"pskv: closing: {error}", file=sys.stderr)
        except Error as error:
            _core.fail_exit(_describe(error))

    def _is_ours(self) -> bool:
        return os.getpid() == self._pid

    def _forget(self) -> None:
        self.checks, self.store = [], None
        _in_jobs[:] = [ending for ending in _in_jobs if ending is not self]


def store_in_job() -> Store | None:
    return _in_jobs[-1].store if _in_jobs else None


def _as_reason(text: str) -> str:
    """`text` as one line that fits in an error message."""
    encoded = " ".join(text.replace("\0", " ").split()).encode(errors="backslashreplace")
    if len(encoded) <= _MAX_REASON_BYTES:
        return encoded.decode()
    return encoded[:_MAX_REASON_BYTES].decode(errors="ignore") + "..."


def _describe(exception: BaseException) -> str:
    return _as_reason("".join(traceback.format_exception_only(type(exception), exception)))


def _is_failure(exception: BaseException) -> bool:
    return not (isinstance(exception, SystemExit) and exception.code in (None, 0))


def _is_passing(exception: BaseException, trace: TracebackType | None) -> bool:
    if trace is None or isinstance(exception, GeneratorExit):
        return False
    return _handlers.will_pass_on(trace)


def _exit_will_be_seen() -> bool:
    """A process that multiprocessing forked ends with os._exit, which runs no handler."""
    return not multiprocessing.parent_process() or multiprocessing.get_start_method() == "spawn"


@functools.cache
def _install_hooks() -> None:
    """An uncaught exception aborts the job, and gives it the reason.

    The exit status would abort it too, but only after other threads have ended, and they may be
    waiting for the job.
    """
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
            if exception is not None and _is_failure(exception) and _core.thread_has_called():
                _abort_all(exception)

    sys.excepthook, threading.excepthook = on_uncaught, on_uncaught_in_thread
    atexit.register(_prepare_exit)
    os.register_at_fork(after_in_child=_in_jobs.clear)


def _abort_all(exception: BaseException) -> None:
    for ending in list(_in_jobs):
        ending.abort(_describe(exception))


def _prepare_exit() -> None:
    """The stores end later, in extension/exit.c, where the exit status is known."""
    # The program may have replaced our sys.excepthook.
    exception = getattr(sys, "last_value", None)
    if exception is not None:
        _core.set_exit_reason(_describe(exception))
    try:
        for check in [check for ending in _in_jobs for check in ending.checks]:
            check()
    except Exception as error:
        _core.fail_exit(_describe(error))
