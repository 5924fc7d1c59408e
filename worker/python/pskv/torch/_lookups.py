"""Looks up the features of a module or a collection: one pull, and one node in the graph."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._core import Gradient, Lookup
from .._errors import ArgumentError, SetbackError
from .._store import Store
from .._ticket import Ticket
from ._compiling import uncompiled
from ._features import Feature, copied
from ._guarded_grad import unguarded
from ._join import is_outside
from ._recycling import Recycler
from ._table import Table, give_gradients

_MAX_PREFETCHES = 16
_MAX_CARRIES = 2  # one that outlasts so many steps may never be used
_RECYCLED_BYTES = 1 << 20  # malloc keeps smaller ones by itself
_NO_ROWS = 64  # an address from which nothing is read


@dataclass(eq=False)
class _Fetch:
    lookup: Lookup
    gives_zeros: list[bool]  # as its features do
    may_be_stale: bool = False
    ticket: Ticket[None] | None = None
    is_carried: bool = False  # by a push, whose step reports what went wrong
    carries_left: int = _MAX_CARRIES


class Lookups:
    """Call its methods where anchors are unguarded."""

    def __init__(self, kv: Store) -> None:
        self._kv = kv
        self._fetches: deque[_Fetch] = deque(maxlen=_MAX_PREFETCHES)
        self._put_off: deque[Sequence[Feature]] = deque(maxlen=_MAX_PREFETCHES)
        self._recycler = Recycler()
        self._edit_count = kv._edits.count  # that the prefetches have seen

    def prefetch(self, features: Sequence[Feature], may_be_stale: bool, may_put_off: bool) -> None:
        """One that must wait for a step may also put off reading its ids, until `prepare`."""
        # An observer could not tell whether the rows are still those of the call that uses them.
        if self._kv._is_observer:
            return
        self._forget_if_edited()
        waits = not may_be_stale and any(each.table.update_is_due for each in features)
        if waits and may_put_off:
            self._put_off.append(features)
        else:
            self._fetches.append(self._make(features, may_be_stale))
        reference: weakref.ref[Any] = weakref.ref(self)
        for feature in features:
            feature.table.prefetchers.add(reference)
        if not waits and not is_outside(self._kv):
            self._start(self._fetches[-1])

    def prepare(self) -> None:
        """Bad ids are left for the call that uses them to refuse."""
        self._forget_if_edited()
        while self._put_off:
            features = self._put_off.popleft()
            if all(map(Feature.is_in_place, features)):
                with contextlib.suppress(ArgumentError):
                    self._fetches.append(self._make(features))

    def outdated(self) -> list[Lookup]:
        self.prepare()
        return [
            fetch.lookup for fetch in self._fetches if fetch.carries_left and not fetch.may_be_stale
        ]

    def carried_by(self, ticket: Ticket[None]) -> None:
        for fetch in self._fetches:
            if not fetch.may_be_stale:
                fetch.is_carried = fetch.carries_left > 0
                fetch.ticket = ticket if fetch.is_carried else None
                fetch.carries_left -= fetch.is_carried

    def forget(self) -> None:
        self._fetches.clear()
        self._put_off.clear()

    def look_up(self, features: Sequence[Feature], joined: bool) -> Sequence[Tensor]:
        """Each feature's result; or if they are `joined`, one matrix of them all."""
        pooling = _Pooling(self._pull(features), features, self._recycler if joined else None)
        if not torch.is_grad_enabled():
            return pooling.forward()
        tables = {each.table: None for each in features if each.table.anchor.requires_grad}
        weights = [e.weights for e in features if e.weights is not None and e.weights.requires_grad]
        for table in tables:
            table.update_is_due = True
        if not (tables or weights):
            return pooling.forward()
        anchors = [table.anchor for table in tables]
        results: Sequence[Tensor] = _Pool.apply((pooling, tables), *anchors, *weights)  # type: ignore[no-untyped-call]
        return results

    def _forget_if_edited(self) -> None:
        """To fetch them again would create rows that have been deleted, perhaps for no call."""
        if (count := self._kv._edits.count) != self._edit_count:
            self._edit_count = count
            self.forget()

    def _make(self, features: Sequence[Feature], may_be_stale: bool = False) -> _Fetch:
        try:
            lookup = self._kv._core.look_up(tuple([each.listed for each in features]))
        except ArgumentError:
            for feature in features:
                feature.refuse_negative()
            raise
        return _Fetch(lookup, [each.gives_zeros for each in features], may_be_stale)

    def _start(self, fetch: _Fetch) -> Ticket[None]:
        fetch.ticket = self._kv._exchange_rows([], [fetch.lookup], priority=1)
        return fetch.ticket

    def _pull(self, features: Sequence[Feature]) -> Lookup | None:
        """None in a restarted worker that may not pull yet."""
        self.prepare()
        listed = tuple([each.listed for each in features]) if self._fetches else ()
        fetch = next((each for each in self._fetches if each.lookup.matches(listed)), None)
        if fetch is not None:
            self._fetches.remove(fetch)
        if fetch is None or fetch.gives_zeros != [each.gives_zeros for each in features]:
            fetch = self._make(features)
        if is_outside(self._kv):
            return None
        with contextlib.suppress(*[SetbackError] * fetch.is_carried):
            (fetch.ticket or self._start(fetch)).wait()
        return fetch.lookup


class _Pooling:
    """From a lookup's rows to the results, and from their gradients to the tables'."""

    def __init__(
        self, lookup: Lookup | None, features: Sequence[Feature], joined: Recycler | None
    ) -> None:
        """With `joined`, the results are the columns of one matrix from there."""
        self._lookup, self._features, self._joined = lookup, features, joined

    def forward(self) -> tuple[Tensor, ...]:
        features, first = self._features, self._features[0]
        if self._joined:
            shape = first.count, sum([each.table.dim for each in features])
            results = [_joined_result(self._joined, shape, first.table.dtype)]
        else:
            results = [
                torch.empty(
                    e.shape, dtype=e.table.dtype, device="cpu", pin_memory=e.table.anchor.is_cuda
                )
                for e in features
            ]
        for result in results if self._lookup is None else ():
            result.zero_()
        if self._lookup is not None:
            bags = [
                (
                    each.pooling,
                    each.count,
                    0 if each.offsets is None else each.offsets.data_ptr(),
                    0 if each.weights is None else each.weights.data_ptr(),
                    *place,
                )
                for each, place in zip(features, self._places(results))
            ]
            self._lookup.pool(tuple(bags))
        return tuple(results)

    def constants(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The results that depend on nothing that is trained."""
        return [
            result
            for each, result in zip(() if self._joined else self._features, results)
            if not (each.table.anchor.requires_grad or _has_trained_weights(each))
        ]

    def backward(
        self, given: Sequence[Tensor | None], tables: Collection[Table]
    ) -> tuple[dict[Table, Gradient | None], list[Tensor | None]]:
        """The gradients of those of the tables that have any, and of weights that are trained."""
        of_tables: dict[Table, Gradient | None] = {}
        of_weights: list[Tensor | None] = []
        entries = []
        matrices = [each if each is None else _matrix(each) for each in given]
        for each, (address, stride) in zip(self._features, self._places(matrices)):
            own = None
            if each.weights is not None and each.weights.requires_grad:
                own = torch.zeros_like(each.weights) if address else None
                of_weights.append(own)
            if address and each.table in tables:
                of_tables[each.table] = None
            elif own is None:
                address = 0
            entries.append((address, stride, 0 if own is None else own.data_ptr()))
        made = () if self._lookup is None else self._lookup.differentiate(tuple(entries))
        for each, gradient in zip(self._features, made):
            if gradient is not None and each.table in tables:
                of_tables[each.table] = gradient
        return of_tables, of_weights

    def _places(self, tensors: Sequence[Tensor | None]) -> list[tuple[int, int]]:
        """The address of each feature's rows, which is 0 only for None, and their stride."""
        if not self._joined or tensors[0] is None:
            return [_place(each) for each in tensors] * (len(self._features) // len(tensors))
        (address, stride), size, places = _place(tensors[0]), tensors[0].itemsize, []
        for each in self._features:
            places.append((address, stride))
            address += each.table.dim * size
        return places


def _joined_result(recycler: Recycler, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if shape[0] * shape[1] * dtype.itemsize < _RECYCLED_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return recycler.empty(shape, dtype)


def _has_trained_weights(feature: Feature) -> bool:
    return feature.weights is not None and feature.weights.requires_grad


def _place(rows: Tensor | None) -> tuple[int, int]:
    if rows is None:
        return 0, 0
    is_matrix = rows.ndim == 2 and rows.shape[0] > 1
    return rows.data_ptr() if rows.numel() else _NO_ROWS, rows.stride(0) if is_matrix else 0


def _matrix(tensor: Tensor) -> Tensor:
    """With contiguous rows. Columns of a wider matrix, as torch.cat gives back, are not copied."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    has_rows = tensor.ndim == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1]
    is_plain = type(tensor) is Tensor and tensor.data_ptr() and not tensor.is_neg()
    return tensor if is_plain and (has_rows or tensor.is_contiguous()) else copied(tensor)


class _Pool(torch.autograd.Function):
    """Its inputs are the anchors of the tables that are trained, and then such weights. A table's
    gradient goes straight to its trainer, and does not pass through the anchor."""

    @staticmethod
    def forward(
        ctx: Any, what: tuple[_Pooling, Collection[Table]], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.pooling, ctx.tables = what
        results: tuple[Tensor, ...] = ctx.pooling.forward()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*ctx.pooling.constants(results))
        return results

    @staticmethod
    @uncompiled
    @once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        # That is so unless the pass is autograd.grad's, or was given `inputs`.
        reaches_all = torch.autograd._is_checkpoint_valid()
        with unguarded():
            of_tables, of_weights = ctx.pooling.backward(given, ctx.tables)
            of_anchors: list[Tensor | None] = [None] * len(ctx.tables)
            for number, table in enumerate(() if reaches_all else ctx.tables):
                if table in of_tables and not _accumulates(ctx.next_functions[number][0]):
                    del of_tables[table]
                    of_anchors[number] = torch.zeros_like(table.anchor)
            give_gradients([each for each in of_tables.items() if each[0].anchor.requires_grad])
        return None, *of_anchors, *of_weights


def _accumulates(node: Any) -> bool:
    """Whether this pass is to add to the .grad of the node's parameter."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # which is how it says that autograd.grad is to return the gradient
        return False
