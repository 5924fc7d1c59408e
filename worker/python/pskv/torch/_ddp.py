"""Divides a model's parameters between DistributedDataParallel (DDP) and pskv's wrappers.

DDP gets no table, and a wrapper leaves alone whatever DDP averages. A hook tells this module of
each DDP that is being built, as frameworks build it out of the program's sight.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import ArgumentError
from .._store import Store
from ._table import table_of

_REMINDER_S = 20.0

_ddp_of = WeakIdKeyDictionary()  # for each parameter, a weak reference
_wrapper_of = WeakIdKeyDictionary()  # the same, for one that a wrapper exchanges


def ddp_of(parameter: Tensor) -> DDP | None:
    """The DDP that averages this parameter's gradient, if one does."""
    reference: weakref.ref[DDP] | None = _ddp_of.get(parameter)
    return None if reference is None else reference()


def without_ddp(model: nn.Module) -> nn.Module:
    """The model inside, so that a checkpoint has the same names with DDP and without."""
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, DDP) else model


def find(model: nn.Module, kv: Store) -> list[DDP]:
    """Each DDP that is around the model, or a part of it."""
    for each in model.modules():
        # It may have been built before this module was imported.
        if isinstance(each, DDP) and not any(ddp_of(p) is each for p in each.parameters()):
            _note(each, each.module)
    found = list(dict.fromkeys(filter(None, map(ddp_of, model.parameters()))))
    for ddp in found:
        if (size := ddp.process_group.size()) != kv.num_workers:
            raise ArgumentError(
                f"DistributedDataParallel averages over {size} rank(s), but the pskv job has "
                f"{kv.num_workers} worker(s): start the program with pskv-launch, and give it a "
                "group of all the workers"
            )
    if found:
        refuse_restart(kv)
    return found


def refuse_restart(kv: Store) -> None:
    if kv.restarted:
        raise ArgumentError(
            f"worker {kv.rank} was restarted, and a process group cannot take it back: start the "
            "job again, and resume from a checkpoint"
        )


@contextlib.contextmanager
def reminding(call: str) -> Iterator[None]:
    """For a wait in a collective of the store, which cannot see that the others wait in one of
    torch.distributed, as they do where only the main process saves."""
    text = (
        f"pskv: {call} has waited {_REMINDER_S:g} s for the other workers: every worker must call "
        "it, not only the main process"
    )
    timer = threading.Timer(_REMINDER_S, warnings.warn, [text])
    if distributed.is_available() and distributed.is_initialized():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def note_exchanged(parameters: Iterable[Tensor], wrapper: object) -> None:
    """From now on DDP is refused these, for as long as the wrapper lives."""
    for parameter in parameters:
        if ddp_of(parameter) is None and table_of(parameter) is None:
            _wrapper_of[parameter] = weakref.ref(wrapper)


def has_dense_parameters(model: nn.Module) -> bool:
    return any(each.requires_grad and table_of(each) is None for each in model.parameters())


def _note(ddp: DDP, model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name not in ddp.parameters_to_ignore:
            _ddp_of[parameter] = weakref.ref(ddp)


def _on_new_child(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP sets its `module` after it has read what to ignore, and before it acts on that."""
    if not isinstance(parent, DDP) or name != "module" or model is None:
        return
    named = dict(model.named_parameters(remove_duplicate=False))
    tables = [name for name, each in named.items() if table_of(each) is not None]
    if tables and not has_dense_parameters(model):
        raise ArgumentError(
            "this model trains only tables, which leaves DistributedDataParallel nothing to do: "
            "give the bare model to DistributedOptimizer"
        )
    for name, parameter in named.items():
        wrapper = _wrapper_of.get(parameter, lambda: None)()
        if wrapper and parameter.requires_grad and name not in parent.parameters_to_ignore:
            raise ArgumentError(
                f'a {type(wrapper).__name__} exchanges parameter "{name}" already, and '
                "DistributedDataParallel would do so again. Build that first, and then a "
                "DistributedOptimizer; or with Hugging Face's Trainer, give the plain optimizer to "
                "pskv.torch.transformers.Trainer. A program that shards its own data can keep its "
                "framework from adding DDP with `pskv-launch --no-torchrun-variables`"
            )
    parent.parameters_to_ignore.update(tables)
    _note(parent, model)


nn.modules.module.register_module_module_registration_hook(_on_new_child)
