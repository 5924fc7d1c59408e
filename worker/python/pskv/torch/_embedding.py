"""torch.nn's Embedding and EmbeddingBag, with their rows in a table on the servers."""

from __future__ import annotations

from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional

from .._errors import ArgumentError
from .._store import Store
from ._compiling import uncompiled
from ._table_module import TableModule


class Embedding(TableModule, nn.Embedding):  # type: ignore[misc,unused-ignore]
    """As torch.nn.Embedding(sparse=True), on the table `key`, which all workers must create.

    With `num_embeddings` None, any 64-bit id is valid. Rows start as rank 0's `weight`, or else
    normal with `std`. A DistributedOptimizer trains the table, by the rule of the parameter group
    that has this module's parameter, or by `optimizer` if that is given. Modules on one key share
    the table and that parameter, like tied weights.
    """

    @uncompiled
    def forward(self, input: Tensor) -> Tensor:
        places, rows, padding = self._look_up(input)
        return functional.embedding(places, rows, padding)


class EmbeddingBag(TableModule, nn.EmbeddingBag):  # type: ignore[misc,unused-ignore]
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

    @uncompiled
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
