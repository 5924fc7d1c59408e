"""How workers meet in join(), save() and all_sum(): a barrier, then an allgather of PeerInfo.

The barrier admits a restarted worker. As all three calls meet alike, one that waits in join()
learns what the others are doing: it takes part in a save, and waits again.

A barrier ends every round that has begun. So a worker holds back its unfinished round of LocalSGD,
which a save must not end, and says so. Those who finish that round call a meeting to fetch it.
"""

from __future__ import annotations

import json
import math
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsFloat

from torch import Tensor

from .._errors import Error, MismatchError, SetbackError
from .._store import Store
from . import _background

if TYPE_CHECKING:
    from ._wrapper import Wrapper

PeerInfo = dict[str, Any]
_MARK = b"pskv.torch "
_ROUND = "the end of a round"

# For a restarted worker that has a wrapper: whether it has passed a join().
_is_back: weakref.WeakKeyDictionary[Store, bool] = weakref.WeakKeyDictionary()
_wrappers: weakref.WeakKeyDictionary[Store, list[weakref.ref[Wrapper]]] = (
    weakref.WeakKeyDictionary()
)
_setbacks: weakref.WeakKeyDictionary[Store, SetbackError] = weakref.WeakKeyDictionary()


def _despite_setback(kv: Store, call: Callable[[], Any]) -> Any:
    """A call that reports a skipped round or a full server has completed: the meeting goes on."""
    try:
        return call()
    except SetbackError as error:
        _setbacks[kv] = error
        return error.result


def raise_setback(kv: Store) -> None:
    """Raises the error that a meeting put off. Call it once no worker waits for this one."""
    _background.raise_failure(kv)
    if kv in _setbacks:
        raise _setbacks.pop(kv)


def note_wrapper(kv: Store, wrapper: Wrapper) -> None:
    _wrappers.setdefault(kv, []).append(weakref.ref(wrapper))


def wrappers_of(kv: Store) -> list[Wrapper]:
    return [each for reference in _wrappers.get(kv, ()) if (each := reference()) is not None]


def note_restart(kv: Store) -> None:
    if kv.restarted:
        _is_back.setdefault(kv, False)


def note_join(kv: Store) -> None:
    _is_back[kv] = True


def is_outside(kv: Store) -> bool:
    """Whether this is a restarted worker that has not passed a join(). Its push or pull would use
    up the barrier with which the others begin their join()."""
    return not _is_back.get(kv, True)


def has_yet_to_join(kv: Store) -> bool:
    """As is_outside, but also before the restarted worker has made its first wrapper."""
    return kv.restarted and not _is_back.get(kv, False)


def meet(kv: Store, call: str, *, returning: bool = False, **info: Any) -> dict[int, PeerInfo]:
    """The info of each rank that came, except restarted ones that wait for another call."""
    wrappers = {each._peers.name: each for each in wrappers_of(kv)}
    while True:
        holding = [name for name, wrapper in wrappers.items() if wrapper._hold_round()]
        met = _gather(kv, {"call": call, "returning": returning, "holding": holding, **info})
        for wrapper in wrappers.values():
            _despite_setback(kv, wrapper._collect_round)
        ending = {each["name"] for each in met.values() if each["call"] == _ROUND}
        if not ending:
            return met
        # To wait for the answer here would hold up those who also train with another wrapper.
        for name in ending.intersection(holding):
            wrappers[name]._send_round(is_whole=True)


def fetch_held_rounds(kv: Store, name: str) -> None:
    """Has the workers that wait in `meet` send what they hold for the wrapper of this name."""
    _gather(kv, {"call": _ROUND, "returning": False, "name": name})


def _barrier(kv: Store) -> None:
    save_had_ended = _background.has_ended(kv)
    try:
        _despite_setback(kv, kv.barrier)
    except Error as error:
        if not _background.is_failure(kv, error):
            raise
    else:
        if save_had_ended:
            _background.forget(kv)


def _allgather(kv: Store, own: bytes) -> Any:
    try:
        return _despite_setback(kv, lambda: kv.allgather(own))
    except Error as error:
        if not _background.is_failure(kv, error):
            raise
        return error.result


def _gather(kv: Store, info: PeerInfo) -> dict[int, PeerInfo]:
    _barrier(kv)
    own, call = _MARK + json.dumps(info).encode(), info["call"]
    met: dict[int, PeerInfo] = {}
    for rank, entry in enumerate(_allgather(kv, own)):
        if entry is not None and not entry.startswith(_MARK):
            raise MismatchError(f"worker {rank} is in an allgather, where this one is in {call}")
        if entry is not None:
            met[rank] = json.loads(entry[len(_MARK) :])
    calls = {each["call"] for each in met.values() if not each["returning"]}
    return {rank: each for rank, each in met.items() if each["call"] in calls}


def require(met: dict[int, PeerInfo], call: str) -> None:
    for rank, info in met.items():
        if info["call"] != call:
            raise MismatchError(f"worker {rank} is in {info['call']}, where this one is in {call}")


def all_sum(kv: Store, *numbers: SupportsFloat) -> list[float]:
    """Each number's sum over the workers, the same on all. It is a barrier.

    correct, count = all_sum(kv, correct, count)
    """
    own = [float(each.detach() if isinstance(each, Tensor) else each) for each in numbers]
    if is_outside(kv):
        return own
    call = f"all_sum() of {len(own)} numbers"
    steps = {each._peers.name: each.steps for each in wrappers_of(kv) if each._is_lockstep()}
    met = meet(kv, call, numbers=own, steps=steps)
    require(met, call)
    if any(steps.get(name, n) > n for each in met.values() for name, n in each["steps"].items()):
        warnings.warn(
            "pskv: all_sum() has met workers at different steps, whose models differ: call join() "
            "before you evaluate or sum",
            stacklevel=2,
        )
    raise_setback(kv)
    columns = zip(*(info["numbers"] for info in met.values()))
    return [math.fsum(each) if math.isfinite(sum(each)) else sum(each) for each in columns]
