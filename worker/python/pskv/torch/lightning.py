"""A strategy for Lightning, with tables or LocalSGD. See docs/frameworks.md."""

from __future__ import annotations

import glob
import itertools
import os
import secrets
import shutil
import warnings
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler

from .._errors import ArgumentError, DataError
from .._store import Store
from . import _random
from ._adapter import Adapter, tables_of, without_tables
from ._data import ShardDataset
from ._loaders import check_even_batches, describe_batches
from ._own_shares import check_whole

__all__ = ["Strategy"]

_ENTRY = "pskv"  # of a checkpoint's dict
# The folder beside a checkpoint's file is new for each save, so that the file always has its own.
_SUFFIX = ".pskv-"


class Strategy(DDPStrategy):
    """Trains the model's tables on the servers, beside DistributedDataParallel.

    With `local_sgd`, a dict of LocalSGD's options, it trains by that instead. The other options
    are those of DDPStrategy.
    """

    def __init__(
        self, kv: Store, *, local_sgd: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._is_wrapping = False  # tells a wrapper that this made it
        self._adapter = Adapter(kv, local_sgd)
        self._folder: str | None = None  # of the checkpoint that was loaded last
        self._resumed: Mapping[str, Any] | None = None  # its entry, until a fit goes on from it

    def _configure_launcher(self) -> None:
        """Starts no process: pskv-launch has."""
        remedy = "set devices to the workers on a host, and num_nodes to the hosts"
        hosts = self.cluster_environment
        is_launched = hosts is not None and hosts.creates_processes_externally
        self._adapter.check_size(self.num_nodes * self.num_processes, remedy)
        self._adapter.check_size(self.world_size if is_launched else 1, "let it set RANK")

    def configure_ddp(self) -> None:
        if self._adapter.needs_ddp(self._module()):
            super().configure_ddp()

    def setup_optimizers(self, trainer: lightning.Trainer) -> None:
        super().setup_optimizers(trainer)
        self._is_wrapping = True
        self.optimizers = self._adapter.wrap(self.optimizers, self._module())
        self._is_wrapping = False
        plugin: Any = self.precision_plugin
        everything = type(plugin).main_params
        plugin.main_params = lambda optimizer: without_tables(everything(plugin, optimizer))
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(each, _Joining) for each in callbacks):
            callbacks.insert(0, _Joining(self._adapter))

    def optimizer_step(self, *arguments: Any, **options: Any) -> Any:
        result = super().optimizer_step(*arguments, **options)
        self._adapter.count_step()
        return result

    def process_dataloader(self, dataloader: object) -> object:
        if not isinstance(dataloader, DataLoader):
            return dataloader
        if isinstance(dataloader.sampler, DistributedSampler):
            own = getattr(dataloader.sampler.dataset, "_sampler", None)
            remedy = ". Or set use_distributed_sampler=False"
            check_whole(dataloader.dataset, own, self._adapter.kv, remedy)
        if self._module().trainer.training:
            check_even_batches(dataloader, self._adapter.kv)
            if isinstance(dataloader.dataset, ShardDataset):
                # Lightning tells only samplers of the epoch.
                vars(dataloader.sampler)["set_epoch"] = dataloader.dataset.set_epoch
        return dataloader

    # ---- Checkpoints ----

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        adapter, model, path = self._adapter, self._module(), _local(filepath)
        # This fails if a worker has died.
        gathered: list[Any] = [None] * self.world_size
        distributed.all_gather_object(gathered, (secrets.token_hex(4), _random.random_state(model)))
        folder = path + _SUFFIX + gathered[0][0]
        name: str | None = os.path.basename(folder)
        if tables_of(model):
            adapter.save_tables(folder)
        elif adapter.is_local and adapter.wrappers and "optimizer_states" in checkpoint:
            adapter.save_round(folder)
        else:
            name = None
        randoms = [random for _, random in gathered]
        entry = {"folder": name, "randoms": randoms, "batches": self._describe_batches()}
        super().save_checkpoint({**checkpoint, _ENTRY: entry}, filepath, storage_options)
        self._remove_folders(path, but=folder)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        self._remove_folders(_local(filepath), but=None)

    def load_checkpoint(self, checkpoint_path: Any, *rest: Any, **more: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, *rest, **more)
        name = checkpoint.get(_ENTRY, {}).get("folder")
        beside = os.path.dirname(os.path.realpath(checkpoint_path))
        self._folder = name and os.path.join(beside, os.path.basename(name))
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if tables_of(self._module()):
            if self._folder is None:
                raise DataError("this checkpoint has no tables: pskv's Strategy did not write it")
            self._adapter.restore_tables(self._folder, self._module())
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if self._adapter.is_local and self._folder is not None:
            self._adapter.restore_round(self._folder)
        self._resumed = checkpoint.get(_ENTRY, {})

    def on_train_start(self) -> None:
        """Resumes the data and the random numbers. Lightning would take the epoch's first batches
        again, and leave out its last."""
        saved, self._resumed = self._resumed, None
        if saved is None:
            return
        loop: Any = self._module().trainer.fit_loop
        loaders, randoms = loop._combined_loader.flattened, saved.get("randoms", [])
        self._set_random(randoms)
        if any(hasattr(each, "load_state_dict") for each in loaders):
            return
        done = self._batches_to_skip(loop, saved.get("batches"))
        for loader in loaders:
            _set_sampler_epoch(loader, loop.epoch_progress.current.processed)
        # A loader draws random numbers as it starts.
        batches = iter(loop._data_fetcher)
        if done is not None:
            for _ in itertools.islice(batches, done):
                pass
            loop._data_fetcher.fetched -= done
            self._set_random(randoms)

    def _batches_to_skip(self, loop: Any, was: str | None) -> int | None:
        """None if an epoch begins, to whose start this then sets Lightning's counts."""
        progress, now = loop.epoch_loop.batch_progress, self._describe_batches()
        is_within = loop.restarted_mid_epoch and not progress.is_last_batch
        # After the validation that follows an epoch's last batch, only its end is left.
        is_after_batch = loop.epoch_loop.restarted_on_train_batch_end
        if loop.restarted_mid_epoch and progress.is_last_batch and not is_after_batch:
            return 0
        if is_within and was == now:
            # No checkpoint has the gradients that had accumulated.
            unapplied = progress.current.processed % loop.trainer.accumulate_grad_batches
            progress.increment_by(-unapplied)
            done: int = progress.current.processed
            return done
        if is_within and self.is_global_zero:
            warnings.warn(
                f"pskv: the checkpoint was saved in mid-epoch with {was or 'another strategy'}, "
                f"but this run has {now}: that epoch begins again",
                stacklevel=1,
            )
        if is_after_batch:
            progress.increment_completed()
        # With max_steps, it would count the epoch that has ended twice.
        if loop.restarted_on_epoch_end:
            loop.epoch_progress.increment_completed()
            loop.reset_restart_stage()
        progress.reset_on_run()
        loop.epoch_loop.reset_restart_stage()
        return None

    def _describe_batches(self) -> str | None:
        loaders = self._module().trainer.fit_loop._combined_loader
        return None if loaders is None else describe_batches(loaders.flattened, self._adapter.kv)

    def _set_random(self, randoms: list[dict[str, Any]]) -> None:
        if len(randoms) == self.world_size:
            _random.set_random_state(randoms[self.global_rank], self._module())

    def _remove_folders(self, path: str, but: str | None) -> None:
        for folder in glob.glob(glob.escape(path + _SUFFIX) + "[0-9a-f]" * 8):
            if self.is_global_zero and folder != but:
                shutil.rmtree(folder)

    def _module(self) -> lightning.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module


class _Joining(lightning.Callback):
    """It comes first, so that the other callbacks see the model that all workers share."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            self._adapter.end_round()

    def on_validation_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._adapter.end_round()

    def on_train_end(self, *_: Any) -> None:
        self._adapter.join()


def _local(filepath: Any) -> str:
    path: str = os.fspath(filepath)
    if "://" in path:
        raise ArgumentError(f"pskv saves to directories, and not to {path}: give a local path")
    return path
