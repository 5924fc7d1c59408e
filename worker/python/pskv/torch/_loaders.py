"""What the adapters check of a framework's batches. Each function is a collective."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from .._errors import ArgumentError
from .._store import Store
from ._data import ShardDataset


def check_even_batches(loader: DataLoader[Any], kv: Store) -> None:
    """A collective. A framework would hang, or mix up its calls, once a worker ran out."""
    dataset: Any = loader.dataset
    is_shard = isinstance(dataset, ShardDataset)
    if is_shard and (dataset.num_parts, dataset.part_index) != (kv.num_workers, kv.rank):
        raise ArgumentError(
            "the adapter takes a ShardDataset as this worker's share: give it "
            "num_parts=kv.num_workers and part_index=kv.rank"
        )
    count = _length(loader)
    counts = _gather(kv, count)
    if len(set(counts)) > 1 or (is_shard and count is None and kv.num_workers > 1):
        raise ArgumentError(
            "every worker must take every step, but their numbers of batches are "
            f"{'unknown' if count is None else ', '.join(counts)}: let the framework shard a "
            "dataset that has indices, or use a ShardDataset of Parquet with a batch_size"
        )


def describe_batches(loaders: Iterable[Any], kv: Store) -> str:
    """A count of batches is a place in the data only for as long as this stays the same."""
    words = [f"{kv.num_workers} worker(s)"]
    for loader in loaders:
        dataset: Any = getattr(loader, "dataset", None)
        words.append(f"{_length(loader) or 'an unknown number of'} batches each")
        if isinstance(dataset, ShardDataset) and _length(dataset):
            part: Any = dataset._source
            words.append(
                f"of {part.total_rows} rows of Parquet with digest {part.digest():08x}, in batches "
                f"of {dataset.batch_size} from {max(loader.num_workers, 1)} process(es)"
            )
        elif _length(dataset):
            words.append(f"of {len(dataset)} records")
    return _gather(kv, ", ".join(words))[0]


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except TypeError:
        return None


def _gather(kv: Store, value: object) -> list[str]:
    return [(each or b"?").decode() for each in kv.allgather(str(value).encode())]
