"""Lightning on two workers: with_lightning.py PHASE FOLDER [BACKEND]."""

import copy
import itertools
import logging
import shutil
import sys
import warnings

import adapted
import checks
import lightning
import pytest
import torch
from adapted import AS_DDP, EPOCHS, FOLDER, LOCAL_SGD, Net, records, refused
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import pskv.torch
from pskv.torch.lightning import Strategy

BACKEND = "pskv" if sys.argv[3:] == ["pskv"] else None
KINDS = {"table": ("rows", None), "local": (None, LOCAL_SGD)}


class Module(lightning.LightningModule):
    def __init__(self, net, make_optimizer=None):
        super().__init__()
        self.net, self.make_optimizer = net, make_optimizer

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self.net(**batch)["loss"], sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        if self.make_optimizer:
            return self.make_optimizer(self)
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def plain_sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.05)


def trainer_of(kv, local_sgd=None, callbacks=(), **options):
    """An epoch has six batches of three for each worker, and so three steps."""
    defaults = {
        "accelerator": "cpu",
        "devices": kv.num_workers,
        "strategy": Strategy(kv, local_sgd=local_sgd, process_group_backend=BACKEND),
        "max_epochs": EPOCHS,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.3,
        "callbacks": [*callbacks],
        "enable_checkpointing": bool(callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "logger": False,
    }
    return lightning.Trainer(**{**defaults, **options})


def loader(**options):
    # A last batch of one record would be too small for BatchNorm.
    return DataLoader(records(), 3, shuffle=True, **options)


def saving(name):
    return [
        ModelCheckpoint(FOLDER / name, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(FOLDER / name, "{epoch}", save_top_k=-1),
    ]


def check_whole_runs_with_checkpoints(kv):
    for name, (key, local_sgd) in KINDS.items():
        net = Net(kv, key, is_noisy=True)
        trainer = trainer_of(kv, local_sgd, saving(name))
        trainer.fit(Module(net), loader())
        adapted.assert_whole(kv, net)
        adapted.remember(kv, name, net)
        trainer.save_checkpoint(FOLDER / f"{name}-final/model.ckpt")


def fit_with_validation(kv, name, folder, path=None):
    key, local_sgd = KINDS[name]
    net, few = Net(kv, key, is_noisy=True), DataLoader(records()[:6], 3)
    saver = ModelCheckpoint(FOLDER / folder, "{step}", save_top_k=-1)
    trainer = trainer_of(kv, local_sgd, [saver], val_check_interval=2)
    trainer.fit(Module(net), loader(), few, ckpt_path=path)
    return net


def check_whole_runs_that_save_after_validation(kv):
    for name in KINDS:
        adapted.remember(
            kv, f"{name}-validated", fit_with_validation(kv, name, f"{name}-validated")
        )


def check_whole_batches_that_had_only_accumulated_are_taken_again(kv):
    def fit(net, folder, path=None):
        saver = ModelCheckpoint(FOLDER / folder, "{step}", save_top_k=-1)
        trainer = trainer_of(kv, None, [saver], val_check_interval=3)
        trainer.fit(Module(net), loader(), DataLoader(records()[:6], 3), ckpt_path=path)
        return copy.deepcopy(net.values())

    whole = fit(Net(kv, "accumulated"), "accumulated")
    resumed = fit(Net(kv, "accumulated"), "taken-again", FOLDER / "accumulated/step=4.ckpt")
    checks.assert_close(resumed, whole, within=0)


def check_whole_rows_that_come_and_go(kv):
    adapted.train_living(
        kv, lambda net: trainer_of(kv, None, saving(net.key)).fit(Module(net), loader())
    )


def check_whole_both_equal_plain_lightning(kv):
    plain = Net(kv)
    trainer_of(kv, strategy="ddp", gradient_clip_val=0).fit(Module(plain, plain_sgd), loader())
    assert not torch.allclose(plain.values()["rows"], Net(kv).values()["rows"], atol=1e-3)
    for key, local_sgd in [(checks.new_key(), None), (None, AS_DDP)]:
        net = Net(kv, key)
        trainer_of(kv, local_sgd, gradient_clip_val=0).fit(Module(net, plain_sgd), loader())
        checks.assert_close(net.values(), plain.values())


def check_whole_the_best_model_comes_back_and_old_folders_go(kv):
    for key, local_sgd in [(checks.new_key(), None), (None, LOCAL_SGD)]:
        folder = FOLDER / f"best-{key}"
        best = ModelCheckpoint(folder, monitor="loss", mode="max", save_last=True)
        trainer, few = trainer_of(kv, local_sgd, [best], val_check_interval=2), records()[:6]
        trainer.fit(Module(Net(kv, key)), loader(), DataLoader(few, 3))
        assert "step=9" not in best.best_model_path
        (result,) = trainer.validate(None, DataLoader(few, 3), "best", verbose=False)
        assert result["loss"] == pytest.approx(best.best_model_score.item(), rel=1e-6)
        assert sorted(each.is_dir() for each in folder.iterdir()) == [False, False, True, True]


def check_whole_a_scaler_skips_a_step(kv):
    for key, local_sgd in [(checks.new_key(), None), (None, LOCAL_SGD)]:
        net, scaler = adapted.overflowing(kv, key)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        trainer_of(kv, local_sgd, plugins=plugins).fit(Module(net), loader())
        adapted.assert_survived_overflow(kv, net, scaler)


def check_whole_two_optimizers_by_hand(kv):
    class Manual(Module):
        def training_step(self, batch):
            self.manual_backward(self.net(**batch)["loss"])
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

    def trained(net, **options):
        module = Manual(net, lambda _: [plain_sgd(net.bag), plain_sgd(net.tower)])
        module.automatic_optimization = False
        options.update(gradient_clip_val=None, accumulate_grad_batches=1)
        trainer_of(kv, **options).fit(module, loader())
        return net.values()

    checks.assert_close(trained(Net(kv, checks.new_key())), trained(Net(kv), strategy="ddp"))


def check_whole_parquet_is_shuffled_anew_and_not_sharded_again(kv):
    net, order = Net(kv, "of parquet"), []
    net.register_forward_pre_hook(lambda _, a, k: order.append(k["number"]), with_kwargs=True)
    data = DataLoader(adapted.shard(kv), None, num_workers=2)
    trainer_of(kv, None, saving("parquet")).fit(Module(net), data)
    adapted.assert_whole(kv, net)
    assert pskv.torch.all_sum(kv, net.seen.total()) == [EPOCHS * adapted.RECORDS]
    assert len({tuple(each.tolist()) for each in order[::5]}) == EPOCHS
    adapted.remember(kv, "parquet", net)


def check_whole_other_combinations_are_refused(kv):
    for wrapper in (pskv.torch.DistributedOptimizer, pskv.torch.LocalSGD):
        module = Module(Net(kv), lambda own, wrapper=wrapper: wrapper(plain_sgd(own), own, kv))
        for options in ({"strategy": "ddp"}, {}):
            with refused(match="return the plain optimizer from configure_optimizers"):
                trainer_of(kv, **options).fit(module, loader())
    with refused(match="nothing would train.*pskv.torch.lightning.Strategy"):
        trainer_of(kv, strategy="ddp").fit(Module(Net(kv, checks.new_key())), loader())
    with refused(match="runs 1 process.*has 2 worker.*set devices"):
        trainer_of(kv, devices=1)
    sampler = pskv.torch.ShardSampler(33, num_parts=kv.num_workers, part_index=kv.rank)
    with refused(match="Lightning would shard it again.*use_distributed_sampler=False"):
        trainer_of(kv).fit(Module(Net(kv)), DataLoader(records(), 3, sampler=sampler))
    with refused(match="their numbers of batches are 5, 4"):
        trainer = trainer_of(kv, use_distributed_sampler=False)
        trainer.fit(Module(Net(kv)), DataLoader(records(), 4, sampler=sampler))
    for share in adapted.own_shares(kv):
        with refused(match="the workers have different datasets"):
            trainer_of(kv).fit(Module(Net(kv)), DataLoader(share, 3))
        with refused(match="the workers have different datasets"):
            trainer_of(kv).validate(Module(Net(kv)), DataLoader(share, 3))
    with refused(match="different datasets or samplers.*use_distributed_sampler=False"):
        sampler = torch.utils.data.SubsetRandomSampler(range(kv.rank, 32, 2))
        trainer_of(kv).fit(Module(Net(kv)), DataLoader(records(), 4, sampler=sampler))
    trainer = trainer_of(kv, max_steps=1)
    trainer.fit(Module(Net(kv, checks.new_key())), loader())
    with refused(match="saves to directories, and not to memory://model.ckpt"):
        trainer.save_checkpoint("memory://model.ckpt")


def check_resumed_with_the_same_ttl_or_another(kv):
    def resume(net):
        trainer_of(kv).fit(Module(net), loader(), ckpt_path=FOLDER / net.key / "step=4.ckpt")

    adapted.resume_living(kv, resume)


def check_resumed_runs_equal_unbroken_ones(kv):
    for name, (key, local_sgd) in KINDS.items():
        # Within a round, at its end, after an epoch's last batch, and after the epoch.
        for file in ("step=1", "step=2", "step=3", "step=4", "step=8", "epoch=0", "epoch=1"):
            net, data = Net(kv, key, is_noisy=True), loader(num_workers=file == "epoch=0")
            path = FOLDER / name / f"{file}.ckpt"
            trainer_of(kv, local_sgd).fit(Module(net), data, ckpt_path=path)
            adapted.assert_as_remembered(name, net, f"{name} from {file}")


def check_resumed_parquet_goes_on_in_mid_epoch(kv):
    net, data = Net(kv, "of parquet"), DataLoader(adapted.shard(kv), None, num_workers=2)
    trainer_of(kv).fit(Module(net), data, ckpt_path=FOLDER / "parquet/step=4.ckpt")
    adapted.assert_as_remembered("parquet", net)


def check_resumed_after_validation(kv):
    for name, step in itertools.product(KINDS, (2, 3, 4)):
        path = FOLDER / f"{name}-validated/step={step}.ckpt"
        net = fit_with_validation(kv, name, f"again-{name}-{step}", path)
        adapted.assert_as_remembered(f"{name}-validated", net, path)


def check_resumed_by_steps_too(kv):
    for file in ("step=2", "step=3", "epoch=0"):
        net = Net(kv, "rows", is_noisy=True)
        trainer = trainer_of(kv, max_epochs=-1, max_steps=3 * EPOCHS)
        trainer.fit(Module(net), loader(), ckpt_path=FOLDER / "table" / f"{file}.ckpt")
        adapted.assert_as_remembered("table", net, file)


def check_resumed_other_batches_begin_the_epoch_again(kv):
    for size, (file, epochs) in itertools.product(
        (3, 11), {"step=2": 3, "step=3": 2, "epoch=0": 2, "step=4": 2}.items()
    ):
        net, data = Net(kv, "rows", is_noisy=True), DataLoader(records() * 2, size, shuffle=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer_of(kv).fit(Module(net), data, ckpt_path=FOLDER / "table" / f"{file}.ckpt")
        counts = pskv.torch.all_sum(kv, *(net.seen[number] for number in range(adapted.RECORDS)))
        assert set(counts) == {2 * epochs}, (size, file, counts)
        is_told = any("that epoch begins again" in str(each.message) for each in caught)
        assert is_told == (kv.rank == 0 and file in ("step=2", "step=4"))


def check_resumed_a_saved_model_loads_with_no_job(kv):
    file = torch.load(FOLDER / "table-final/model.ckpt")
    with pskv.attach(checkpoint=FOLDER / "table-final" / file["pskv"]["folder"]) as saved:
        net = Net(saved, "rows", is_noisy=True)
        Module(net).load_state_dict(file["state_dict"])
        adapted.assert_as_remembered("table", net)


def check_resumed_a_saved_model_loads(kv):
    for name, (key, _) in KINDS.items():
        net, path = Net(kv, key, is_noisy=True), FOLDER / f"{name}-final/model.ckpt"
        trainer_of(kv).validate(Module(net), DataLoader(records(), 3), path, verbose=False)
        adapted.assert_as_remembered(name, net)


def check_resumed_a_file_without_its_folder_is_refused(kv):
    path = shutil.copy(FOLDER / "table/step=1.ckpt", FOLDER / f"copy-{kv.rank}.ckpt")
    with pytest.raises(pskv.DataError, match=r"step=1\.ckpt\.pskv-"):
        trainer_of(kv).fit(Module(Net(kv, "rows", is_noisy=True)), loader(), ckpt_path=path)


def check_killed_while_it_overwrites_a_saved_model(kv):
    name = sys.argv[3]
    key, local_sgd = KINDS[name]
    trainer = trainer_of(kv, local_sgd)
    trainer.fit(Module(Net(kv, key)), loader())
    trainer.save_checkpoint(FOLDER / f"{name}-final/model.ckpt")


logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", module="lightning")
adapted.run(globals())
