"""A worker's training state as one value, which another worker can take on."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn, optim

from .._errors import MismatchError
from ._staging import copy_back
from ._table import table_of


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
        """It shares memory with its parts. `moments` is the optimizer's state by parameter."""
        left_out = set(map(id, without))
        tensors = self.tensors()
        return {
            "layout": self._layout(),
            "tensors": {name: each for name, each in tensors.items() if id(each) not in left_out},
            "groups": [_options(group) for group in self.optimizer.param_groups],
            "moments": self.optimizer.state_dict() if moments else None,
            "others": [other.state_dict() for other in self.others],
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
            other.load_state_dict(saved)

    def put_tensors(self, state: Mapping[str, Any], source: str) -> None:
        own, theirs = self._layout(), state["layout"]
        for what in {**own, **theirs}:
            if own.get(what) != theirs.get(what):
                raise MismatchError(
                    f"{what}: this worker has {own.get(what, 'none')}, but {source} has "
                    f"{theirs.get(what, 'none')}"
                )
        tensors = self.model.state_dict(keep_vars=True)
        tensors.update((name, each) for name, each in state["tensors"].items() if name in tensors)
        self.model.load_state_dict(tensors)
        for name, parameter in named_parameters(self.model, self.optimizer).items():
            if name in state["tensors"] and name not in tensors:
                copy_back(parameter, state["tensors"][name])

    def buffers(self) -> dict[str, Any]:
        entries = self.model.state_dict(keep_vars=True).items()
        return {name: each for name, each in entries if not isinstance(each, nn.Parameter)}

    def tensors(self) -> dict[str, Any]:
        named = named_parameters(self.model, self.optimizer)
        named = {name: each for name, each in named.items() if table_of(each) is None}
        return {**named, **self.model.state_dict(keep_vars=True)}

    def _layout(self) -> dict[str, object]:
        layout: dict[str, object] = {
            f'parameter "{name}"': f"{tuple(each.shape)} of {each.dtype}"
            for name, each in named_parameters(self.model, self.optimizer).items()
        }
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        layout["the sizes of the parameter groups"] = sizes
        layout["the schedulers, scalers and other objects given"] = [
            type(other).__name__ for other in self.others
        ]
        return layout


def named_parameters(model: nn.Module, optimizer: optim.Optimizer) -> dict[str, Tensor]:
    """The model's, front first and a tied one once; then those that only the optimizer has."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    in_model = set(named.values())
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            if parameter not in in_model:
                named[f"param_groups.{number}.{index}"] = parameter
    return named


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}
