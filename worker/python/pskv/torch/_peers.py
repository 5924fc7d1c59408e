"""The keys of one wrapper."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._errors import ArgumentError
from .._optimizers import Assign
from .._store import Store
from . import _sharing
from ._compression import Coding

_names: weakref.WeakKeyDictionary[Store, set[str]] = weakref.WeakKeyDictionary()


def names_in(kv: Store) -> set[str]:
    """The names of all wrappers that the store has had."""
    return set(_names.get(kv, ()))


class Peers:
    """One wrapper's keys. NAME/... hold weights; NAME.scratch/... are left out of checkpoints."""

    def __init__(self, kv: Store, name: str | None, coding: Coding) -> None:
        taken = _names.setdefault(kv, set())
        if name in taken:
            raise ArgumentError(
                f'this store already has an optimizer named "{name}": give another name'
            )
        if not taken and kv.num_workers > 1:
            _sharing.create_keys(kv)
        self.kv = kv
        self.name = name or (f"model{len(taken) + 1}" if taken else "model")
        taken.add(self.name)
        self.sitting_out = False
        self.updated: set[str] = set()  # served parameters that were trained since the last join
        self.coding = coding
        self._made: set[str] = set()
        self._weight_codings: dict[str, Coding] = {}

    def weight_key(self, parameter_name: str) -> str:
        return f"{self.name}/{parameter_name}"

    def compress_weights(self, parameters: Mapping[str, Tensor]) -> None:
        """Compresses only parameters that are trained from the start. One that is thawed later is
        compared with its key, which must therefore give back every bit."""
        trained = {name: each for name, each in parameters.items() if each.requires_grad}
        self._weight_codings = {name: self.coding.of(each) for name, each in trained.items()}

    def create_weight_keys(self, names: Sequence[str], values: Sequence[Tensor]) -> list[str]:
        """Each key starts with Assign as its rule, because all workers' inits must agree even if
        their learning rates differ by now."""
        keys = list(map(self.weight_key, names))
        codings = [self._weight_codings.get(name, Coding()) for name in names]
        self._create(keys, values, codings, optimizer=Assign())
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
