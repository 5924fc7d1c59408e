"""The store, and `create`, which opens one."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from . import _arguments, _core, _failure, _optimizers
from ._arguments import Key, Keys
from ._arrays import DTYPE_NAMES, Array, Layout, as_array
from ._errors import ArgumentError, SetbackError
from ._optimizers import Optimizer
from ._ticket import Ticket, check_process

# pskv_mode and pskv_reduce.
_DEFAULT, _SYNC, _STALE, _ASYNC = range(4)
_MODE_NAMES = {_SYNC: "sync", _STALE: "stale", _ASYNC: "async"}
_KEY_MODES = {"sync": _SYNC, "stale": _STALE, "async": _ASYNC}
_REDUCTIONS = {"sum": 0, "mean": 1}

# MXNet's "device" says where one machine's GPUs are summed, which changes nothing here.
_STORE_MODES = {
    "dist_sync": _SYNC,
    "dist_async": _ASYNC,
    "local": _SYNC,
    "dist": _SYNC,
    "dist_device_sync": _SYNC,
    "dist_sync_device": _SYNC,
    "dist_device_async": _ASYNC,
    "dist_async_device": _ASYNC,
    "device": _SYNC,
    "nccl": _SYNC,
    "local_update_cpu": _SYNC,
    "local_allreduce_cpu": _SYNC,
    "local_allreduce_device": _SYNC,
}

_NO_VALUE: Any = object()
_NO_OUT: Any = object()


@dataclass(frozen=True)
class KeyInfo:
    """What `init` fixed about a key."""

    dtype: str
    shape: tuple[int, ...]
    reduce: str
    mode: str
    staleness: int | None


def create(
    type: str = "dist_sync",
    *,
    staleness: int | None = None,
    settings: Mapping[str, object] | None = None,
) -> Store:
    """Joins the job that the environment describes, and returns once all its nodes have.

    Without a job, the store runs inside this process, which "local" insists on. `type` is
    "dist_sync", "dist_async" or "local"; `staleness` bounds how far a worker may run ahead.
    `settings` take precedence over environment variables of the same names.
    """
    mode, bound = _with_staleness(_arguments.choice(type, _STORE_MODES, "store type"), staleness)
    local = not type.lower().startswith("dist")
    given = dict(settings or {})
    entries = tuple(_setting(name, value) for name, value in given.items())
    core = _core.Store(mode, bound, local, entries, threading.main_thread().ident)
    store = Store(core)
    has_scheduler = given.get("DMLC_PS_ROOT_URI", os.environ.get("DMLC_PS_ROOT_URI"))
    if store.num_workers > 1 or (has_scheduler and not local):
        # Dropping the store says nothing: only the exit shows whether the program succeeded.
        core.keep_until_exit()
        _failure.install_hooks()
    return store


class Store:
    """A worker's connection to the job; see `create`. Any thread may use it.

    Where a call takes a key and an array, it also takes a list of each.
    """

    def __init__(self, core: _core.Store) -> None:
        self._core = core
        self._pid = os.getpid()
        self._rank, self._num_workers, self._num_servers = core.membership()
        self._layouts = _LayoutCache(core)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def num_workers(self) -> int:
        return self._num_workers

    @property
    def num_servers(self) -> int:
        return self._num_servers

    def __repr__(self) -> str:
        return (
            f"<pskv.Store rank={self.rank} num_workers={self.num_workers} "
            f"num_servers={self.num_servers}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError("a store cannot be copied, or sent to another process")

    # ---- Keys ----

    def init(
        self,
        key: Keys,
        value: ArrayLike | Sequence[ArrayLike],
        *,
        reduce: Literal["sum", "mean"] = "sum",
        optimizer: Optimizer | None = None,
        mode: Literal["sync", "stale", "async"] | None = None,
        staleness: int | None = None,
    ) -> None:
        """Creates a key with rank 0's value. A second call that agrees changes nothing.

        `mode` and `staleness` replace the store's for this key.
        """
        key_mode = _DEFAULT if mode is None else _arguments.choice(mode, _KEY_MODES, "mode")
        if key_mode == _SYNC and staleness is not None:
            raise ArgumentError('mode="sync" takes no staleness: give one or the other')
        keys = _arguments.several_keys(key)
        names = _arguments.key_names(key if keys is None else keys)
        values = (value,) if keys is None else _arguments.one_per_key(value, len(keys), "values")
        arrays = tuple(map(as_array, names, values))
        self._core.init(
            tuple(map(Layout.of_array, names, arrays)),
            arrays,
            _arguments.choice(reduce, _REDUCTIONS, "reduction"),
            *_with_staleness(key_mode, staleness),
            None if optimizer is None else _optimizers.encode(optimizer),
        )

    def describe(self, key: Key) -> KeyInfo:
        """The key's dtype, shape and options."""
        dtype, shape, reduce, mode, staleness = self._core.describe(_arguments.key_name(key))
        bound = staleness if mode == _STALE else None
        return KeyInfo(
            DTYPE_NAMES[dtype], shape, list(_REDUCTIONS)[reduce], _MODE_NAMES[mode], bound
        )

    @overload
    def version(self, key: Key) -> int: ...  # type: ignore[overload-overlap]
    @overload
    def version(self, key: Sequence[Key]) -> list[int]: ...
    def version(self, key: Keys) -> int | list[int]:
        """The number of updates to the key so far, this worker's own included."""
        keys = _arguments.several_keys(key)
        if keys is None:
            return self._core.version(_arguments.key_name(key))
        return [self._core.version(name) for name in _arguments.key_names(keys)]

    def set_optimizer(self, optimizer: Optimizer, keys: Keys) -> None:
        """Applies to this worker's later pushes. A key keeps its state while the class stays."""
        self._core.set_optimizer(_arguments.key_names(keys), _optimizers.encode(optimizer))

    def set_lr(self, lr: float, keys: Keys | None = None) -> None:
        """Sets the learning rate of this worker's later pushes.

        Without `keys`: of every key that it has used and that has one, if their rates are equal.
        """
        names = None if keys is None else _arguments.key_names(keys)
        self._core.set_lr(names, _arguments.number(lr, "lr"))

    # ---- Push and pull ----

    def push(
        self,
        key: Keys,
        value: ArrayLike | Sequence[ArrayLike],
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> None:
        """Contributes `value`, and returns once it may be reused.

        `weight` is for keys that reduce by mean. A higher `priority` is sent first.
        """
        self._exchange(key, value, _NO_OUT, weight, priority)

    @overload
    def pull(  # type: ignore[overload-overlap]
        self, key: Key, out: Array | None = None, *, priority: int = 0
    ) -> Array: ...
    @overload
    def pull(
        self, key: Sequence[Key], out: Sequence[Array] | None = None, *, priority: int = 0
    ) -> list[Array]: ...
    def pull(self, key: Keys, out: object = None, *, priority: int = 0) -> Any:
        """The key's value, in `out` or a new array. It reflects this worker's earlier pushes."""
        return self._exchange(key, _NO_VALUE, out, None, priority)

    @overload
    def pushpull(  # type: ignore[overload-overlap]
        self,
        key: Key,
        value: ArrayLike,
        out: Array | None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Array: ...
    @overload
    def pushpull(
        self,
        key: Sequence[Key],
        value: Sequence[ArrayLike],
        out: Sequence[Array] | None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> list[Array]: ...
    def pushpull(
        self,
        key: Keys,
        value: object,
        out: object = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Any:
        """`push`, then `pull`, in one round trip. `out` may be `value` itself."""
        return self._exchange(key, value, out, weight, priority)

    def push_async(
        self,
        key: Keys,
        value: ArrayLike | Sequence[ArrayLike],
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[None]:
        """`push` without waiting."""
        return self._start(key, value, _NO_OUT, weight, priority)

    @overload
    def pull_async(  # type: ignore[overload-overlap]
        self, key: Key, out: Array | None = None, *, priority: int = 0
    ) -> Ticket[Array]: ...
    @overload
    def pull_async(
        self, key: Sequence[Key], out: Sequence[Array] | None = None, *, priority: int = 0
    ) -> Ticket[list[Array]]: ...
    def pull_async(self, key: Keys, out: object = None, *, priority: int = 0) -> Ticket[Any]:
        """`pull` without waiting."""
        return self._start(key, _NO_VALUE, out, None, priority)

    @overload
    def pushpull_async(  # type: ignore[overload-overlap]
        self,
        key: Key,
        value: ArrayLike,
        out: Array | None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[Array]: ...
    @overload
    def pushpull_async(
        self,
        key: Sequence[Key],
        value: Sequence[ArrayLike],
        out: Sequence[Array] | None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[list[Array]]: ...
    def pushpull_async(
        self,
        key: Keys,
        value: object,
        out: object = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[Any]:
        """`pushpull` without waiting."""
        return self._start(key, value, out, weight, priority)

    def _exchange(
        self, key: Keys, value: object, out: object, weight: float | None, priority: int
    ) -> Any:
        layouts, values, outs, result = self._arrange(key, value, out)
        try:
            self._core.exchange(layouts, values, outs, _priority(priority), _weight(weight))
        except SetbackError as error:
            error.result = result
            raise
        return result

    def _start(
        self, key: Keys, value: object, out: object, weight: float | None, priority: int
    ) -> Ticket[Any]:
        layouts, values, outs, result = self._arrange(key, value, out)
        request = self._core.exchange_async(
            layouts, values, outs, _priority(priority), _weight(weight)
        )
        return Ticket(request, result, self._pid)

    def _arrange(
        self, key: Keys, value: object, out: object
    ) -> tuple[tuple[Layout, ...], tuple[object, ...] | None, tuple[object, ...] | None, object]:
        """A call's layouts, values and outs, and what it will return."""
        cache, name = self._layouts, _arguments.key_name
        keys = _arguments.several_keys(key)
        if keys is None:
            layout = cache[key if type(key) is str else name(key)]
            values: tuple[object, ...] | None = None if value is _NO_VALUE else (value,)
            if out is _NO_OUT:
                return (layout,), values, None, None
            out = layout.empty() if out is None else out
            return (layout,), values, (out,), out
        layouts = tuple([cache[each if type(each) is str else name(each)] for each in keys])
        values = None if value is _NO_VALUE else _arguments.one_per_key(value, len(keys), "values")
        if out is _NO_OUT:
            return layouts, values, None, None
        out = map(Layout.empty, layouts) if out is None else out
        outs = _arguments.one_per_key(out, len(keys), "outs")
        return layouts, values, outs, list(outs)

    # ---- Collectives, and the end ----

    def barrier(self) -> None:
        """Sits out all rounds until every worker has arrived or closed, and all pushes are in."""
        self._core.barrier()

    def allgather(self, data: bytes | bytearray | memoryview | Array) -> list[bytes | None]:
        """A barrier that returns every rank's bytes; None for a worker that has closed."""
        gathered: list[bytes | None] = []
        try:
            self._core.allgather(_to_bytes(data), gathered)
        except SetbackError as error:
            error.result = gathered
            raise
        return gathered

    def abort(self, reason: object = "no reason given") -> None:
        """Fails the whole job: every worker's calls raise an error that holds `reason`."""
        check_process(self._pid)
        self._core.abort(_failure.as_reason(str(reason)))

    def close(self) -> None:
        """Finishes the requests in flight and leaves. The job goes on without this worker."""
        self._core.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        # A generator that is dropped cannot tell whether its consumer failed; the exit will.
        if os.getpid() != self._pid or isinstance(exception, GeneratorExit):
            return
        if exception is not None and _failure.is_failure(exception):
            self.abort(_failure.describe(exception))
        else:
            self.close()


class _LayoutCache(dict[str, Layout]):
    """A key's dtype and shape never change, so they are asked for once."""

    def __init__(self, core: _core.Store) -> None:
        self._core = core

    def __missing__(self, name: str) -> Layout:
        dtype_code, shape, *_ = self._core.describe(_arguments.key_name(name))
        layout = self[name] = Layout.of_key(name, dtype_code, shape)
        return layout


def _with_staleness(mode: int, staleness: int | None) -> tuple[int, int]:
    if staleness is not None:
        return _STALE, _arguments.integer(staleness, "staleness", 0, 2**32 - 1)
    if mode == _STALE:
        raise ArgumentError('mode="stale" needs a staleness')
    return mode, 0


def _setting(name: str, value: object) -> str:
    if not (isinstance(name, str) and name.startswith(("PSKV_", "DMLC_"))):
        raise ArgumentError(f"a setting's name starts with PSKV_ or DMLC_, unlike {name!r}")
    shown = int(value) if isinstance(value, bool) else "" if value is None else value
    return _arguments.text(f"{name}={shown}", "a setting")


def _priority(priority: int) -> int:
    return _arguments.integer(priority, "priority", -(2**31), 2**31 - 1)


def _weight(weight: float | None) -> float | None:
    return None if weight is None else _arguments.number(weight, "weight")


def _to_bytes(data: Any) -> bytes:
    if isinstance(data, bytes):
        return data
    if isinstance(data, (bytearray, memoryview)):
        return bytes(data)
    if isinstance(data, (np.ndarray, np.generic)) and not data.dtype.hasobject:
        return data.tobytes()
    raise ArgumentError(f"allgather takes bytes or an array, not {type(data).__name__}")
