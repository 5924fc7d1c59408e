"""The rows that a module's table starts with: those that it is given, and its padding row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import ArgumentError, MismatchError
from .._ids import to_ids
from .._tensors import Array
from ._staging import Staged


class FirstRows(NamedTuple):
    values: Tensor  # in host memory
    ids: Array | None  # as int64. None stands for 0, 1, 2 and so on

    @classmethod
    def of(cls, key: str, weight: Tensor, ids: object, dtype: torch.dtype) -> FirstRows:
        words = None
        if ids is not None:
            words = to_ids(key, ids.cpu() if isinstance(ids, Tensor) else ids).view(np.int64)
            if words.shape != weight.shape[:1]:
                raise ArgumentError(
                    f'table "{key}": ids must have shape ({len(weight)},), one for each row of '
                    f"weight, not {words.shape}"
                )
        return cls(Staged(weight.to(dtype)).host(), words)

    def has_nonzero(self, id: int) -> bool:
        return (place := self._place_of(id)) is not None and bool(self.values[place].any())

    def padded(self, id: int | None) -> FirstRows:
        """With a row of zeros for `id`, unless it has a row."""
        if id is None or self._place_of(id) is not None:
            return self
        ids = np.arange(len(self.values), dtype=np.int64) if self.ids is None else self.ids
        zeros = self.values.new_zeros(1, self.values.shape[1])
        return FirstRows(torch.cat([self.values, zeros]), np.append(ids, np.int64(id)))

    def _place_of(self, id: int) -> int | None:
        if self.ids is None:
            return id if 0 <= id < len(self.values) else None
        return next(iter(np.flatnonzero(self.ids == id).tolist()), None)


def check_weight(key: str, weight: object, ids: object, dim: int) -> None:
    if weight is None and ids is not None:
        raise ArgumentError(f'table "{key}": ids are given without their rows: give weight too')
    if weight is None:
        return
    if not isinstance(weight, Tensor):
        raise ArgumentError(f'table "{key}": weight must be a tensor, not {type(weight).__name__}')
    if weight.shape[1:] != (dim,):
        raise MismatchError(
            f'table "{key}": weight must have shape (rows, {dim}), not {tuple(weight.shape)}'
        )
