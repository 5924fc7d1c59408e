"""What a module is called with, checked and put as libpskv takes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from .._errors import ArgumentError
from .._tensors import Array
from ._table import Table

# pskv_padding and pskv_pooling.
UNPADDED, SKIPPED, FROZEN = range(3)
POOLINGS = {"sum": 1, "mean": 2, "max": 3}

_INTEGERS = torch.int32, torch.int64, torch.uint64


@dataclass(eq=False)
class Feature:
    """Without pooling, the result has a row for each id."""

    table: Table
    ids: Array
    padding: int
    padding_id: int
    creates: bool
    shape: tuple[int, ...]  # of libpskv's result
    result_shape: tuple[int, ...]  # of the module's
    has_bound: bool  # the table has a number of rows, and the ids a sign
    pooling: int = 0
    offsets: Array | None = None
    weights: Tensor | None = None
    finish: Callable[[Tensor], Tensor] | None = None  # makes the module's result of libpskv's

    def listed(self) -> tuple[str, Array, int, int, bool]:
        return self.table.key, self.ids, self.padding, self.padding_id, not self.creates

    def refuse_negative(self) -> None:
        if self.has_bound and self.ids.size and self.ids.min() < 0:
            refuse_input(
                self.table.key,
                f"id {self.ids.min()} is negative: with num_embeddings=None, any 64-bit id is valid",
            )


def refuse_input(key: str, why: str) -> NoReturn:
    raise ArgumentError(f'table "{key}": {why}') from None


def check_integers(key: str, tensor: object, what: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _INTEGERS:
        given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        refuse_input(key, f"{what} must be an int64, uint64 or int32 tensor, not {given}")


def words(integers: Tensor) -> Array:
    """A contiguous array of 64-bit integers, which is the tensor's own memory where it can be."""
    array = integers.numpy() if integers.is_cpu else integers.cpu().numpy()
    if array.itemsize == 8 and array.flags.carray:
        return array
    return np.array(array, np.int64 if array.itemsize < 8 else None, order="C")


def check_bags(key: str, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> None:
    """The rules of torch.nn.functional.embedding_bag."""
    if input.dim() != 1 + (offsets is None):
        refuse_input(
            key,
            "a bag takes ids of two dimensions, or of one with offsets, but got shape "
            f"{tuple(input.shape)} with{'out' * (offsets is None)} offsets",
        )
    if offsets is not None:
        check_integers(key, offsets, "offsets")
        if offsets.dim() != 1:
            refuse_input(key, f"offsets must have one dimension, not {offsets.dim()}")
    if weights is None:
        return
    if not (isinstance(weights, Tensor) and weights.is_floating_point()):
        refuse_input(key, "per_sample_weights must be a tensor of floats")
    if weights.shape != input.shape:
        shapes = f"{tuple(input.shape)}, not {tuple(weights.shape)}"
        refuse_input(key, f"per_sample_weights must have the shape of the ids, {shapes}")
