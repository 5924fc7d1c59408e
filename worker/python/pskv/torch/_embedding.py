"""torch.nn's Embedding and EmbeddingBag, with their rows in a table on the servers."""

from __future__ import annotations

import functools
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn import functional

from .._errors import ArgumentError
from .._store import Store
from ._compiling import uncompiled
from ._features import POOLINGS, Feature, check_bags, refuse_input, words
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
        return self._look_up(input)

    def _feature(self, input: Tensor) -> Feature:
        feature = self._ids(input, functional.embedding)
        feature.result_shape = (*input.shape, self.embedding_dim)
        return feature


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
        return self._look_up(input, offsets, per_sample_weights)

    def _feature(
        self, input: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Feature:
        feature = self._ids(input, functools.partial(self._pool_on_device, offsets, weights))
        check_bags(self.key, input, offsets, weights)
        if weights is not None and self.mode != "sum":
            refuse_input(self.key, f'per_sample_weights needs mode="sum", not "{self.mode}"')
        has_end = offsets is not None and self.include_last_offset
        count = input.shape[0] if offsets is None else offsets.shape[0] - has_end
        if count < 0:
            refuse_input(self.key, "with include_last_offset, there must be at least one offset")
        feature.result_shape = count, self.embedding_dim
        if not self._pools_here():
            return feature
        feature.shape, feature.pooling = feature.result_shape, POOLINGS[self.mode]
        feature.offsets = None if offsets is None else words(offsets)
        if weights is not None:
            feature.weights = weights.to("cpu", self._table.dtype).contiguous().view(-1)
        if has_end:
            _cut_at_last_offset(feature)
        return feature

    def _pool_on_device(
        self, offsets: Tensor | None, weights: Tensor | None, places: Tensor, rows: Tensor, pad: Any
    ) -> Tensor:
        return functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.to(rows),
            include_last_offset=self.include_last_offset,
            padding_idx=pad,
        )


def _cut_at_last_offset(feature: Feature) -> None:
    """Ids from there on are in no bag."""
    assert feature.offsets is not None
    feature.offsets, end = feature.offsets[:-1], int(feature.offsets[-1])
    if not 0 <= end <= feature.ids.size:
        refuse_input(feature.table.key, f"the last offset is {end}, of {feature.ids.size} ids")
    if end < feature.ids.size:
        feature.ids = feature.ids[:end]
        feature.weights = None if feature.weights is None else feature.weights[:end]
