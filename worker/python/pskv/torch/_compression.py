"""Which of a wrapper's keys travel compressed."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._keys import Compression, Threshold, encode_compression

# Below this, headers outweigh what is saved, and biases and norms keep all their bits.
_MIN_ELEMENTS = 1024


@dataclass(frozen=True)
class Coding:
    compression: Compression | None = None
    threshold: Threshold | None = None

    def __post_init__(self) -> None:
        encode_compression(self.compression, self.threshold)

    @property
    def has_fixed_threshold(self) -> bool:
        return self.threshold not in (None, "auto")

    def of(self, tensor: Tensor) -> Coding:
        """This coding, or none for a tensor that cannot take it or would not gain."""
        suits = tensor.dtype == torch.float32 and tensor.numel() >= _MIN_ELEMENTS
        if suits and str(self.compression).lower() == "2bit" and self.threshold is None:
            # No fixed one suits every model, every layer and every stage of training.
            return Coding(self.compression, "auto")
        return self if suits else Coding()
