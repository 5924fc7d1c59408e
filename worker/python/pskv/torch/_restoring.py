"""One wrapper's restore, in steps, so that one that is refused has changed nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._errors import Error, MismatchError
from .._store import Store
from . import _first_version
from ._checkpoint import Payload
from ._fitting import Fit
from ._state import State, label_of, named_parameters
from ._stored import Checkpoint, Choice, reference_to
from ._table import table_of
from ._wrapper import Wrapper


class Plan:
    """What a restore would do to one wrapper. The constructor only refuses what does not fit.

    `part` is what this worker is to take on, and `choices` say what becomes of its keys.
    """

    def __init__(
        self,
        wrapper: Wrapper,
        state: State,
        leader: Payload,
        own: Payload,
        checkpoint: Checkpoint,
        partial: bool,
    ) -> None:
        self._wrapper, self._state, self._where = wrapper, state, checkpoint.where
        name = wrapper._peers.name
        # An adapter's wrapper is named by how many runs the process has had.
        if wrapper._is_adapted:
            name = next(iter(leader["parts"]))
        if name not in leader["parts"]:
            raise MismatchError(f'{self._where} has no optimizer named "{name}"')
        self.part = part = _merged(leader["parts"][name], own, name)
        if part["kind"] != wrapper._kind:
            raise MismatchError(f"{self._where} is of {part['kind']}, but this is {wrapper._kind}")
        if leader["is_first"]:
            self.part = _first_version.upgrade(part, name, state, checkpoint)
        self._fit = Fit(state, self.part["state"], partial, self._where)
        self._served: set[str] = set()  # the parameters that the servers are to hold
        self._round: Payload = {}
        self.choices: dict[str, Choice] = {}
        self._choose_keys(checkpoint)

    def put_on_trial(self, part: Payload) -> contextlib.AbstractContextManager[None]:
        """`part` is this plan's, with values in place of its references."""
        if part["own"]:
            self._round = {
                **part["own"],
                "parameters": self._fit.tensors(part["own"]["parameters"]),
            }
        if list(part["state"]["layout"].items()) != list(self._state.layout().items()):
            self._round.pop("statistics", None)  # these go by their order, not by name
        return self._state.put_on_trial(self._fit.state(part["state"]), self._where)

    def resume(self, sitting_out: bool) -> None:
        """Sets the wrapper's counts and weights, once the store is restored."""
        wrapper = self._wrapper
        wrapper._take_part()
        wrapper._steps, wrapper._epochs = self.part["steps"], self.part["epochs"]
        wrapper._is_in_epoch, wrapper._stopped = self.part.get("in_epoch", True), False
        wrapper._resume(self._served, self.part["progress"], self._round)
        wrapper._note_step()
        wrapper._peers.sitting_out = sitting_out

    def _choose_keys(self, checkpoint: Checkpoint) -> None:
        """What the model has lost is left out, and so is what the servers need not hold."""
        part, sources = self.part, self._fit.sources
        keys = {name: key for name, key in part["keys"].items() if key in checkpoint.keys}
        self.choices = {key: Choice(key) for key in (*keys.values(), *part["tables"])}
        trained = {label for group in self._state.members() for label in group}
        were_served, are_served = set(part["served"]), set(self._wrapper._served())
        for name, parameter in named_parameters(self._state.model, self._state.optimizer).items():
            source = sources.get(name, "")
            if (table := table_of(parameter)) is not None:
                self.choices.pop(table.key, None)
            elif source in were_served and label_of(name) not in trained:
                part["state"]["tensors"][source] = reference_to(keys[source], parameter.dtype)
            elif source in keys and (source in were_served or name in are_served):
                self._serve(name, keys[source])

    def _serve(self, name: str, saved_key: str) -> None:
        if self.choices[saved_key].key is not None:
            raise MismatchError(
                f'parameter "{name}" is tied to another in {self._where}, and the servers cannot '
                "untie them: restore it with the two tied"
            )
        key = self._wrapper._peers.weight_key(name)
        self.choices[saved_key] = Choice(saved_key, key, may_grow=name in self._fit.grown)
        self._served.add(name)


def _merged(shared: Payload, own: Payload, name: str) -> Payload:
    """The leader's part, with whatever this worker saved for itself in its place."""
    mine = own.get("parts", {}).get(name, {})
    state = {what: each for what, each in mine.get("state", {}).items() if each is not None}
    state["tensors"] = {**shared["state"]["tensors"], **state.get("tensors", {})}
    in_round = (mine if own else shared).get("own", {})
    return {**shared, **mine, "state": {**shared["state"], **state}, "own": in_round}


@contextlib.contextmanager
def refusing_together(kv: Store, checkpoint: Checkpoint) -> Iterator[None]:
    """A collective: if the body fails in any worker, all raise."""
    try:
        yield
    except Exception as error:
        kv.allgather(f"{type(error).__name__}: {error}".encode(errors="replace"))
        if isinstance(error, Error):
            raise
        raise MismatchError(f"{checkpoint.where} does not fit this worker: {error}") from error
    for rank, refusal in enumerate(kv.allgather(b"")):
        if refusal:
            raise MismatchError(f"worker {rank} could not restore: {refusal.decode()}")
