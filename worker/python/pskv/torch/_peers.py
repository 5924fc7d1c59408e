"""What the workers tell each other besides gradients, all through keys and collectives."""

from __future__ import annotations

import contextlib
import io
import weakref
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import ArgumentError, Error
from .._optimizers import Assign
from .._store import Store
from ._compression import Coding
from ._staging import Staged, copy_back

# Bytes travel in pieces of one of these sizes, since a key's size is fixed and it lasts for good.
_SMALL_BYTES, _LARGE_BYTES = 256 << 10, 8 << 20

_names: weakref.WeakKeyDictionary[Store, set[str]] = weakref.WeakKeyDictionary()


class SourceLostError(Error):
    """The source of a broadcast died, in a job that goes on. All the others are told."""


class Peers:
    """One wrapper's keys. NAME/... hold weights; NAME.scratch/... are left out of checkpoints."""

    def __init__(self, kv: Store, name: str | None, coding: Coding) -> None:
        taken = _names.setdefault(kv, set())
        if name in taken:
            raise ArgumentError(
                f'this store already has an optimizer named "{name}": give another name'
            )
        self.kv = kv
        self.name = name or (f"model{len(taken) + 1}" if taken else "model")
        taken.add(self.name)
        self.sitting_out = False
        self.coding = coding
        self._made: set[str] = set()
        self._weight_codings: dict[str, Coding] = {}

    def weight_key(self, parameter_name: str) -> str:
        return f"{self.name}/{parameter_name}"

    def has_weight_key(self, name: str) -> bool:
        return self.weight_key(name) in self._made

    def compress_weights(self, parameters: Mapping[str, Tensor]) -> None:
        """Only those that are trained from the start. Until another is, a save assigns to its key,
        which must then keep every bit; and a key's compression never changes."""
        trained = {name: each for name, each in parameters.items() if each.requires_grad}
        self._weight_codings = {name: self.coding.of(each) for name, each in trained.items()}

    def weight_coding(self, name: str) -> Coding:
        return self._weight_codings.get(name, Coding())

    def create_weight_keys(self, names: Sequence[str], values: Sequence[Tensor]) -> list[str]:
        """Each starts with Assign: a save may need it before a rule does, and an init must agree
        even with that of a worker that got here at another rate."""
        keys = list(map(self.weight_key, names))
        self._create(keys, values, list(map(self.weight_coding, names)), optimizer=Assign())
        return keys

    def create_gradient_keys(self, names: Sequence[str], zeros: Sequence[Tensor]) -> list[str]:
        keys = [self.scratch_key(f"grad/{name}") for name in names]
        self._create(keys, zeros, list(map(self.coding.of, zeros)), saved=False)
        return keys

    def _create(
        self, keys: list[str], values: Sequence[Tensor], codings: list[Coding], **options: Any
    ) -> None:
        alike: defaultdict[tuple[Any, Coding], dict[str, Tensor]] = defaultdict(dict)
        for key, value, coding in zip(keys, values, codings):
            if key not in self._made:
                alike["mean" if value.is_floating_point() else "sum", coding][key] = value
        for (reduce, coding), new in alike.items():
            self.kv.init([*new], [*new.values()], reduce=reduce, **vars(coding), **options)
            self._made.update(new)

    def scratch_key(self, what: str) -> str:
        return f"{self.name}.scratch/{what}"

    def sum_key(self, what: str, shape: tuple[int, ...], dtype: type[np.generic]) -> str:
        """A key whose pushpull adds up the arrays of the workers that are not sitting out."""
        key = self.scratch_key(what)
        if key not in self._made:
            self.kv.init(key, np.zeros(shape, dtype), mode="sync", saved=False)
            self._made.add(key)
        return key

    def store_is_sync(self) -> bool:
        key = self.scratch_key("mode")
        self.kv.init(key, 0.0, optimizer=Assign(), saved=False)
        return self.kv.describe(key).mode == "sync"

    def _lowest_rank(self) -> int:
        """Of those that are neither closed nor sitting out."""
        here = np.zeros(self.kv.num_workers, np.int32)
        here[self.kv.rank] = 1
        return int(self.kv.pushpull(self.sum_key("here", here.shape, np.int32), here).argmax())

    # In a broadcast the others add zeros. That keeps every bit, and needs no barrier.
    # A checksum shows whether the source lived to send it all.

    def broadcast_from_lowest(self, value: object) -> tuple[int, Any]:
        while True:
            source = self._lowest_rank()
            with contextlib.suppress(SourceLostError):
                return source, self.broadcast(value, source)

    def broadcast(self, value: object, source: int) -> Any:
        """A copy of the source's value, of any size, with its tensors on the CPU; None there."""
        sends = self.kv.rank == source
        stream = io.BytesIO()
        if sends:
            torch.save(value, stream)
        header = [stream.tell(), zlib.crc32(stream.getbuffer())]
        size, crc = self.kv.pushpull(self.sum_key("size", (2,), np.int64), header).tolist()
        piece_bytes = _SMALL_BYTES if size <= 8 * _SMALL_BYTES else _LARGE_BYTES
        piece = np.empty(piece_bytes // 8, np.int64)
        key = self.sum_key(f"bytes/{piece_bytes}", piece.shape, np.int64)
        stream.seek(0)
        for offset in range(0, size, piece_bytes):
            piece.fill(0)
            if sends:
                stream.readinto(piece.data)
                self.kv.push(key, piece)
            else:
                self.kv.pushpull(key, piece, out=piece)
                stream.write(piece.view(np.uint8)[: size - offset].data)
        if not sends and (size == 0 or zlib.crc32(stream.getbuffer()) != crc):
            raise SourceLostError(f"worker {source} left while it was sending its state")
        stream.seek(0)
        # A scheduler's state may hold any object. It comes from a process of this same job.
        return None if sends else torch.load(stream, map_location="cpu", weights_only=False)

    def broadcast_in_place(self, tensors: list[Tensor], source: int) -> None:
        """One round trip, for tensors that have the same sizes everywhere.

        If the source is lost, they stay as they are.
        """
        words = [-(-tensor.nbytes // 8) for tensor in tensors]
        key = self.sum_key(f"buffers/{sum(words)}", (sum(words) + 1,), np.int64)
        pinned = any(tensor.is_cuda for tensor in tensors)
        flat = torch.zeros(sum(words) + 1, dtype=torch.int64, device="cpu", pin_memory=pinned)
        parts = [
            part.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
            for tensor, part in zip(tensors, flat[:-1].split_with_sizes(words))
        ]
        if self.kv.rank == source:
            for part, staged in zip(parts, list(map(Staged, tensors))):
                part.copy_(staged.host())
            flat[-1] = flat.sum() + 1
            self.kv.push(key, flat)
            return
        self.kv.pushpull(key, flat, out=flat)
        if flat[-1] != flat[:-1].sum() + 1:
            return
        for tensor, part in zip(tensors, parts):
            # Through `data`, as a retained graph would object to a new version of the tensor.
            copy_back(tensor.data, part)
