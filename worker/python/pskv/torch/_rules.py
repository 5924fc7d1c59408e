"""A torch optimizer whose work the servers do: its parameter groups as rules, and its state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import optim

from .. import _optimizers as rules
from .._errors import ArgumentError

_RULES: dict[type[optim.Optimizer], tuple[type[Any], tuple[str, ...]]] = {
    optim.SGD: (rules.SGD, ("lr", "momentum", "dampening", "weight_decay", "nesterov")),
    optim.Adam: (rules.Adam, ("lr", "betas", "eps", "weight_decay", "amsgrad")),
    optim.AdamW: (rules.AdamW, ("lr", "betas", "eps", "weight_decay", "amsgrad")),
    optim.Adagrad: (rules.Adagrad, ("lr", "lr_decay", "weight_decay", "eps")),
    optim.RMSprop: (rules.RMSprop, ("lr", "alpha", "eps", "weight_decay", "momentum", "centered")),
    optim.SparseAdam: (rules.Adam, ("lr", "betas", "eps")),
}
# Options that the translation deals with, or that only choose how PyTorch computes.
_OTHERS = {"maximize", "decoupled_weight_decay", "initial_accumulator_value"}
_OTHERS |= {"foreach", "fused", "capturable"}


def server_rule(
    optimizer: optim.Optimizer, group: Mapping[str, Any], *, table: bool = False
) -> rules.Optimizer:
    kind = type(optimizer)
    remedy = "give the Embedding an optimizer= of its own" if table else "use on_servers=False"
    # A subclass may step in any way, so it does not count as its base.
    known = [each for each in _RULES if table or each is not optim.SparseAdam]
    if kind not in known:
        raise ArgumentError(
            f"the servers cannot run {kind.__module__}.{kind.__qualname__}, only torch.optim's "
            f"{', '.join(each.__name__ for each in known)}: {remedy}"
        )
    rule, names = _RULES[kind]
    for option in sorted(optimizer.defaults.keys() - {*names, *_OTHERS}):
        if group.get(option):
            raise ArgumentError(
                f"the servers cannot run {kind.__name__} with {option}={group[option]!r}: {remedy}"
            )
    fields = {name: _plain(group[name]) for name in names}
    if group.get("decoupled_weight_decay"):
        rule = rules.AdamW
    if kind is optim.Adagrad:
        # PyTorch takes it from the constructor, whatever a group says.
        fields["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    made: rules.Optimizer = rule(**fields, rescale=-1.0 if group.get("maximize") else 1.0)
    return made


def has_state(optimizer: optim.Optimizer) -> bool:
    return any(state and state.get("step") != 0 for state in optimizer.state.values())


class _PartialState(defaultdict[Any, Any]):
    def clear(self) -> NoReturn:
        raise ArgumentError(
            "the servers hold some of this optimizer's state, and would keep it: to start afresh, "
            "wrap a new optimizer"
        )


def refuse_clearing(optimizer: optim.Optimizer) -> None:
    """Makes optimizer.state.clear() raise, until a state is loaded."""
    if not isinstance(optimizer.state, _PartialState):
        optimizer.state = _PartialState(dict, optimizer.state)


def _plain(value: Any) -> object:
    if isinstance(value, (tuple, list)):
        return tuple(map(float, value))
    return value if isinstance(value, bool) else float(value)
