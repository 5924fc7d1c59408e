"""The save(), save_async() and restore() of DistributedOptimizer and LocalSGD."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

from .. import _arguments
from .._errors import Error, FatalError, MismatchError, NoKeyError
from .._ticket import Ticket
from . import _background, _checkpoint, _ddp, _join, _peers, _random, _tying, _unjoined
from ._background import SaveTicket
from ._checkpoint import Payload
from ._join import PeerInfo
from ._restoring import Plan, refusing_together
from ._state import State, Stateful
from ._stored import Checkpoint, Choice, Outgoing, SaveOrder, resolve
from ._wrapper import SAVE, Wrapper

Parts = list[tuple["SavingWrapper", State]]


class SavingWrapper(Wrapper):
    def save(
        self,
        directory: str | os.PathLike[str],
        *others: Stateful | None,
        position: object = None,
        keep: int = 3,
        full: bool = False,
    ) -> None:
        """Adds a checkpoint of the store, the model, this optimizer and `others` to `directory`.

        Every worker calls it after the same step, unless it already waits in join(). `others` are
        as in join(), and may include wrapped optimizers. `position` is this worker's place in its
        data, which restore() gives back. `keep` and `full` are those of Store.save.
        """
        self._save(_order(directory, keep, full, is_async=False), others, position)

    def save_async(
        self,
        directory: str | os.PathLike[str],
        *others: Stateful | None,
        position: object = None,
        keep: int = 3,
        full: bool = False,
    ) -> Ticket[None]:
        """Like `save`, but it returns once the instant is fixed, and training can go on.

        It keeps a copy of this worker's tensors on the host until the checkpoint is on disk, when
        the ticket is done. The next save or restore waits for that, and so does the store's close.
        A failure that `wait` has not raised comes from the next collective, such as join().
        """
        ticket = self._save(_order(directory, keep, full, is_async=True), others, position)
        return ticket or _background.ticket_of_nothing()

    def _save(
        self, order: SaveOrder, others: Sequence[Stateful | None], position: object
    ) -> SaveTicket | None:
        parts, kv = self._parts_with(others, SAVE), self._peers.kv
        if self.sitting_out or self.stopped:
            return None
        # A state that cannot be stored is refused here, before other workers wait in the save.
        Outgoing(kv).encode([position, *(state.take() for _, state in parts)])
        for wrapper, _ in parts:
            wrapper._check_between_steps(SAVE)
            wrapper._check_servers_agree()
        while True:
            info = self._peer_info([wrapper for wrapper, _ in parts])
            with _ddp.reminding(SAVE):
                met = _join.meet(kv, SAVE, order=order, **info)
            self._copy.check_none_left_behind(len(met))
            # If a worker dies with its part, those who are left save without it.
            with contextlib.suppress(NoKeyError):
                ticket = self._save_with(met, parts, order, position)
                break
        for wrapper, _ in parts:
            wrapper._note_saved(wrapper._served_in(met))
        _join.raise_setback(kv)
        return ticket

    @_unjoined.allowed()
    def restore(
        self,
        directory: str | os.PathLike[str],
        *others: Stateful | None,
        missing_ok: bool = False,
        partial: bool = False,
    ) -> Any:
        """Loads all that save() stored, and returns this worker's `position`, if it has one.

        Every worker calls it, with `others` as they were given to save(). `missing_ok` is that of
        Store.restore. With `partial`, the model may have gained or lost parameters and tables, and
        embeddings may have gained rows. A restore that is refused changes nothing. In a restarted
        worker it does nothing, unless no worker has done it.
        """
        parts, kv = self._parts_with(others, "restore()"), self._peers.kv
        for wrapper, _ in parts:
            wrapper._check_between_steps("restore()")
        _background.finish(kv)
        checkpoint = Checkpoint.find(kv, _arguments.directory(directory), missing_ok)
        if checkpoint is None:
            if self._returning and kv._core.admitted():
                for each in _join.wrappers_of(kv):
                    each._start_afresh()
            _background.raise_failure(kv)
            return None
        with refusing_together(kv, checkpoint):
            leader, own = _checkpoint.choose_payloads(checkpoint, kv.rank, kv.num_workers)
            plans = [Plan(*each, leader, own, checkpoint, partial) for each in parts]
        choices = [choice for plan in plans for choice in plan.choices.values()]
        # Which keys the store's other wrappers have made depends on what they have thawed.
        absent = _peers.names_in(kv) - {wrapper._peers.name for wrapper, _ in parts}
        choices += [Choice(None, f"{name}/") for name in absent]
        wanted = [own.get("position"), own.get("random"), *(plan.part for plan in plans)]
        hosts = checkpoint.read(wanted)
        # The store comes last, as only its restore cannot be taken back.
        with contextlib.ExitStack() as trials:
            with refusing_together(kv, checkpoint):
                position, random, *values = resolve(wanted, hosts, checkpoint.where)
                for plan, part in zip(plans, values):
                    trials.enter_context(plan.put_on_trial(part))
            checkpoint.restore(partial, choices)
        for wrapper, _ in parts:
            if wrapper._copy.has_any_ended():
                wrapper._copy.go_on_alone()
        for plan in plans:
            plan.resume(sitting_out=own.get("joined", False))
        if random is not None:
            _random.set_random_state(random, *(state.model for _, state in parts))
        # Batches that a worker runs while it sits out must leave no trace.
        self._random_after_join = random if self.sitting_out else None
        if not own and leader["position"] is not None and kv.rank == 0:
            warnings.warn(
                f"pskv: {checkpoint.where} was saved by {len(checkpoint.states)} workers, and the "
                f"job has {kv.num_workers}: their positions in the data do not apply, so none is "
                "returned",
                stacklevel=3,
            )
        elif own == _checkpoint.NO_PLACE and (
            self._moments_differ or _checkpoint.has_place(leader)
        ):
            warnings.warn(
                f"pskv: worker {kv.rank} did not call save() for {checkpoint.where}, so that lacks "
                "what was its own, such as its position in the data",
                stacklevel=3,
            )
        _background.raise_failure(kv)
        return position

    def _parts_with(self, others: Sequence[Stateful | None], call: str) -> Parts:
        wrappers = [each for each in others if isinstance(each, SavingWrapper) and each is not self]
        own = self._state_with(
            [each for each in others if not isinstance(each, SavingWrapper)], call
        )
        return [(self, own), *((each, State(each._model, each.optimizer)) for each in wrappers)]

    def _leader_of_save(self, met: dict[int, PeerInfo]) -> int:
        """The furthest worker in save(). All that have met get the same result or error."""
        _join.require({r: each for r, each in met.items() if "progress" not in each}, SAVE)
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

    def _save_with(
        self, met: dict[int, PeerInfo], parts: Parts, order: SaveOrder, position: object
    ) -> SaveTicket | None:
        kv = self._peers.kv
        leads, outgoing = self._leader_of_save(met) == kv.rank, Outgoing(kv)
        if leads:
            outgoing.export_as_zeros(_tying.zero_rows(kv))
        payload = {
            "leads": leads,
            "position": position,
            # A worker that is absent has ended its share of an epoch, unless none has begun, or it
            # has ended the program at this very step.
            "absent_sit_out": self._is_in_epoch
            and (len(met) == kv.num_workers or not self._copy.has_any_ended()),
            "random": _random.random_state(*(state.model for _, state in parts)),
            "parts": {
                each._peers.name: each._take(state, met, outgoing if leads else None)
                for each, state in parts
            },
        }
        data = _checkpoint.MARK + outgoing.encode(payload)
        _background.finish(kv)
        request = outgoing.save(order, data, leads)
        return request and SaveTicket(kv, request, must_report=True)

    def _save_from_join(self, met: dict[int, PeerInfo]) -> None:
        kv, asked = self._peers.kv, met[self._leader_of_save(met)]
        wrappers = {each._peers.name: each for each in _join.wrappers_of(kv)}
        saved = [wrappers[name] for name in asked["served"] if name in wrappers]
        parts = {each._peers.name: {"own": each._own_state()} for each in saved}
        for each in filter(lambda each: each._moments_differ, saved):
            moments = State(each._model, each.optimizer).moments()
            parts[each._peers.name]["state"] = {"moments": moments}
        random = self._random_after_join or _random.random_state(*(e._model for e in saved))
        outgoing = Outgoing(kv)
        data = outgoing.encode({"joined": True, "random": random, "parts": parts})
        _background.finish(kv)
        try:
            request = outgoing.save(SaveOrder(*asked["order"]), _checkpoint.MARK + data, False)
            # To wait for it here, outside the barrier, would hold up the others' steps.
            if request is not None:
                SaveTicket(kv, request, must_report=False)
            if asked["name"] == self._peers.name:
                self._progress_saved_in_join = asked["progress"]
        except Error as error:
            # Those who called save() are told of a full disk, and decide.
            if isinstance(error, FatalError):
                raise

    def _take(self, state: State, met: dict[int, PeerInfo], leading: Outgoing | None) -> Payload:
        served = self._served_in(met)
        if leading is None:
            part = {
                "state": {**state.take(moments=self._moments_differ), "tensors": state.buffers()}
            }
        else:
            part = _checkpoint.leaders_part(state, served, self._peers.weight_key, leading)
        counts = {"steps": self._steps, "epochs": self._epochs, "progress": self._progress()}
        counts["in_epoch"] = self._is_in_epoch
        own = self._own_state()
        # Within a round, the servers have the weights of its start.
        if own and leading is not None:
            own["parameters"] = {
                name: leading.export(f"{self._peers.weight_key(name)}#export", value, private=True)
                for name, value in own["parameters"].items()
            }
        return {"kind": self._kind, "served": sorted(served), "own": own, **part, **counts}


def _order(directory: str | os.PathLike[str], keep: int, full: bool, is_async: bool) -> SaveOrder:
    path = os.fsdecode(_arguments.directory(directory))
    return SaveOrder(path, _arguments.keep(keep), bool(full), is_async)
