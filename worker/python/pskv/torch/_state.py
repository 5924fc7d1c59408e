"""A worker's training state as one value, which another worker can take on.

Its names are those of the model as it would be without torch.compile.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn, optim

from .._errors import MismatchError
from ._staging import copy_back
from ._table import table_of

_COMPILED = "_orig_mod"


class Stateful(Protocol):
    """A scheduler or a GradScaler, for instance."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass
class State:
    model: nn.Module
    optimizer: optim.Optimizer
    others: Sequence[Stateful] = ()

    def take(self, without: Collection[Tensor] = (), moments: bool = True) -> dict[str, Any]:
        """The state, sharing the model's memory. `moments` is the optimizer's, by parameter."""
        left_out = set(map(id, without))
        tensors = self.tensors()
        return {
            "layout": self.layout(),
            "tensors": {name: each for name, each in tensors.items() if id(each) not in left_out},
            "groups": [options_of(group) for group in self.optimizer.param_groups],
            "moments": self.moments() if moments else None,
            "others": list(map(state_of, self.others)),
        }

    def put(self, state: Mapping[str, Any], source: str) -> None:
        self.put_tensors(state, source)
        groups = self.optimizer.param_groups
        if state["moments"] is not None:
            self.optimizer.load_state_dict(state["moments"])
            # Loading makes new groups, but the program may hold on to the old ones.
            self.optimizer.param_groups = groups
        for group, options in zip(groups, state["groups"]):
            for name, value in options.items():
                in_place = isinstance(value, Tensor) and isinstance(group.get(name), Tensor)
                group[name] = copy_back(group[name], value) if in_place else value
        for other, saved in zip(self.others, state["others"]):
            other.load_state_dict(_as_named_in(other, saved))

    def put_tensors(self, state: Mapping[str, Any], source: str) -> None:
        own, theirs = self.layout(), state["layout"]
        for what in {**own, **theirs}:
            if own.get(what) != theirs.get(what):
                raise MismatchError(difference(what, own.get(what), theirs.get(what), source))
        given, entries = state["tensors"], self.model.state_dict(keep_vars=True)
        entries.update({name: given.get(plain_name(name), each) for name, each in entries.items()})
        self.model.load_state_dict(entries)
        in_model = set(map(plain_name, entries))
        for name, parameter in named_parameters(self.model, self.optimizer).items():
            if name in given and name not in in_model:
                copy_back(parameter, given[name])

    @contextlib.contextmanager
    def put_on_trial(self, state: Mapping[str, Any], source: str) -> Iterator[None]:
        """Puts the state, and undoes that if `put` or the body fails."""
        before, by_parameter = self.take(), self.optimizer.state
        tensors = before["tensors"]
        before["tensors"] = {name: _copy_of(tensors[name]) for name in state["tensors"]}
        before["groups"], before["others"] = copy.deepcopy((before["groups"], before["others"]))
        try:
            self.put(state, source)
            yield
        except Exception:
            self.put(before, source)
            # Loading casts the optimizer's state, and leaves the original as it was.
            self.optimizer.state = by_parameter
            raise

    def moments(self) -> dict[str, Any]:
        moments = self.optimizer.state_dict()
        for group in moments.get("param_groups", ()):
            if "param_names" in group:
                group["param_names"] = list(map(plain_name, group["param_names"]))
        return moments

    def buffers(self) -> dict[str, Any]:
        """The model's buffers, a tied one only under its first name."""
        entries, ties = self.model.state_dict(keep_vars=True).items(), self.ties()
        buffers = with_plain_names(e for e in entries if not isinstance(e[1], nn.Parameter))
        return {name: each for name, each in buffers.items() if name not in ties}

    def tensors(self) -> dict[str, Any]:
        """The parameters and buffers, a tied one under each of its names."""
        named = named_parameters(self.model, self.optimizer)
        named = {name: each for name, each in named.items() if table_of(each) is None}
        return {**named, **with_plain_names(self.model.state_dict(keep_vars=True).items())}

    def ties(self) -> dict[str, str]:
        """For each further name of a tied tensor, its first."""
        firsts: dict[int, str] = {}
        tensors = (
            (name, each) for name, each in self.tensors().items() if isinstance(each, Tensor)
        )
        names = {name: firsts.setdefault(id(each), name) for name, each in tensors}
        return {name: first for name, first in names.items() if name != first}

    def layout(self) -> dict[str, object]:
        layout: dict[str, object] = {
            label_of(name, each): "it" if table_of(each) else f"{tuple(each.shape)} of {each.dtype}"
            for name, each in named_parameters(self.model, self.optimizer).items()
        }
        layout[GROUP_SIZES] = [len(group["params"]) for group in self.optimizer.param_groups]
        layout[OTHERS] = [type(getattr(each, _COMPILED, each)).__name__ for each in self.others]
        return layout

    def optimizer_name(self) -> str:
        """A subclass of one of PyTorch's optimizers counts as its base."""
        kinds = type(self.optimizer).__mro__
        base = next(each for each in kinds if each.__module__.startswith("torch.optim"))
        return (kinds[0] if base is optim.Optimizer else base).__name__

    def members(self) -> list[list[str]]:
        """The labels of each group's parameters."""
        named = named_parameters(self.model, self.optimizer)
        labels = {id(each): label_of(name, each) for name, each in named.items()}
        groups = self.optimizer.param_groups
        return [[labels[id(each)] for each in group["params"]] for group in groups]


# The entries of a layout that are not labels of parameters.
GROUP_SIZES = "the sizes of the parameter groups"
OTHERS = "the schedulers, scalers and other objects given"


def label_of(name: str, parameter: Tensor | None = None) -> str:
    """A table goes by its key, whichever modules use it."""
    table = None if parameter is None else table_of(parameter)
    return f'parameter "{name}"' if table is None else f'table "{table.key}"'


def difference(what: str, own: object, theirs: object, source: str) -> str:
    own, theirs = ("none" if each is None else each for each in (own, theirs))
    return f"{what}: this worker has {own}, but {source} has {theirs}"


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def with_plain_names(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {plain_name(name): each for name, each in entries}


def all_modules(model: nn.Module) -> list[nn.Module]:
    """model.modules() in another order, and quick enough for every step."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def named_parameters(model: nn.Module, optimizer: optim.Optimizer) -> dict[str, Tensor]:
    """The model's parameters in order, a tied one once; then those that only the optimizer has."""
    named: dict[str, Tensor] = with_plain_names(model.named_parameters())
    in_model = set(named.values())
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            if parameter not in in_model:
                named[f"param_groups.{number}.{index}"] = parameter
    return named


def state_of(other: Stateful) -> Any:
    if not isinstance(other, nn.Module):
        return other.state_dict()
    tables = _names_of_tables(other)
    return with_plain_names(each for each in other.state_dict().items() if each[0] not in tables)


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _as_named_in(other: Stateful, saved: Any) -> Any:
    """The reverse of `state_of`."""
    if not isinstance(other, nn.Module):
        return saved
    # The module's own state_dict has the versions of its submodules, as an attribute.
    entries = other.state_dict()
    names = {plain_name(name): name for name in entries}
    for name in entries.keys() - _names_of_tables(other):
        del entries[name]
    entries.update((names.get(name, name), each) for name, each in saved.items())
    return entries


def _names_of_tables(module: nn.Module) -> set[str]:
    named = module.named_parameters(remove_duplicate=False)
    return {name for name, each in named if table_of(each) is not None}


def _copy_of(value: object) -> object:
    return (
        value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
    )
