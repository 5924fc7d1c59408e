"""What dense keys and tables share: their options, and the way a push or pull is made."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Optional, Union, overload

from . import _arguments, _core, _optimizers
from ._arguments import Key, Keys
from ._arrays import DTYPE_NAMES, Layout
from ._errors import ArgumentError, MismatchError, SetbackError
from ._nested import Nesting
from ._optimizers import Add, Assign, Optimizer
from ._ticket import Ticket

# pskv_mode, pskv_reduce and pskv_compression.
DEFAULT, SYNC, STALE, ASYNC = range(4)
_MODE_NAMES = {SYNC: "sync", STALE: "stale", ASYNC: "async"}
_KEY_MODES = {"sync": SYNC, "stale": STALE, "async": ASYNC}
_REDUCTIONS = {"sum": 0, "mean": 1}
_COMPRESSIONS = {"float16": 1, "bfloat16": 2, "2bit": 3}
_AUTO_THRESHOLD = -1
MISSING_ROWS = {"init": 0, "zeros": 1}  # pskv_missing

Reduce = Literal["sum", "mean"]
Mode = Literal["sync", "stale", "async"]
Compression = Literal["float16", "bfloat16", "2bit"]
Threshold = Union[float, Literal["auto"]]

# Stands for the value that a pull lacks, or the out that a push lacks.
ABSENT: Any = object()

_PerKey = Optional[tuple[object, ...]]
# The layouts, values, outs and ids of a push or pull, and what it will return.
Call = tuple[tuple[Layout, ...], _PerKey, _PerKey, _PerKey, object]


@dataclass(frozen=True)
class KeyInfo:
    """What `init` or `init_table` fixed about a key."""

    dtype: str
    shape: tuple[int, ...]
    reduce: str
    mode: str
    staleness: int | None
    table: bool = False  # then the shape is that of one row
    rows: int | None = None  # a table's fixed number of rows
    compression: str | None = None
    threshold: Threshold | None = None
    max_bytes: int | None = None  # these four are a table's
    min_count: int = 1
    ttl: int | None = None
    missing: str = "init"


class KeyCalls:
    def __init__(self, core: _core.Store) -> None:
        self._core = core
        self._pid = os.getpid()
        self._nestings: dict[str, Nesting] = {}
        self._layouts = _LayoutCache(core, self._nestings, tables=False)
        self._row_layouts = _LayoutCache(core, self._nestings, tables=True)
        self._keepers: weakref.WeakValueDictionary[str, RuleKeeper] = weakref.WeakValueDictionary()

    def list_keys(self) -> list[str]:
        """The names of the job's keys, in the order of their creation."""
        names: list[str] = []
        while (name := self._core.key_name(len(names))) is not None:
            names.append(name)
        return names

    def describe(self, key: Key) -> KeyInfo:
        """The key's dtype, shape and options."""
        name = _arguments.key_name(key)
        refuse_nested(self._nestings, name)
        described = self._core.describe(name)
        dtype, shape, reduce, mode, staleness, table, rows, compression, threshold = described[:9]
        max_bytes, min_count, ttl, missing = described[9:]
        return KeyInfo(
            DTYPE_NAMES[dtype],
            shape,
            list(_REDUCTIONS)[reduce],
            _MODE_NAMES[mode],
            staleness if mode == STALE else None,
            bool(table),
            rows or None,
            [None, *_COMPRESSIONS][compression],
            "auto" if threshold == _AUTO_THRESHOLD else threshold or None,
            max_bytes or None,
            min_count or 1,
            ttl or None,
            list(MISSING_ROWS)[missing],
        )

    @overload
    def version(self, key: Key) -> int: ...  # type: ignore[overload-overlap]
    @overload
    def version(self, key: Sequence[Key]) -> list[int]: ...
    def version(self, key: Keys) -> int | list[int]:
        """The number of updates to the key so far, this worker's own included."""
        keys = _arguments.several_keys(key)
        if keys is None:
            return self._core.version(self._keys_of(_arguments.key_name(key))[0])
        return [self._core.version(self._keys_of(name)[0]) for name in _arguments.key_names(keys)]

    def set_optimizer(self, optimizer: Optimizer, keys: Keys) -> None:
        """Applies to this worker's later pushes. A key keeps its state while the class stays."""
        names, encoded = self._all_keys_of(keys), _optimizers.encode(optimizer)
        self._check_not_kept(names, writes=isinstance(optimizer, (Assign, Add)))
        self._core.set_optimizer(names, encoded)

    def set_lr(self, lr: float, keys: Keys | None = None) -> None:
        """Sets the learning rate of this worker's later pushes.

        Without `keys`: of every key that it has used and that has one, if their rates are equal.
        """
        names = None if keys is None else self._all_keys_of(keys)
        self._check_not_kept(names, writes=False)
        self._core.set_lr(names, _arguments.number(lr, "lr"))

    def _keys_of(self, name: str) -> tuple[str, ...]:
        """The name of a nested dict stands for the keys of its arrays."""
        return self._nestings[name].keys if name in self._nestings else (name,)

    def _all_keys_of(self, keys: Keys) -> tuple[str, ...]:
        return tuple(key for name in _arguments.key_names(keys) for key in self._keys_of(name))

    def _check_not_kept(self, names: Sequence[str] | None, writes: bool) -> None:
        for name in [*self._keepers] if names is None else names:
            keeper = self._keepers.get(name)
            if keeper is not None and not (writes and keeper.allows_writes):
                raise ArgumentError(
                    f'pskv.torch sets the optimizer and the rate of key "{name}": {keeper.remedy}'
                    + (". To set the rate of other keys, name them" if names is None else "")
                )

    def _run(self, call: Call, weight: float | None, priority: int, create: bool = True) -> Any:
        layouts, values, outs, ids, result = call
        try:
            self._core.exchange(
                layouts, values, outs, ids, _priority(priority), _weight(weight), not create
            )
        except SetbackError as error:
            error.result = result
            raise
        return result

    def _start(
        self, call: Call, weight: float | None, priority: int, create: bool = True
    ) -> Ticket[Any]:
        layouts, values, outs, ids, result = call
        request = self._core.exchange_async(
            layouts, values, outs, ids, _priority(priority), _weight(weight), not create
        )
        return Ticket(request, result, self._pid)


class RuleKeeper:
    """Sets the rule of keys on behalf of a framework's optimizer, which would undo a change that
    the program made. So the store refuses such a change, for as long as the keeper lives.

    With `allows_writes` the program may still set Assign or Add, for pushes of its own. The keeper
    must then set its rule before every push.
    """

    def __init__(self, kv: KeyCalls, remedy: str, *, allows_writes: bool = False) -> None:
        self._kv, self.remedy, self.allows_writes = kv, remedy, allows_writes

    def keep(self, keys: Keys) -> None:
        self._kv._keepers.update(dict.fromkeys(_arguments.key_names(keys), self))

    def set_optimizer(self, optimizer: Optimizer, names: Sequence[str]) -> None:
        self._kv._core.set_optimizer(tuple(names), _optimizers.encode(optimizer))


def call_of_one(layout: Layout, value: object, out: object, ids: _PerKey = None) -> Call:
    values = None if value is ABSENT else (value,)
    if out is ABSENT:
        return (layout,), values, None, ids, None
    out = layout.empty() if out is None else out
    return (layout,), values, (out,), ids, out


def call_of_several(
    layouts: tuple[Layout, ...], value: object, out: object, ids: _PerKey = None
) -> Call:
    values = None if value is ABSENT else _arguments.one_per_key(value, len(layouts), "values")
    if out is ABSENT:
        return layouts, values, None, ids, None
    out = map(Layout.empty, layouts) if out is None else out
    outs = _arguments.one_per_key(out, len(layouts), "outs")
    return layouts, values, outs, ids, list(outs)


def refuse_nested(nestings: Mapping[str, Nesting], name: str) -> None:
    if name in nestings:
        raise MismatchError(
            f'"{name}" is a nested dict, not one key: push or pull it in a call of its own, or '
            f'name one of its keys, such as "{nestings[name].keys[0]}"'
        )


def encode_consistency(
    reduce: str, mode: str | None, staleness: int | None
) -> tuple[int, int, int]:
    """A key's pskv_reduce, pskv_mode and staleness."""
    key_mode = DEFAULT if mode is None else _arguments.choice(mode, _KEY_MODES, "mode")
    if key_mode == SYNC and staleness is not None:
        raise ArgumentError('mode="sync" takes no staleness: give one or the other')
    return _arguments.choice(reduce, _REDUCTIONS, "reduction"), *with_staleness(key_mode, staleness)


def encode_compression(compression: str | None, threshold: Threshold | None) -> tuple[int, float]:
    code = (
        0 if compression is None else _arguments.choice(compression, _COMPRESSIONS, "compression")
    )
    if threshold is None:
        return code, 0
    if code != _COMPRESSIONS["2bit"]:
        raise ArgumentError('only 2bit compression has a threshold: give compression="2bit"')
    if threshold == "auto":
        return code, _AUTO_THRESHOLD
    if _arguments.number(threshold, "threshold") <= 0:
        raise ArgumentError(
            f'the threshold must be "auto" or above 0, from 1e-30 to 1e30, not {threshold}'
        )
    return code, float(threshold)


def with_staleness(mode: int, staleness: int | None) -> tuple[int, int]:
    if staleness is not None:
        return STALE, _arguments.integer(staleness, "staleness", 0, 2**32 - 1)
    if mode == STALE:
        raise ArgumentError('mode="stale" needs a staleness: give one, such as staleness=4')
    return mode, 0


class _LayoutCache(dict[str, Layout]):
    """A key's dtype and shape never change, so they are asked for once."""

    def __init__(self, core: _core.Store, nestings: Mapping[str, Nesting], tables: bool) -> None:
        self._core = core
        self._nestings = nestings
        self._tables = tables

    def __missing__(self, name: str) -> Layout:
        refuse_nested(self._nestings, name)
        dtype_code, shape, _, _, _, table, *_ = self._core.describe(_arguments.key_name(name))
        if table and not self._tables:
            raise MismatchError(f'key "{name}" is a table: use push_rows and pull_rows')
        if self._tables and not table:
            raise MismatchError(f'key "{name}" is not a table: use push and pull')
        layout = self[name] = Layout.of_key(name, dtype_code, shape, self._tables)
        return layout


def _priority(priority: int) -> int:
    return _arguments.integer(priority, "priority", -(2**31), 2**31 - 1)


def _weight(weight: float | None) -> float | None:
    return None if weight is None else _arguments.number(weight, "weight")
