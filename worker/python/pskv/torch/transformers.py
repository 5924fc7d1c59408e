"""Hugging Face's Trainer, with tables or LocalSGD. See docs/frameworks.md."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import transformers
from accelerate.data_loader import prepare_data_loader
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import gather_object, send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import nested_concat

from .._errors import ArgumentError, MismatchError
from .._store import Store
from ._adapter import Adapter, tables_of, without_tables
from ._data import ShardDataset
from ._loaders import check_even_batches, describe_batches
from ._own_shares import check_whole

__all__ = ["Trainer"]

_FOLDER = "pskv"  # within each that the Trainer saves
_BATCHES_FILE = "pskv_batches.txt"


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
        self._batches = ""  # describes those of the present run
        self._guard_save_pretrained()
        self.add_callback(_Joining(self._adapter))
        clip = self.accelerator.clip_grad_norm_
        self.accelerator.clip_grad_norm_ = lambda parameters, *rest, **options: clip(
            without_tables(parameters), *rest, **options
        )

    # ---- Data ----

    def get_train_dataloader(self) -> DataLoader[Any]:
        kv = self._adapter.kv
        loader = super().get_train_dataloader()
        check_whole(self.train_dataset, loader, kv)
        steps = self.args.gradient_accumulation_steps
        self._batches = f"{describe_batches([loader], kv)}, {steps} to a step"
        return loader

    def _get_dataloader(self, dataset: Any, *rest: Any, **more: Any) -> DataLoader[Any]:
        if not isinstance(dataset, ShardDataset):
            return super()._get_dataloader(dataset, *rest, **more)
        if dataset.batch_size is None:
            raise ArgumentError("the Trainer needs a ShardDataset that has a batch_size")
        loader = DataLoader(
            dataset,
            batch_size=None,
            num_workers=self.args.dataloader_num_workers,
            pin_memory=self.args.dataloader_pin_memory,
            prefetch_factor=self.args.dataloader_prefetch_factor,
        )
        check_even_batches(loader, self._adapter.kv)
        whole: DataLoader[Any] = prepare_data_loader(
            loader, num_processes=1, process_index=0, dispatch_batches=False
        )
        return whole

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        part = getattr(getattr(dataloader, "dataset", None), "_source", None)
        return getattr(part, "total_rows", None) or super().num_examples(dataloader)

    def evaluation_loop(self, dataloader: DataLoader[Any], *rest: Any, **more: Any) -> Any:
        dataset = getattr(dataloader, "dataset", None)
        check_whole(dataset, dataloader, self._adapter.kv)
        if not isinstance(dataset, ShardDataset):
            return super().evaluation_loop(dataloader, *rest, **more)
        # The Trainer expects all batches to have this size, and repeats a loss that often.
        self.gather_function = _gather_uneven
        size, self.args.per_device_eval_batch_size = self.args.per_device_eval_batch_size, 1
        try:
            output = super().evaluation_loop(dataloader, *rest, **more)
        finally:
            self.gather_function = self.accelerator.gather_for_metrics
            self.args.per_device_eval_batch_size = size
        return output._replace(num_samples=self.num_examples(dataloader))

    def prediction_step(self, model: nn.Module, inputs: Any, *rest: Any, **more: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *rest, **more)
        if loss is not None and self.gather_function is _gather_uneven:
            loss = loss.expand(next(len(e) for e in inputs.values() if isinstance(e, Tensor)))
        return loss, logits, labels

    # ---- The model and its optimizer ----

    def _wrap_model(self, model: nn.Module, training: bool = True, *rest: Any, **more: Any) -> Any:
        model = super()._wrap_model(model, training, *rest, **more)
        if not training:
            return model
        adapter = self._adapter
        optimizer: Any = self.optimizer
        bare: Any = self.model
        # An earlier train() has left its wrappers around it.
        while isinstance(optimizer, AcceleratedOptimizer) or vars(optimizer).get("_is_adapted"):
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

    # ---- Checkpoints ----

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.is_in_train:
            self._adapter.check_all_alive()
        folder = _folder_in(output_dir or self.args.output_dir)
        if self._has_tables():
            self._adapter.save_tables(folder)
            vars(self.model).pop("save_pretrained", None)
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            self._guard_save_pretrained()
        if self._has_tables():
            self._adapter.remove_overwritten(folder)

    def load_model(self, directory: str | os.PathLike[str]) -> None:
        """Loads the weights and the tables that `save_model` or a checkpoint has. All workers must
        call it, before `train` or `evaluate`."""
        self._load_from_checkpoint(os.fspath(directory))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._adapter.is_local:
            self._adapter.save_round(_folder_in(output_dir))
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            Path(output_dir, _BATCHES_FILE).write_text(self._batches)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *rest: Any, **more: Any) -> None:
        self._restore_tables(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, *rest, **more)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # The Trainer works out the epoch and the place in it from the number of steps.
        noted = None if checkpoint is None else Path(checkpoint, _BATCHES_FILE)
        was = noted.read_text() if noted and noted.exists() else self._batches
        if was != self._batches and not self.args.ignore_data_skip:
            raise MismatchError(
                f"{checkpoint} was saved with {was}, but this run has {self._batches}, so it "
                "would leave records out: resume as it was saved, or call load_model() and train "
                "anew. With ignore_data_skip=True, it begins the epoch that its steps add up to"
            )
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and self._adapter.is_local and not self.args.save_only_model:
            self._adapter.restore_round(_folder_in(checkpoint))

    def _load_best_model(self) -> None:
        self._adapter.join()
        self._restore_tables(self.state.best_model_checkpoint)
        super()._load_best_model()
        # LocalSGD would refuse to join weights that the servers do not have.
        self._adapter.wrappers = []

    def _guard_save_pretrained(self) -> None:
        if self._has_tables() and hasattr(self.model, "save_pretrained"):
            vars(self.model)["save_pretrained"] = _refuse_save_pretrained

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


def _refuse_save_pretrained(*arguments: object, **options: object) -> NoReturn:
    raise ArgumentError(
        "save_pretrained would leave out the tables, whose rows are on the servers: call "
        "trainer.save_model(directory) in every worker"
    )


def _gather_uneven(tensors: Any) -> Any:
    return functools.reduce(nested_concat, gather_object([send_to_device(tensors, "cpu")]))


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
