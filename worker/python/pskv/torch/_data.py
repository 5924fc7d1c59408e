"""One worker's share of the data, for a DataLoader. Nothing is padded, and nothing left out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils import data

from .. import _arguments
from .._batch import Batch
from .._errors import ArgumentError
from .._reader import Path, Reader
from .._shards import shard

_MAX_INT64 = 2**63 - 1


class ShardSampler(data.Sampler[int]):
    """The indices of part `part_index` of `num_parts` of a dataset, or of that many items.

    A `seed`, the same on all workers, shuffles; `set_epoch` then gives each epoch another order.
    """

    def __init__(
        self, dataset: Sized | int, *, num_parts: int, part_index: int, seed: int | None = None
    ) -> None:
        if isinstance(dataset, data.IterableDataset):
            raise ArgumentError("an IterableDataset has no indices to sample: see ShardDataset")
        self._dataset = dataset
        self.num_parts, self.part_index, self.seed, self.epoch = num_parts, part_index, seed, 0
        self._start = 0
        shard(min(self._total(), 1), num_parts=num_parts, part_index=part_index, seed=seed)

    def set_epoch(self, epoch: int, *, start: int = 0) -> None:
        """`start` leaves out that many of this part's first indices, to resume in mid-epoch."""
        self._start = _arguments.integer(start, "start", 0, _MAX_INT64)
        self.epoch = _arguments.integer(epoch, "epoch", 0, _MAX_INT64)

    def __len__(self) -> int:
        return len(range(self.part_index, self._total(), self.num_parts)[self._start :])

    def __iter__(self) -> Iterator[int]:
        indices = shard(
            self._total(),
            num_parts=self.num_parts,
            part_index=self.part_index,
            seed=self.seed,
            epoch=self.epoch,
        )
        return map(int, indices[self._start :])

    def _total(self) -> int:
        total = len(self._dataset) if isinstance(self._dataset, Sized) else self._dataset
        return _arguments.integer(total, "the size of a dataset", 0, _MAX_INT64)


class ShardDataset(data.IterableDataset[Any]):
    """Part `part_index` of `num_parts` of some files, split again among a DataLoader's processes.

    It yields each payload's bytes. With `batch_size` it yields parsed batches instead, as dicts of
    the fields of pskv.Batch that the format has: use DataLoader(batch_size=None) for those.
    `transform` is applied to either. The other options are those of pskv.Reader.
    """

    def __init__(
        self,
        paths: Path | Iterable[Path],
        *,
        num_parts: int,
        part_index: int,
        seed: int | None = None,
        batch_size: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        if options.keys() & {"num_loaders", "loader_index"}:
            raise ArgumentError("num_loaders and loader_index come from the DataLoader")
        if batch_size is not None:
            _arguments.integer(batch_size, "batch_size", 1, _MAX_INT64)
        self._reader = Reader(
            paths, num_parts=num_parts, part_index=part_index, seed=seed, **options
        )
        self._batch_size, self._transform = batch_size, transform
        # In shared memory, where loader processes that outlive an epoch see the next one's number.
        self._epoch = torch.tensor(self._reader.epoch, device="cpu")
        self._epoch.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(_arguments.integer(epoch, "epoch", 0, _MAX_INT64))

    def __iter__(self) -> Iterator[Any]:
        loader = data.get_worker_info()
        with copy.copy(self._reader) as reader:
            reader.restart(
                int(self._epoch),
                num_loaders=1 if loader is None else loader.num_workers,
                loader_index=0 if loader is None else loader.id,
            )
            size = self._batch_size
            items = iter(reader) if size is None else map(_as_tensors, reader.batches(size))
            yield from items if self._transform is None else map(self._transform, items)


def _as_tensors(batch: Batch) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in vars(batch).items():
        if isinstance(value, list):
            fields[name] = value
        elif value is not None and name != "size":
            # PyTorch can do little with uint64, and a table takes the same bits as int64.
            fields[name] = torch.from_numpy(value.view("i8") if value.dtype == "u8" else value)
    return fields
