"""One part's rows, in batches.

An epoch puts the row groups in an order, and each part takes a stretch of the rows in that order.
So parts are even, and only the groups at the ends of a stretch are read by more than one.
"""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import _arguments
from .._errors import ArgumentError
from .._hashing import hash_ids
from .._shards import Shard, shard
from .._tensors import Array
from . import rows
from .files import Files, Group
from .listing import Listing
from .schema import Choices

_SHUFFLE_BYTES = 64 << 20
_OPTIONS = [*inspect.signature(Choices).parameters, "shuffle_bytes", "epoch", "format"]


class Part:
    def __init__(
        self,
        listing: Listing,
        num_parts: int,
        part_index: int,
        seed: int | None,
        options: Mapping[str, Any],
    ) -> None:
        for name in options.keys() - _OPTIONS:
            raise ArgumentError(
                f"{listing.files[0]} is read as Parquet, which takes no {name}=: each column comes "
                f"under its own name, and the options are {', '.join(_OPTIONS)}"
            )
        rest = {name: value for name, value in options.items() if name != "format"}
        shard(0, num_parts=num_parts, part_index=part_index)
        checked = Shard.checked(num_parts, part_index, 1, 0, seed, rest.pop("epoch", 0))
        self.num_parts, self.part_index = checked.num_parts, checked.part_index
        self.epoch, self._seed = checked.epoch, checked.seed if checked.shuffle else None
        limit = rest.pop("shuffle_bytes", None)
        limit = _SHUFFLE_BYTES if limit is None else limit
        self._shuffle_bytes = _arguments.integer(limit, "shuffle_bytes", 1, _arguments.MAX_WORD)
        self._files = Files(listing, Choices(**rest))
        self.total_rows = sum(group.num_rows for group in self._files.groups)
        each, spare = divmod(self.total_rows, self.num_parts)
        self._start = self.part_index * each + min(self.part_index, spare)
        self.num_rows = each + (self.part_index < spare)
        self._most_rows = each + (spare > 0)  # of any part

    def num_batches(self, size: int) -> int:
        """That of the longest part, if this one has a row for each: DDP needs equal numbers."""
        return min(-(-self._most_rows // size), self.num_rows)

    def digest(self) -> int:
        """Of what decides the order of the rows. Files that have only moved keep theirs."""
        sizes = [(group.file.size, group.num_rows) for group in self._files.groups]
        return zlib.crc32(repr((sizes, self._seed, self._shuffle_bytes)).encode())

    def batches(
        self, size: int, epoch: int, num_loaders: int, loader_index: int
    ) -> Iterator[rows.Rows]:
        """A loader's share. Taken in turn from the loaders, all batches are full but the last,
        which is halved if the part would otherwise have one too few."""
        rounds, spare = divmod(self.num_rows, size * num_loaders)
        needed = -(-self.num_rows // size)
        halves = needed < self.num_batches(size) and (needed - 1) % num_loaders == loader_index
        start, stop = (
            self._start + loader * rounds * size + min(loader * size, spare)
            for loader in (loader_index, loader_index + 1)
        )
        held: list[rows.Rows] = []
        position = start
        count = held_bytes = 0
        for piece, piece_count, piece_bytes in self._pieces(start, stop, epoch):
            held.append(piece)
            position, count = position + piece_count, count + piece_count
            held_bytes += piece_bytes
            is_mixing = self._seed is not None and held_bytes < self._shuffle_bytes
            if position < stop and (count < size or is_mixing):
                continue
            held, held_bytes = [rows.join(held)], 0
            order = self._order(count, epoch, f"rows before {position}")
            count = count % size if position < stop else 0
            end = len(order) - count
            cuts = [*range(0, end, size), end]
            if halves and position == stop:
                cuts.insert(-1, end - size // 2)
            for first, after in zip(cuts, cuts[1:]):
                yield rows.take(held[0], order[first:after])
            held = [rows.take(held[0], order[end:])]

    def _pieces(self, start: int, stop: int, epoch: int) -> Iterator[tuple[rows.Rows, int, int]]:
        """The epoch's rows from `start` to `stop`, by group, with their number and their bytes."""
        groups = self._files.groups
        spans: list[tuple[int, Group, range]] = []
        position = 0
        for number in self._order(len(groups), epoch, "groups").tolist():
            group = groups[number]
            span = range(max(start - position, 0), min(stop - position, group.num_rows))
            position += group.num_rows
            if span:
                spans.append((number, group, span))
        read = self._files.read([group for _, group, _ in spans])
        for number, group, span in spans:
            piece, size = next(read)
            if len(span) < group.num_rows:
                # All who share the group put its rows in the same order.
                order = self._order(group.num_rows, epoch, f"group {number}")
                piece = rows.take(piece, order[span.start : span.stop])
            yield piece, len(span), size * len(span) // group.num_rows

    def _order(self, count: int, epoch: int, of_what: str) -> Array:
        if self._seed is None:
            return np.arange(count)
        seed = int(hash_ids(f"{self._seed} {of_what}")) & _arguments.MAX_WORD
        return shard(count, num_parts=1, part_index=0, seed=seed, epoch=epoch)
