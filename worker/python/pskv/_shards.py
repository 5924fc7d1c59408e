"""Which share of a dataset is whose."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from . import _arguments, _core

_MAX_COUNT = 2**32 - 1


class Shard(NamedTuple):
    """pskv_shard_options. The extension reads these fields by position."""

    num_parts: int
    part_index: int
    num_loaders: int
    loader_index: int
    shuffle: bool
    seed: int
    epoch: int

    @staticmethod
    def checked(
        num_parts: object,
        part_index: object,
        num_loaders: object,
        loader_index: object,
        seed: object,
        epoch: object,
    ) -> Shard:
        return Shard(
            _arguments.integer(num_parts, "num_parts", 1, _MAX_COUNT),
            _arguments.integer(part_index, "part_index", 0, _MAX_COUNT),
            _arguments.integer(num_loaders, "num_loaders", 1, _MAX_COUNT),
            _arguments.integer(loader_index, "loader_index", 0, _MAX_COUNT),
            seed is not None,
            0 if seed is None else _arguments.integer(seed, "seed", 0, _arguments.MAX_WORD),
            _arguments.integer(epoch, "epoch", 0, _arguments.MAX_WORD),
        )


def shard(
    n: int,
    *,
    num_parts: int,
    part_index: int,
    seed: int | None = None,
    epoch: int = 0,
    num_loaders: int = 1,
    loader_index: int = 0,
) -> npt.NDArray[np.int64]:
    """One part's share of 0, 1, ..., n-1. Every index is in exactly one part, with no padding.

    A `seed` shuffles, differently in each `epoch`. `num_loaders` and `loader_index` split the part
    again.
    """
    part = Shard.checked(num_parts, part_index, num_loaders, loader_index, seed, epoch)
    return np.frombuffer(_core.shard(_arguments.integer(n, "n", 0, 2**63 - 1), part), np.int64)
