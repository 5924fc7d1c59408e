"""A wrapper's save that goes on in the background, and the way its failure is reported.

The store would raise that failure from its next collective, in each worker that has not had it from
the ticket. A meeting of the wrappers is several collectives, and a worker that left after the first
would strand the others. So a meeting takes the failure here, and raises it at its end.
"""

from __future__ import annotations

import os
import weakref
from typing import cast

from .. import _core
from .._errors import Error, FatalError, PendingError, SkippedError
from .._store import Store
from .._ticket import Ticket

_tickets: weakref.WeakKeyDictionary[Store, SaveTicket] = weakref.WeakKeyDictionary()
_failures: weakref.WeakKeyDictionary[Store, Error] = weakref.WeakKeyDictionary()


class SaveTicket(Ticket[None]):
    """`must_report` says that the program asked for the save, and has not had its failure."""

    __slots__ = ("must_report",)

    def __init__(self, kv: Store, request: _core.Request, must_report: bool) -> None:
        super().__init__(request, None, kv._pid)
        self.must_report = must_report
        _tickets[kv] = self
        kv._keep_save(self)

    def wait(self, timeout: float | None = None) -> None:
        try:
            super().wait(timeout)
        except Error as error:
            self.must_report &= isinstance(error, PendingError)
            raise


class _NoRequest:
    def wait(self, timeout_ms: int) -> None:
        pass

    def done(self) -> bool:
        return True


def ticket_of_nothing() -> Ticket[None]:
    return Ticket(cast("_core.Request", _NoRequest()), None, os.getpid())


def has_ended(kv: Store) -> bool:
    return kv in _tickets and _tickets[kv].done()


def forget(kv: Store) -> None:
    """For a save that ended before a collective, which has reported any failure that was left."""
    del _tickets[kv]


def finish(kv: Store) -> Error | None:
    """Waits for the save, if any. Its failure is returned, and kept for `raise_failure`."""
    if (ticket := _tickets.get(kv)) is None:
        return None
    must_report, failure = ticket.must_report, None
    try:
        ticket.wait()
    except FatalError:
        raise
    except Error as error:
        failure = error
    # A save that was lost with a node need not end a job that outlives the node.
    if failure is not None and must_report and not isinstance(failure, SkippedError):
        _failures[kv] = failure
    del _tickets[kv]
    return failure


def is_failure(kv: Store, error: Error) -> bool:
    """Whether a collective has raised the save's failure, which is then kept as in `finish`."""
    return not isinstance(error, FatalError) and has_ended(kv) and str(finish(kv)) == str(error)


def raise_failure(kv: Store) -> None:
    if kv in _failures:
        raise _failures.pop(kv)
