"""One exception class for each pskv_status."""

from __future__ import annotations

import re
import warnings
from typing import Any


class Error(Exception):
    """The base of every error that pskv raises."""

    result: Any = None
    """What the call would have returned, if it has done its work all the same."""


class ArgumentError(Error, ValueError, TypeError):
    """The call makes no sense. Nothing was done."""


class ConfigError(Error, ValueError):
    """A setting is missing or wrong."""


class NoKeyError(Error, KeyError):
    """The key was never initialised. Nothing was done."""

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return Exception.__str__(self)


class MismatchError(Error, ValueError):
    """Shapes, dtypes, options or collectives disagree."""


class SetbackError(Error):
    """The call completed, but an update was not made in full."""


class NonFiniteError(SetbackError, FloatingPointError):
    """The call completed, but NaN or infinity cancelled an update."""


class FullError(SetbackError, MemoryError):
    """The call completed, but a server had no room for new rows."""


class PendingError(Error, TimeoutError):
    """The ticket is not done yet, and is still valid."""


class ForkedError(Error):
    """The store belongs to the parent of this process."""


class ClosedError(Error):
    """The store or the reader was closed."""


class OutOfMemoryError(Error, MemoryError):
    """There is no room for the key or the buffer."""


class SystemCallError(Error, OSError):
    """The operating system refused something."""


class DataError(Error, ValueError):
    """A file is damaged or ambiguous."""


class SkippedError(Error):
    """A restarted worker's restore was not due, and so has no states."""


class FatalError(Error):
    """The store has failed, and every later call says so."""


class InterruptedCallError(FatalError):
    """An earlier call was interrupted, and may or may not have taken effect."""


class DeadlockError(FatalError):
    """Every worker waits for another."""


class JobFailedError(FatalError):
    """A node died or aborted."""


class NetworkError(FatalError, ConnectionError):
    """A node cannot be reached, or an address cannot be used."""


class RefusedError(FatalError):
    """The job refused this worker: wrong secret, version, job, rank or counts."""


_BY_STATUS: dict[int, type[Error]] = {
    1: ArgumentError,
    2: ConfigError,
    3: NoKeyError,
    4: MismatchError,
    5: NonFiniteError,
    6: PendingError,
    7: InterruptedCallError,
    8: DeadlockError,
    9: JobFailedError,
    10: NetworkError,
    11: RefusedError,
    12: ForkedError,
    13: ClosedError,
    14: OutOfMemoryError,
    15: SystemCallError,
    16: DataError,
    17: FullError,
    18: SkippedError,
}

_KEYWORDS = {
    "allow-rounding": "allow_rounding=True",
    "decimal comma": 'decimal=","',
    "hash-columns": "hash_columns=True",
    "header ignore": 'header="ignore"',
    "header yes or no": "header=True or False",
    "ignore-index": "ignore_index=True",
    "multiline": "multiline=True",
    "no-comments": "comments=False",
    "no-quotes": "quotes=False",
}

# Tracebacks and pickles should show the public names.
for _class in (Error, FatalError, SetbackError, *_BY_STATUS.values()):
    _class.__module__ = "pskv"


def from_status(status: int, message: bytes) -> Error:
    """The exception for a failed call. The extension calls this."""
    kind, text = _BY_STATUS.get(status, Error), message.decode(errors="replace")
    return kind(_with_keywords(text) if kind in (DataError, ArgumentError) else text)


def _with_keywords(text: str) -> str:
    """The readers' remedies name flags of pskv-worker, which in Python are arguments of Reader."""
    return re.sub(
        r"(?<=\()--([a-z -]+)(?=\))",
        lambda flag: _KEYWORDS.get(flag[1]) or flag[1].replace("-", "_") + "=",
        text,
    )


def warn_of_dropped_ticket(status: int, message: bytes) -> None:
    """Reports a failure that nobody waited for, unless every later call will."""
    error = from_status(status, message)
    if not isinstance(error, (FatalError, ClosedError, ForkedError)):
        warnings.warn(f"pskv: a ticket that was dropped failed: {error}", RuntimeWarning, 2)
