"""The steps of a backward pass, which both of DistributedOptimizer's modes follow.

Hooks send gradients as they appear. At the end of the pass a small round says which parameters any
worker used, and each worker sends what is still missing, as zeros where it has nothing.

A parameter that DistributedDataParallel (DDP) averages is not sent. Its hook only marks the pass,
so that a worker whose batch has used no table still takes part.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._core import Gradient
from .._errors import ArgumentError, MismatchError
from .._optimizers import Optimizer
from .._ticket import Ticket
from . import _sharing
from ._backward import after_backward
from ._compiling import uncompiled
from ._ddp import ddp_of
from ._drift import Sample
from ._guarded_grad import unguarded
from ._outbox import Outbox
from ._peers import Peers
from ._rules import server_rule
from ._staging import copy_back
from ._state import all_modules, named_parameters
from ._table import Table, prefetchers_of, push_tables, table_of
from ._used_parameters import NONFINITE, NUM_FLAGS, USED, Flags, Tally, UsedParameters
from ._wrapper import Closure

_EVEN_STEPS = (
    "beside DistributedDataParallel, every worker must take every step. Give all the same number "
    "of batches, as DistributedSampler does; or leave DDP out, and end each epoch with the "
    "optimizer's join()"
)

_orders = itertools.count()
_slot_of = WeakIdKeyDictionary()


@dataclass(eq=False)
class Slot:
    """What an exchange keeps for a parameter. `index` is the same on all workers, and lowest for
    the model's first layers."""

    index: int
    name: str
    parameter: Tensor
    table: Table | None
    group: int | None = None
    key: str | None = None  # made once it is needed, so that a frozen parameter costs nothing
    is_own: bool = False  # false again once another wrapper has taken it over
    hook: RemovableHandle | None = None  # of a dense parameter


@dataclass
class Pass:
    weight: float
    seen: set[Slot] = field(default_factory=set)
    seen_again: set[Slot] = field(default_factory=set)
    flags: Flags | None = None


class Exchange(ABC):
    # Whether parameters that the optimizer does not have are averaged too.
    takes_whole_model: bool

    def __init__(
        self,
        optimizer: optim.Optimizer,
        model: nn.Module,
        peers: Peers,
        ddps: Sequence[DDP],
        *,
        lockstep: bool,
        overlap: bool,
        broadcast_buffers: bool,
    ) -> None:
        self.order = next(_orders)
        self.weight = 1.0
        self.paused = False
        self.overlap = overlap
        self.lockstep = lockstep
        self.passes = 0
        self.fresh_table: str | None = None  # a table that lost an earlier optimizer's state
        self.synced_weight: float | None = None  # the last pass's, while .grad is what it left
        self._optimizer, self._model, self._peers = optimizer, model, peers
        self._ddps = ddps
        self._broadcast_buffers = broadcast_buffers and lockstep and peers.kv.num_workers > 1
        self._used = UsedParameters(peers) if lockstep else None
        self._outbox = Outbox(peers.kv)
        self._slots: dict[Tensor, Slot] = {}
        self._dense: list[Slot] = []
        self._of_ddp: list[Slot] = []
        self._of_table: dict[Table, Slot] = {}
        self._group_sizes: list[int] = []
        self._pass: Pass | None = None
        self._lock = threading.Lock()  # each device runs its hooks on a thread of its own

    # ---- What the modes do differently ----

    @abstractmethod
    def _create_keys(self, slots: list[Slot]) -> None: ...

    @abstractmethod
    def _send_early(self, slot: Slot, now: Pass) -> None:
        """Called from the hook of a dense parameter that has a key."""

    @abstractmethod
    def _mark(self, slot: Slot, now: Pass, flags: Flags) -> None:
        """Sets the flags of a dense parameter that has a gradient."""

    @abstractmethod
    def _finish(self, now: Pass, tally: Tally) -> None: ...

    @abstractmethod
    def step(self, closure: Closure | None) -> Any: ...

    @abstractmethod
    def _before_gradients(self) -> None:
        """Called before the first hook of a pass, and in no_sync before every hook."""

    # ---- Parameters ----

    def dense_slots(self) -> list[Slot]:
        return [slot for slot in self._dense if slot.is_own]

    def table_slots(self) -> list[tuple[Slot, Table]]:
        return [(slot, table) for table, slot in self._of_table.items() if slot.is_own]

    def adopt(self) -> None:
        """Takes in parameters that the optimizer has gained since the last call."""
        groups = self._optimizer.param_groups
        sizes = [len(group["params"]) for group in groups]
        if sizes == self._group_sizes:
            return
        group_of = {each: number for number, group in enumerate(groups) for each in group["params"]}
        new, known = [], len(self._dense)
        for name, parameter in named_parameters(self._model, self._optimizer).items():
            slot = self._slots.get(parameter)
            if slot is None and self._wants(parameter, parameter in group_of):
                slot = Slot(len(self._slots), name, parameter, table_of(parameter))
                self._slots[parameter] = slot
                new.append(slot)
                if not slot.table:
                    (self._of_ddp if ddp_of(parameter) else self._dense).append(slot)
            if slot is not None and slot.group is None:
                slot.group = group_of.get(parameter)
                if slot.group is not None or slot in new[-1:]:
                    self._attach(slot)
        if self._group_sizes:
            self._share_values(self._dense[known:])
        self._group_sizes = sizes
        if self._used:
            self._used.grow_to(len(self._slots))
        self.need_keys([slot for slot in self._dense[known:] if slot.parameter.requires_grad])

    def need_keys(self, slots: list[Slot]) -> None:
        """Creates missing keys. That waits for the lowest rank, so all must give the same slots."""
        missing = [slot for slot in slots if slot.key is None]
        if missing:
            self._create_keys(missing)

    def _wants(self, parameter: Tensor, in_optimizer: bool) -> bool:
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return False
        # Clipping model.parameters() must see the same gradients on every worker.
        is_free = self.takes_whole_model and _owner(parameter) is None and not table_of(parameter)
        return in_optimizer or is_free

    def _attach(self, slot: Slot) -> None:
        parameter, owner = slot.parameter, _owner(slot.parameter)
        if slot.table:
            if slot.table.rule is None:
                self._group_rule(slot.group)
            if slot.table.give_to(self._optimizer, may_push=not self._peers.sitting_out):
                self.fresh_table = slot.table.key
        if owner is not None:
            owner.is_own = False
            if owner.hook is not None:
                owner.hook.remove()
        _slot_of[parameter], slot.is_own = weakref.ref(slot), True
        if slot.table:
            slot.table.trainer, self._of_table[slot.table] = self, slot
            return
        # A frozen parameter takes no hook, but keeps one for when it is thawed.
        was_trained = parameter.requires_grad
        slot.hook = parameter.requires_grad_().register_post_accumulate_grad_hook(
            functools.partial(self._on_gradient, slot)
        )
        parameter.requires_grad_(was_trained)

    def _share_values(self, slots: list[Slot]) -> None:
        kv = self._peers.kv
        if slots and self.lockstep and kv.num_workers > 1 and not self._peers.sitting_out:
            _, theirs = _sharing.share_from_lowest(kv, [slot.parameter.detach() for slot in slots])
            for slot, value in zip(slots, theirs or ()):
                copy_back(slot.parameter.data, value)

    # ---- A backward pass ----

    @uncompiled
    def _on_gradient(self, slot: Slot, parameter: Tensor) -> None:
        with self._lock:
            now = self._note_gradients() if not self._peers.sitting_out else None
            if now is None:
                return
            if slot in now.seen:
                now.seen_again.add(slot)
            elif slot.key is not None and self.overlap and now.weight > 0:
                self._send_early(slot, now)
            now.seen.add(slot)

    def take_gradients(self, gradients: Sequence[tuple[Table, Gradient | None]]) -> None:
        with self._lock:
            if self._peers.sitting_out:
                return
            now = self._note_gradients()
            for table, gradient in gradients:
                table.accumulate(gradient)
                if now is not None:
                    now.seen.add(self._of_table[table])

    def _note_gradients(self) -> Pass | None:
        """The pass that they belong to, or None in no_sync."""
        if self._pass is None:
            self._before_gradients()
        self.synced_weight = None
        if self.paused or any(not ddp.require_backward_grad_sync for ddp in self._ddps):
            return None
        now = self._begin()
        after_backward(self)
        return now

    def _begin(self) -> Pass:
        if self._pass is None:
            if any(ddp._join_config.enable for ddp in self._ddps):
                raise ArgumentError(f"DistributedDataParallel's join() is refused: {_EVEN_STEPS}")
            if self._used:
                self._used.check_in_step()
            self._pass = Pass(self.weight)
        return self._pass

    def announce(self) -> None:
        now = self._begin()
        self._outbox.flush()
        self.adopt()
        now.flags = np.zeros((len(self._slots), NUM_FLAGS), np.int32)
        for slot in self.dense_slots():
            if slot.parameter.grad is not None and now.weight > 0:
                self._mark(slot, now, now.flags[slot.index])
        with unguarded():
            for slot, table in self.table_slots() if now.weight > 0 else ():
                if slot in now.seen or table.has_gradient():
                    now.flags[slot.index, USED] = 1
                    if not table.is_finite():
                        now.flags[slot.index, NONFINITE] = 1
        if self._used:
            dense = *self.dense_slots(), *self._of_ddp
            stepped = [(s.name, s.parameter) for s in dense if s.is_own and s.group is not None]
            self._used.start(now.flags, now.weight, Sample(self._optimizer, stepped, self.passes))

    def complete(self) -> None:
        now, self._pass = self._pass, None
        assert now is not None and now.flags is not None
        # This fills the wait for the tally.
        for each in prefetchers_of(self._of_table):
            each.prepare()
        alone = {self._peers.kv.rank: now.weight}
        tally = self._used.wait() if self._used else Tally(now.flags.tolist(), alone)
        if self._ddps and len(tally.weights) < self._peers.kv.num_workers:
            absent = min({*range(self._peers.kv.num_workers)} - {*tally.weights})
            raise MismatchError(f"worker {absent} has died or run out of batches: {_EVEN_STEPS}")
        self._finish(now, tally)
        with unguarded():
            self._finish_tables(now, tally)
        self.passes += 1
        self.synced_weight = now.weight
        if self._used:
            self._used.check_for_drift()

    def _finish_tables(self, now: Pass, tally: Tally) -> None:
        share = tally.share(now.weight)
        for slot, table in self.table_slots():
            is_nonfinite = tally.flags[slot.index][NONFINITE]
            table.weigh(share)
            if not self._takes_part(slot, tally):
                if not table.has_gradient():
                    slot.parameter.grad = None
            elif is_nonfinite or slot not in now.seen:
                # Every worker's GradScaler must see an overflow on any one.
                table.set_probe(torch.nan if is_nonfinite else 1.0)

    def synchronize(self) -> None:
        if self.synced_weight is None and not self._peers.sitting_out:
            self.announce()
            self.complete()

    def _takes_part(self, slot: Slot, tally: Tally) -> bool:
        # Without lockstep, a worker that left out a push would hold up those that bound staleness.
        regardless = not self.lockstep and slot.parameter.requires_grad
        return regardless or tally.flags[slot.index][USED] > 0

    def _share_buffers(self, tally: Tally) -> None:
        modules = all_modules(self._model) if self._broadcast_buffers else ()
        buffers = self._model.buffers() if any(each._buffers for each in modules) else ()
        dense = [each for each in buffers if each.layout == torch.strided and each.numel() > 0]
        if dense and self._ddps:
            left_to_ddp = {id(each) for ddp in self._ddps for each in ddp.buffers()}
            dense = [each for each in dense if id(each) not in left_to_ddp]
        if dense:
            source = min(tally.weights, key=lambda rank: (tally.weights[rank] == 0, rank))
            _sharing.broadcast_in_place(self._peers.kv, dense, source)

    # ---- Between passes ----

    def check_nothing_is_sent(self, call: str) -> None:
        if self._outbox.keys and self._pass is not None:
            raise ArgumentError(
                f"{call} follows a backward pass that failed after some gradients had left: "
                "to retry a batch, use overlap=False"
            )
        self._pass = None

    def catch_up(self, passes: int) -> None:
        """Takes the job's count of passes, after a join, a save or a restore."""
        self.passes, self.synced_weight = passes, None
        if self._used:
            self._used.catch_up()
        for _, table in self.table_slots():
            table.forget_prefetches()

    def _group_rule(self, number: int | None) -> Optimizer:
        """For a table that has no rule of its own."""
        assert number is not None
        return server_rule(self._optimizer, self._optimizer.param_groups[number], table=True)

    def _push_tables(self) -> list[Ticket[None]]:
        for table, slot in self._of_table.items():
            if not slot.is_own and slot.parameter.requires_grad:
                raise ArgumentError(
                    f'table "{table.key}" is trained by an optimizer that was wrapped later: '
                    "give it to one optimizer only, also where several modules share its key"
                )
        due = [(s.group, t) for s, t in self.table_slots() if t.anchor.probe is not None]
        groups = {group for group, table in due if table.rule is None}
        rules = {group: self._group_rule(group) for group in groups}
        return push_tables([(table, table.rule or rules[group]) for group, table in due])

    def _evaluate(self, closure: Closure) -> Any:
        """The job's loss, since an optimizer such as LBFGS must decide alike on all workers."""
        self.synced_weight = None
        with torch.enable_grad():
            loss = closure()
        self.synchronize()
        if loss is None or not self.lockstep:
            return loss
        own = float(loss.detach() if isinstance(loss, Tensor) else loss) if self.weight else 0.0
        key = self._peers.sum_key("loss", (2,), np.float64)
        total, weight = self._peers.kv.pushpull(key, [own * self.weight, self.weight]).tolist()
        mean = weight and total / weight
        return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean


def _owner(parameter: Tensor) -> Slot | None:
    reference: weakref.ref[Slot] | None = _slot_of.get(parameter)
    return None if reference is None else reference()


def zero_gradient(parameter: Tensor, device: torch.device | str | None = None) -> Tensor:
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    return torch.zeros(parameter.shape, dtype=dtype, device=device or parameter.device)
