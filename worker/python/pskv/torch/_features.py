"""What a module is called with, checked and put as libpskv takes it.

libpskv gets tensors by their addresses, since making arrays of them costs more than their lookup.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._errors import ArgumentError
from ._table import Table

# pskv_padding and pskv_pooling.
UNPADDED, SKIPPED, FROZEN = range(3)
POOLINGS = {"sum": 1, "mean": 2, "max": 3}

_WORDS = torch.int64, torch.uint64


class Feature:
    """Without pooling, libpskv's result has a row for each id. Its tensors are contiguous."""

    shape: tuple[int, ...]  # of libpskv's result
    result_shape: tuple[int, ...]  # of the module's
    count: int  # of the rows in libpskv's result
    pooling = 0
    offsets: Tensor | None = None
    weights: Tensor | None = None
    finish: Callable[[Tensor], Tensor] | None = None  # makes the module's result of libpskv's

    def __init__(self, table: Table, ids: Tensor, padding: int, id: int, creates: bool) -> None:
        self.table, self.ids = table, ids
        self.listed = table.key, ids.data_ptr(), ids.numel(), padding, id, not creates
        self.gives_zeros = table.misses_as_zeros and not creates  # for ids that have no row

    def cut(self, end: int) -> None:
        """Leaves out the ids from `end` on."""
        key, address, _, padding, id, no_create = self.listed
        self.listed = key, address, end, padding, id, no_create
        self.weights = None if self.weights is None else self.weights[:end]

    def is_in_place(self) -> bool:
        """Whether the ids are still where `listed` says, and not resized or replaced."""
        return self.listed[1:3] == (self.ids.data_ptr(), self.ids.numel())

    def refuse_negative(self) -> None:
        ids = self.ids.view(-1)[: self.listed[2]]
        if self.table.has_bound and ids.is_signed() and len(ids) and ids.min() < 0:
            why = f"id {ids.min()} is negative: with num_embeddings=None, any 64-bit id is valid"
            refuse_input(self.table.key, why)


def refuse_input(key: str, why: str) -> NoReturn:
    raise ArgumentError(f'table "{key}": {why}') from None


def copied(tensor: Tensor, dtype: Any = None) -> Tensor:
    """A plain copy in host memory, whatever kind of tensor it was."""
    return torch.from_numpy(np.array(tensor.numpy(force=True), dtype, order="C"))


def check_integers(key: str, tensor: object, what: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (*_WORDS, torch.int32):
        given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        refuse_input(key, f"{what} must be an int64, uint64 or int32 tensor, not {given}")


def words(key: str, tensor: Tensor, what: str) -> Tensor:
    """Contiguous 64-bit integers in host memory: the tensor itself, where it is that."""
    if (
        type(tensor) is Tensor
        and tensor.dtype in _WORDS
        and tensor.is_cpu
        and tensor.is_contiguous()
        and tensor.data_ptr() % 8 == tensor.is_neg() == 0
    ):
        return tensor
    check_integers(key, tensor, what)
    return copied(tensor, np.int64 if tensor.dtype == torch.int32 else None)


def check_bags(key: str, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> None:
    """The rules of torch.nn.functional.embedding_bag."""
    if input.ndim != 1 + (offsets is None):
        refuse_input(
            key,
            "a bag takes ids of two dimensions, or of one with offsets, but got shape "
            f"{tuple(input.shape)} with{'out' * (offsets is None)} offsets",
        )
    if offsets is not None and offsets.ndim != 1:
        refuse_input(key, f"offsets must have one dimension, not {offsets.ndim}")
    if weights is None:
        return
    if not (isinstance(weights, Tensor) and weights.is_floating_point()):
        refuse_input(key, "per_sample_weights must be a tensor of floats")
    if weights.shape != input.shape:
        shapes = f"{tuple(input.shape)}, not {tuple(weights.shape)}"
        refuse_input(key, f"per_sample_weights must have the shape of the ids, {shapes}")
