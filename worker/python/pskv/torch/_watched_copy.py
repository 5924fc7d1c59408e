"""Tells a worker that stops after a save, to be resumed, from one that goes on to use its model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._model_copy import ModelCopy
from . import _unjoined
from ._peers import Peers

_REMEDY = "call its join() after the last step, in every worker, before you use or write the model"


class WatchedCopy(ModelCopy):
    """A ModelCopy that, while `may_stop` is set, hooks every module's forward and state_dict."""

    def __init__(self, peers: Peers, kind: str) -> None:
        super().__init__(peers.kv, peers.scratch_key("ends"), f'{kind} "{peers.name}"', _REMEDY)
        self._handles: list[RemovableHandle] = []

    def update(self, progress: int, differs: bool = False) -> None:
        for handle in self._handles:
            handle.remove()
        self.progress, self.differs, self._handles = progress, differs, []
        self.may_stop = self.is_final = False

    def allow_stop(self, model: nn.Module) -> None:
        """Lets this worker end with a model that differs, since a checkpoint has the job's."""
        self.update(self.progress, differs=True)
        self.may_stop = True
        # A scripted module runs these hooks, though its own methods refuse to add one.
        registers = nn.Module.register_forward_pre_hook, nn.Module.register_state_dict_pre_hook
        self._handles = [register(each, self) for each in model.modules() for register in registers]

    def __call__(self, *arguments: object) -> None:
        # torch.compile cannot trace is_allowed.
        if torch.compiler.is_compiling() or not _unjoined.is_allowed():
            self.note_use()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copying or pickling the model is a use. Using the copy later is not."""
        self()
        return _idle_hook, ()


def _idle_hook() -> Callable[..., None]:
    return _do_nothing


def _do_nothing(*arguments: object) -> None:
    pass
