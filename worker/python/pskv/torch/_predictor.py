"""Inference on an observer, with the dense weights that go with its tables."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from .._errors import ArgumentError, MismatchError, NoKeyError
from .._keys import KeyInfo
from .._store import Store
from ._state import plain_name
from ._stored import KEY_DTYPES
from ._table import table_of

_Model = TypeVar("_Model", bound=nn.Module)


class Predictor(Generic[_Model]):
    """Calls `model` in eval mode and without gradients, with the weights that `kv` has.

    `kv` is from pskv.attach, and `name` is that of the wrapper that trained the model. On a
    checkpoint or a serving job, each call has its parameters, buffers and rows from one checkpoint.
    On a job that trains, each call pulls the parameters anew. With `partial`, what the store lacks
    keeps the value that it has in `model`, and what the model lacks is left out. Any thread may
    call it.
    """

    def __init__(
        self, model: _Model, kv: Store, *, name: str = "model", partial: bool = False
    ) -> None:
        _check_arguments(model, kv)
        self._model, self._kv = model, kv
        self._has_snapshots = _has_snapshots(kv)
        self._keys = self._find_keys(name, partial)
        self._infos = {key: kv.describe(key) for key in self._keys.values()}
        self._loaded: int | None = None  # the number of the snapshot whose weights the model has
        # Held by a thread that enters, so that later ones cannot starve it while it waits to load.
        self._entrance = threading.Lock()
        self._users_changed = threading.Condition()
        self._users: set[int] = set()  # the threads that are in `snapshot`
        model.eval()
        with self.snapshot():
            pass

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with self.snapshot() as model:
            return model(*arguments, **options)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[_Model]:
        """Gives the model, for several calls or for other methods than forward. Its weights stay
        as they are inside, and what this thread reads of the store is from their checkpoint."""
        thread = threading.get_ident()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if thread not in self._users:
                with self._entrance:
                    number = None
                    if self._has_snapshots:
                        number = stack.enter_context(self._kv.snapshot())
                    if self._keys and (number is None or number != self._loaded):
                        self._load(number)
                    stack.callback(self._leave, thread)
                    self._users.add(thread)
            yield self._model

    def _leave(self, thread: int) -> None:
        with self._users_changed:
            self._users.discard(thread)
            self._users_changed.notify()

    def _load(self, number: int | None) -> None:
        hosts = {
            key: torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="cpu")
            for key, info in self._infos.items()
        }
        self._kv.pull([*hosts], out=[*hosts.values()])
        with self._users_changed:
            self._users_changed.wait_for(lambda: not self._users)
        self._loaded, entries = None, self._model.state_dict(keep_vars=True)
        for name, key in self._keys.items():
            host = hosts[key]
            entries[name] = torch.view_as_complex(host) if entries[name].is_complex() else host
        self._model.load_state_dict(entries)
        self._loaded = number

    def _find_keys(self, wrapper_name: str, partial: bool) -> dict[str, str]:
        """The key of each entry of the model's state. A tied tensor has that of its first name."""
        entries = self._model.state_dict(keep_vars=True)
        firsts: dict[int, str] = {}
        keys, absent = {}, []
        for name, own in entries.items():
            key = f"{wrapper_name}/{plain_name(firsts.setdefault(id(own), name))}"
            if (info := self._describe(key, own)) is None:
                absent.append(name)
            else:
                _check_shape(name, own, key, info)
                keys[name] = key
        if absent and not (partial and keys):
            raise MismatchError(self._lack(absent, len(entries), wrapper_name))
        if keys and not partial:
            self._check_all_are_used(wrapper_name, {*keys.values()})
        return keys

    def _check_all_are_used(self, wrapper_name: str, used: set[str]) -> None:
        theirs = (key for key in self._kv.list_keys() if key.startswith(f"{wrapper_name}/"))
        if unused := [
            key for key in theirs if key not in used and not self._kv.describe(key).table
        ]:
            raise MismatchError(
                f"the model lacks {len(unused)} of the parameters and buffers that were trained, "
                f'such as "{unused[0]}": build it as it was trained, or pass partial=True'
            )

    def _describe(self, key: str, own: object) -> KeyInfo | None:
        if isinstance(own, Tensor) and own.dtype in KEY_DTYPES:
            with contextlib.suppress(NoKeyError):
                return self._kv.describe(key)
        return None

    def _lack(self, absent: list[str], count: int, wrapper_name: str) -> str:
        fact = (
            f"the store lacks {len(absent)} of the model's {count} parameters and buffers, such as "
            f'"{wrapper_name}/{plain_name(absent[0])}"'
        )
        remedy = (
            "give the name= of the wrapper whose save() wrote the checkpoint, and its model"
            if len(absent) == count
            else "pass partial=True to keep the model's own values for them"
        )
        if self._has_snapshots:
            return f"{fact}: {remedy}"
        return (
            f"{fact}. A job that trains holds only the parameters that its servers step, as with "
            "on_servers=True: attach to its checkpoints, or to `pskv-launch --serve` of them"
            + ("" if len(absent) == count else f", or {remedy}")
        )


def _check_arguments(model: object, kv: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected the model as a torch.nn.Module, not {type(model).__name__}")
    if not (isinstance(kv, Store) and kv._is_observer):
        raise ArgumentError(
            "a Predictor needs a store from pskv.attach: in a worker, call the model in eval()"
        )
    for table in filter(None, map(table_of, model.parameters())):
        if table.kv is not kv:
            raise ArgumentError(
                f'table "{table.key}" is of another store: build the model on the Predictor\'s'
            )


def _has_snapshots(kv: Store) -> bool:
    try:
        with kv.snapshot():
            return True
    except ArgumentError:
        return False


def _check_shape(name: str, own: Tensor, key: str, info: KeyInfo) -> None:
    if nn.parameter.is_lazy(own):
        return
    shape = (*own.shape, 2) if own.is_complex() else tuple(own.shape)
    if info.table or info.shape != shape:
        theirs = "is a table" if info.table else f"has {info.shape}"
        raise MismatchError(f'"{name}" has shape {shape} in the model, but key "{key}" {theirs}')
