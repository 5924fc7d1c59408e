"""One worker's share of the data, for a DataLoader. Nothing is padded, and nothing left out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from .. import _arguments
from .._batch import Batch
from .._errors import ArgumentError
from .._parquet.listing import Listing, has_parquet
from .._parquet.rows import Bags
from .._reader import Path, Reader, encode_paths
from .._shards import shard
from .._tensors import Array
from ._resharding import refuse_second_sharding

if TYPE_CHECKING:
    from .._parquet.part import Part

_MAX_INT64 = 2**63 - 1
_ROWS_AT_A_TIME = 256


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
        refuse_second_sharding(self, self.num_parts)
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

    Of Parquet it yields dicts of columns, for a row or a batch, and has other options: see
    docs/parquet.md.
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
            batch_size = _arguments.integer(batch_size, "batch_size", 1, _MAX_INT64)
        self._source = _open(encode_paths(paths), num_parts, part_index, seed, options)
        self._batch_size, self._transform = batch_size, transform
        # In shared memory, where loader processes that outlive an epoch see the next one's number.
        self._epoch = torch.tensor(self._source.epoch, device="cpu")
        self._epoch.share_memory_()

    @property
    def num_parts(self) -> int:
        return self._source.num_parts

    @property
    def part_index(self) -> int:
        return self._source.part_index

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(_arguments.integer(epoch, "epoch", 0, _MAX_INT64))

    def __len__(self) -> int:
        """The number of this part's batches of Parquet. Otherwise it raises a TypeError."""
        # Of single rows, each loader process makes a short batch. A DataLoader's length would leave
        # those out, and a trainer that believes it would end the epoch early.
        if isinstance(self._source, Reader) or self._batch_size is None:
            raise ArgumentError("a ShardDataset has a length only for Parquet, with a batch_size")
        return self._source.num_batches(self._batch_size)

    def __bool__(self) -> bool:
        return True  # Python would ask __len__

    def __getstate__(self) -> dict[str, Any]:
        # A loader's process that is spawned gets a pickle, and not the stack that started it.
        refuse_second_sharding(self, self.num_parts)
        return vars(self)

    def __iter__(self) -> Iterator[Any]:
        refuse_second_sharding(self, self.num_parts)
        loader = data.get_worker_info()
        share = (1, 0) if loader is None else (loader.num_workers, loader.id)
        source, size, epoch = self._source, self._batch_size, int(self._epoch)
        if isinstance(source, Reader):
            items = _of_reader(source, size, epoch, *share)
        else:
            items = _of_parquet(source, size, epoch, *share)
        yield from items if self._transform is None else map(self._transform, items)


def _open(
    paths: tuple[bytes, ...],
    num_parts: int,
    part_index: int,
    seed: int | None,
    options: dict[str, Any],
) -> Reader | Part:
    format = str(options.get("format", "auto")).lower()
    if format == "auto" and (options.keys() & {"fill_nulls", "raw_columns"} or has_parquet(paths)):
        format = "parquet"
    if format != "parquet":
        return Reader(paths, num_parts=num_parts, part_index=part_index, seed=seed, **options)
    listing = Listing(paths)
    try:
        from .._parquet.part import Part
    except ImportError as error:
        raise ImportError(
            f"reading Parquet, such as {listing.files[0]}, needs pyarrow: pip install "
            f"'pskv[parquet]' ({error})"
        ) from error
    return Part(listing, num_parts, part_index, seed, options)


def _of_reader(
    reader: Reader, size: int | None, epoch: int, num_loaders: int, loader_index: int
) -> Iterator[Any]:
    with copy.copy(reader) as own:
        own.restart(epoch, num_loaders=num_loaders, loader_index=loader_index)
        yield from own if size is None else map(_as_tensors, own.batches(size))


def _of_parquet(
    part: Part, size: int | None, epoch: int, num_loaders: int, loader_index: int
) -> Iterator[Any]:
    for batch in part.batches(size or _ROWS_AT_A_TIME, epoch, num_loaders, loader_index):
        columns = {name: _as_feature(column) for name, column in batch.items()}
        if size is not None:
            yield columns
            continue
        for row in zip(*map(_by_row, columns.values())):
            yield dict(zip(columns, row))


def _as_feature(column: Array | Bags) -> Any:
    if isinstance(column, Bags):
        return torch.from_numpy(column.values), torch.from_numpy(column.offsets[:-1])
    return column.tolist() if column.dtype.hasobject else torch.from_numpy(column)


def _by_row(feature: Any) -> Iterable[Any]:
    if isinstance(feature, list):
        return feature
    rows = feature[0].tensor_split(feature[1][1:]) if isinstance(feature, tuple) else feature
    # A view would take its whole batch along, from a loader process or into a pickle.
    return map(torch.clone, rows)


def _as_tensors(batch: Batch) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in vars(batch).items():
        if isinstance(value, list):
            fields[name] = value
        elif value is not None and name != "size":
            # PyTorch can do little with uint64, and a table takes the same bits as int64.
            fields[name] = torch.from_numpy(value.view("i8") if value.dtype == "u8" else value)
    return fields
