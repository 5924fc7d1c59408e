"""Refuses a framework that would shard a worker's share of the data again, and leave most out.

No framework tells a sampler or a dataset that it has wrapped it. But the wrapper is what iterates
it, and so is on the stack.
"""

from __future__ import annotations

import inspect

from .._errors import ArgumentError

_OF_ACCELERATE = (
    "Accelerate, which Hugging Face's Trainer uses,",
    "Leave the sharding to it, or do not prepare() this loader; pskv.torch.transformers.Trainer "
    "takes a ShardDataset as it is",
)
_OF_LIGHTNING = ("Lightning", "Leave the sampler out, or set use_distributed_sampler=False")
_WRAPPERS = {
    "BatchSamplerShard": _OF_ACCELERATE,
    "DataLoaderDispatcher": _OF_ACCELERATE,
    "IterableDatasetShard": _OF_ACCELERATE,
    "DistributedSamplerWrapper": _OF_LIGHTNING,
    "UnrepeatedDistributedSamplerWrapper": _OF_LIGHTNING,
}


def refuse_second_sharding(share: object, num_parts: int) -> None:
    """Call it as the iteration of `share` begins, or it is pickled for that."""
    frame = inspect.currentframe() if num_parts > 1 else None
    while frame is not None:
        code = frame.f_code
        # Reading a frame's variables would keep their present values alive.
        is_wrapper = code.co_name in ("__iter__", "_iter_with_no_split", "_iter_with_split")
        wrapper = frame.f_locals.get("self") if is_wrapper else None
        if type(wrapper).__name__ in _WRAPPERS and _num_shards(wrapper) > 1:
            who, remedy = _WRAPPERS[type(wrapper).__name__]
            raise ArgumentError(
                f"this {type(share).__name__} is one of {num_parts} parts, and {who} would shard "
                f"it again, so that most records are left out. {remedy}. Or make the framework "
                "run as one process in each worker, with `pskv-launch --no-torchrun-variables`"
            )
        frame = frame.f_back


def _num_shards(wrapper: object) -> int:
    holder = getattr(wrapper, "state", wrapper)
    count: int = getattr(holder, "num_processes", None) or getattr(holder, "num_replicas", 1)
    return count
