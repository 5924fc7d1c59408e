"""Creates a module's table, or ties the module to the one that others on its key already use."""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from .._errors import ArgumentError, MismatchError
from .._optimizers import Optimizer
from .._store import Store
from ._anchor import Anchor
from ._staging import Staged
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


@dataclass(frozen=True)
class _Made:
    table: weakref.ref[Table]  # the table lives as long as a module or a wrapper uses it
    options: Options
    padding: int | None
    has_weight: bool


_made: weakref.WeakKeyDictionary[Store, dict[str, _Made]] = weakref.WeakKeyDictionary()


def open_table(
    kv: Store,
    key: str,
    options: Options,
    *,
    weight: Tensor | None,
    padding: int | None,
    shows_padding: bool,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
) -> Table:
    """`shows_padding` says whether the module returns its padding row, as a bag does not."""
    made = _made.setdefault(kv, {}).get(key)
    if made is None or (table := made.table()) is None:
        dtype = dtype or (torch.get_default_dtype() if weight is None else weight.dtype)
        anchor = Anchor.of(key, dtype, device)
        zero_id = padding if weight is None else None
        if zero_id is not None:
            zeros = torch.zeros(1, options.embedding_dim, dtype=dtype, device="cpu")
            # The program may have made the table itself. Any other mismatch shows below.
            with contextlib.suppress(MismatchError):
                _init(kv, key, options, dtype, zeros, [zero_id])
        _init(kv, key, options, dtype, weight)
        shape = options.num_embeddings, int(options.embedding_dim)
        table = Table(kv, anchor, shape, options.optimizer, zero_id)
        _made[kv][key] = _Made(weakref.ref(table), options, padding, weight is not None)
        return table
    _check_agrees(table, made.options, options, device)
    if shows_padding and padding not in (None, made.padding) and not made.has_weight:
        raise ArgumentError(
            f'table "{key}" exists, and its row {padding} is not zeros: give all its modules '
            f"padding_idx={padding}, or make this module first"
        )
    _init(kv, key, options, dtype or table.dtype, weight)
    table.add_module(padding)
    return table


def zero_rows(kv: Store) -> dict[str, int]:
    """By key, the id for which all modules give zeros."""
    tables = filter(None, (made.table() for made in _made.get(kv, {}).values()))
    return {table.key: table.zero_id for table in tables if table.zero_id is not None}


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


def _init(
    kv: Store,
    key: str,
    options: Options,
    dtype: torch.dtype,
    values: Tensor | None,
    ids: list[int] | None = None,
) -> None:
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
        values=None if values is None else Staged(values.to(dtype)).host(),
        ids=ids,
    )
