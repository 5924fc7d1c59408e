"""torch.nn's Embedding and EmbeddingBag, with their rows in a table on the servers."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._errors import ArgumentError
from .._store import Store
from ._compiling import uncompiled
from ._device import OnDevice
from ._features import POOLINGS, Feature, check_bags, check_integers, refuse_input, words
from ._table_module import TableModule


class Embedding(TableModule, nn.Embedding):  # type: ignore[misc,unused-ignore]
    """As torch.nn.Embedding(sparse=True), on the table `key`, which all workers must create.

    With `num_embeddings` None, any 64-bit id is valid. Rows start as rank 0's `weight`, which is
    for `ids` if they are given, or else normal with `std`. They are stored as `dtype`, and
    `min_count`, `ttl` and `missing` are those of Store.init_table.

    A DistributedOptimizer trains the table, by the rule of the parameter group that has this
    module's parameter, or by `optimizer` if that is given. Modules on one key share the table and
    that parameter, like tied weights.
    """

    @uncompiled
    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input)

    @uncompiled
    def to_torch(self) -> nn.Embedding:
        """PyTorch's module, with a copy of what this one gives for each id in eval mode."""
        plain: nn.Embedding = self._copy_as(nn.Embedding)
        return plain

    def _feature(self, input: Tensor) -> Feature:
        feature = self._ids(input)
        feature.result_shape = (*input.shape, feature.table.dim)
        if isinstance(feature, OnDevice):
            feature.pool_by(functional.embedding)
        else:
            feature.count, feature.shape = input.numel(), feature.result_shape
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

    @uncompiled
    def to_torch(self) -> nn.EmbeddingBag:
        """PyTorch's module, with a copy of the rows that this one pools in eval mode."""
        plain: nn.EmbeddingBag = self._copy_as(
            nn.EmbeddingBag, mode=self.mode, include_last_offset=self.include_last_offset
        )
        return plain

    def _feature(
        self, input: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Feature:
        feature, key = self._ids(input), self.key
        is_here = type(feature) is Feature
        if offsets is not None and is_here:
            offsets = words(key, offsets, "offsets")
        elif offsets is not None:
            check_integers(key, offsets, "offsets")
        check_bags(key, input, offsets, weights)
        if weights is not None and self.mode != "sum":
            refuse_input(key, f'per_sample_weights needs mode="sum", not "{self.mode}"')
        has_end = offsets is not None and self.include_last_offset
        count = input.shape[0] if offsets is None else offsets.numel() - has_end
        if count < 0:
            refuse_input(key, "with include_last_offset, there must be at least one offset")
        feature.result_shape = count, feature.table.dim
        if not is_here:
            self._pool_on_device(feature, offsets, weights)
            return feature
        feature.count, feature.shape = count, feature.result_shape
        feature.pooling, feature.offsets = POOLINGS[self.mode], offsets
        if weights is not None:
            # Multiplying makes a plain tensor of any kind, and keeps the gradient.
            feature.weights = (weights.to("cpu", feature.table.dtype) * 1).contiguous().view(-1)
        if has_end:
            _cut_at_last_offset(feature)
        return feature

    def _pool_on_device(self, feature: Any, offsets: Tensor | None, weights: Tensor | None) -> None:
        device, dtype = self.anchor.device, self.anchor.dtype
        feature.pool_by(
            functional.embedding_bag,
            offsets=None if offsets is None else offsets.to(device, torch.int64),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.to(device, dtype),
            include_last_offset=self.include_last_offset,
        )


def _cut_at_last_offset(feature: Feature) -> None:
    """Ids from there on are in no bag."""
    assert feature.offsets is not None
    end, count = int(feature.offsets[-1]), feature.ids.numel()
    if not 0 <= end <= count:
        refuse_input(feature.table.key, f"the last offset is {end}, of {count} ids")
    if end < count:
        feature.cut(end)
