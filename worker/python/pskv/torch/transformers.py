"""Hugging Face's Trainer, with tables or LocalSGD. See docs/frameworks.md."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import transformers
from accelerate.data_loader import prepare_data_loader
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.utils.data import DataLoader

from .._errors import ArgumentError
from .._store import Store
from ._adapter import Adapter, check_even_batches, check_whole_dataset, tables_of, without_tables
from ._data import ShardDataset

__all__ = ["Trainer"]

_FOLDER = "pskv"  # within each that the Trainer saves


class Trainer(transformers.Trainer):
    """Trains the model's tables on the servers, beside DistributedDataParallel.

    With `local_sgd`, a dict of LocalSGD's options, it trains by that instead. Every worker must
    call `save_model` on a model with tables.
    """

    def __init__(
        self, *arguments: Any, kv: Store, local_sgd: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        self._adapter = Adapter(kv, local_sgd)
        super().__init__(*arguments, **options)
        self._adapter.check_size(self.args.world_size, "without a GPU, set use_cpu=True")
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ArgumentError("pskv's Trainer does not go with FSDP or DeepSpeed: leave them out")
        if self._adapter.is_local:
            # It would have the workers wait for each other at every step.
            self.args.average_tokens_across_devices = False
        self.add_callback(_Joining(self._adapter))
        clip = self.accelerator.clip_grad_norm_
        self.accelerator.clip_grad_norm_ = lambda parameters, *rest, **options: clip(
            without_tables(parameters), *rest, **options
        )

    def get_train_dataloader(self) -> DataLoader[Any]:
        dataset, args = self.train_dataset, self.args
        if not isinstance(dataset, ShardDataset):
            check_whole_dataset(dataset, self._adapter.kv)
            return super().get_train_dataloader()
        if dataset.batch_size is None:
            raise ArgumentError("the Trainer needs a ShardDataset that has a batch_size")
        loader = DataLoader(
            dataset,
            batch_size=None,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
        )
        check_even_batches(loader, self._adapter.kv)
        whole: DataLoader[Any] = prepare_data_loader(
            loader, num_processes=1, process_index=0, dispatch_batches=False
        )
        return whole

    def _wrap_model(self, model: nn.Module, training: bool = True, *rest: Any, **more: Any) -> Any:
        model = super()._wrap_model(model, training, *rest, **more)
        if not training:
            return model
        adapter = self._adapter
        optimizer: Any = self.optimizer
        bare: Any = self.model
        # An earlier train() has left its wrappers around it.
        while isinstance(optimizer, AcceleratedOptimizer) or getattr(
            optimizer, "_is_adapted", None
        ):
            optimizer = optimizer.optimizer
        if model is bare:
            # An evaluation prepares it too, but with no DistributedDataParallel.
            vars(model).pop("_is_accelerate_prepared", None)
            no_ddp = not adapter.needs_ddp(model)
            model = self.accelerator.prepare_model(model, evaluation_mode=no_ddp)
        is_peft = adapter.is_local and hasattr(bare, "peft_config")
        part = _trained_part(bare) if is_peft else bare
        (self.optimizer,) = adapter.wrap([optimizer], part)
        return model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.is_in_train:
            self._adapter.check_all_alive()
        if self._has_tables():
            self._adapter.save_tables(_folder_in(output_dir or self.args.output_dir))
        super().save_model(output_dir, _internal_call)

    def load_model(self, directory: str | os.PathLike[str]) -> None:
        """Loads the weights and the tables that `save_model` or a checkpoint has. All workers must
        call it, before `train` or `evaluate`."""
        self._load_from_checkpoint(os.fspath(directory))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._adapter.is_local:
            self._adapter.save_round(_folder_in(output_dir))
        super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *rest: Any, **more: Any) -> None:
        self._restore_tables(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, *rest, **more)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and self._adapter.is_local and not self.args.save_only_model:
            self._adapter.restore_round(_folder_in(checkpoint))

    def _load_best_model(self) -> None:
        self._adapter.join()
        self._restore_tables(self.state.best_model_checkpoint)
        super()._load_best_model()
        # LocalSGD would refuse to join weights that the servers do not have.
        self._adapter.wrappers = []

    def _has_tables(self) -> bool:
        return self.model is not None and bool(tables_of(self.model))

    def _restore_tables(self, directory: str | None) -> None:
        if self.model is not None and self._has_tables():
            self._adapter.restore_tables(_folder_in(directory), self.model)


class _Joining(transformers.TrainerCallback):
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._adapter.count_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_last = state.epoch == int(state.epoch) or state.global_step >= state.max_steps
        if is_last or control.should_evaluate:
            self._adapter.end_round()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_evaluate:
            self._adapter.end_round()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._adapter.join()


def _folder_in(directory: str | None) -> str:
    assert directory is not None
    return os.path.join(directory, _FOLDER)


def _trained_part(model: nn.Module) -> nn.Module:
    """The modules that training changes, by the same names. PEFT leaves its base out of saves."""
    buffers = model._buffers.keys() - model._non_persistent_buffers_set
    if buffers or any(each.requires_grad for each in model.parameters(recurse=False)):
        return model
    part = nn.Module()
    part._modules.update((name, _trained_part(each)) for name, each in model.named_children())
    return part
