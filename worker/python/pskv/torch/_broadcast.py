"""Carries one worker's bytes to all other workers that are not sitting out.

The source assigns each piece to keys that apply a push on arrival. One small round tells the
others that it is there, and a second tells the source that they have read it. No collective is
needed, so the workers that wait in join() stay there.
"""

from __future__ import annotations

import zlib

import numpy as np
import numpy.typing as npt

from .._errors import DataError, Error
from .._optimizers import Assign
from .._store import Store

Bytes = npt.NDArray[np.uint8]

# A key's size is fixed, so these keys have sizes that double, and a piece travels in those whose
# sizes add up to its own.
_UNIT_BYTES = 4 << 10
_CARRIERS = {f"pskv.torch.scratch/bytes/{_UNIT_BYTES << bit}": 1 << bit for bit in range(10)}
_PIECE_BYTES = _UNIT_BYTES * sum(_CARRIERS.values())
_SIGNAL = "pskv.torch.scratch/signal"


class SourceLostError(Error):
    """The source of a broadcast died, in a job that goes on. All the others are told."""


def create_keys(kv: Store) -> None:
    kv.init(_SIGNAL, np.zeros(2, np.int64), mode="sync", saved=False)
    zeros = _carriers(np.zeros(_PIECE_BYTES, np.uint8))
    kv.init([*zeros], [*zeros.values()], optimizer=Assign(), mode="async", saved=False)


def send(kv: Store, data: Bytes) -> None:
    """`data` is not empty."""
    for start in range(0, len(data), _PIECE_BYTES):
        part = data[start : start + _PIECE_BYTES]
        piece = np.pad(part, (0, -len(part) % _UNIT_BYTES))
        carriers = _carriers(piece)
        kv.version(_SIGNAL)  # waits until the last piece has been read
        kv.push_async([*carriers], [*carriers.values()]).wait()
        kv.push(_SIGNAL, [len(data), zlib.crc32(piece.data)])
        kv.push(_SIGNAL, [0, 0])


def receive(kv: Store, source: int) -> Bytes:
    size, checksum = _await_piece(kv, source)
    data = np.empty(size + -size % _UNIT_BYTES, np.uint8)
    for start in range(0, size, _PIECE_BYTES):
        if start > 0:
            _, checksum = _await_piece(kv, source)
        piece = data[start : start + _PIECE_BYTES]
        carriers = _carriers(piece)
        kv.pull([*carriers], [*carriers.values()])
        kv.push(_SIGNAL, [0, 0])
        if zlib.crc32(piece.data) != checksum:
            raise DataError(f"what worker {source} sent was overwritten before it could be read")
    return data[:size]


def _await_piece(kv: Store, source: int) -> tuple[int, int]:
    size, checksum = kv.pushpull(_SIGNAL, [0, 0]).tolist()
    if size == 0:
        raise SourceLostError(f"worker {source} left while it was sending its state")
    return size, checksum


def _carriers(piece: Bytes) -> dict[str, npt.NDArray[np.int64]]:
    """The keys for a piece of whole units, each with its part of the piece's memory."""
    units = len(piece) // _UNIT_BYTES
    sizes = {key: size * _UNIT_BYTES for key, size in _CARRIERS.items() if units & size}
    parts = np.split(piece, np.cumsum([*sizes.values()])[:-1])
    return {key: part.view(np.int64) for key, part in zip(sizes, parts)}
