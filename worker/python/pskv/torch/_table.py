"""One worker's use of a table: its gradients, which wait for the step, and the push of them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor, optim
from torch.utils.weak import WeakIdKeyDictionary

from .._core import Gradient, Lookup
from .._errors import ArgumentError
from .._keys import RuleKeeper
from .._optimizers import Add, Optimizer
from .._store import Store
from .._tensors import Array
from .._ticket import Ticket
from ._anchor import Anchor
from ._guarded_grad import Probe, guard_grad, unguarded
from ._padding import Padding
from ._rules import has_state

_HOW_TO_SET_THE_RULE = (
    "change the torch optimizer's parameter group, or the module's `optimizer` if it has its own"
)

_by_anchor = WeakIdKeyDictionary()


def table_of(parameter: Tensor) -> Table | None:
    """The table that this parameter stands for, if it does."""
    reference: weakref.ref[Table] | None = _by_anchor.get(parameter)
    return None if reference is None else reference()


class Prefetcher(Protocol):
    """What has prefetched rows of a table."""

    def prepare(self) -> None:
        """Does the work that it has put off."""

    def outdated(self) -> list[Lookup]:
        """Its lookups that must be pulled after each step."""

    def carried_by(self, ticket: Ticket[None]) -> None: ...
    def forget(self) -> None: ...


class Trainer(Protocol):
    """What steps on a table."""

    def take_gradients(self, gradients: Sequence[tuple[Table, Gradient | None]]) -> None:
        """Called in a backward pass, where anchors are unguarded."""


class Table:
    """`anchor` stands for the table among the model's parameters, so that it can be frozen,
    grouped, scheduled and zeroed like any other."""

    def __init__(self, kv: Store, anchor: Anchor, rule: Optimizer | None, padding: Padding) -> None:
        self.kv, self.key, self.anchor, self.rule = kv, anchor.key, anchor, rule
        self.padding, kv._edits.paddings[self.key] = padding, padding.stored_ids
        info = kv.describe(self.key)
        self.dim, self.has_bound = info.shape[0], info.rows is not None
        self.misses_as_zeros = info.missing == "zeros"
        # That of libpskv's lookups. The anchor's is the module's, which .to() may change.
        self.dtype = torch.float64 if info.dtype == "float64" else torch.float32
        self.last_stamp: list[int] | None = None
        self.prefetchers: set[weakref.ref[Prefetcher]] = set()
        self.trainer: Trainer | None = None
        self.update_is_due = False
        self._probe: Tensor | None = None
        self._probe_value: Tensor | Array  # its memory, which NumPy reads and writes faster
        self._optimizer: weakref.ref[optim.Optimizer] | None = None  # the last to be wrapped
        self._keeper = RuleKeeper(kv, _HOW_TO_SET_THE_RULE, allows_writes=True)
        self._keeper.keep(self.key)
        self._unweighted: list[Gradient] = []
        self._weighted: list[tuple[Gradient, float]] = []
        _by_anchor[anchor] = weakref.ref(self)

    def give_to(self, optimizer: optim.Optimizer, may_push: bool) -> bool:
        """Returns whether the rows lost another optimizer's state, as a new one has none."""
        earlier, self._optimizer = self._optimizer, weakref.ref(optimizer)
        if earlier is None or earlier() is optimizer or self.rule or has_state(optimizer):
            return False
        if not may_push or self.kv.version(self.key) == 0:
            return False
        # The servers drop the state when the rule changes, also in a round of no rows.
        self._keeper.set_optimizer(Add(), [self.key])
        self.kv._exchange_rows([(self.key, None, 1.0)], []).wait()
        return True

    def note_restore(self) -> None:
        """The rows' state is now a checkpoint's, which the next optimizer is to go on with."""
        self._optimizer = None
        self.forget_prefetches()

    def forget_prefetches(self) -> None:
        for each in filter(None, (reference() for reference in self.prefetchers)):
            each.forget()
        self.prefetchers.clear()
        self.update_is_due = False

    # ---- Backward. Call all below where anchors are unguarded. ----

    def accumulate(self, gradient: Gradient | None) -> None:
        self.has_gradient()
        if gradient is not None:
            self._unweighted.append(gradient)
        self.set_probe(1.0)

    def has_gradient(self) -> bool:
        """It drops those that the program has zeroed."""
        if not (self._unweighted or self._weighted):
            return False
        if self._factor() != 0:
            return True
        self._unweighted.clear()
        self._weighted.clear()
        return False

    def is_finite(self) -> bool:
        return all(map(Gradient.is_finite, self._unweighted)) and (
            not self._weighted or all(gradient.is_finite() for gradient, _ in self._weighted)
        )

    def weigh(self, share: float) -> None:
        """Scales this pass's gradients. The push cannot: the next pass may have another weight."""
        for gradient in self._unweighted if share else ():
            self._weighted.append((gradient, share))
        self._unweighted.clear()

    def set_probe(self, value: float) -> None:
        anchor, probe = self.anchor, self._probe
        if probe is None or probe.dtype != anchor.dtype or probe.device != anchor.device:
            plain = torch.empty_like(anchor)
            probe = self._probe = guard_grad(plain, Probe)
            self._probe_value = plain.numpy() if plain.is_cpu and plain.itemsize >= 4 else plain
        self._probe_value[0, 0] = value
        anchor.probe = probe

    def _factor(self) -> float:
        probe = self.anchor.probe
        if probe is None:
            return 0.0
        return (self._probe_value if probe is self._probe else probe).item()

    # ---- The step ----

    def _take_pushes(self) -> list[tuple[str, Gradient | None, float]]:
        factor, weighted, self._weighted = self._factor(), self._weighted, []
        self.update_is_due = False
        self.anchor.probe = None
        if factor == 0 or not weighted:
            return [(self.key, None, 1.0)]
        return [(self.key, gradient, share * factor) for gradient, share in weighted]


def give_gradients(gradients: Sequence[tuple[Table, Gradient | None]]) -> None:
    by_trainer: dict[Trainer, list[tuple[Table, Gradient | None]]] = {}
    for table, gradient in gradients:
        if table.trainer is None:
            raise ArgumentError(
                f'nothing would train table "{table.key}": give its parameters() to an optimizer '
                "that a DistributedOptimizer wraps, or call requires_grad_(False) on it. In a "
                "framework, use pskv.torch.transformers.Trainer or pskv.torch.lightning.Strategy"
            )
        by_trainer.setdefault(table.trainer, []).append((table, gradient))
    for trainer, own in by_trainer.items():
        trainer.take_gradients(own)


def push_tables(rules: Sequence[tuple[Table, Optimizer]]) -> list[Ticket[None]]:
    """One exchange with each store, which also pulls what was prefetched for the next step."""
    by_store: dict[Store, list[Table]] = {}
    for (kv, rule), alike in itertools.groupby(rules, lambda each: (each[0].kv, each[1])):
        tables = [table for table, _ in alike]
        tables[0]._keeper.set_optimizer(rule, [table.key for table in tables])
        by_store.setdefault(kv, []).extend(tables)
    return [_push(kv, tables) for kv, tables in by_store.items()]


def prefetchers_of(tables: Iterable[Table]) -> list[Prefetcher]:
    references = dict.fromkeys([each for table in tables for each in table.prefetchers])
    return [each for reference in references if (each := reference()) is not None]


def _push(kv: Store, tables: Sequence[Table]) -> Ticket[None]:
    prefetchers = prefetchers_of(tables)
    with unguarded():
        pushes = [push for table in tables for push in table._take_pushes()]
    ticket = kv._exchange_rows(pushes, [one for each in prefetchers for one in each.outdated()])
    for each in prefetchers:
        each.carried_by(ticket)
    return ticket
