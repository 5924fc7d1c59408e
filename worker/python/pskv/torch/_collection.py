"""Many features that are looked up together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._errors import ArgumentError
from . import _jagged
from ._compiling import uncompiled
from ._embedding import Embedding, EmbeddingBag
from ._features import Feature
from ._guarded_grad import unguarded
from ._lookups import Lookups
from ._table_module import TableModule, refuse_tracing


class EmbeddingCollection(nn.Module):
    """Gives what each feature's module would, with one pull and one push for them all.

    It is called with a dict that has each feature's arguments, as a tensor or a tuple, or with
    TorchRec's KeyedJaggedTensor. Other features than its own are ignored. The result is a dict, or
    with `concat` one tensor of shape (batch, sum of dims), in the order of `modules`.
    """

    def __init__(self, modules: Mapping[str, nn.Module], concat: bool = False) -> None:
        super().__init__()
        if not isinstance(modules, (Mapping, nn.ModuleDict)) or not modules:
            raise ArgumentError("an EmbeddingCollection takes a dict of features and their modules")
        self.concat = concat
        for name, module in modules.items():
            if not isinstance(name, str) or not name or "." in name:
                raise ArgumentError(f'a feature\'s name must be a string with no ".", not {name!r}')
            # Not add_module, which would refuse such names as "type".
            self._modules[name] = module
        self._checked: list[tuple[str, Any]] = []
        self._lookups = Lookups(self._members()[0][1]._table.kv)

    def __getitem__(self, name: str) -> TableModule:
        module: TableModule = dict(self._members())[name]
        return module

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __getstate__(self) -> Any:
        return self._members()[0][1].__getstate__()

    @uncompiled
    def forward(self, features: Any) -> Any:
        members = self._members()
        refuse_tracing(members[0][1].key)
        for name, module in members:
            if module._has_hooks():
                raise ArgumentError(
                    f'the module of feature "{name}" has a hook, which a collection would not '
                    "run: put it on the collection"
                )
        with unguarded():
            named = self._features(features, pools=True)
            listed = list(named.values())
            if self.concat:
                _check_side_by_side(named)
            dtype = listed[0].table.dtype
            if self.concat and all(not e.finish and e.table.dtype == dtype for e in listed):
                return self._lookups.look_up(listed, joined=True)[0]
            results = self._lookups.look_up(listed, joined=False)
        finished = [e.finish(rows) if e.finish else rows for e, rows in zip(listed, results)]
        return torch.cat(finished, dim=1) if self.concat else dict(zip(named, finished))

    @uncompiled
    def prefetch(self, features: Any, *, stale: bool = False) -> None:
        """Fetches the rows for a later call with these features, as a module's prefetch does.

        Between a step's forward pass and its step(), they come back with the answer to its push.
        Leave the ids alone until that step.
        """
        with unguarded():
            listed = list(self._features(features, pools=False).values())
            self._lookups.prefetch(listed, stale, may_put_off=True)

    def extra_repr(self) -> str:
        return f"concat={self.concat}"

    def _members(self) -> list[tuple[str, Any]]:
        members: list[tuple[str, Any]] = list(self._modules.items())
        for name, module in members if members != self._checked else ():
            if getattr(type(module), "forward", None) not in _FORWARDS:
                raise ArgumentError(
                    f'feature "{name}" needs a pskv.torch.Embedding or EmbeddingBag with their own '
                    f"forward, not {type(module).__module__}.{type(module).__qualname__}: apply "
                    "other layers to the collection's result"
                )
            if module._table.kv is not (self._checked or members)[0][1]._table.kv:
                raise ArgumentError(f'feature "{name}" is of another store than the first')
        self._checked = members
        return members

    def _features(self, given: Any, pools: bool) -> dict[str, Feature]:
        members = self._members()
        if _jagged.is_jagged(given):
            given = _jagged.by_feature(given, members, one_id_each=self.concat)
        if not isinstance(given, Mapping):
            raise ArgumentError(
                "an EmbeddingCollection takes a dict of features or a KeyedJaggedTensor, not "
                f"{type(given).__name__}"
            )
        features = {}
        for name, module in members:
            if name not in given:
                names = ", ".join(map(repr, given))
                raise ArgumentError(
                    f'feature "{name}" is not in the input, which has: {names:.400}'
                )
            value = given[name]
            arguments = value if type(value) is tuple else _arguments_in(value)
            try:
                if not 1 <= len(arguments) <= (3 if isinstance(module, EmbeddingBag) else 1):
                    raise ArgumentError(
                        f"it has {len(arguments)} arguments, but an Embedding takes only ids, and "
                        "an EmbeddingBag also offsets and weights"
                    )
                features[name] = module._feature(*arguments) if pools else module._ids(arguments[0])
            except ArgumentError as error:
                raise ArgumentError(f'feature "{name}": {error}') from None
        return features


_FORWARDS = Embedding.forward, EmbeddingBag.forward


def _arguments_in(value: Any) -> Sequence[Any]:
    """A DataLoader turns tuples into lists. A list of numbers is a mistake for ids."""
    is_list = isinstance(value, (tuple, list))
    return value if is_list and not (value and isinstance(value[0], (int, list))) else (value,)


def _check_side_by_side(features: Mapping[str, Feature]) -> None:
    first = next(iter(features))
    for name, feature in features.items():
        if len(feature.result_shape) != 2:
            raise ArgumentError(
                f'with concat=True, feature "{name}" must give one row for each sample, not shape '
                f"{feature.result_shape}: use an EmbeddingBag, or concat=False"
            )
        if feature.result_shape[0] != features[first].result_shape[0]:
            raise ArgumentError(
                f'feature "{name}" has {feature.result_shape[0]} samples, but "{first}" has '
                f"{features[first].result_shape[0]}"
            )
