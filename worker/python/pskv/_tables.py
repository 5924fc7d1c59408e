"""The store's calls on tables: keys whose rows have 64-bit ids, and appear on first use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from . import _arguments, _core, _keys, _optimizers, _tensors
from ._arguments import MAX_WORD, Key, Keys
from ._arrays import DTYPE_CODES, DTYPE_NAMES, Layout, Out, Tensor, is_plain_numbers
from ._edits import Edits
from ._errors import ArgumentError, MismatchError
from ._ids import to_ids
from ._keys import ABSENT, Call, KeyCalls
from ._optimizers import Optimizer
from ._tensors import Array
from ._ticket import Ticket

_INITIALIZERS = {"zeros": 0, "normal": 1}  # pskv_initializer
_DTYPES = ("float32", "float64", "float16", "bfloat16")
_SIXTEEN_BITS = (DTYPE_CODES["float16"], DTYPE_CODES["bfloat16"])
_SCANNED_ELEMENTS = 2**20  # at a time, by default


@dataclass(frozen=True)
class TableStats:
    """What a table holds, and how many rows it has lost so far."""

    rows: int
    candidates: int  # ids that have yet to reach min_count
    bytes: int  # that the two count as
    evicted: int
    expired: int
    deleted: int


class TableCalls(KeyCalls):
    def __init__(self, core: _core.Store) -> None:
        super().__init__(core)
        self._edits = Edits()

    def init_table(
        self,
        key: Key,
        dim: int | None = None,
        *,
        init: Literal["normal", "zeros"] = "normal",
        std: float = 0.01,
        seed: int = 0,
        optimizer: Optimizer | None = None,
        max_bytes: int | None = None,
        reduce: _keys.Reduce = "sum",
        mode: _keys.Mode | None = None,
        staleness: int | None = None,
        rows: int | None = None,
        dtype: object = None,
        values: Tensor | None = None,
        ids: Tensor | None = None,
        min_count: int = 1,
        ttl: int | None = None,
        missing: Literal["init", "zeros"] = "init",
    ) -> None:
        """Creates a table with rows of `dim` elements. A second call must agree, in `values` too.

        A new row's value depends only on `seed`, `key` and its id. With `rows`, ids from that
        number on are an error. With `max_bytes`, the coldest rows are evicted to stay within it.
        Rank 0's `values` are the first rows, for `ids` or else for 0, 1, 2 and so on. `dtype` is
        float32, float64, float16 or bfloat16; it and `dim` default to those of `values`.

        An id gets its row in the `min_count`-th update that names it, and reads as zeros until
        then. It is forgotten after `ttl` updates that do not name it. `missing` is what a pull
        that creates nothing gives for an id with no row: its first value, or zeros.
        """
        name = _arguments.key_name(key)
        first_ids = None if ids is None else to_ids(name, ids)
        dtype_code, layout = _first_rows_layout(name, dim, dtype, values, first_ids)
        self._core.init_table(
            (layout,),
            (layout.empty() if values is None else values,),
            None if first_ids is None else (first_ids,),
            dtype_code,
            _arguments.choice(init, _INITIALIZERS, "init"),
            _arguments.number(std, "std"),
            _arguments.integer(seed, "seed", 0, MAX_WORD),
            _limit(rows, "rows"),
            _limit(max_bytes, "max_bytes"),
            _arguments.integer(min_count, "min_count", 1, _core.MAX_MIN_COUNT),
            _limit(ttl, "ttl", _core.MAX_TTL),
            _arguments.choice(missing, _keys.MISSING_ROWS, "value of missing"),
            *_keys.encode_consistency(reduce, mode, staleness),
            None if optimizer is None else _optimizers.encode(optimizer),
        )

    def push_rows(
        self,
        key: Keys,
        ids: Tensor | Sequence[Tensor],
        values: Tensor | Sequence[Tensor],
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> None:
        """Contributes a row of `values` for each id. The rows of a repeated id are summed.

        A push of no rows still takes its place in the round, with its `weight`.
        """
        self._run(self._arrange_rows(key, ids, values, ABSENT), weight, priority)

    def push_rows_async(
        self,
        key: Keys,
        ids: Tensor | Sequence[Tensor],
        values: Tensor | Sequence[Tensor],
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[None]:
        """`push_rows` without waiting. `ids` and `values` may be reused at once."""
        return self._start(self._arrange_rows(key, ids, values, ABSENT), weight, priority)

    @overload
    def pull_rows(  # type: ignore[overload-overlap]
        self, key: Key, ids: Tensor, out: None = None, *, create: bool = True, priority: int = 0
    ) -> Array: ...
    @overload
    def pull_rows(
        self, key: Key, ids: Tensor, out: Out, *, create: bool = True, priority: int = 0
    ) -> Out: ...
    @overload
    def pull_rows(
        self,
        key: Sequence[Key],
        ids: Sequence[Tensor],
        out: Sequence[Any] | None = None,
        *,
        create: bool = True,
        priority: int = 0,
    ) -> list[Any]: ...
    def pull_rows(
        self, key: Keys, ids: object, out: object = None, *, create: bool = True, priority: int = 0
    ) -> Any:
        """A row for each id, in `out` or a new array, whose shape is `ids.shape + (dim,)`.

        Without `create`, a missing row reads as the table's `missing` says, and takes no memory. A
        new array has the table's dtype, or float32 for bfloat16, which NumPy lacks.
        """
        return self._run(self._arrange_rows(key, ids, ABSENT, out), None, priority, create)

    @overload
    def pull_rows_async(  # type: ignore[overload-overlap]
        self, key: Key, ids: Tensor, out: None = None, *, create: bool = True, priority: int = 0
    ) -> Ticket[Array]: ...
    @overload
    def pull_rows_async(
        self, key: Key, ids: Tensor, out: Out, *, create: bool = True, priority: int = 0
    ) -> Ticket[Out]: ...
    @overload
    def pull_rows_async(
        self,
        key: Sequence[Key],
        ids: Sequence[Tensor],
        out: Sequence[Any] | None = None,
        *,
        create: bool = True,
        priority: int = 0,
    ) -> Ticket[list[Any]]: ...
    def pull_rows_async(
        self, key: Keys, ids: object, out: object = None, *, create: bool = True, priority: int = 0
    ) -> Ticket[Any]:
        """`pull_rows` without waiting. `ids` may be reused at once."""
        return self._start(self._arrange_rows(key, ids, ABSENT, out), None, priority, create)

    def set_rows(self, key: Key, ids: Tensor, values: Tensor) -> None:
        """Gives distinct ids these rows and new optimizer state, whatever `min_count` is.

        It is no collective and no update, and returns once it is done.
        """
        name = _arguments.key_name(key)
        layouts, rows, _, words, _ = self._arrange_rows(name, ids, values, ABSENT)
        with self._edits.editing(name):
            self._core.set_rows(layouts, rows, words)

    def delete_rows(self, key: Key, ids: Tensor) -> None:
        """Forgets the ids' values, optimizer state and counts, in the manner of `set_rows`."""
        name = _arguments.key_name(key)
        words = to_ids(name, ids)
        self._edits.check_deletion(name, words)
        with self._edits.editing(name):
            self._core.delete_rows(name, words)

    def scan_rows(
        self, key: Key, *, batch_size: int | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Gives all the table's ids, as int64, and their rows, at most `batch_size` at a time.

        They come in no useful order. A row that exists throughout comes once.
        """
        row = _as_given(self._row_layouts[_arguments.key_name(key)], None)
        if batch_size is None:
            batch_size = _SCANNED_ELEMENTS // (row.shape[0] + 16)
        return self._scan(row.repeated((_arguments.integer(batch_size, "batch_size", 1, 2**30),)))

    def _scan(self, layout: Layout) -> Iterator[tuple[Array, Array]]:
        position = b""
        while True:
            ids, rows = np.empty(layout.shape[0], np.uint64), layout.empty()
            count, position = self._core.scan_rows((layout,), (rows,), (ids,), position)
            if count == 0:
                return
            yield ids[:count].view(np.int64), rows[:count]

    def table_stats(self, key: Key) -> TableStats:
        """Counts the table's rows and candidates, after this worker's earlier requests on it."""
        return TableStats(*self._core.table_stats(_arguments.key_name(key)))

    def _exchange_rows(
        self,
        pushes: Sequence[tuple[str, _core.Gradient | None, float]],
        pulls: Sequence[_core.Lookup],
        priority: int = 0,
    ) -> Ticket[None]:
        """pskv_exchange_rows_async. A push is a key, a gradient and its scale."""
        request = self._core.exchange_rows(tuple(pushes), tuple(pulls), priority)
        return Ticket(request, None, self._pid)

    def _arrange_rows(self, key: Keys, ids: object, values: object, out: object) -> Call:
        keys = _arguments.several_keys(key)
        names = _arguments.key_names(key if keys is None else keys)
        given = (ids,) if keys is None else _arguments.one_per_key(ids, len(keys), "ids")
        rows = [self._row_layouts[name] for name in names]
        if any(row.dtype_code in _SIXTEEN_BITS for row in rows):
            values, out = _listed(keys, values, "values"), _listed(keys, out, "outs")
            arrays: Any = out if values is ABSENT else values
            arrays = [arrays] * len(rows) if keys is None or arrays is None else arrays
            rows = list(map(_as_given, rows, arrays))
        words = tuple(map(to_ids, names, given))
        layouts = tuple([row.repeated(each.shape) for row, each in zip(rows, words)])
        if keys is None:
            return _keys.call_of_one(layouts[0], values, out, words)
        return _keys.call_of_several(layouts, values, out, words)


def _listed(keys: Sequence[object] | None, arrays: object, what: str) -> object:
    if keys is None or arrays is None or arrays is ABSENT:
        return arrays
    return _arguments.one_per_key(arrays, len(keys), what)


def _as_given(row: Layout, array: object) -> Layout:
    """The rows of a 16-bit table may be given and taken as float32. None is a new array."""
    if row.dtype_code not in _SIXTEEN_BITS:
        return row
    own = DTYPE_NAMES[row.dtype_code]
    if array is None:
        given = "float32" if own == "bfloat16" else own
    elif is_plain_numbers(array):
        given = "float32"
    else:
        given = _tensors.dtype_name(_tensors.to_read(array, f"{row.title}: the array").dtype)
    if given not in (own, "float32"):
        raise MismatchError(f"{row.title} takes {own} or float32, but the array has dtype {given}")
    return row if given == own else Layout.of_key(row.name, DTYPE_CODES[given], row.shape, True)


def _limit(value: object, what: str, most: int = MAX_WORD) -> int:
    if isinstance(value, bool):
        raise ArgumentError(f"{what} must be a number or None, not {value}")
    if isinstance(value, float) and value.is_integer():  # such as 2e9
        value = int(value)
    return 0 if value is None else _arguments.integer(value, what, 1, most)


def _dtype_code(name: str, dtype: Any) -> int:
    try:
        shown = _tensors.dtype_name(np.dtype(dtype))
    except (TypeError, ValueError):
        shown = str(dtype).rpartition(".")[2]  # such as torch.float32
    if shown not in _DTYPES:
        raise ArgumentError(
            f'table "{name}" cannot have dtype {shown}: use one of {", ".join(_DTYPES)}'
        )
    return DTYPE_CODES[shown]


def _first_rows_layout(
    name: str, dim: int | None, dtype: object, values: object, ids: Array | None
) -> tuple[int, Layout]:
    """The table's dtype, and the layout of the rows that it starts with."""
    shape: tuple[int, ...] = (0,)
    if values is not None:
        array = _tensors.to_read(values, f'table "{name}": values')
        if ids is None and array.ndim != 2:
            raise ArgumentError(
                f'table "{name}": values must have shape (rows, dim), not {array.shape}'
            )
        shape = array.shape[:1] if ids is None else ids.shape
        dim = array.shape[-1] if dim is None and array.ndim > 0 else dim
        dtype = array.dtype if dtype is None and not is_plain_numbers(values) else dtype
    elif ids is not None:
        raise ArgumentError(f'table "{name}": ids are given without their values')
    if dim is None:
        raise ArgumentError(f'table "{name}" needs dim, the number of elements in a row')
    code = _dtype_code(name, "float32" if dtype is None else dtype)
    row = Layout.of_key(name, code, (_arguments.integer(dim, "dim", 1, 2**32 - 1),), table=True)
    return code, _as_given(row, values).repeated(shape)
