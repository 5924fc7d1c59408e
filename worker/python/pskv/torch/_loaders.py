"""What is checked of a framework's data. Each public function is a collective."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor, strided
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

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


def check_whole_dataset(dataset: object, kv: Store) -> None:
    """A collective, for a dataset that the framework shards. It sees only the commonest shares."""
    if not isinstance(dataset, Sized) or isinstance(dataset, IterableDataset):
        return
    if len({*_gather(kv, zlib.crc32(_sketch(dataset).encode()))}) > 1:
        raise ArgumentError(
            "the workers have different training sets, of which the framework would take only a "
            "share each: give all of them the whole set, and seed any random_split alike. A "
            "program that cuts its own shares can have its framework run as one process in each "
            "worker, with `pskv-launch --no-torchrun-variables`"
        )


def check_prepared_loader(kv: Store) -> None:
    """The same for the loader that Accelerate is iterating, if there is one."""
    state = sys.modules.get("accelerate.state")
    if state and (loader := state.GradientState().active_dataloader) is not None:
        check_whole_dataset(loader.dataset, kv)


def _sketch(dataset: Any) -> str:
    """It reads a record only where that runs none of the user's code, which may open files."""
    if isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices, np.int64)
        return f"{zlib.crc32(indices.tobytes())} of {_sketch(dataset.dataset)}"
    in_memory = type(dataset) in (TensorDataset, Tensor, np.ndarray, list, tuple)
    return f"{_length(dataset)} from {_text(dataset[0]) if in_memory and len(dataset) else ''}"


def _text(value: object) -> str:
    """Leaves out what differs between equal values in different processes, as addresses do."""
    if isinstance(value, (np.ndarray, np.generic)) or (
        isinstance(value, Tensor) and value.layout == strided
    ):
        return _text(value.tolist())
    if isinstance(value, Mapping):
        return _text([value[name] for name in sorted(value, key=str)])
    if isinstance(value, (list, tuple)):
        return ",".join(map(_text, value))
    return repr(value) if isinstance(value, (str, bytes, int, float)) else ""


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
