"""What the adapters for Hugging Face's Trainer and for Lightning share.

The framework shards the data, steps its scheduler and writes its own files, as it does under
torchrun. What those files lack goes to a checkpoint of pskv's beside them.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, distributed, nn, optim

from .._errors import ArgumentError
from .._store import Store
from . import _ddp, _tying
from ._local_sgd import LocalSGD
from ._optimizer import DistributedOptimizer
from ._saving import SavingWrapper
from ._stored import Outgoing, SaveOrder
from ._table import Table, table_of
from ._wrapper import Wrapper


def tables_of(model: nn.Module) -> list[Table]:
    return list(filter(None, map(table_of, model.parameters())))


def without_tables(parameters: Iterable[Tensor]) -> list[Tensor]:
    """What a framework may clip."""
    return [each for each in parameters if table_of(each) is None]


class Adapter:
    def __init__(self, kv: Store, local_sgd: Mapping[str, Any] | None) -> None:
        if not isinstance(kv, Store):
            raise ArgumentError(f"expected a store from pskv.create, not {type(kv).__name__}")
        if not (local_sgd is None or isinstance(local_sgd, Mapping)):
            raise ArgumentError(
                f'local_sgd takes options of LocalSGD, as {{"local_steps": 50}}, not {local_sgd!r}'
            )
        _ddp.refuse_restart(kv)
        self.kv, self.is_local = kv, local_sgd is not None
        self.wrappers: list[SavingWrapper] = []
        self._options = dict(local_sgd or {})
        self._steps = 0

    def check_size(self, size: int, remedy: str) -> None:
        if size != self.kv.num_workers:
            raise ArgumentError(
                f"the framework runs {size} process(es), but the pskv job has "
                f"{self.kv.num_workers} worker(s): start the program with pskv-launch, and {remedy}"
            )

    def needs_ddp(self, model: nn.Module) -> bool:
        return not self.is_local and _ddp.has_dense_parameters(model)

    def wrap(self, optimizers: list[optim.Optimizer], model: nn.Module) -> list[optim.Optimizer]:
        """Call it once the model has its DistributedDataParallel, if it needs one."""
        if any(isinstance(each, Wrapper) for each in optimizers):
            raise ArgumentError(
                "the adapter wraps the optimizer itself: give it the plain one, and local_sgd= in "
                "place of a LocalSGD"
            )
        if self.is_local and len(optimizers) != 1:
            raise ArgumentError(f"local_sgd needs one optimizer, but there are {len(optimizers)}")
        if self.is_local:
            self.wrappers = [LocalSGD(optimizers[0], model, self.kv, **self._options)]
            self._steps = 0
        else:
            self.wrappers = [DistributedOptimizer(each, model, self.kv) for each in optimizers]
        for wrapper in self.wrappers:
            wrapper._is_adapted = True
        return [*self.wrappers]

    def count_step(self) -> None:
        """Call it after each of the framework's steps. A GradScaler may have skipped it in this
        worker alone, which would then end its rounds later than the others."""
        if self.is_local:
            (wrapper,) = self.wrappers
            if wrapper.steps == self._steps:
                wrapper.zero_grad()
                wrapper.step()
            self._steps = wrapper.steps

    def end_round(self) -> None:
        """Gives all workers one model, where they may have several."""
        if self.is_local:
            self.join()

    def join(self) -> None:
        # The store would wait for a restarted worker, which waits for a new process group.
        self.check_all_alive()
        for wrapper in self.wrappers:
            wrapper.join()
        self.check_all_alive()

    def check_all_alive(self) -> None:
        """A job may go on without a worker that has died, but a process group does not."""
        if distributed.is_initialized():
            distributed.barrier()

    # Restores are partial, as the store may have had other runs before a save, or since.

    def save_tables(self, directory: str) -> None:
        with _ddp.reminding("saving the tables"):
            self.kv.barrier()
        outgoing, leads = Outgoing(self.kv), self.kv.rank == 0
        if leads:
            outgoing.export_as_zeros(_tying.zero_rows(self.kv))
        outgoing.save(SaveOrder(directory, keep=1), b"", leads)

    def remove_overwritten(self, directory: str) -> None:
        """Removes the checkpoints of earlier jobs, which a save leaves. Call it once the framework
        has replaced the files that went with them; this job then has the directory's claim."""
        if self.kv.rank == 0:
            for each in sorted(Path(directory).glob("checkpoint-" + "[0-9]" * 8))[:-1]:
                shutil.rmtree(each)

    def restore_tables(self, directory: str, model: nn.Module) -> None:
        """The model's state dict must then be loaded, which checks that the two belong together."""
        self.kv.restore(directory, partial=True, keys_only=True)
        for table in tables_of(model):
            table.note_restore()

    def save_round(self, directory: str) -> None:
        """Saves the outer optimizer, and each worker's own weights and optimizer."""
        self.wrappers[0].save(directory, keep=1)
        self.check_all_alive()

    def restore_round(self, directory: str | os.PathLike[str]) -> None:
        self.wrappers[0].restore(directory, partial=True)
        self._steps = self.wrappers[0].steps
