"""Gradients that refuse to be used, so that clipping what the servers apply is never ignored.

Such a gradient is one worker's alone: its norm is not the job's, and it may have left already.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from .._errors import ArgumentError
from ._compiling import uncompiled

_Kind = TypeVar("_Kind")

# In this context, guarded gradients and anchors are plain tensors, and as quick to use.
unguarded = torch._C.DisableTorchFunctionSubclass

# Calls that read only what kind of tensor it is, as torch.compile does with all that it meets.
DESCRIBING = frozenset({
    "__hash__", "__len__", "_is_view", "dim", "element_size", "get_device", "is_complex",
    "is_conj", "is_contiguous", "is_floating_point", "is_inference", "is_neg", "ndimension",
    "numel", "size", "storage_offset", "stride", "untyped_storage",
})  # fmt: skip
_HARMLESS = DESCRIBING | {"__get__", "detach_", "requires_grad_"}
_ZEROING = frozenset({"zero_", "_foreach_zero_"})
_UNSCALING = frozenset({"_amp_foreach_non_finite_check_and_unscale_"})


class GuardedGrad(Tensor):
    allowed: ClassVar[frozenset[str]] = frozenset()
    refusal: ClassVar[str]
    was_zeroed = False

    @classmethod
    @uncompiled
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__repr__":
            return "<a gradient for the servers>"
        given = args, [*(kwargs or {}).values()]
        for tensor in () if name in _HARMLESS else instances_in(given, GuardedGrad):
            if name not in tensor.allowed:
                raise ArgumentError(f"{name} of a gradient is refused: {tensor.refusal}")
            tensor.was_zeroed |= name in _ZEROING
        with unguarded():
            result = func(*args, **(kwargs or {}))
            # Views are guarded too, or `grad.data` would get around the guard.
            is_view = name == "__get__" and type(result) is Tensor
            return guard_grad(result, cls) if is_view else result


class Held(GuardedGrad):
    """A gradient that step() will send. Until then it may be unscaled or dropped."""

    allowed = _ZEROING | _UNSCALING
    refusal = (
        "with on_servers=True no worker sees the averaged gradients, so they cannot be clipped "
        "by their global norm, read or changed. Use on_servers=False"
    )


class Sent(GuardedGrad):
    refusal = (
        f"{Held.refusal}. To unscale or drop them, use overlap=False: otherwise they leave "
        "during backward"
    )


class Probe(GuardedGrad):
    """A table's stand-in gradient. It starts as 1, and ends as the factor that unscales rows."""

    allowed = Held.allowed
    refusal = (
        "the servers average the gradients of a pskv Embedding, so they cannot be clipped by "
        "their norm, read or changed. Clip only the other parameters, or give its optimizer a clip="
    )


class Withheld(GuardedGrad):
    """What autograd.grad gives for a table."""

    refusal = (
        "only backward() gives a pskv Embedding its gradient. Differentiate with respect to the "
        "rows that the module returns"
    )


def guard_grad(gradient: Tensor, kind: type[GuardedGrad]) -> GuardedGrad:
    # as_subclass would make a view, and torch.compile would follow its guarded bases without end.
    return Tensor._make_subclass(kind, unguard_grad(gradient))


def unguard_grad(gradient: Tensor) -> Tensor:
    if not isinstance(gradient, GuardedGrad):
        return gradient
    with unguarded():
        return gradient.as_subclass(Tensor)


def instances_in(value: object, kind: type[_Kind]) -> Iterator[_Kind]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from instances_in(item, kind)
