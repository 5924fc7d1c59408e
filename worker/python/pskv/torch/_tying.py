"""Creates a module's table, or ties the module to the one that others on its key already use."""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .._errors import ArgumentError, MismatchError
from .._optimizers import Optimizer
from .._store import Store
from ._anchor import Anchor
from ._first_rows import FirstRows, check_weight
from ._padding import Padding
from ._table import Table


@dataclass(frozen=True)
class Options:
    """The arguments on which all modules of a key must agree."""

    num_embeddings: int | None
    embedding_dim: int
    optimizer: Optimizer | None
    std: float
    seed: int
    max_bytes: int | None
    staleness: int | None
    min_count: int
    ttl: int | None
    missing: Literal["init", "zeros"]


@dataclass(frozen=True)
class _Made:
    table: weakref.ref[Table]  # the table lives as long as a module or a wrapper uses it
    options: Options
    dtype: torch.dtype  # of the rows on the servers
    padding: int | None
    has_weight: bool


_made: weakref.WeakKeyDictionary[Store, dict[str, _Made]] = weakref.WeakKeyDictionary()


def open_table(
    kv: Store,
    key: str,
    options: Options,
    *,
    weight: Tensor | None,
    ids: object,
    padding: int | None,
    shows_padding: bool,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
) -> Table:
    """`shows_padding` says whether the module returns its padding row, as a bag does not."""
    check_weight(key, weight, ids, options.embedding_dim)
    made = _made.setdefault(kv, {}).get(key)
    if made is None or (table := made.table()) is None:
        dtype = dtype or (torch.get_default_dtype() if weight is None else weight.dtype)
        given = None if weight is None else FirstRows.of(key, weight, ids, dtype)
        paddings = Padding(key, _zero_id(padding, given, options), options.ttl is not None)
        paddings.add_module(padding, shows_padding)
        if given is None and padding is not None:
            none = FirstRows(torch.zeros(0, options.embedding_dim, dtype=dtype, device="cpu"), None)
            # The program may have made the table itself. Any other mismatch shows below.
            with contextlib.suppress(MismatchError):
                _init(kv, key, options, dtype, none.padded(padding))
        _init(kv, key, options, dtype, given and given.padded(padding))
        table = Table(kv, Anchor.of(key, dtype, device), options.optimizer, paddings)
        _made[kv][key] = _Made(weakref.ref(table), options, dtype, padding, weight is not None)
        return table
    _check_agrees(table, made.options, options, device)
    if shows_padding and padding not in (None, made.padding) and not made.has_weight:
        raise ArgumentError(
            f'table "{key}" exists, and its row {padding} is not zeros: give all its modules '
            f"padding_idx={padding}, or make this module first"
        )
    dtype = dtype or made.dtype
    given = None if weight is None else FirstRows.of(key, weight, ids, dtype)
    _init(kv, key, options, dtype, given and given.padded(made.padding))
    table.padding.add_module(padding, shows_padding)
    return table


def zero_rows(kv: Store) -> dict[str, int]:
    """By key, the id for which all modules give zeros."""
    tables = filter(None, (made.table() for made in _made.get(kv, {}).values()))
    return {each.key: id for each in tables if (id := each.padding.zero_id) is not None}


def _zero_id(padding: int | None, given: FirstRows | None, options: Options) -> int | None:
    """Only rank 0's rows count, so zeros in this worker's prove nothing. They do with a ttl, as an
    Embedding is then refused any other padding row."""
    if padding is None or given is None:
        return padding
    return None if options.ttl is None or given.has_nonzero(padding) else padding


def _check_agrees(
    table: Table, earlier: Options, options: Options, device: torch.device | str | None
) -> None:
    pairs = {name: (own, getattr(earlier, name)) for name, own in vars(options).items()}
    if device is not None:
        pairs["device"] = torch.empty(0, device=device).device, table.anchor.device
    for name, (own, first) in pairs.items():
        if own != first:
            raise MismatchError(
                f'modules on key "{table.key}" share one table, but this one has {name}={own} and '
                f"another has {name}={first}: give them the same, or keys of their own"
            )


def _check_is_there(kv: Store, key: str, options: Options) -> None:
    """An observer takes the table as it is, so only its size must be the module's."""
    info = kv.describe(key)
    if not info.table:
        raise MismatchError(f'key "{key}" is not a table: give the module the key of one')
    sizes = {"num_embeddings": info.rows, "embedding_dim": info.shape[0]}
    for name, theirs in sizes.items():
        if (own := getattr(options, name)) != theirs:
            raise MismatchError(
                f'table "{key}" has {name}={theirs}, but this module has {name}={own}: build the '
                "model as it was trained"
            )


def _init(
    kv: Store,
    key: str,
    options: Options,
    dtype: torch.dtype,
    rows: FirstRows | None,
) -> None:
    if kv._is_observer:
        _check_is_there(kv, key, options)
        return
    kv.init_table(
        key,
        options.embedding_dim,
        std=options.std,
        seed=options.seed,
        optimizer=options.optimizer,
        max_bytes=options.max_bytes,
        reduce="mean",
        # Workers of a sync store meet in every backward pass, so none can run ahead. Pushes that
        # were applied on arrival would only turn one step into one for each worker.
        staleness=None if kv._is_sync else options.staleness,
        rows=options.num_embeddings,
        dtype=dtype,
        values=None if rows is None else rows.values,
        ids=None if rows is None else rows.ids,
        min_count=options.min_count,
        ttl=options.ttl,
        missing=options.missing,
    )
