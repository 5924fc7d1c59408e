"""Reads TorchRec's KeyedJaggedTensor by its methods, so that TorchRec need not be installed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._errors import ArgumentError
from ._embedding import EmbeddingBag


def is_jagged(value: object) -> bool:
    return hasattr(value, "stride_per_key")


def by_feature(
    jagged: Any, modules: Sequence[tuple[str, Any]], one_id_each: bool
) -> dict[str, tuple[Tensor | None, ...]]:
    """The arguments of each module's forward. Features that have no module get none."""
    if jagged.inverse_indices_or_none() is not None:
        raise ArgumentError(
            "a KeyedJaggedTensor with inverse_indices is refused: leave them out, and with "
            "concat=False index each feature's result by its own"
        )
    values, offsets, weights = jagged.values(), jagged.offsets(), jagged.weights_or_none()
    bags = [0, *itertools.accumulate(jagged.stride_per_key())]
    if len(offsets) != bags[-1] + 1:
        raise ArgumentError(
            f"the KeyedJaggedTensor has {len(offsets) - 1} lengths, but its keys have {bags[-1]}"
        )
    starts = offsets[bags].tolist()
    if starts[0] != 0 or starts[-1] != len(values) or starts != sorted(starts):
        raise ArgumentError(
            f"the KeyedJaggedTensor has {len(values)} values, but its lengths are negative or do "
            f"not add up to that: its offsets go from {starts[0]} to {starts[-1]}"
        )
    if weights is not None and len(weights) != len(values):
        raise ArgumentError(
            f"the KeyedJaggedTensor has {len(values)} values, but {len(weights)} weights"
        )
    by_name = dict(modules)
    features: dict[str, tuple[Tensor | None, ...]] = {}
    for number, name in enumerate(jagged.keys()):
        module, own = by_name.get(name), slice(starts[number], starts[number + 1])
        features[name] = arguments = (values[own],)
        if module is None:
            continue
        bounds = offsets[bags[number] : bags[number + 1] + 1] - own.start
        is_bag = isinstance(module, EmbeddingBag)
        is_weighted = weights is not None and is_bag and module.mode == "sum"
        if weights is not None and not is_weighted and (weights[own] != 1).any():
            raise ArgumentError(
                f'feature "{name}" has weights, which only an EmbeddingBag with mode="sum" takes'
            )
        if is_bag:
            bounds = bounds if module.include_last_offset else bounds[:-1]
            features[name] = (*arguments, bounds, weights[own] if is_weighted else None)
        elif one_id_each and (bounds.diff() != 1).any():
            raise ArgumentError(
                f'with concat=True, feature "{name}" must have one id for each sample: use an '
                "EmbeddingBag, or concat=False"
            )
    return features
