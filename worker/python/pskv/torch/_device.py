"""A feature of a module on a GPU: only distinct ids leave the device, only their rows cross to it,
and pooling runs there."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._features import Feature, words
from ._table import Table

# Whether libpskv pools for the table of this anchor.
pools_here: Callable[[Tensor], bool] = operator.attrgetter("is_cpu")


class OnDevice(Feature):
    def __init__(
        self, table: Table, input: Tensor, padding: int, id: int | None, creates: bool
    ) -> None:
        signed = input.view(torch.int64) if input.dtype == torch.uint64 else input
        distinct, self._places = torch.unique(signed, return_inverse=True)
        ids = words(table.key, distinct, "ids")
        found = [] if id is None else (ids == id).nonzero().tolist()
        self._padding_place = found[0][0] if found else None
        ids = ids.view(torch.uint64) if input.dtype == torch.uint64 else ids
        super().__init__(table, ids, padding, id or 0, creates)
        self.count, self.shape = len(ids), (len(ids), table.dim)

    def pool_by(self, pool: Callable[..., Tensor], **options: Any) -> None:
        """`pool` is one of torch.nn.functional's."""
        anchor, places, padding = self.table.anchor, self._places, self._padding_place
        device, dtype = anchor.device, anchor.dtype

        def finish(rows: Tensor) -> Tensor:
            moved = rows.to(device, dtype, non_blocking=device.type == "cuda")
            return pool(places.to(device), moved, padding_idx=padding, **options)

        self.finish = finish
