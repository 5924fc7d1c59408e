"""What DistributedOptimizer and LocalSGD share: passing for the optimizer that they wrap."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim

from .. import _arguments
from .._errors import ArgumentError, MismatchError
from .._store import Store
from ._peers import Peers
from ._state import State, Stateful, named_parameters

Closure = Callable[[], Any]


class Wrapper(optim.Optimizer):
    """Groups, state and hooks are the inner optimizer's, so a scheduler may be built on either."""

    def __init__(
        self, optimizer: optim.Optimizer, model: nn.Module, kv: Store, name: str | None
    ) -> None:
        _check_arguments(optimizer, model, kv)
        self.optimizer = optimizer
        self._model = model
        self._peers = Peers(kv, name)
        self._weight = 1.0
        self._steps = 0
        self._has_scaler = False

    def __getattr__(self, name: str) -> Any:
        # GradScaler.step asks for this, even when it is about to skip the step. Nothing else does.
        if name == "_step_supports_amp_scaling":
            self._has_scaler = True
            self._before_scaled_step()
            return False
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"

    def __getstate__(self) -> NoReturn:
        raise ArgumentError(f"a {type(self).__name__} cannot be copied: use its state_dict()")

    @property
    def steps(self) -> int:
        """Steps taken. After join() it is the same on all workers, unlike a count of batches."""
        return self._steps

    def set_weight(self, weight: float | Tensor) -> None:
        """How much this worker's batches count from now on: for a mean loss, their size."""
        number = float(weight) if isinstance(weight, Tensor) else weight
        number = _arguments.number(number, "weight")
        if not (number == 0 or 1e-30 <= number <= 1e30):
            raise ArgumentError(f"a weight must be 0, or from 1e-30 to 1e30, but is {number}")
        self._weight = number

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def _before_scaled_step(self) -> None:
        pass

    def _start_alike(self) -> None:
        """Takes on rank 0's parameters and buffers."""
        if self._peers.kv.num_workers == 1:
            return
        state, source = State(self._model, self.optimizer), self._peers.lowest_rank()
        if (theirs := self._peers.broadcast(state.take(moments=False), source)) is not None:
            state.put_tensors(theirs, source)

    def _state_with(self, given: Collection[Stateful | None]) -> State:
        """Refuses a join that would leave a scheduler or a scaler out of step."""
        others = [other for other in given if other is not None]
        for other in others:
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise ArgumentError(f"join() takes objects with a state_dict, unlike {other!r}")
        scalers = sum(isinstance(other, torch.amp.GradScaler) for other in others)
        if self._has_scaler and not scalers:
            raise ArgumentError("this optimizer is stepped by a GradScaler: pass that to join()")
        steps = (self.step, self.optimizer.step)
        if len(others) == scalers and any(hasattr(s, "_wrapped_by_lr_sched") for s in steps):
            raise ArgumentError("this optimizer has a scheduler: pass that to join()")
        return State(self._model, self.optimizer, others)

    def _meet(self, **news: Any) -> dict[int, dict[str, Any]]:
        """Sits out until all are here, and returns the news of each rank that has not closed."""
        mark = f"join {self._peers.name} ".encode()
        met = {}
        for rank, entry in enumerate(self._peers.kv.allgather(mark + json.dumps(news).encode())):
            if entry is not None and not entry.startswith(mark):
                raise MismatchError(f"worker {rank} is in another collective than this join()")
            if entry is not None:
                met[rank] = json.loads(entry[len(mark) :])
        return met

    def _follow(
        self, source: int, state: State, without: Collection[Tensor], moments: bool
    ) -> None:
        if self._peers.kv.num_workers == 1:
            return
        own = state.take(without, moments) if source == self._peers.kv.rank else None
        if (theirs := self._peers.broadcast((self._steps, own), source)) is not None:
            self._steps = theirs[0]
            state.put(theirs[1], source)
        if self._steps > 0:
            self._note_step()

    def _note_step(self) -> None:
        """Or a scheduler warns that it is stepped before an optimizer that others have stepped."""
        for optimizer in (self, self.optimizer):
            vars(optimizer)["_opt_called"] = True


def _check_arguments(optimizer: object, model: object, kv: object) -> None:
    if not isinstance(optimizer, optim.Optimizer) or isinstance(optimizer, Wrapper):
        raise ArgumentError(f"expected a torch optimizer to wrap, not {type(optimizer).__name__}")
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected the model as a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ArgumentError("DistributedDataParallel averages gradients too: pass the bare model")
    if not isinstance(kv, Store):
        raise ArgumentError(f"expected a store from pskv.create, not {type(kv).__name__}")
    for name, parameter in named_parameters(model, optimizer).items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ArgumentError(f'parameter "{name}" has no shape yet: run the model once first')
