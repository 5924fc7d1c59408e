"""One worker's use of a table: lookups, prefetches, and gradients that wait for the step."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import ArgumentError
from .._keys import RuleKeeper
from .._optimizers import Add, Optimizer
from .._store import Store
from .._ticket import Ticket
from ._anchor import Anchor
from ._compiling import uncompiled
from ._guarded_grad import Probe, guard_grad, unguard_grad
from ._join import is_outside
from ._rules import has_state
from ._staging import Staged

_MAX_PREFETCHES = 16  # for each module
_HOW_TO_SET_THE_RULE = (
    "change the torch optimizer's parameter group, or the module's `optimizer` if it has its own"
)

_by_anchor = WeakIdKeyDictionary()


def table_of(parameter: Tensor) -> Table | None:
    """The table that this parameter stands for, if it does."""
    reference: weakref.ref[Table] | None = _by_anchor.get(parameter)
    return None if reference is None else reference()


@dataclass(eq=False)
class _Fetch:
    ids: Tensor
    create: bool
    may_be_stale: bool
    ticket: Ticket[Tensor] | None = None


class Table:
    """`anchor` stands for the table among the model's parameters, so that it can be frozen,
    grouped, scheduled and zeroed like any other. Ids are distinct, sorted and on the CPU."""

    def __init__(
        self, kv: Store, anchor: Anchor, rule: Optimizer | None, zero_id: int | None
    ) -> None:
        self.kv, self.key, self.anchor, self.rule = kv, anchor.key, anchor, rule
        # The padding id of all its modules, whose row began as zeros. It is never fetched: a row
        # that was evicted would come back as random numbers, and reach an export.
        self.zero_id = zero_id
        self._optimizer: weakref.ref[optim.Optimizer] | None = None  # the last to be wrapped
        self.dtype, self._dim = anchor.dtype, kv.describe(self.key).shape[0]
        self._keeper = RuleKeeper(kv, _HOW_TO_SET_THE_RULE, allows_writes=True)
        self._keeper.keep(self.key)
        self._fetches: deque[_Fetch] = deque(maxlen=_MAX_PREFETCHES)
        self._update_is_due = False
        self._computed: list[tuple[int, Tensor, Staged]] = []  # with the id of their pass
        self._unweighted: list[tuple[Tensor, Staged]] = []
        self._weighted: list[tuple[Tensor, Tensor]] = []
        _by_anchor[anchor] = weakref.ref(self)

    def add_module(self, padding: int | None) -> None:
        """Call it for each module after the first that uses this table."""
        if padding != self.zero_id:
            self.zero_id = None
        self._fetches = deque(self._fetches, (self._fetches.maxlen or 0) + _MAX_PREFETCHES)

    def give_to(self, optimizer: optim.Optimizer, may_push: bool) -> bool:
        """Returns whether the rows lost another optimizer's state, as a new one has none."""
        earlier, self._optimizer = self._optimizer, weakref.ref(optimizer)
        if earlier is None or earlier() is optimizer or self.rule or has_state(optimizer):
            return False
        if not may_push or self.kv.version(self.key) == 0:
            return False
        # The servers drop the state when the rule changes, also in a round of no rows.
        self._keeper.set_optimizer(Add(), self.key)
        self.kv.push_rows_async(self.key, *self._no_rows()).wait()
        return True

    def _no_rows(self) -> tuple[Tensor, Tensor]:
        rows = torch.empty((0, self._dim), dtype=self.dtype, device="cpu")
        return rows[:, 0].long(), rows

    # ---- Forward ----

    def prefetch(
        self, ids: Tensor, training: bool, padding: int | None, may_be_stale: bool
    ) -> None:
        fetch = _Fetch(self._to_fetch(ids, padding), training and self._learns(), may_be_stale)
        self._fetches.append(fetch)
        if (may_be_stale or not self._update_is_due) and not is_outside(self.kv):
            self._start(fetch)

    def look_up(self, ids: Tensor, training: bool, padding: int | None) -> Tensor:
        """The rows, on the anchor's device and joined to it in the graph, except for `padding`."""
        wanted, learns = self._to_fetch(ids, padding), self._learns()
        fetch = next((each for each in self._fetches if torch.equal(each.ids, wanted)), None)
        if fetch is None:
            fetch = _Fetch(wanted, training and learns, may_be_stale=False)
        else:
            self._fetches.remove(fetch)
        if is_outside(self.kv):
            rows = self.anchor.new_zeros((len(ids), self._dim))
        else:
            rows = (fetch.ticket or self._start(fetch)).wait()
        if len(rows) < len(ids):
            fetched, rows = rows, rows.new_zeros((len(ids), self._dim))
            rows[ids != padding] = fetched
        rows = rows.to(self.anchor, non_blocking=self.anchor.is_cuda)
        self._update_is_due |= learns
        joined: Tensor = _AttachRows.apply(self.anchor, rows, (self, ids, padding))  # type: ignore[no-untyped-call]
        return joined

    def _learns(self) -> bool:
        return self.anchor.requires_grad and torch.is_grad_enabled()

    def _to_fetch(self, ids: Tensor, padding: int | None) -> Tensor:
        return ids if padding is None or padding != self.zero_id else ids[ids != padding]

    def forget_prefetches(self) -> None:
        self._fetches.clear()
        self._update_is_due = False

    def _start(self, fetch: _Fetch) -> Ticket[Tensor]:
        shape, pinned = (len(fetch.ids), self._dim), self.anchor.is_cuda
        out = torch.empty(shape, dtype=self.dtype, device="cpu", pin_memory=pinned)
        fetch.ticket = self.kv.pull_rows_async(
            self.key, fetch.ids, out, create=fetch.create, priority=1
        )
        return fetch.ticket

    # ---- Backward ----

    def offer(self, ids: Tensor, gradient: Tensor) -> None:
        """Takes `gradient` over."""
        if self._optimizer is None:
            raise ArgumentError(
                f'nothing would train table "{self.key}": give its parameters() to an optimizer '
                "that a DistributedOptimizer wraps, or call requires_grad_(False) on it"
            )
        self._computed.append((torch._C._current_graph_task_id(), ids, Staged(gradient)))

    def accumulate(self) -> None:
        """Keeps this pass's gradients. The anchor's hook calls it, so those of autograd.grad, which
        runs no hook, are dropped."""
        self._drop_if_zeroed()
        now = torch._C._current_graph_task_id()
        self._unweighted += [(ids, rows) for number, ids, rows in self._computed if number == now]
        # The rest of an outer pass is still to come if this one is a reentrant checkpoint's.
        self._computed = [each for each in self._computed if each[0] < now]
        self.set_probe(1.0)

    def drop_gradients(self) -> None:
        self._computed.clear()

    def has_gradient(self) -> bool:
        self._drop_if_zeroed()
        return bool(self._unweighted or self._weighted)

    def is_finite(self) -> bool:
        parts = [rows.host() for _, rows in self._unweighted] + [rows for _, rows in self._weighted]
        return all(rows.isfinite().all() for rows in parts)

    def weigh(self, share: float) -> None:
        """Scales this pass's gradients. The push cannot: the next pass may have another weight."""
        for ids, rows in self._unweighted if share else ():
            self._weighted.append((ids, rows.host().to(self.dtype).mul_(share)))
        self._unweighted.clear()

    def set_probe(self, value: float) -> None:
        self.anchor.grad = guard_grad(torch.full_like(self.anchor, value), Probe)

    def _factor(self) -> float:
        return 0.0 if self.anchor.grad is None else float(unguard_grad(self.anchor.grad))

    def _drop_if_zeroed(self) -> None:
        if self._factor() == 0:
            self._unweighted.clear()
            self._weighted.clear()

    # ---- The step ----

    def push(self, rule: Optimizer) -> Ticket[None]:
        self._drop_if_zeroed()
        ids, rows = map(torch.cat, zip(self._no_rows(), *self._weighted))
        rows.mul_(self._factor())
        self._weighted.clear()
        self._computed.clear()
        self.anchor.grad = None
        self._keeper.set_optimizer(rule, self.key)
        ticket = self.kv.push_rows_async(self.key, ids, rows)
        self._update_is_due = False
        # A pull that follows the push sees its round.
        for fetch in self._fetches:
            if not fetch.may_be_stale:
                self._start(fetch)
        return ticket


class _AttachRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, rows: Tensor, lookup: object) -> Tensor:
        ctx.lookup = lookup
        return rows.detach()

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (table, ids, padding), rows = ctx.lookup, gradients[0].detach()
        if padding is None:
            table.offer(ids, rows.clone())
        else:
            # Even a gradient of zeros would let weight decay move that row.
            table.offer(ids[ids != padding], rows[ids != padding])
        return torch.zeros_like(table.anchor), None, None
