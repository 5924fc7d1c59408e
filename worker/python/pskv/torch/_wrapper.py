"""What DistributedOptimizer and LocalSGD share: passing for an optimizer, joining and saving."""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim

from .. import _arguments
from .._errors import ArgumentError, Error, FatalError, MismatchError
from .._store import Store
from . import _checkpoint, _meeting
from ._checkpoint import ModelKeys, Record
from ._compression import Coding
from ._meeting import News
from ._peers import Peers, SourceLostError
from ._state import State, Stateful, named_parameters

Closure = Callable[[], Any]
_SAVE = "save()"


class Wrapper(optim.Optimizer, ABC):
    """Groups, state and hooks are the inner optimizer's, so a scheduler may be built on either."""

    _kind: str  # a checkpoint resumes only in the same one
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
        self.optimizer = optimizer
        self._model = model
        self._peers = Peers(kv, name, coding)
        self._weight = 1.0
        self._steps = self._epochs = 0
        self._has_scaler = False
        self._random_after_join: Record | None = None
        _meeting.note_wrapper(kv)
        self._returning = self._peers.sitting_out = _meeting.is_outside(kv)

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
        checkpoint was saved. It should go straight to join().
        """
        return self._peers.sitting_out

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

    def step(self, closure: Closure | None = None) -> Any:  # type: ignore[override,unused-ignore]
        if self.sitting_out:
            loss = None if closure is None else torch.enable_grad()(closure)()
            self.optimizer.zero_grad()
        else:
            loss = self._step(closure)
        self._note_step()
        return loss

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
        while True:
            met = self._meet_in_join()
            furthest = max(met, key=lambda rank: (met[rank]["standing"], met[rank]["progress"]))
            try:
                self._align(state, met, furthest)
                break
            except SourceLostError:
                continue
        if self._random_after_join:
            _checkpoint.set_random_state(self._random_after_join)
        self._random_after_join = None
        self._epochs += 1
        self._returning = self._peers.sitting_out = False
        _meeting.note_join(self._peers.kv)
        _meeting.raise_setback(self._peers.kv)

    def save(
        self,
        directory: str | os.PathLike[str],
        *others: Stateful | None,
        position: object = None,
        keep: int = 3,
    ) -> None:
        """Adds a checkpoint of the store, the model, this optimizer and `others` to `directory`.

        Every worker calls it after the same step, unless it already waits in join(). `others` are
        as in join(), and may include wrapped optimizers. `position` is this worker's place in its
        data, which restore() gives back.
        """
        path, keep = os.fsdecode(_arguments.directory(directory)), _arguments.keep(keep)
        parts, kv = self._parts_with(others, _SAVE), self._peers.kv
        if self.sitting_out:
            return
        # Refused here, it leaves no other worker waiting in the middle of a save.
        _checkpoint.encode({"own": [position, *(each.state_dict() for each in parts[0][1].others)]})
        for wrapper, _ in parts:
            wrapper._check_between_steps(_SAVE)
            wrapper._check_servers_agree()
        with _meeting.ending_rounds(kv):
            news = self._news([wrapper for wrapper, _ in parts])
            met = _meeting.meet(kv, _SAVE, path=path, keep=keep, **news)
        leads = self._leader_of_save(met) == kv.rank
        taken = {each._peers.name: each._take(state, met, leads) for each, state in parts}
        own = {"leads": leads, "position": position, "random": _checkpoint.random_state()}
        kv.save(path, _checkpoint.encode({**own, "parts": taken}), keep=keep)
        # This job goes on from just where a resumed one would.
        for wrapper, _ in parts:
            wrapper._resume(wrapper._served_in(met), wrapper._progress())
        _meeting.raise_setback(kv)

    def restore(
        self,
        directory: str | os.PathLike[str],
        *others: Stateful | None,
        missing_ok: bool = False,
        partial: bool = False,
    ) -> Any:
        """Loads all that save() stored, and returns this worker's `position`, if it has one.

        Every worker calls it, with `others` as they were given to save(). `missing_ok` and
        `partial` are those of Store.restore. In a restarted worker it does nothing.
        """
        parts, kv = self._parts_with(others, "restore()"), self._peers.kv
        if self._returning:
            return None
        for wrapper, state in parts:
            wrapper._check_between_steps("restore()")
            ModelKeys(wrapper._peers, state.tensors()).create()
        saved = kv.restore(directory, missing_ok=missing_ok, partial=partial)
        if not saved:
            return None
        where = f"the checkpoint in {os.fsdecode(directory)}"
        leader, own = _checkpoint.choose(saved, kv.rank, kv.num_workers, where)
        for wrapper, state in parts:
            name = wrapper._peers.name
            if name not in leader["parts"]:
                raise MismatchError(f'{where} has no optimizer named "{name}"')
            wrapper._put(state, leader["parts"][name], own.get("parts", {}).get(name, {}), where)
            wrapper._peers.sitting_out = own.get("joined", False)
        if "random" in own:
            _checkpoint.set_random_state(own["random"])
        # Batches that a worker runs while it sits out must leave no trace.
        self._random_after_join = own.get("random") if self.sitting_out else None
        if len(saved) != kv.num_workers and leader["position"] is not None and kv.rank == 0:
            warnings.warn(
                f"pskv: {where} was saved by {len(saved)} workers, and the job has "
                f"{kv.num_workers}: their positions in the data do not apply, so none is returned",
                stacklevel=2,
            )
        return own.get("position")

    # ---- What each kind of wrapper does in its own way ----

    @abstractmethod
    def _step(self, closure: Closure | None) -> Any: ...

    @abstractmethod
    def _served(self) -> list[str]:
        """The names of the parameters whose values the servers hold and update."""

    @abstractmethod
    def _progress(self) -> int: ...

    @abstractmethod
    def _align(self, state: State, met: dict[int, News], furthest: int) -> None:
        """The rest of a join, once all have met."""

    @abstractmethod
    def _resume(self, served: set[str], progress: int) -> None:
        """Goes on from the servers' values."""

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
        """For a wrapper whose weights the servers hold, before it makes their keys."""
        own = {each for group in self.param_groups for each in group["params"]}
        named = named_parameters(self._model, self.optimizer)
        self._peers.compress_weights({name: each for name, each in named.items() if each in own})

    def _start_alike(self) -> None:
        """Takes on rank 0's parameters and buffers."""
        if self._peers.kv.num_workers == 1 or self.sitting_out:
            return
        state = State(self._model, self.optimizer)
        source, theirs = self._peers.broadcast_from_lowest(state.take(moments=False))
        if theirs is not None:
            state.put_tensors(theirs, f"worker {source}")

    def _state_with(self, given: Collection[Stateful | None], call: str) -> State:
        """Refuses a call that would leave a scheduler or a scaler out of step."""
        others = [other for other in given if other is not None]
        for other in others:
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise ArgumentError(f"{call} takes objects with a state_dict, unlike {other!r}")
        scalers = sum(isinstance(other, torch.amp.GradScaler) for other in others)
        if self._has_scaler and not scalers:
            raise ArgumentError(f"this optimizer is stepped by a GradScaler: pass that to {call}")
        steps = (self.step, self.optimizer.step)
        if len(others) == scalers and any(hasattr(s, "_wrapped_by_lr_sched") for s in steps):
            raise ArgumentError(f"this optimizer has a scheduler: pass that to {call}")
        return State(self._model, self.optimizer, others)

    def _news(self, wrappers: Sequence[Wrapper]) -> News:
        return {
            "name": self._peers.name,
            # How far its state can be trusted: one that sits out may yet step its scheduler.
            "standing": 0 if self._returning else 1 if self.sitting_out else 2,
            "progress": self._progress(),
            "served": {each._peers.name: each._served() for each in wrappers},
        }

    def _served_in(self, met: dict[int, News]) -> set[str]:
        return {name for news in met.values() for name in news["served"].get(self._peers.name, ())}

    def _meet_in_join(self) -> dict[int, News]:
        kv, call = self._peers.kv, f'join() of "{self._peers.name}"'
        while True:
            with _meeting.ending_rounds(kv):
                met = _meeting.meet(kv, call, returning=self._returning, **self._news([self]))
            if not met:
                raise MismatchError(
                    f"worker {kv.rank} was restarted, but no other worker is left to give it the "
                    "model: start the job again, and restore a checkpoint"
                )
            calls = {each["call"] for each in met.values()}
            if calls == {call}:
                return met
            if self._returning:
                continue
            if _SAVE not in calls:
                _meeting.require(met, call)
            self._save_from_join(met)

    def _follow(
        self, source: int, state: State, without: Collection[Tensor], moments: bool
    ) -> None:
        if self._peers.kv.num_workers == 1:
            return
        own = state.take(without, moments) if source == self._peers.kv.rank else None
        if (theirs := self._peers.broadcast((self._steps, self._epochs, own), source)) is not None:
            self._steps, self._epochs, taken = theirs
            if self._moments_differ and not self._returning:
                taken["moments"] = None
            state.put(taken, f"worker {source}")
        self._note_step()

    def _note_step(self) -> None:
        """Or a scheduler warns that it is stepped before an optimizer that others have stepped."""
        for optimizer in (self, self.optimizer):
            vars(optimizer)["_opt_called"] = True

    # ---- Checkpoints ----

    def _parts_with(
        self, others: Sequence[Stateful | None], call: str
    ) -> list[tuple[Wrapper, State]]:
        wrappers = [each for each in others if isinstance(each, Wrapper) and each is not self]
        own = self._state_with([each for each in others if not isinstance(each, Wrapper)], call)
        return [(self, own), *((each, State(each._model, each.optimizer)) for each in wrappers)]

    def _leader_of_save(self, met: dict[int, News]) -> int:
        """Every worker that has met comes to the same result, or error."""
        _meeting.require({r: each for r, each in met.items() if "progress" not in each}, _SAVE)
        savers = [rank for rank in met if met[rank]["call"] == _SAVE]
        leader = max(savers, key=lambda rank: met[rank]["progress"])
        peers = [rank for rank in met if met[rank]["name"] == met[leader]["name"]]
        behind = min(savers, key=lambda rank: met[rank]["progress"])
        ahead = max(peers, key=lambda rank: met[rank]["progress"])
        if self._is_lockstep() and met[behind]["progress"] < met[ahead]["progress"]:
            raise MismatchError(
                f"worker {behind} called save() while worker {ahead} went on training: all workers "
                "must call it after the same step, or be in join()"
            )
        return leader

    def _save_from_join(self, met: dict[int, News]) -> None:
        asked = met[self._leader_of_save(met)]
        part = {"state": {"moments": self.optimizer.state_dict()}} if self._moments_differ else {}
        record = {"joined": True, "random": self._random_after_join or _checkpoint.random_state()}
        data = _checkpoint.encode({**record, "parts": {self._peers.name: part}})
        try:
            self._peers.kv.save(asked["path"], data, keep=asked["keep"])
        except Error as error:
            # Those who called save() are told of a full disk, and decide.
            if isinstance(error, FatalError):
                raise

    def _take(self, state: State, met: dict[int, News], leads: bool) -> Record:
        served = self._served_in(met)
        taken = state.take(moments=self._moments_differ or leads)
        keys = ModelKeys(self._peers, taken["tensors"])
        if leads:
            keys.write(served)
            taken["tensors"] = keys.rest
        else:
            taken["tensors"] = state.buffers()
        counts = {"steps": self._steps, "epochs": self._epochs, "progress": self._progress()}
        return {"kind": self._kind, "served": sorted(served), "state": taken, **counts}

    def _put(self, state: State, leader: Record, own: Record, where: str) -> None:
        if leader["kind"] != self._kind:
            raise MismatchError(f"{where} is of {leader['kind']}, but this is {self._kind}")
        served = set(leader["served"])
        tensors = ModelKeys(self._peers, state.tensors()).read(served)
        mine = {what: each for what, each in own.get("state", {}).items() if each is not None}
        taken = {**leader["state"], **mine}
        taken["tensors"] = {**tensors, **leader["state"]["tensors"], **taken["tensors"]}
        state.put(taken, where)
        counts = {**leader, **own}
        self._steps, self._epochs = counts["steps"], counts["epochs"]
        self._resume(served, counts["progress"])
        self._note_step()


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
