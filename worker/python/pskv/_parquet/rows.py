"""Rows in NumPy's arrays, a column at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._tensors import Array


class Bags(NamedTuple):
    """A column of lists. Row r is values[offsets[r]:offsets[r + 1]]."""

    values: Array
    offsets: Array

    @staticmethod
    def of_lengths(values: Array, lengths: Array) -> Bags:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
        return Bags(values, offsets)

    def take(self, rows: Array, axis: int = 0) -> Bags:
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = Bags.of_lengths(self.values, lengths).offsets
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Bags(self.values[places], offsets)


Rows = dict[str, "Array | Bags"]


def take(rows: Rows, chosen: Array) -> Rows:
    """Copies of these rows."""
    return {name: column.take(chosen, axis=0) for name, column in rows.items()}


def join(pieces: Sequence[Rows]) -> Rows:
    return {name: join_column([piece[name] for piece in pieces]) for name in pieces[0]}


def join_column(pieces: Sequence[Any]) -> Array | Bags:
    if len(pieces) == 1:
        whole: Array | Bags = pieces[0]
        return whole
    if not isinstance(pieces[0], Bags):
        return np.concatenate(pieces)
    lengths = np.concatenate([np.diff(each.offsets) for each in pieces])
    return Bags.of_lengths(np.concatenate([each.values for each in pieces]), lengths)
