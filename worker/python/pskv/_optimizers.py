"""Update rules, as data for the servers. Arguments have PyTorch's names, order and defaults.

In every rule, `rescale` first multiplies the combined pushes, and `clip` then clamps each element
to plus or minus that value.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from . import _arguments
from ._errors import ArgumentError


class Optimizer:
    """The base of all update rules."""

    _RULE: ClassVar[int]  # a pskv_rule


@dataclass(frozen=True)
class Assign(Optimizer):
    """The pushed value replaces the stored one."""

    _RULE = 1
    rescale: float = 1.0
    clip: float | None = None


@dataclass(frozen=True)
class Add(Optimizer):
    """The pushed value is added to the stored one."""

    _RULE = 2
    rescale: float = 1.0
    clip: float | None = None


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as torch.optim.SGD."""

    _RULE = 3
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    rescale: float = 1.0
    clip: float | None = None


@dataclass(frozen=True)
class Adam(Optimizer):
    """As torch.optim.Adam."""

    _RULE = 4
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    rescale: float = 1.0
    clip: float | None = None


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, as torch.optim.AdamW."""

    _RULE = 5
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    amsgrad: bool = False
    rescale: float = 1.0
    clip: float | None = None


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """As torch.optim.Adagrad."""

    _RULE = 6
    lr: float = 0.01
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    rescale: float = 1.0
    clip: float | None = None


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """For tables: Adagrad with one accumulator for each row, of its mean squared gradient."""

    _RULE = 9
    lr: float = 0.01
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    rescale: float = 1.0
    clip: float | None = None


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """As torch.optim.RMSprop."""

    _RULE = 7
    lr: float = 0.01
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    rescale: float = 1.0
    clip: float | None = None


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal. `l1` and `weight_decay` are the L1 and L2 strengths."""

    _RULE = 8
    lr: float = 0.1
    l1: float = 0.01
    beta: float = 1.0
    weight_decay: float = 0.0
    rescale: float = 1.0
    clip: float | None = None


# A pickle, as in a program's saved configuration, should hold the public name.
for _class in Optimizer.__subclasses__():
    _class.__module__ = "pskv"


def encode(optimizer: Optimizer) -> tuple[int, dict[str, float]]:
    """The rule and the fields of a pskv_optimizer. libpskv checks their ranges."""
    if not isinstance(optimizer, Optimizer) or not hasattr(optimizer, "_RULE"):
        raise ArgumentError(f"expected an optimizer such as pskv.SGD(lr=0.1), not {optimizer!r}")
    fields = {name: value for name, value in vars(optimizer).items() if name != "betas"}
    if isinstance(optimizer, (Adam, AdamW)):
        try:
            fields["beta1"], fields["beta2"] = optimizer.betas
        except (TypeError, ValueError):
            raise ArgumentError(f"betas must be two numbers, not {optimizer.betas!r}") from None
    if fields["clip"] is None:
        del fields["clip"]
    return optimizer._RULE, {name: _arguments.number(value, name) for name, value in fields.items()}
