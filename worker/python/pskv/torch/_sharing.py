"""Gives all workers one worker's state, sending only the tensors in which they differ."""

from __future__ import annotations

import contextlib
import copy
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import MismatchError
from .._store import Store
from . import _broadcast, _encoding
from ._broadcast import Bytes, SourceLostError
from ._staging import Staged, copy_back

_HERE, _VOTES = "pskv.torch.scratch/here", "pskv.torch.scratch/votes"
_VOTES_PER_ROUND = 512
_REFUSAL = "this state cannot go to the other workers"


def create_keys(kv: Store) -> None:
    """Creates all keys that sharing needs, so that it still works once the servers are full."""
    _broadcast.create_keys(kv)
    zeros = [np.zeros(size, np.int32) for size in (kv.num_workers, _VOTES_PER_ROUND)]
    kv.init([_HERE, _VOTES], zeros, mode="sync", saved=False)


def share(kv: Store, own: Any, source: int) -> Any:
    """The source's value, or None there. Each worker that is not sitting out gives its `own`.

    A tensor that all have alike, at the same place in nested dicts and lists, is this worker's
    own in the result. The others are on the CPU.
    """
    tensors: dict[str, Tensor] = {}

    def set_aside(place: str, leaf: object) -> object:
        if isinstance(leaf, Tensor) and has_digest(leaf):
            tensors[place] = leaf
            return None
        return leaf

    # Every worker encodes its own, so that all are refused and none is left waiting.
    _encoding.encode(map_leaves(set_aside, own), _REFUSAL)
    digests = {place: digest(tensor).hex() for place, tensor in tensors.items()}
    wanted = broadcast(kv, digests, source)
    differing = _raised_by_any(kv, [digests.get(place) != each for place, each in wanted.items()])
    alike = {place for place, differs in zip(wanted, differing) if not differs}
    if kv.rank == source:
        broadcast(kv, map_leaves(lambda place, leaf: None if place in alike else leaf, own), source)
        return None
    theirs = broadcast(kv, None, source)
    return map_leaves(lambda place, leaf: tensors[place] if place in alike else leaf, theirs)


def share_from_lowest(kv: Store, own: Any) -> tuple[int, Any]:
    """The lowest rank that is neither closed nor sitting out, and what `share` gives from it."""
    here = (np.arange(kv.num_workers) == kv.rank).astype(np.int32)
    while True:
        source = int(kv.pushpull(_HERE, here).argmax())
        with contextlib.suppress(SourceLostError):
            return source, share(kv, own, source)


def broadcast(kv: Store, value: Any, source: int) -> Any:
    """The source's value, of any size. The others get a copy with its tensors on the CPU."""
    if kv.rank == source:
        _broadcast.send(kv, np.frombuffer(_encoding.encode(value, _REFUSAL), np.uint8))
        return value
    data = _broadcast.receive(kv, source).tobytes()
    return _encoding.decode(data, f"the state of worker {source}")


def broadcast_in_place(kv: Store, tensors: Sequence[Tensor], source: int) -> None:
    """Broadcasts dense tensors of the same sizes everywhere. If the source dies, none changes."""
    if kv.rank == source:
        staged = list(map(Staged, tensors))
        _broadcast.send(kv, np.concatenate([_bytes_of(each.host()) for each in staged]))
        return
    try:
        data = _broadcast.receive(kv, source)
    except SourceLostError:
        return
    sizes = [tensor.nbytes for tensor in tensors]
    if len(data) != sum(sizes):
        raise MismatchError(
            f"the model's buffers have {sum(sizes)} bytes here, but {len(data)} in worker "
            f"{source}: use broadcast_buffers=False"
        )
    for tensor, part in zip(tensors, torch.from_numpy(data).split_with_sizes(sizes)):
        # Through `data`, as a retained graph would object to a new version of the tensor.
        copy_back(tensor.data, part.clone().view(tensor.dtype).view(tensor.shape))


def has_digest(tensor: Tensor) -> bool:
    """Whether its value is no more than its dtype, its shape and the bytes of its elements."""
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return tensor.layout == torch.strided and not is_special and type(tensor.detach()) is Tensor


def digest(tensor: Tensor) -> bytes:
    hashed = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    hashed.update(_bytes_of(Staged(tensor).host()).data)
    return hashed.digest()


def _bytes_of(host: Tensor) -> Bytes:
    return host.as_strided((host.numel(),), (1,)).view(torch.uint8).numpy()


def _raised_by_any(kv: Store, flags: list[bool]) -> list[bool]:
    votes = np.zeros((-(-len(flags) // _VOTES_PER_ROUND), _VOTES_PER_ROUND), np.int32)
    votes.flat[: len(flags)] = flags
    for row in votes:
        kv.pushpull(_VOTES, row, out=row)
    return list(map(bool, votes.flat[: len(flags)]))


def map_leaves(change: Callable[[str, Any], object], value: Any, place: str = "") -> Any:
    if not isinstance(value, (dict, list)):
        return change(place, value)
    # A copy keeps the type, and the attribute in which a state_dict has its versions.
    changed = copy.copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        changed[key] = map_leaves(change, item, f"{place}[{key!r}]")
    return changed
