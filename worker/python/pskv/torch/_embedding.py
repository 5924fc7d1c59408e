"""torch.nn's Embedding and EmbeddingBag, with their rows in a table on the servers."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import _arguments
from .._errors import ArgumentError
from .._optimizers import Optimizer
from .._store import Store
from ._staging import Staged
from ._table import Table


class _TableModule(nn.Module):
    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        kv: Store,
        key: str,
        *,
        padding_idx: int | None = None,
        optimizer: Optimizer | None = None,
        weight: Tensor | None = None,
        std: float = 1.0,
        seed: int = 0,
        max_bytes: int | None = None,
        staleness: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(kv, Store):
            raise ArgumentError(f"expected a store from pskv.create, not {type(kv).__name__}")
        self.num_embeddings, self.embedding_dim, self.key = num_embeddings, embedding_dim, key
        self.padding_idx = _padding_id(padding_idx, num_embeddings)
        self._pads_with_zeros = weight is None
        dtype = dtype or (torch.get_default_dtype() if weight is None else weight.dtype)
        kv.init_table(
            key,
            embedding_dim,
            std=std,
            seed=seed,
            optimizer=optimizer,
            max_bytes=max_bytes,
            reduce="mean",
            staleness=staleness,
            rows=num_embeddings,
            dtype=str(dtype).removeprefix("torch."),
            values=None if weight is None else Staged(weight.to(dtype)).host(),
        )
        self.anchor = nn.Parameter(torch.zeros(1, dtype=dtype, device=device))
        self._table = Table(kv, key, self.anchor, optimizer)

    @property
    def optimizer(self) -> Optimizer | None:
        """The table's own rule, if it does not follow the torch optimizer. It may be replaced."""
        return self._table.rule

    @optimizer.setter
    def optimizer(self, rule: Optimizer | None) -> None:
        self._table.rule = rule

    def prefetch(self, input: Tensor, *, stale: bool = False) -> None:
        """Fetches the rows for a later call with these ids, in the background.

        They include every step before that call, so the fetch may have to wait for one. With
        `stale` it starts at once, and misses the steps between.
        """
        self._table.prefetch(self._distinct(input)[0], self.training, stale)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, key={self.key!r}"

    def _distinct(self, input: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(input, Tensor) or input.dtype not in (torch.int32, torch.int64):
            given = input.dtype if isinstance(input, Tensor) else type(input).__name__
            raise ArgumentError(
                f'table "{self.key}": ids must be an int64 or int32 tensor: {given}'
            )
        ids, places = torch.unique(input, return_inverse=True)
        return ids.to("cpu", torch.int64), places

    def _look_up(self, input: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """The place of each id among the distinct rows, those rows, and the padding's place."""
        if self.anchor is not self._table.anchor:
            raise ArgumentError(
                f'table "{self.key}": the module\'s parameter has been replaced: make a new module '
                "on the same key instead"
            )
        ids, places = self._distinct(input)
        places, create = places.to(self.anchor.device), self.training and torch.is_grad_enabled()
        padding = [] if self.padding_idx is None else (ids == self.padding_idx).nonzero().tolist()
        if not padding:
            return places, self._table.look_up(ids, create), None
        rows, place = self._table.look_up(ids, create, self.padding_idx), padding[0][0]
        if self._pads_with_zeros:
            rows = rows.index_fill(0, places.new_tensor([place]), 0)
        return places, rows, place

    # The anchor's value means nothing, so a state dict has no entry for this module.

    def _save_to_state_dict(self, *arguments: Any) -> None:
        pass

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:  # type: ignore[override,unused-ignore]
        state_dict = {**state_dict, f"{prefix}anchor": self.anchor}
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class Embedding(_TableModule):
    """As torch.nn.Embedding(sparse=True), on the table `key`, which all workers must create.

    With `num_embeddings` None, any 64-bit id is valid. Rows start as rank 0's `weight`, or else
    normal with `std`. A DistributedOptimizer trains the table, by the rule of the parameter group
    that has this module's parameter, or by `optimizer` if that is given.
    """

    def forward(self, input: Tensor) -> Tensor:
        places, rows, padding = self._look_up(input)
        return functional.embedding(places, rows, padding)


class EmbeddingBag(_TableModule):
    """As torch.nn.EmbeddingBag. The other arguments are those of Embedding."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        kv: Store,
        key: str,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ArgumentError(f'mode must be "sum", "mean" or "max", not {mode!r}')
        super().__init__(num_embeddings, embedding_dim, kv, key, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        places, rows, padding = self._look_up(input)
        return functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def _padding_id(padding_idx: int | None, count: int | None) -> int | None:
    if padding_idx is None:
        return None
    if count is None:
        return _arguments.integer(padding_idx, "padding_idx", -(2**63), 2**63 - 1)
    return _arguments.integer(padding_idx, "padding_idx", -count, count - 1) % count
