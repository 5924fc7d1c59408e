"""Reads a wrapper's part of a payload that starts with "pskv.torch 1".

Such a payload has no references: the model's tensors are the keys with the wrapper's prefix. Its
names are as torch.compile made them. It does not say which parameters are tied or are in which
group, and it lists a table as a parameter, once for each module that uses the table.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import MismatchError
from ._state import (
    GROUP_SIZES,
    OTHERS,
    State,
    label_of,
    named_parameters,
    plain_name,
    with_plain_names,
)
from ._stored import Checkpoint, reference_to
from ._table import table_of

_LABEL_START = len('parameter "')


def upgrade(
    part: Mapping[str, Any], name: str, state: State, checkpoint: Checkpoint
) -> dict[str, Any]:
    """`part` as it would be saved today. `state` is of the wrapper with this `name`."""
    saved, own = part["state"], state.tensors()
    parameters = {
        **named_parameters(state.model, state.optimizer),
        **with_plain_names(state.model.named_parameters(remove_duplicate=False)),
    }
    described = with_plain_names(
        (what[_LABEL_START:-1], text)
        for what, text in saved["layout"].items()
        if what not in (GROUP_SIZES, OTHERS)
    )
    parameters.update(_moved_tables(described, parameters, checkpoint))
    keys = {
        plain_name(key[len(name) + 1 :]): key
        for key, about in checkpoint.keys.items()
        if key.startswith(f"{name}/") and "table" not in about
    }
    # Any other key is the program's own, or a buffer that the model has lost.
    keys = {each: key for each, key in keys.items() if each in described or each in own}
    served = set(map(plain_name, part["served"]))
    tensors = {
        each: reference_to(key, _dtype_of(own.get(each), checkpoint.keys[key]))
        for each, key in keys.items()
        if each not in served
    }
    tensors.update(with_plain_names(saved["tensors"].items()))
    layout: dict[str, Any] = {}
    for each, text in described.items():
        is_table = each in parameters and table_of(parameters[each]) is not None
        layout[label_of(each, parameters.get(each))] = "it" if is_table else text
    layout[GROUP_SIZES] = saved["layout"][GROUP_SIZES]
    layout[OTHERS] = list(saved["layout"][OTHERS])
    others = list(saved["others"])
    for number, other in enumerate(state.others[: len(others)]):
        if isinstance(other, nn.Module) and layout[OTHERS][number] == "OptimizedModule":
            layout[OTHERS][number] = state.layout()[OTHERS][number]  # type: ignore[index]
        if isinstance(other, nn.Module):
            others[number] = with_plain_names(others[number].items())
    ties = {each: first for each, first in state.ties().items() if each not in keys}
    # Every rank but the leader saved a tied buffer under each of its names.
    tensors = {each: value for each, value in tensors.items() if each not in ties}
    members = _members(state, parameters, list(described), layout[GROUP_SIZES], checkpoint.where)
    changes = {"layout": layout, "tensors": tensors, "others": others, "members": members}
    return {
        **part,
        "served": sorted(served),
        "keys": keys,
        "tables": [],
        "state": {**saved, **changes, "ties": ties},
    }


def _moved_tables(
    described: Mapping[str, str], parameters: Mapping[str, Tensor], checkpoint: Checkpoint
) -> dict[str, Tensor]:
    """The parameters of modules that have other names now, as in a collection, by their saved ones.
    They hold nothing, so it does no harm if they are taken for each other."""
    lost = [
        name
        for name, text in described.items()
        if name not in parameters and name.rpartition(".")[2] == "anchor" and text[:4] == "(1,)"
    ]
    gained = [
        each
        for name, each in parameters.items()
        if name not in described and (table := table_of(each)) and table.key in checkpoint.keys
    ]
    return dict(zip(lost, gained)) if len(lost) == len(gained) else {}


def _dtype_of(own: object, about: Mapping[str, Any]) -> torch.dtype:
    """A key does not say whether it holds complex numbers. Loading converts all else."""
    is_complex = isinstance(own, Tensor) and own.is_complex() and about["shape"][-1:] == [2]
    dtype: torch.dtype = getattr(torch, about["dtype"])
    return dtype.to_complex() if is_complex and dtype.is_floating_point else dtype


def _members(
    state: State, parameters: Mapping[str, Tensor], names: list[str], sizes: list[int], where: str
) -> list[list[str]]:
    """Takes the saved groups to have been made as this worker's are. `names` are the saved
    parameters, in the order of the saved model."""
    in_model = [id(each) for each in named_parameters(state.model, state.optimizer).values()]
    order = {each: number for number, each in enumerate(in_model)}
    lost = {name for name in names if name not in parameters}
    members = []
    for group, size in zip(_groups_as_saved(state, sizes, order), sizes):
        places = {id(each): place for place, each in enumerate(group)}
        found = {name for name in names if id(parameters.get(name)) in places}
        follows_model = sorted(places, key=order.__getitem__) == list(places)
        if len(found) < size and follows_model:
            found, lost = found | lost, set()
        listed = [name for name in names if name in found]
        if not follows_model:
            listed.sort(key=lambda name: places[id(parameters[name])])
        members.append([label_of(name, parameters.get(name)) for name in listed])
    if list(map(len, members)) != sizes:
        raise MismatchError(
            f"{where} has parameter groups of sizes {sizes}, and does not name their parameters, "
            "so they cannot be matched to this optimizer's: restore it into the model and the "
            "optimizer that saved it, and save it again"
        )
    return members


def _groups_as_saved(
    state: State, sizes: list[int], order: Mapping[int, int]
) -> list[list[Tensor]]:
    """A table's parameter had one dimension, so a program that groups by that put it elsewhere."""
    groups = [group["params"] for group in state.optimizer.param_groups]
    if all(len(group) <= size for group, size in zip(groups, sizes)):
        return groups
    tables = [each for group in groups for each in group if table_of(each)]
    moved = [[each for each in group if not table_of(each)] for group in groups]
    short = [group for group, size in zip(moved, sizes) if len(group) < size]
    if len(short) != 1 or any(len(group) > size for group, size in zip(moved, sizes)):
        return groups
    short[0][:] = sorted(short[0] + tables, key=lambda each: order[id(each)])
    return moved
