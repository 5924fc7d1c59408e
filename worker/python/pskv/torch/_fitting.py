"""Fitting a saved state to this worker's model and optimizer, by name. It changes neither."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import MismatchError
from ._state import (
    GROUP_SIZES,
    OTHERS,
    State,
    difference,
    label_of,
    options_of,
    state_of,
    with_plain_names,
)

_PARTIAL = ". restore(partial=True) accepts that"
# These tell optimizers apart in a checkpoint that does not name its own.
_TELLING_OPTIONS = {"alpha", "betas", "dampening", "lr_decay"}


class Fit:
    """Refuses what does not fit. `saved` is a state from `take`, with its `members` and `ties`.

    `sources` has the saved name for each of this worker's tensors that was saved. `grown` has the
    names of embedding weights that have gained rows.
    """

    def __init__(self, state: State, saved: Mapping[str, Any], partial: bool, where: str) -> None:
        self._state, self._partial, self._where = state, partial, where
        self._tensors, self._layout = state.tensors(), state.layout()
        self.sources = _match(self._tensors, saved)
        self.grown: set[str] = set()
        # For each of this worker's labels, the saved one.
        self._labels = {what: what for what in self._layout}
        self._labels.update((label_of(own), label_of(name)) for own, name in self.sources.items())
        self._check_parameters(saved["layout"])
        if not partial:
            self._check_other_tensors(saved)
        self._members = [[self._labels[each] for each in group] for group in state.members()]
        self._is_new_optimizer = self._check_optimizer(saved)
        self._groups = [] if self._is_new_optimizer else self._match_groups(saved["members"])

    def state(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The state for State.put. `saved` is the constructor's, with references resolved."""
        own_groups = self._state.optimizer.param_groups
        groups = [
            options_of(own if number is None else saved["groups"][number])
            for own, number in zip(own_groups, self._groups)
        ]
        moments = None if self._is_new_optimizer else saved["moments"]
        return {
            "layout": self._layout,
            "tensors": self.tensors(saved["tensors"]),
            "groups": groups,
            "moments": self._moments(moments, saved["members"], saved["layout"]),
            "others": list(map(self._other, self._state.others, saved["others"])),
        }

    def tensors(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the saved tensors that the model has, with its names and its numbers of rows."""
        return {
            own: _extended(saved[name], self._tensors[own]) if own in self.grown else saved[name]
            for own, name in self.sources.items()
            if name in saved
        }

    def _refuse(self, what: str, own: object, theirs: object, remedy: str = "") -> None:
        raise MismatchError(difference(what, own, theirs, self._where) + remedy)

    def _check_optimizer(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether the optimizer's class differs, so that the saved state is of no use."""
        own = self._state.optimizer_name()
        options = self._state.optimizer.param_groups[0].keys() ^ saved["groups"][0].keys()
        theirs = saved.get("optimizer", "another" if options & _TELLING_OPTIONS else own)
        if own != theirs and not self._partial:
            remedy = ". restore(partial=True) loads the model, and starts the optimizer afresh"
            self._refuse("the optimizer", own, theirs, remedy)
        return bool(own != theirs)

    def _check_parameters(self, saved: Mapping[str, Any]) -> None:
        if self._layout[OTHERS] != saved[OTHERS]:
            self._refuse(OTHERS, self._layout[OTHERS], saved[OTHERS])
        weights = _embedding_weights(self._state.model)
        growing = {
            label_of(name): name for name, each in self._tensors.items() if id(each) in weights
        }
        for what, own in self._layout.items():
            theirs = saved.get(self._labels[what])
            if self._labels[what] != what and not self._partial:
                theirs = None
            if what == GROUP_SIZES or own == theirs:
                continue
            has_grown = what in growing and _has_more_rows(str(own), str(theirs))
            if theirs is not None and not has_grown:
                afresh = ". To start it afresh, rename it and pass partial=True"
                self._refuse(what, own, theirs, afresh)
            if not self._partial:
                self._refuse(what, own, theirs, _PARTIAL)
            if has_grown:
                weight = self._tensors[growing[what]]
                self.grown.update(name for name, each in self._tensors.items() if each is weight)
        matched = {self._labels[what] for what in self._layout}
        held = [what for what in saved if what not in (GROUP_SIZES, OTHERS)]
        if held and matched.isdisjoint(held):
            raise MismatchError(
                f"{self._where} has nothing that this model has, so nothing would be restored: "
                f"names are matched, and it begins with {held[0]}"
            )
        for what in () if self._partial else saved:
            if what not in matched:
                self._refuse(what, None, saved[what], _PARTIAL)

    def _check_other_tensors(self, saved: Mapping[str, Any]) -> None:
        for name in sorted(self._tensors.keys() - self.sources.keys()):
            self._refuse(f'buffer "{name}"', "it", None, _PARTIAL)
        for name in sorted(saved["tensors"].keys() - set(self.sources.values())):
            self._refuse(f'buffer "{name}"', None, "it", _PARTIAL)

    def _match_groups(self, saved: Sequence[Sequence[str]]) -> list[int | None]:
        """For each group, the saved group that held the first of its saved parameters, or None."""
        # A table keeps its state on the servers, in whichever group it is.
        tables = {each for group in saved for each in group if each.startswith("table ")}
        if [{*each} - tables for each in self._members] == [{*each} - tables for each in saved]:
            return list(range(len(saved)))
        if not self._partial:
            own, theirs = ([len(group) for group in each] for each in (self._members, saved))
            if own != theirs:
                self._refuse(GROUP_SIZES, own, theirs, _PARTIAL)
            raise MismatchError(f"{self._where} has parameters in other groups{_PARTIAL}")
        group_of = {each: number for number, group in enumerate(saved) for each in group}
        groups = [
            next((group_of[each] for each in group if each in group_of), None)
            for group in self._members
        ]
        if any(map(_goes_with_groups, self._state.others)) and groups != list(range(len(saved))):
            raise MismatchError(
                f"the optimizer's groups are not those of {self._where}, so a saved scheduler "
                "would not fit them: keep the saved groups in their order, and put new parameters "
                "in those"
            )
        return groups

    def _moments(
        self, saved: Any, members: Sequence[Sequence[str]], layout: Mapping[str, Any]
    ) -> Any:
        if saved is None or (self._members == members and not self.grown):
            return saved
        own = self._state.moments()
        theirs = _by_label(members, saved)
        parameters = [
            each for group in self._state.optimizer.param_groups for each in group["params"]
        ]
        labels = [each for group in self._members for each in group]
        numbers = [each for group in own["param_groups"] for each in group["params"]]
        repeats = Counter(labels)
        grown = {id(self._tensors[name]) for name in self.grown}
        # A parameter that was not saved keeps the state that it has.
        state = dict(own["state"])
        for number, label, parameter in zip(numbers, labels, parameters):
            if label not in theirs:
                continue
            fresh = state.pop(number, {})
            if theirs[label] is not None:
                # Parameters that were tied must not share their state.
                state[number] = (copy.deepcopy if repeats[label] > 1 else dict)(theirs[label])
            for name, value in state.get(number, {}).items() if id(parameter) in grown else ():
                if isinstance(value, Tensor) and value.shape[:1] == (_rows_in(layout[label]),):
                    start = fresh.get(name, torch.zeros(len(parameter), *value.shape[1:]))
                    state[number][name] = _extended(value, start)
        return {**saved, "state": state, "param_groups": own["param_groups"]}

    def _other(self, other: Any, saved: Any) -> Any:
        """A module among the others, such as an averaged model, changes as the model does."""
        if self._is_new_optimizer and _goes_with_groups(other):
            return state_of(other)
        if not (self._partial and isinstance(other, nn.Module)):
            return saved
        entries, weights = state_of(other), _embedding_weights(other)
        named = with_plain_names(other.named_parameters(remove_duplicate=False))
        for name in entries.keys() & saved.keys():
            own, theirs = entries[name], saved[name]
            has_grown = id(named.get(name)) in weights and _has_more_rows(
                str(tuple(own.shape)), str(tuple(theirs.shape))
            )
            entries[name] = _extended(theirs, own) if has_grown else theirs
        return entries


def _goes_with_groups(other: object) -> bool:
    """Whether `other` may keep something for each group by its number, as a scheduler does."""
    return not isinstance(other, (nn.Module, torch.amp.GradScaler))


def _match(tensors: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """Each tensor's saved name. A tied one was saved once, and is found by any of its names."""
    found: dict[int, str] = {}
    sources = {}
    for name, each in tensors.items():
        source = saved["ties"].get(name, name)
        if source in saved["tensors"] or label_of(source) in saved["layout"]:
            sources[name] = (
                found.setdefault(id(each), source) if isinstance(each, Tensor) else source
            )
    tied = {name: found[id(each)] for name, each in tensors.items() if id(each) in found}
    return {**sources, **tied}


def _by_label(members: Sequence[Sequence[str]], moments: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter's state, or None if it has none."""
    return {
        label: moments["state"].get(number)
        for labels, group in zip(members, moments["param_groups"])
        for label, number in zip(labels, group["params"])
    }


def _embedding_weights(model: nn.Module) -> set[int]:
    modules = (
        each for each in model.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))
    )
    return {id(weight) for each in modules for weight in each.parameters(recurse=False)}


def _rows_in(description: str) -> int:
    """The first dimension in a layout's entry, which starts with a shape."""
    found = re.match(r"\((\d+)", description)
    return int(found[1]) if found else 0


def _has_more_rows(own: str, saved: str) -> bool:
    return _rows_in(own) > _rows_in(saved) and own.partition(",")[2] == saved.partition(",")[2]


def _extended(saved: Tensor, own: Tensor) -> Tensor:
    """The saved rows, and then the rest of `own`."""
    rest = own.detach().to_dense()[len(saved) :].to("cpu", saved.dtype)
    whole = torch.cat([saved.to_dense(), rest])
    return whole.to_sparse(saved.sparse_dim()) if saved.is_sparse else whole
