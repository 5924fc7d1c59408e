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
        raise ArgumentError("a KeyedJaggedTensor with inverse_indices must be expanded first")
    values, offsets, weights = jagged.values(), jagged.offsets(), jagged.weights_or_none()
    bags = [0, *itertools.accumulate(jagged.stride_per_key())]
    starts = offsets[bags].tolist()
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
