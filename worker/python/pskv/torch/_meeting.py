"""How workers meet in join(), save() and all_sum(): a barrier, then an allgather of their news.

The barrier admits a restarted worker. As all three calls meet alike, one that waits in join()
learns what the others are doing: it takes part in a save, and waits again.
"""

from __future__ import annotations

import contextlib
import json
import math
import weakref
from collections.abc import Iterator
from typing import Any, Protocol, SupportsFloat

from torch import Tensor

from .._errors import MismatchError, NonFiniteError
from .._store import Store

News = dict[str, Any]
_MARK = b"pskv.torch "

# Of a restarted worker that has a wrapper: whether it has passed a join().
_is_back: weakref.WeakKeyDictionary[Store, bool] = weakref.WeakKeyDictionary()
_rounds: weakref.WeakKeyDictionary[Store, list[weakref.ref[Rounds]]] = weakref.WeakKeyDictionary()
_setbacks: weakref.WeakKeyDictionary[Store, str] = weakref.WeakKeyDictionary()


class Rounds(Protocol):
    """A wrapper that may be in the middle of a round."""

    def _send_round(self) -> None: ...
    def _collect_round(self) -> None: ...


def note_rounds(kv: Store, wrapper: Rounds) -> None:
    _rounds.setdefault(kv, []).append(weakref.ref(wrapper))


@contextlib.contextmanager
def ending_rounds(kv: Store) -> Iterator[None]:
    """Around a meeting. Its barrier sits out every key, so all unfinished rounds must leave before
    it. To wait for one there would hold up the workers that still train with another wrapper."""
    wrappers = [each for reference in _rounds.get(kv, ()) if (each := reference()) is not None]
    try:
        for wrapper in wrappers:
            wrapper._send_round()
        yield
    finally:
        for wrapper in wrappers:
            try:
                wrapper._collect_round()
            except NonFiniteError as error:
                _setbacks[kv] = str(error)


def raise_setback(kv: Store) -> None:
    """Once the others no longer depend on this worker to finish the call."""
    if kv in _setbacks:
        raise NonFiniteError(_setbacks.pop(kv))


def note_wrapper(kv: Store) -> None:
    if kv.restarted:
        _is_back.setdefault(kv, False)


def note_join(kv: Store) -> None:
    _is_back[kv] = True


def is_outside(kv: Store) -> bool:
    """Then a push or pull would use up the barrier with which the others begin their join()."""
    return not _is_back.get(kv, True)


def meet(kv: Store, call: str, *, returning: bool = False, **news: Any) -> dict[int, News]:
    """The news of each rank that is there, but for restarted ones that wait for another call."""
    kv.barrier()
    own = _MARK + json.dumps({"call": call, "returning": returning, **news}).encode()
    met: dict[int, News] = {}
    for rank, entry in enumerate(kv.allgather(own)):
        if entry is not None and not entry.startswith(_MARK):
            raise MismatchError(f"worker {rank} is in an allgather, where this one is in {call}")
        if entry is not None:
            met[rank] = json.loads(entry[len(_MARK) :])
    calls = {each["call"] for each in met.values() if not each["returning"]}
    return {rank: each for rank, each in met.items() if each["call"] in calls}


def require(met: dict[int, News], call: str) -> None:
    for rank, news in met.items():
        if news["call"] != call:
            raise MismatchError(f"worker {rank} is in {news['call']}, where this one is in {call}")


def all_sum(kv: Store, *numbers: SupportsFloat) -> list[float]:
    """Each number's sum over the workers, the same on all. It is a barrier.

    correct, count = all_sum(kv, correct, count)
    """
    own = [float(each.detach() if isinstance(each, Tensor) else each) for each in numbers]
    if is_outside(kv):
        return own
    call = f"all_sum() of {len(own)} numbers"
    met = meet(kv, call, numbers=own)
    require(met, call)
    columns = zip(*(news["numbers"] for news in met.values()))
    return [math.fsum(each) if math.isfinite(sum(each)) else sum(each) for each in columns]
