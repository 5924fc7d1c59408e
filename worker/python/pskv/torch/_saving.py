"""The save() and restore() of DistributedOptimizer and LocalSGD."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

from .. import _arguments
from .._errors import Error, FatalError, MismatchError
from . import _checkpoint, _meeting
from ._checkpoint import ModelKeys, Record
from ._meeting import News
from ._state import State, Stateful
from ._wrapper import SAVE, Wrapper


class SavingWrapper(Wrapper):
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
        parts, kv = self._parts_with(others, SAVE), self._peers.kv
        if self.sitting_out:
            return
        # Refused here, it leaves no other worker waiting in the middle of a save.
        _checkpoint.encode({"own": [position, *(each.state_dict() for each in parts[0][1].others)]})
        for wrapper, _ in parts:
            wrapper._check_between_steps(SAVE)
            wrapper._check_servers_agree()
        news = self._news([wrapper for wrapper, _ in parts])
        met = _meeting.meet(kv, SAVE, path=path, keep=keep, **news)
        leads = self._leader_of_save(met) == kv.rank
        taken = {each._peers.name: each._take(state, met, leads) for each, state in parts}
        own = {"leads": leads, "position": position, "random": _checkpoint.random_state()}
        kv.save(path, _checkpoint.encode({**own, "parts": taken}), keep=keep)
        for wrapper, _ in parts:
            wrapper._note_saved(wrapper._served_in(met))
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

    def _parts_with(
        self, others: Sequence[Stateful | None], call: str
    ) -> list[tuple[SavingWrapper, State]]:
        wrappers = [each for each in others if isinstance(each, SavingWrapper) and each is not self]
        own = self._state_with(
            [each for each in others if not isinstance(each, SavingWrapper)], call
        )
        return [(self, own), *((each, State(each._model, each.optimizer)) for each in wrappers)]

    def _leader_of_save(self, met: dict[int, News]) -> int:
        """Every worker that has met comes to the same result, or error."""
        _meeting.require({r: each for r, each in met.items() if "progress" not in each}, SAVE)
        savers = [rank for rank in met if met[rank]["call"] == SAVE]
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
        part["own"] = self._own_state()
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
        return {
            "kind": self._kind,
            "served": sorted(served),
            "state": taken,
            "own": self._own_state(),
            **counts,
        }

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
        self._resume(served, counts["progress"], (own or leader).get("own", {}))
        self._note_step()
