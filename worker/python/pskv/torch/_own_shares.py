"""Refuses shares of the data that a program has cut itself, and its framework would shard again.

The workers compare what they have. That runs none of the user's code, which might open files or
draw random numbers, so only data in memory is seen. Each check is a collective.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._errors import ArgumentError
from .._store import Store

_IN_MEMORY = (data.TensorDataset, torch.Tensor, np.ndarray, list, tuple)
_RECORDS_SEEN = 4


def check_whole(dataset: object, sampler: object, kv: Store, remedy: str = "") -> None:
    """`sampler` is the program's own, perhaps within a loader and batch samplers."""
    if not isinstance(dataset, Sized) or isinstance(dataset, data.IterableDataset):
        return
    texts = [_of_dataset(dataset) + _of_sampler(sampler), *_of_columns(dataset)]
    own = np.array([zlib.crc32(each.encode()) for each in texts], np.uint32)
    gathered = [np.frombuffer(each, np.uint32) for each in kv.allgather(own) if each]
    differs, *columns = (len(set(each)) > 1 for each in zip(*gathered))
    # One attribute that differs may be a cache.
    if differs or (columns and all(columns)):
        raise ArgumentError(
            "the workers have different datasets or samplers, of which the framework would "
            "take only a share each: give all of them the whole set and no DistributedSampler, "
            f"and seed any random_split alike{remedy}"
        )


def check_prepared_loader(kv: Store) -> None:
    """For the loader that Accelerate is iterating, if there is one."""
    state = sys.modules.get("accelerate.state")
    if state and (loader := state.GradientState().active_dataloader) is not None:
        remedy = (
            ". Or do not prepare() this loader; or make Accelerate run as one process in each "
            "worker, with `pskv-launch --no-torchrun-variables`"
        )
        check_whole(loader.dataset, loader, kv, remedy)


def _of_sampler(sampler: Any) -> str:
    if isinstance(sampler, data.DistributedSampler):
        return f" rank {sampler.rank}"
    if isinstance(sampler, data.SubsetRandomSampler):
        return _of_indices(np.sort(sampler.indices))
    inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
    return "".join(_of_sampler(each) for each in inner if each is not None)


def _of_indices(indices: Any) -> str:
    return f" indices {zlib.crc32(np.asarray(indices, np.int64).tobytes())}"


def _of_dataset(dataset: Any) -> str:
    if isinstance(dataset, data.Subset):
        return _of_dataset(dataset.dataset) + _of_indices(dataset.indices)
    if isinstance(dataset, data.ConcatDataset):
        return " and ".join(map(_of_dataset, dataset.datasets))
    count = len(dataset) if isinstance(dataset, Sized) else 0
    if type(dataset).__module__ == "datasets.arrow_dataset":
        # As Arrow, Hugging Face's records are neither decoded nor transformed.
        dataset = dataset.with_format("arrow")[:_RECORDS_SEEN].to_pylist()
    seen = range(min(count, _RECORDS_SEEN) if type(dataset) in _IN_MEMORY else 0)
    return f"{count} from {_of_value([dataset[index] for index in seen])}"


def _of_columns(dataset: Sized) -> list[str]:
    """The attributes of a user's own class that have an entry for each record."""
    return [
        _of_dataset(each)
        for each in getattr(dataset, "__dict__", {}).values()
        if type(each) in _IN_MEMORY and getattr(each, "ndim", 1) != 0 and len(each) == len(dataset)
    ]


def _of_value(value: object) -> str:
    """Leaves out what may differ between equal records: addresses, devices, and files' folders."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return str(value.tolist())
    if isinstance(value, (np.ndarray, np.generic)):
        return _of_value(value.tolist())
    if isinstance(value, Mapping):
        return _of_value([value[name] for name in sorted(value, key=str)])
    if isinstance(value, (list, tuple)):
        return ",".join(map(_of_value, value))
    return repr(value).rpartition("/")[2] if isinstance(value, (str, bytes, int, float)) else ""
