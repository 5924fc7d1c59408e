"""What pskv.torch must know of changes to rows that are no updates, and so move no version."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import numpy as np

from ._errors import ArgumentError
from ._tensors import Array


class Edits:
    """A store's edits. A call counts once it has ended, also if it failed, perhaps half done."""

    def __init__(self) -> None:
        # Rows that were pulled at another count may since have been set, deleted or restored.
        self.count = 0
        # The tables whose rows this worker has set or deleted since their last stamp or restore.
        self.unstamped: set[str] = set()
        # By table, the ids whose rows modules give as padding, as int64. The modules own the sets.
        self.paddings: weakref.WeakValueDictionary[str, set[int]] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Around a collective, after which this worker must see the other workers' edits."""
        try:
            yield
        finally:
            self.count += 1

    @contextlib.contextmanager
    def editing(self, name: str) -> Iterator[None]:
        try:
            yield
        finally:
            self.count += 1
            self.unstamped.add(name)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        with self.meeting():
            yield
        self.unstamped.clear()

    def check_deletion(self, name: str, ids: Array) -> None:
        for padding in [*self.paddings.get(name, ())]:
            if (ids.view(np.int64) == padding).any():
                raise ArgumentError(
                    f'table "{name}": id {padding} is the padding_idx of an Embedding, which would '
                    "then give a new row for it: leave that id out, or give it zeros with set_rows"
                )
