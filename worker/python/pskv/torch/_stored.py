"""The tensors of a worker's payload, which go between its memory and a checkpoint's files.

The payload itself passes through the scheduler, so it must stay small. In place of each large value
it has a reference to a key of the checkpoint, which no server holds.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _core
from .._arrays import Layout
from .._errors import SetbackError
from .._store import Store
from .._tensors import Array, to_read, to_write
from . import _encoding
from ._sharing import has_digest, map_leaves
from ._staging import as_real

_REFUSAL = "save() cannot store this state"
_REFERENCE = "pskv.torch: stored apart"
# Only the leader gives this key, and a save without it fails.
_LEADER_KEY = "pskv.torch/leader"
_SMALL_BYTES = 1024
_MAX_KEY_BYTES = 511

_AS_THEY_ARE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32)
KEY_DTYPES = {
    **{each: each for each in (*_AS_THEY_ARE, torch.int64, torch.complex64, torch.complex128)},
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32),
}


class _Reference(NamedTuple):
    """Stands for a value in a payload, as a plain tuple. Its key holds bytes or, from `export`,
    numbers."""

    mark: str
    key: str
    dtype: torch.dtype | None = None  # None for a value that is encoded
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None  # fused optimizers need those of the parameter


class Choice(NamedTuple):
    """As pskv_key_choice."""

    saved: str | None
    key: str | None = None
    may_grow: bool = False


class SaveOrder(NamedTuple):
    """What the program has asked of a save. Workers that wait in join() are told it."""

    path: str
    keep: int
    full: bool = False
    is_async: bool = False


def reference_to(key: str, dtype: torch.dtype) -> object:
    """Stands for a key of the checkpoint that holds one of a model's tensors."""
    return tuple(_Reference(_REFERENCE, key, dtype))


class Outgoing:
    """What one worker gives to a save. It borrows the tensors, and copies none that is plain."""

    def __init__(self, kv: Store) -> None:
        self._kv = kv
        self._exported: dict[str, Tensor] = {}
        self._for_export: dict[str, Tensor] = {}  # private, but numbers
        self._private: dict[str, Tensor] = {}

    def export(self, key: str, value: object, private: bool = False) -> object:
        """Makes `value` a key, so that an export has it, if a key can hold it.

        A `private` one tells the export about another key, and no restore creates it.
        """
        if not (isinstance(value, Tensor) and has_digest(value) and value.dtype in KEY_DTYPES):
            return value
        if value.dim() >= _core.MAX_DIMS or len(key.encode()) > _MAX_KEY_BYTES:
            return value
        (self._for_export if private else self._exported)[key] = value
        return reference_to(key, value.dtype)

    def export_as_zeros(self, ids: Mapping[str, int]) -> None:
        """By table, a padding id. The servers may have a row for it, from a checkpoint or a pull,
        that no module reads."""
        for key, padding in ids.items():
            self.export(f"{key}#zeros", torch.tensor([padding], device="cpu"), private=True)

    def encode(self, payload: object) -> bytes:
        """The payload's bytes, with large values set aside. Refuses what could not be restored."""
        return _encoding.encode(map_leaves(self._set_aside, payload), _REFUSAL)

    def save(self, order: SaveOrder, state: bytes, leads: bool) -> _core.Request | None:
        """A collective. NoKeyError means that a worker died with its part.

        One that goes on in the background returns its request, and has copied the tensors.
        """
        arrays = {
            key: to_read(as_real(_on_host(each).to(KEY_DTYPES[each.dtype])), key)
            for key, each in {**self._exported, **self._for_export}.items()
        }
        arrays.update((key, _as_words(_on_host(each))) for key, each in self._private.items())
        if leads:
            arrays[_LEADER_KEY] = np.zeros(0, np.int32)
        layouts, values = tuple(map(Layout.of_array, arrays, arrays.values())), (*arrays.values(),)
        private = len(arrays) - len(self._exported)
        call = self._kv._core.save_async if order.is_async else self._kv._core.save
        path = os.fsencode(order.path)
        return call(path, state, order.keep, order.full, layouts, values, private, _LEADER_KEY)

    def _set_aside(self, place: str, leaf: object) -> object:
        key = f"pskv.torch/{self._kv.rank}/{len(self._private)}"
        if isinstance(leaf, Tensor) and has_digest(leaf):
            if leaf.nbytes <= _SMALL_BYTES:
                return leaf.detach().clone()  # a view would be encoded with all of its base
            self._private[key] = leaf
            strides = torch.empty_like(leaf, device="meta").stride()
            return tuple(_Reference(_REFERENCE, key, leaf.dtype, tuple(leaf.shape), strides))
        if (
            _is_plain_data(leaf)
            or len(data := _encoding.encode(leaf, _REFUSAL)) <= 4 * _SMALL_BYTES
        ):
            return leaf
        self._private[key] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return tuple(_Reference(_REFERENCE, key, None, (len(data),)))


class Checkpoint:
    """A checkpoint being read. Every method is a collective, and only `restore` changes the job."""

    def __init__(self, kv: Store, directory: bytes, entries: list[Any]) -> None:
        self._kv, self._path = kv, entries[0]
        self.where = f"the checkpoint in {os.fsdecode(directory)}"
        # What its manifest says of each key, and each saved rank's bytes.
        self.keys: Mapping[str, Any] = {each["name"]: each for each in json.loads(entries[1])}
        self.states: list[bytes | None] = entries[2:]

    @classmethod
    def find(cls, kv: Store, directory: bytes, missing_ok: bool) -> Checkpoint | None:
        """None where Store.restore would have nothing to do."""
        entries: list[bytes | None] = []
        try:
            kv._core.inspect(directory, missing_ok, entries)
        except SetbackError:
            # An update that was not made does not matter once the keys are replaced.
            if not entries:
                raise
        return cls(kv, directory, entries) if entries else None

    def read(self, payload: Any) -> dict[str, Tensor]:
        """The keys to which `payload` refers, for `resolve`."""
        hosts: dict[str, Tensor] = {}

        def make_room(place: str, leaf: Any) -> None:
            if _is_reference(leaf):
                about = self.keys[_Reference(*leaf).key]
                dtype = getattr(torch, about["dtype"])
                hosts[about["name"]] = torch.empty(about["shape"], dtype=dtype, device="cpu")

        map_leaves(make_room, payload)
        outs = tuple(to_write(host, key) for key, host in hosts.items())
        self._kv._core.read(self._path, tuple(map(Layout.of_array, hosts, outs)), outs)
        return hosts

    def restore(self, partial: bool, choices: Iterable[Choice]) -> None:
        """What workers gave stays off the servers, unless there is a choice for it."""
        listed = [*choices]
        chosen = {each.saved for each in listed}
        given = (key for key, about in self.keys.items() if about.get("from_worker"))
        listed += [Choice(key) for key in given if key not in chosen]
        with self._kv._edits.restoring():
            self._kv._core.restore(self._path, False, partial, [], tuple(listed))


def resolve(payload: Any, hosts: Mapping[str, Tensor], where: str) -> Any:
    """`payload`, with values in place of its references."""

    def value_of(place: str, leaf: Any) -> object:
        if not _is_reference(leaf):
            return leaf
        _, key, dtype, shape, strides = leaf
        host = hosts[key]
        if dtype is None:
            return _encoding.decode(host.numpy().view(np.uint8)[: shape[0]].tobytes(), where)
        if strides is None:
            return torch.view_as_complex(host) if dtype.is_complex else host.to(dtype)
        value = host.view(torch.uint8)[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        if value.stride() == strides:
            return value
        return value.new_empty_strided(shape, strides).copy_(value)

    return map_leaves(value_of, payload)


def _is_reference(leaf: object) -> bool:
    is_tuple = isinstance(leaf, tuple) and len(leaf) == len(_Reference._fields)
    return is_tuple and isinstance(leaf[0], str) and leaf[0] == _REFERENCE  # type: ignore[index]


def _is_plain_data(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain_data, value))
    return value is None or isinstance(value, (int, float, str, np.number, torch.dtype))


def _on_host(tensor: Tensor) -> Tensor:
    """A contiguous CPU tensor. It is not pinned, as PyTorch would keep such memory for good."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def _as_words(host: Tensor) -> Array:
    """The tensor's bytes padded to int32, since no key holds single bytes."""
    data = host.as_strided((host.numel(),), (1,)).view(torch.uint8).numpy()
    return (np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data).view(np.int32)
