"""Hugging Face's Trainer on two workers: with_transformers.py PHASE FOLDER [BACKEND]."""

import copy
import subprocess
import sys

import adapted
import checks
import datasets
import pytest
import safetensors.torch
import torch
import transformers
from accelerate import Accelerator
from adapted import AS_DDP, EPOCHS, FOLDER, LOCAL_SGD, Net, records, refused
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, default_collate

import pskv.torch
from pskv.torch.transformers import Trainer

PLAIN_SGD = {"optim": "sgd", "max_grad_norm": 0}
# An epoch has six batches of three for each worker, and so three steps.
KINDS = {
    "table": ("rows", None),
    "local": (None, LOCAL_SGD),
}


def arguments(name, **options):
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": EPOCHS,
        "learning_rate": 0.05,
        "max_grad_norm": 0.3,
        "save_steps": 1,
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
        "label_names": ["labels"],
    }
    return transformers.TrainingArguments(FOLDER / name, **{**defaults, **options})


def trainer_of(kv, name, net, local_sgd=None, data=None, **options):
    given = {"train_dataset": data or records(), "eval_dataset": records()[:7]}
    return Trainer(net, arguments(name, **options), **given, kv=kv, local_sgd=local_sgd)


def check_whole_runs_with_checkpoints(kv):
    for name, (key, local_sgd) in KINDS.items():
        net = Net(kv, key, is_noisy=True)
        trainer = trainer_of(kv, name, net, local_sgd, eval_strategy="steps", eval_steps=5)
        trainer.train()
        adapted.assert_whole(kv, net)
        adapted.remember(kv, name, net)
        trainer.save_model(FOLDER / f"{name}-final")


def check_whole_rows_that_come_and_go(kv):
    adapted.train_living(kv, lambda net: trainer_of(kv, net.key, net).train())


def padded(kv):
    net = Net(kv)
    net.bag = pskv.torch.EmbeddingBag(None, 4, kv, "padded", padding_idx=0, ttl=1000)
    return trainer_of(kv, "padded", net, save_strategy="no", num_train_epochs=1)


def check_whole_a_model_is_saved_for_a_later_job_to_overwrite(kv):
    trainer = padded(kv)
    trainer.train()
    trainer.save_model()


def check_whole_both_equal_the_plain_trainer(kv):
    plain, options = Net(kv), {**PLAIN_SGD, "save_strategy": "no"}
    transformers.Trainer(plain, arguments("plain", **options), train_dataset=records()).train()
    assert not torch.allclose(plain.values()["rows"], Net(kv).values()["rows"], atol=1e-3)
    for key, local_sgd in [(checks.new_key(), None), (None, AS_DDP)]:
        net = Net(kv, key)
        trainer = trainer_of(kv, "equal", net, local_sgd, **options)
        trainer.evaluate()
        trainer.train()
        checks.assert_close(net.values(), plain.values())
        is_ddp = isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert is_ddp == (local_sgd is None)


def check_whole_the_best_model_comes_back(kv):
    for key, local_sgd in [(checks.new_key(), None), (None, LOCAL_SGD)]:
        options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
        options.update(greater_is_better=True, save_total_limit=2)
        trainer = trainer_of(kv, f"best-{key}", Net(kv, key), local_sgd, **options)
        trainer.train()
        assert trainer.state.best_global_step < trainer.state.global_step
        assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def check_whole_another_trainer_takes_the_adapter(kv):
    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    net, options = Net(kv, checks.new_key()), {"use_cpu": True, "save_strategy": "no"}
    args = transformers.Seq2SeqTrainingArguments(FOLDER / "both", disable_tqdm=True, **options)
    args.per_device_train_batch_size, args.num_train_epochs = 3, EPOCHS
    Both(net, args, train_dataset=records(), kv=kv).train()
    adapted.assert_whole(kv, net)


def check_whole_a_scaler_skips_a_step(kv):
    for key, local_sgd in [(checks.new_key(), None), (None, LOCAL_SGD)]:
        net, scaler = adapted.overflowing(kv, key)
        options = {"max_grad_norm": 0, "optim": "adamw_torch", "logging_steps": 1}
        trainer = trainer_of(kv, "scaled", net, local_sgd, save_strategy="no", **options)
        trainer.accelerator.scaler = scaler  # Accelerate makes none for a CPU
        trainer.train()
        adapted.assert_survived_overflow(kv, net, scaler)


def check_whole_a_model_of_only_a_table_trains_twice(kv):
    net = Net(kv, checks.new_key())
    net.tower.requires_grad_(False)
    trainer = trainer_of(kv, "twice", net, save_strategy="no")
    for number in (1, 2):
        trainer.train()
        assert kv.version(net.key) == number * 3 * EPOCHS
    adapted.assert_whole(kv, net, 2 * EPOCHS)


def check_whole_parquet_is_not_sharded_again(kv):
    net = Net(kv, "of parquet")
    trainer_of(kv, "parquet", net, data=adapted.shard(kv), dataloader_num_workers=2).train()
    adapted.assert_whole(kv, net)
    assert pskv.torch.all_sum(kv, net.seen.total()) == [EPOCHS * adapted.RECORDS]
    adapted.remember(kv, "parquet", net)


def check_whole_parquet_is_evaluated_with_each_row_once(kv):
    net = Net(kv, checks.new_key())
    checks.seeded(lambda: [each.data.normal_() for each in net.tower.parameters()])
    whole = net.eval()(**default_collate(records()))
    output = trainer_of(kv, "evaluated", net).predict(adapted.shard(kv))
    checks.assert_close(output.metrics["test_loss"], whole["loss"].item())
    checks.assert_close(sorted(output.predictions.tolist()), sorted(whole["scores"].tolist()))


def check_whole_a_pretrained_model_saves_and_loads_only_with_its_tables(kv):
    class Pretrained(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.post_init()
            self.net = Net(kv, "pretrained")

        def forward(self, number, ids, labels):
            return self.net(number, ids, labels)

    model, folder = Pretrained(transformers.PreTrainedConfig()), FOLDER / "pretrained"
    trainer = trainer_of(kv, "pretrained", model, save_strategy="no", num_train_epochs=1)
    trainer.train()
    trainer.save_model()
    saved = copy.deepcopy(model.net.values())
    with refused(match=r"would leave out the tables.*trainer\.save_model"):
        model.save_pretrained(folder)
    trainer.train()
    with refused(match=r"as from_pretrained does.*load_model\(\)"):
        Pretrained.from_pretrained(folder)
    trainer.load_model(folder)
    checks.assert_close(model.net.values(), saved, within=0)


def check_whole_other_combinations_are_refused(kv):
    def plain(net, data=None, kind=transformers.Trainer, **options):
        args = arguments("refused", save_strategy="no")
        kind(net, args, train_dataset=data or records(), **options).train()

    class Sampling(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return pskv.torch.ShardSampler(33, num_parts=kv.num_workers, part_index=kv.rank)

    for wrapper in (pskv.torch.DistributedOptimizer, pskv.torch.LocalSGD):
        net = Net(kv)
        optimizers = wrapper(checks.sgd(net), net, kv), None
        with refused(match="give the plain optimizer to pskv.torch.transformers.Trainer"):
            plain(net, optimizers=optimizers)
        with refused(match="the adapter wraps the optimizer itself"):
            plain(Net(kv), kind=Trainer, kv=kv, local_sgd={}, optimizers=optimizers)
    with refused(match="nothing would train.*use pskv.torch.transformers.Trainer"):
        plain(Net(kv, checks.new_key()))
    with refused(match="needs the servers at every step"):
        plain(Net(kv, checks.new_key()), kind=Trainer, kv=kv, local_sgd={})
    with refused(match="ShardSampler is one of 2 parts, and Accelerate.*would shard it again"):
        plain(Net(kv), kind=Sampling)
    arrow = datasets.Dataset.from_list(records()[:32]).with_format("torch")
    plain(Net(kv), arrow, kind=Trainer, kv=kv)
    for share in (*adapted.own_shares(kv), arrow.shard(2, kv.rank)):
        with refused(match="the workers have different datasets"):
            plain(Net(kv), share, kind=Trainer, kv=kv)
        with refused(match="the workers have different datasets"):
            Trainer(Net(kv), arguments("refused"), kv=kv).evaluate(share)
    for options in ({}, {"num_workers": 1, "multiprocessing_context": "spawn"}):
        loader = Accelerator(cpu=True).prepare(DataLoader(adapted.shard(kv), 1, **options))
        if kv.rank == 0:  # which reads for all
            with refused(match="ShardDataset is one of 2 parts"):
                next(iter(loader))


def check_whole_accelerate_needs_no_adapter(kv):
    def train(net):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, loader = accelerator.prepare(net, DataLoader(records(), 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if net.key:
            with refused(match=r"wrap the plain optimizer, and then prepare\(\) the wrapper"):
                pskv.torch.DistributedOptimizer(accelerator.prepare_optimizer(optimizer), model, kv)
            optimizer = pskv.torch.DistributedOptimizer(optimizer, model, kv)
        optimizer = accelerator.prepare(optimizer)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        return net.values()

    checks.assert_close(train(Net(kv, "accelerated")), train(Net(kv)))
    assert kv.version("accelerated") == 3


def check_whole_accelerate_is_refused_shares_that_it_would_shard_again(kv):
    def first_step(data, sampler=None):
        accelerator, net = Accelerator(cpu=True), torch.nn.Linear(1, 1)
        model, loader = accelerator.prepare(
            net, DataLoader(data, 2, sampler=sampler, collate_fn=len)
        )
        optimizer = pskv.torch.DistributedOptimizer(checks.sgd(model), model, kv)
        for _ in loader:
            model(torch.ones(1)).backward()
            optimizer.step()
        assert optimizer.steps == 4

    numbers = torch.arange(32.0)
    tensors = torch.utils.data.TensorDataset(numbers[kv.rank :: 2])
    for share in (*adapted.own_shares(kv), tensors, numbers.numpy()[kv.rank :: 2]):
        with refused(match="different datasets.*--no-torchrun-variables"):
            first_step(share)
    for sampler in (DistributedSampler(numbers), SubsetRandomSampler(range(kv.rank, 32, 2))):
        with refused(match=r"different datasets or samplers.*do not prepare\(\)"):
            first_step(numbers, sampler)
    # Equal records, which print differently in each process.
    record = {"set": {"a", "b", "c"}, "object": object(), "sparse": numbers.to_sparse()}
    whole = adapted.Plain([{**record, "path": f"/disk{kv.rank}/1.png"}] * 16)
    first_step(whole.items, SubsetRandomSampler([*range(kv.rank, 16), *range(kv.rank)]))
    whole.cache = [kv.rank] * 16
    first_step(whole)


def check_resumed_with_the_same_ttl_or_another(kv):
    def resume(net):
        trainer_of(kv, "again", net).train(str(FOLDER / net.key / "checkpoint-4"))

    adapted.resume_living(kv, resume)


def check_resumed_runs_equal_unbroken_ones(kv):
    for name, (key, local_sgd) in KINDS.items():
        # Within a round, at its end, at an epoch's, after an evaluation, and at the very end.
        for step in (1, 2, 3, 5, 7, 9):
            net = Net(kv, key, is_noisy=True)
            trainer = trainer_of(kv, "again", net, local_sgd, eval_strategy="steps", eval_steps=5)
            trainer.train(str(FOLDER / name / f"checkpoint-{step}"))
            adapted.assert_as_remembered(name, net, f"{name} from step {step}")


def check_resumed_parquet_goes_on_in_mid_epoch(kv):
    net = Net(kv, "of parquet")
    trainer = trainer_of(kv, "again", net, data=adapted.shard(kv), dataloader_num_workers=2)
    trainer.train(str(FOLDER / "parquet/checkpoint-4"))
    adapted.assert_as_remembered("parquet", net)


def check_resumed_an_overwritten_model_keeps_no_deleted_id_and_no_random_padding(kv):
    trainer, file = padded(kv), FOLDER / f"padded-{kv.rank}.safetensors"
    assert any((FOLDER / "padded/pskv").glob("checkpoint-*"))
    kv.delete_rows("padded", [0, 1])
    kv.barrier()
    assert kv.pull_rows("padded", [0, 2]).all()
    trainer.save_model()
    kv.barrier()
    (only,) = (FOLDER / "padded/pskv").glob("checkpoint-*")
    subprocess.run(["pskv-worker", "checkpoint", "export", only, file, "padded"], check=True)
    tensors = safetensors.torch.load_file(file)
    assert tensors["padded.ids"][:2].tolist() == [0, 2]
    assert tensors["padded.rows"][:2].any(1).tolist() == [False, True]
    trainer.load_model(FOLDER / "padded")


def check_resumed_other_batches_are_refused(kv):
    def resume(name, key, **options):
        trainer = trainer_of(kv, "again", Net(kv, key, is_noisy=key == "rows"), **options)
        trainer.train(str(FOLDER / name / "checkpoint-4"))

    for options in (
        {"data": records()[1:]},
        {"per_device_train_batch_size": 2},
        {"gradient_accumulation_steps": 3},
    ):
        with pytest.raises(pskv.MismatchError, match=r"with 2 worker\(s\), 6 batches.*load_model"):
            resume("table", "rows", **options)
    for options in ({"data": adapted.shard(kv, 1), "dataloader_num_workers": 2}, {}):
        with pytest.raises(pskv.MismatchError, match="33 rows of Parquet"):
            resume("parquet", "of parquet", **{"data": adapted.shard(kv), **options})
    resume("table", "rows", data=records()[1:], ignore_data_skip=True)


def check_resumed_a_saved_model_loads_with_no_job(kv):
    with pskv.attach(checkpoint=FOLDER / "table-final/pskv") as saved:
        net = Net(saved, "rows", is_noisy=True)
        net.load_state_dict(safetensors.torch.load_file(FOLDER / "table-final/model.safetensors"))
        adapted.assert_as_remembered("table", net)


def check_resumed_a_saved_model_loads(kv):
    for name, (key, _) in KINDS.items():
        net = Net(kv, key, is_noisy=True)
        trainer_of(kv, "again", net).load_model(FOLDER / f"{name}-final")
        adapted.assert_as_remembered(name, net)


def check_killed_while_it_overwrites_a_saved_model(kv):
    name = sys.argv[3]
    key, local_sgd = KINDS[name]
    trainer = trainer_of(kv, "killed", Net(kv, key), local_sgd, save_strategy="no")
    trainer.train()
    trainer.save_model(FOLDER / f"{name}-final")


if sys.argv[3:] == ["pskv"]:
    torch.distributed.init_process_group("pskv")
adapted.run(globals())
torch.distributed.destroy_process_group()
