"""What a wrapper puts in a checkpoint.

The model's tensors are keys, so that an export has them by name. All else is a record in each
worker's own bytes. The leader's record also has what is the same on all workers.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import ArgumentError, DataError, MismatchError
from .._optimizers import Assign
from ._peers import Peers
from ._staging import Staged, as_real, pull_into
from ._table import table_of

Record = dict[str, Any]
_MARK = b"pskv.torch 1\n"

_AS_THEY_ARE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32)
_KEY_DTYPES = {
    **{each: each for each in (*_AS_THEY_ARE, torch.int64, torch.complex64, torch.complex128)},
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}
# Schedules and metrics often hold NumPy's numbers, which PyTorch does not load by default.
_NUMPY: list[Any] = [
    np.float64().__reduce__()[0],
    np.zeros(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLefd"},
]


class ModelKeys:
    """The tensors of a model that a key can hold, a tied one once. `rest` has the other entries."""

    def __init__(self, peers: Peers, tensors: Mapping[str, Any]) -> None:
        self._peers = peers
        self._tensors: dict[str, Tensor] = {}
        self.rest: dict[str, Any] = {}
        seen = set()
        for name, each in tensors.items():
            if not _fits_a_key(each):
                self.rest[name] = each
            elif id(each) not in seen and table_of(each) is None:
                seen.add(id(each))
                self._tensors[name] = each

    def create(self) -> None:
        new = [name for name in self._tensors if not self._peers.has_weight_key(name)]
        self._peers.create_weight_keys(new, self._values(new))

    def write(self, served: Collection[str]) -> None:
        """For one worker, while the others sit out. The servers' own values stay."""
        self.create()
        names = [name for name in self._tensors if name not in served]
        # Such as a weight that another wrapper has taken over. A push would not carry it exactly.
        lossy = {name for name in names if self._peers.weight_coding(name).compression}
        self.rest.update((name, self._tensors[name]) for name in lossy)
        names = [name for name in names if name not in lossy]
        keys = list(map(self._peers.weight_key, names))
        self._peers.kv.set_optimizer(Assign(), keys)
        self._peers.kv.push(keys, self._values(names))

    def read(self, served: Collection[str]) -> dict[str, Tensor]:
        values = {
            name: torch.empty(each.shape, dtype=_KEY_DTYPES[each.dtype], device="cpu")
            for name, each in self._tensors.items()
            if name not in served
        }
        pull_into(self._peers.kv, list(map(self._peers.weight_key, values)), [*values.values()])
        return values

    def _values(self, names: Sequence[str]) -> list[Tensor]:
        hosts = [Staged(self._tensors[name]).host() for name in names]
        return [as_real(host.to(_KEY_DTYPES[host.dtype])) for host in hosts]


def _fits_a_key(value: object) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_dense and getattr(value, "dtype", None) in _KEY_DTYPES


def encode(record: Record) -> bytes:
    """Refuses what could not be restored."""
    stream = io.BytesIO()
    try:
        torch.save(record, stream)
        _load(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ArgumentError(f"save() cannot store this state: {_reason(error)}") from error
    return _MARK + stream.getvalue()


def choose(
    saved: Sequence[bytes | None], rank: int, num_workers: int, where: str
) -> tuple[Record, Record]:
    """The leader's record, and this worker's, which is empty in a job of another size."""
    records = (_decode(data, where) for data in saved if data is not None)
    leader = next((record for record in records if record.get("leads")), None)
    if leader is None:
        raise DataError(f"{where} lacks the optimizer: the worker that had it died in the save")
    if len(saved) != num_workers:
        return leader, {}
    own = saved[rank]
    return leader, {"joined": True} if own is None else _decode(own, where)


def _decode(data: bytes, where: str) -> Record:
    if not data.startswith(_MARK):
        raise MismatchError(f"{where} was not written by the save() of this version of pskv.torch")
    try:
        return _load(data[len(_MARK) :])
    except pickle.UnpicklingError as error:
        raise DataError(f"cannot load {where}: {_reason(error)}") from error


def _load(data: bytes) -> Record:
    """A checkpoint is data: loading it runs no code."""
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in _NUMPY if each not in allowed]):
        record: Record = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    return record


def _reason(error: Exception) -> str:
    if found := re.search(r"GLOBAL (\S+)", str(error)):
        return (
            f"it has a {found[1]}, which is neither a tensor nor plain data. If that is safe to "
            "load, pass it to torch.serialization.add_safe_globals"
        )
    return str(error)


def random_state() -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
