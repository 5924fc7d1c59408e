"""Keeps a worker whose model is not the job's from handing it out, or finishing as a success."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn, optim
from torch.utils.hooks import RemovableHandle

from .._errors import ArgumentError

_MANY_STEPS = 1000  # a loop that goes by `steps` would sit out for ever
_is_allowed = contextvars.ContextVar("pskv.torch may read any state_dict", default=False)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For join() and restore(), which read a state_dict in order to replace it."""
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def is_allowed() -> bool:
    return _is_allowed.get()


class Guard:
    """A hook before the state_dict() of an optimizer, a model and every module within it."""

    def __init__(self) -> None:
        self._cause: str | None = None
        self._handles: list[RemovableHandle] = []
        self._steps = 0

    def arm(self, model: nn.Module, optimizer: optim.Optimizer, cause: str) -> None:
        if self._cause is not None:
            return
        self._cause = cause
        # A scripted module runs this hook, though its own method refuses to add one.
        self._handles = [nn.Module.register_state_dict_pre_hook(m, self) for m in model.modules()]
        self._handles.append(optimizer.register_state_dict_pre_hook(self))

    def count_step(self) -> None:
        self._steps += 1
        if self._steps == _MANY_STEPS:
            warnings.warn(
                f"pskv: {self._cause}, so its last {_MANY_STEPS} steps did nothing, and are not "
                "among `steps`: when the optimizer is `sitting_out`, go straight to join()",
                stacklevel=1,
            )

    def lift(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._cause, self._handles, self._steps = None, [], 0

    def check_at_end(self) -> None:
        self._refuse("it cannot finish as a success")

    def __call__(self, *arguments: object) -> None:
        if not is_allowed():
            self._refuse("state_dict() is refused")

    def __deepcopy__(self, memo: object) -> Guard:
        """A copy of the model, such as an averaged one, waits for the same join()."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse("its model cannot be pickled")
        return Guard, ()

    def _refuse(self, consequence: str) -> None:
        if self._cause is not None:
            raise ArgumentError(
                f"{self._cause}, so it lacks the trained weights, and {consequence}: every worker "
                "must call the optimizer's join() at the end of each epoch"
            )
