"""What DistributedOptimizer and LocalSGD share: passing for an optimizer, and joining."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim

from .. import _arguments
from .._errors import ArgumentError, MismatchError
from .._store import Store, refuse_model_keys
from . import _ddp, _drift, _join, _random, _sharing, _unjoined
from ._broadcast import SourceLostError
from ._compiling import uncompiled
from ._compression import Coding
from ._join import PeerInfo
from ._own_shares import check_prepared_loader
from ._peers import Peers
from ._state import State, Stateful, named_parameters, with_plain_names
from ._table import table_of
from ._watched_copy import WatchedCopy

Closure = Callable[[], Any]
SAVE = "save()"


class Wrapper(optim.Optimizer, ABC):
    """Groups, state and hooks are the inner optimizer's, so a scheduler may be built on either."""

    _kind: str  # a checkpoint restores only into a wrapper of the same kind
    _moments_differ = False  # whether each worker has an optimizer state of its own

    def __init__(
        self,
        optimizer: optim.Optimizer,
        model: nn.Module,
        kv: Store,
        name: str | None,
        coding: Coding,
    ) -> None:
        _check_arguments(optimizer, model, kv)
        _drift.check_batch_norms(model, kv.num_workers)
        self._ddps = _ddp.find(model, kv)
        self.optimizer = optimizer
        self._model = _ddp.without_ddp(model)
        self._check_beside_ddp(kv, coding)
        self._peers = Peers(kv, name, coding)
        refuse_model_keys(self._model_keys() & kv._named_keys)
        self._weight = 1.0
        self._steps = self._epochs = 0
        self._has_scaler = False
        self._may_be_sharded_twice = bool(self._ddps)
        self._is_adapted = False  # to a framework, which keeps its own scheduler and scaler
        self._random_after_join: dict[str, Tensor] | None = None
        self._guard = _unjoined.Guard()
        self._copy = WatchedCopy(self._peers, type(self).__name__)
        self._progress_saved_in_join = 0
        self._is_in_epoch = self._stopped = False
        _join.note_restart(kv)
        self._returning = self._peers.sitting_out = _join.is_outside(kv)

    def _register(self) -> None:
        """Ends a constructor, so that a wrapper that was refused takes no part in the job."""
        kv = self._peers.kv
        _join.note_wrapper(kv, self)
        _ddp.note_exchanged((p for group in self.param_groups for p in group["params"]), self)
        kv._calls_for_model = {call: f"the optimizer's {call}()" for call in ("save", "restore")}
        kv._model_keys |= self._model_keys()
        kv._check_at_end(self._guard.check_at_end)
        if kv._is_sync:
            self._copy.compare_at_end()
        if self._returning:
            cause = f"worker {kv.rank} was restarted and has not joined the others"
            self._guard.arm(self._model, self.optimizer, cause)

    def _model_keys(self) -> set[str]:
        named = named_parameters(self._model, self.optimizer)
        named |= with_plain_names(self._model.named_buffers())
        return {self._peers.weight_key(name) for name, each in named.items() if not table_of(each)}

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

    @property
    def epochs(self) -> int:
        """How often the job has passed join(), also before a resume or this worker's restart."""
        return self._epochs

    @property
    def sitting_out(self) -> bool:
        """Whether backward, step() and save() have no effect until the next join().

        That is so in a restarted worker, and in one that had ended its epoch when the restored
        checkpoint was saved. It should go straight to join(). Until then, one that was restarted
        or has skipped a step refuses to give a state_dict, and fails if it ends.
        """
        return self._peers.sitting_out

    @property
    def stopped(self) -> bool:
        """Whether join() has returned because workers that went further have saved and ended.

        This worker's model then lacks their steps, and the program should end too.
        """
        return self._stopped

    @uncompiled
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

    @uncompiled
    def step(self, closure: Closure | None = None) -> Any:  # type: ignore[override,unused-ignore]
        kv = self._peers.kv
        if self.sitting_out:
            cause = f"worker {kv.rank} has sat out steps since restore() and has not joined"
            self._guard.arm(self._model, self.optimizer, cause)
            self._guard.count_step()
            loss = None if closure is None else torch.enable_grad()(closure)()
            self.optimizer.zero_grad()
        else:
            _drift.check_batch_norms(self._model, kv.num_workers)
            loss = self._step(closure)
            if self._may_be_sharded_twice and not self._is_adapted:
                self._may_be_sharded_twice = False
                check_prepared_loader(kv)
        self._is_in_epoch = True
        self._note_step()
        return loss

    @_unjoined.allowed()
    def join(self, *others: Stateful | None) -> None:
        """Ends an epoch whose length may differ between workers, and waits for all of them.

        Each then has the model, the optimizer and the `others` of the one that went furthest.
        Those are the scheduler, the GradScaler, and anything else with a state_dict.
        """
        if any(isinstance(other, Wrapper) for other in others):
            raise ArgumentError("each wrapped optimizer has a join() of its own: call them in turn")
        state = self._state_with(others, "join()")
        self._check_between_steps("join()")
        self._check_servers_agree()
        self._progress_saved_in_join = 0
        while True:
            met = self._meet_in_join()
            furthest = max(met, key=lambda rank: (met[rank]["standing"], met[rank]["progress"]))
            try:
                self._align(state, met, furthest)
                break
            except SourceLostError:
                continue
        # Those who went further have saved and left, as on SIGTERM.
        if self._progress() < self._progress_saved_in_join and self._copy.has_any_ended():
            self._copy.allow_stop(self._model)
            self._copy.is_final = self._stopped = True
            self._copy.remedy = "end the program if the optimizer is `stopped` after join()"
        self._copy.check_none_left_behind(len(met))
        self._is_in_epoch = False
        if self._random_after_join:
            _random.set_random_state(self._random_after_join, self._model)
        self._random_after_join = None
        self._epochs += 1
        self._peers.updated.clear()
        self._take_part()
        _join.raise_setback(self._peers.kv)

    def _take_part(self) -> None:
        """Stops sitting out, once this worker has the job's state from a peer or a checkpoint."""
        self._returning = self._peers.sitting_out = False
        self._guard.lift()
        _join.note_join(self._peers.kv)

    def _start_afresh(self) -> None:
        """Does what the constructor skipped, if a restarted worker finds no peer or checkpoint."""
        self._take_part()
        self._start_alike()
        self._resume(set(), 0, {})
        self._pull_first()

    # ---- What each kind of wrapper does in its own way ----

    @abstractmethod
    def _check_beside_ddp(self, kv: Store, coding: Coding) -> None:
        """Refuses options that do not go with `_ddps`, before any key is made."""

    @abstractmethod
    def _pull_first(self) -> None:
        """Takes on the servers' weights, whose keys may have been there before this wrapper."""

    @abstractmethod
    def _step(self, closure: Closure | None) -> Any: ...

    @abstractmethod
    def _served(self) -> list[str]:
        """The names of the parameters whose values the servers hold and update."""

    @abstractmethod
    def _progress(self) -> int: ...

    @abstractmethod
    def _align(self, state: State, met: dict[int, PeerInfo], furthest: int) -> None:
        """The rest of a join, once all have met."""

    @abstractmethod
    def _resume(self, served: set[str], progress: int, own_state: dict[str, Any]) -> None:
        """After a restore: goes on from the servers' values, and from what `_own_state` gave."""

    @abstractmethod
    def _note_saved(self, served: set[str]) -> None: ...

    def _own_state(self) -> dict[str, Any]:
        """What a checkpoint needs of this worker, beyond its model and optimizer."""
        return {}

    def _hold_round(self) -> bool:
        """Before a meeting: if this worker is within a round, tells those who may finish it."""
        return False

    def _send_round(self, is_whole: bool) -> None:
        pass

    def _collect_round(self) -> None:
        pass

    def _is_lockstep(self) -> bool:
        return False

    def _check_between_steps(self, call: str) -> None:
        pass

    def _check_servers_agree(self) -> None:
        pass

    def _before_scaled_step(self) -> None:
        pass

    # ---- Meeting ----

    def _compress_weights(self) -> None:
        """Chooses which weights travel compressed. Call it before their keys are made."""
        own = {each for group in self.param_groups for each in group["params"]}
        named = named_parameters(self._model, self.optimizer)
        self._peers.compress_weights({name: each for name, each in named.items() if each in own})

    def _start_alike(self) -> None:
        """Takes on rank 0's parameters and buffers."""
        if self._peers.kv.num_workers == 1 or self.sitting_out:
            return
        state = State(self._model, self.optimizer)
        source, theirs = _sharing.share_from_lowest(self._peers.kv, state.take(moments=False))
        if theirs is not None:
            state.put_tensors(theirs, f"worker {source}")

    def _state_with(self, given: Collection[Stateful | None], call: str) -> State:
        """Refuses a call that would leave a scheduler or a scaler out of step."""
        others = [other for other in given if other is not None]
        for other in others:
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise ArgumentError(f"{call} takes objects with a state_dict, unlike {other!r}")
        if self._is_adapted:
            return State(self._model, self.optimizer, others)
        scalers = sum(isinstance(other, torch.amp.GradScaler) for other in others)
        if self._has_scaler and not scalers:
            raise ArgumentError(f"this optimizer is stepped by a GradScaler: pass that to {call}")
        steps = (self.step, self.optimizer.step)
        if len(others) == scalers and any(hasattr(s, "_wrapped_by_lr_sched") for s in steps):
            raise ArgumentError(f"this optimizer has a scheduler: pass that to {call}")
        return State(self._model, self.optimizer, others)

    def _peer_info(self, wrappers: Sequence[Wrapper]) -> PeerInfo:
        return {
            "name": self._peers.name,
            # How far this state can be trusted: a worker that sits out may yet step its scheduler.
            "standing": 0 if self._returning else 1 if self.sitting_out else 2,
            "progress": self._progress(),
            "updated": sorted(self._peers.updated),
            "served": {each._peers.name: each._served() for each in wrappers},
        }

    @abstractmethod
    def _save_from_join(self, met: dict[int, PeerInfo]) -> None:
        """Takes part in the save() that other workers have called."""

    def _served_in(self, met: dict[int, PeerInfo]) -> set[str]:
        return {name for info in met.values() for name in info["served"].get(self._peers.name, ())}

    def _outdated_in(self, met: dict[int, PeerInfo]) -> set[str]:
        """The parameters that a join pulls. One that was frozen since the last join is current."""
        if any(info["returning"] for info in met.values()):
            return self._served_in(met)
        return {name for info in met.values() for name in info["updated"]}

    def _meet_in_join(self) -> dict[int, PeerInfo]:
        kv, call = self._peers.kv, f'join() of "{self._peers.name}"'
        while True:
            met = _join.meet(kv, call, returning=self._returning, **self._peer_info([self]))
            if not met:
                raise MismatchError(
                    f"worker {kv.rank} was restarted, but no other worker is left to give it the "
                    "model: start the job again, and restore a checkpoint"
                )
            calls = {each["call"] for each in met.values()}
            if calls == {call}:
                if not any(each["holding"] for each in met.values()):
                    return met
                # Ends the rounds of other wrappers too, whose weights this join may replace.
                for wrapper in _join.wrappers_of(kv):
                    wrapper._send_round(is_whole=False)
                continue
            if self._returning:
                continue
            if SAVE not in calls:
                _join.require(met, call)
            self._save_from_join(met)

    def _follow(
        self, source: int, state: State, without: Collection[Tensor], moments: bool
    ) -> None:
        if self._peers.kv.num_workers == 1:
            return
        own = [self._steps, self._epochs, state.take(without, moments)]
        if (theirs := _sharing.share(self._peers.kv, own, source)) is not None:
            self._steps, self._epochs, taken = theirs
            if self._moments_differ and not self._returning:
                taken["moments"] = None
            state.put(taken, f"worker {source}")
        self._note_step()

    def _note_step(self) -> None:
        """Keeps a scheduler from warning that it steps first, where other workers have stepped."""
        for optimizer in (self, self.optimizer):
            vars(optimizer)["_opt_called"] = True


def _check_not_in_lightning(model: nn.Module) -> None:
    """Its own strategies would write checkpoints that lack what the servers hold."""
    trainer = vars(model).get("_trainer")
    if not (hasattr(trainer, "strategy") and trainer and trainer.state.status == "running"):
        return
    if trainer.world_size > 1 and not getattr(trainer.strategy, "_is_wrapping", False):
        raise ArgumentError(
            "under Lightning, return the plain optimizer from configure_optimizers, and give the "
            "Trainer strategy=pskv.torch.lightning.Strategy(kv), which wraps it. A program that "
            "shards its own data can keep Lightning to one process in each worker, with "
            "`pskv-launch --no-torchrun-variables`"
        )


def _check_arguments(optimizer: object, model: object, kv: object) -> None:
    if not isinstance(optimizer, optim.Optimizer) or isinstance(optimizer, Wrapper):
        raise ArgumentError(f"expected a torch optimizer to wrap, not {type(optimizer).__name__}")
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected the model as a torch.nn.Module, not {type(model).__name__}")
    # Its step() does nothing while gradients accumulate, which a wrapper could not tell.
    if type(optimizer).__name__ == "AcceleratedOptimizer":
        raise ArgumentError(
            "this optimizer is Accelerate's: prepare() the model, wrap the plain optimizer, and "
            "then prepare() the wrapper"
        )
    _check_not_in_lightning(model)
    if not isinstance(kv, Store):
        raise ArgumentError(f"expected a store from pskv.create, not {type(kv).__name__}")
    if kv._has_half_a_restore:
        raise ArgumentError(
            "the store's restore() has loaded a wrapper's checkpoint, but not into this model: "
            "wrap first and use the optimizer's restore(), or pass keys_only=True to the store's"
        )
    for name, parameter in named_parameters(model, optimizer).items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ArgumentError(f'parameter "{name}" has no shape yet: run the model once first')
