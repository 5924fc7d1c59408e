"""The parameter that stands for a table. Its value means nothing, so it refuses every use of it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._errors import ArgumentError
from ._compiling import uncompiled
from ._guarded_grad import DESCRIBING, Probe, Withheld, guard_grad, instances_in, unguarded

# Calls that neither read nor write the value.
_HARMLESS = DESCRIBING | frozenset({
    "__delete__", "__dir__", "__format__", "__set__", "_has_compatible_shallow_copy_type",
    "data_ptr", "empty_like", "full_like", "is_shared", "new", "new_empty", "new_full",
    "new_ones", "new_tensor", "new_zeros", "ones_like", "zeros_like",
})  # fmt: skip
# Calls that return the same value, which must refuse as the original does.
_CONVERTING = frozenset({
    "__get__", "bfloat16", "contiguous", "cpu", "cuda", "detach", "double", "float", "half",
    "requires_grad_", "share_memory_", "to", "type", "type_as", "xpu",
})  # fmt: skip

HOW_TO_USE_ROWS = (
    "Give the module weight= or std= to choose first values, and leave it out of nn.init. Call it "
    "to read or penalise rows, or give its optimizer a weight_decay. Write rows with kv.set_rows, "
    "and read all with to_torch() or kv.scan_rows. Freeze it with requires_grad_(False). To tie "
    "tables, give their modules one key"
)
HOW_TO_COPY_ROWS = (
    "Keep them with the wrapped optimizer's save() and restore(); `pskv-worker checkpoint export` "
    "then gives them to plain PyTorch. Under a framework, use pskv.torch.transformers.Trainer's "
    "load_model(), or ckpt_path= with pskv.torch.lightning.Strategy. To copy or export the model, "
    "put the module's to_torch() in its place, or read the rows with kv.scan_rows. Or copy, "
    "average or export only the model's other layers"
)


def refuse(key: str, what: str, remedy: str) -> NoReturn:
    raise ArgumentError(f'table "{key}": {what}, as its rows are on the servers. {remedy}')


class Anchor(nn.Parameter):
    key: str
    probe: Tensor | None = None

    @classmethod
    def of(cls, key: str, dtype: torch.dtype, device: torch.device | str | None) -> Anchor:
        # Two dimensions, since programs pick out weight matrices by that, to initialise or decay.
        anchor = cls(torch.zeros(1, 1, dtype=dtype, device=device))
        anchor.key = key
        return anchor

    def _set_grad(self, gradient: Tensor | None = None) -> None:
        if not (gradient is None or isinstance(gradient, Probe)):
            refuse(self.key, "assigning .grad of its parameter is refused", HOW_TO_USE_ROWS)
        self.probe = gradient

    # Autograd never adds to it, and optimizers ask for it several times a step.
    grad = property(operator.attrgetter("probe"), _set_grad, _set_grad)  # type: ignore[assignment,unused-ignore]

    def __repr__(self) -> str:  # type: ignore[override,unused-ignore]
        return f'<the parameter that stands for table "{self.key}">'

    def __deepcopy__(self, memo: object) -> NoReturn:
        refuse(self.key, "it cannot be copied", HOW_TO_COPY_ROWS)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse(self.key, "it cannot be pickled", HOW_TO_COPY_ROWS)

    @classmethod
    @uncompiled
    def __torch_function__(  # type: ignore[override,unused-ignore]
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if not (func is torch.autograd.grad or _is_harmless(name, attribute, args)):
            anchor = next(instances_in((args, [*kwargs.values()]), cls))
            what = f"assigning .{attribute}" if name == "__set__" else name
            refuse(anchor.key, f"{what} of its parameter is refused", HOW_TO_USE_ROWS)
        with unguarded():
            result = func(*args, **kwargs)
            if func is torch.autograd.grad:
                return tuple(map(_withheld, args[1], result))
            is_value = name in _CONVERTING and attribute != "grad" and type(result) is Tensor
            if is_value and isinstance(args[0], cls):
                result = result.as_subclass(cls)
                result.key = args[0].key
            return result


def _is_harmless(name: str, attribute: str, args: tuple[Any, ...]) -> bool:
    if name == "copy_" or (name == "__set__" and attribute == "data"):
        # Module.to() and load_state_dict() give a parameter its own value.
        keys = [each.key for each in args if isinstance(each, Anchor)]
        return len(keys) == 2 and keys[0] == keys[1]
    return name in _HARMLESS or name in _CONVERTING


def _withheld(parameter: object, gradient: Tensor | None) -> Tensor | None:
    is_of_table = isinstance(parameter, Anchor) and gradient is not None
    return guard_grad(gradient, Withheld) if is_of_table else gradient  # type: ignore[arg-type]
