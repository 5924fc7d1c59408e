"""What the wrappers put in a checkpoint.

Each worker saves a payload: a dict with a part for each wrapper. One worker, the leader, also saves
what is the same on all. The model's tensors are keys of the checkpoint, so that an export has them
by name.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from .._errors import DataError, MismatchError
from .._store import TORCH_MARK
from . import _encoding
from ._state import State, named_parameters
from ._stored import Checkpoint, Outgoing
from ._table import table_of

Payload = dict[str, Any]
MARK, _FIRST_MARK = TORCH_MARK + b"2\n", TORCH_MARK + b"1\n"
NO_PLACE: Payload = {"joined": False}  # for a worker that missed the save, and does not sit out


def leaders_part(
    state: State, served: Collection[str], key_of: Callable[[str], str], outgoing: Outgoing
) -> Payload:
    """What only the leader saves. The servers save the `served` parameters themselves."""
    taken, ties = state.take(), state.ties()
    keys = {name: key_of(name) for name in taken["tensors"] if name not in ties}
    tensors = {
        name: outgoing.export(key, taken["tensors"][name])
        for name, key in keys.items()
        if name not in served
    }
    tables = filter(None, map(table_of, named_parameters(state.model, state.optimizer).values()))
    return {
        "keys": keys,
        "tables": [table.key for table in tables],
        "state": {
            **taken,
            "tensors": tensors,
            "ties": ties,
            "members": state.members(),
            "optimizer": state.optimizer_name(),
        },
    }


def choose_payloads(checkpoint: Checkpoint, rank: int, num_workers: int) -> tuple[Payload, Payload]:
    """The leader's payload, and this worker's, which is empty in a job of another size."""
    saved, where = checkpoint.states, checkpoint.where
    payloads = (_decode(data, where) for data in saved if data is not None)
    leader = next((payload for payload in payloads if payload.get("leads")), None)
    if leader is None:
        raise DataError(f"{where} lacks the optimizer: the worker that had it died in the save")
    if len(saved) != num_workers:
        return leader, {}
    if (own := saved[rank]) is not None:
        return leader, _decode(own, where)
    sits_out = leader.get("absent_sit_out", has_place(leader))
    return leader, {"joined": True} if sits_out else NO_PLACE


def has_place(payload: Payload) -> bool:
    """Whether the payload's position is anything but the start."""
    position = payload["position"]
    return not (position is None or (isinstance(position, int) and position == 0))


def _decode(data: bytes, where: str) -> Payload:
    if not data.startswith((MARK, _FIRST_MARK)):
        raise MismatchError(f"{where} was not written by the save() of this version of pskv.torch")
    return {**_encoding.decode(data[len(MARK) :], where), "is_first": data.startswith(_FIRST_MARK)}
