"""Memory for a tensor of every step, since fresh pages cost more than what is written to them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._tensors import Array

# A program often holds one step's tensor until it has the next.
_KEPT = 2


def _allocate(size: int) -> Array:
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()


class Recycler:
    def __init__(self, allocate: Callable[[int], Any] = _allocate) -> None:
        self._allocate = allocate
        self._spare: deque[Array] = deque(maxlen=_KEPT)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Its memory is used again only once no tensor refers to it."""
        size = torch.Size(shape).numel() * dtype.itemsize
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = self._allocate(size)
        if not size <= len(memory) <= 2 * size:
            memory = self._allocate(size)
        lease = memory[:size]
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        # Without detach() it would be a view, which autograd may not let the program change.
        return torch.from_numpy(lease).view(dtype).view(tuple(shape)).detach()
