"""A checkpoint of the wrappers of pskv 0.1.0: first_version.py FOLDER.

That version ran `write` on two workers. The folder must never be written again.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import checks
import pytest
import safetensors.torch
import torch
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD

PADDING = 2
KINDS = {
    "default": (DistributedOptimizer, {}),
    "on_servers": (DistributedOptimizer, {"on_servers": True}),
    "local": (LocalSGD, {"local_steps": 2}),
}


class Model(nn.Module):
    def __init__(self, kv, kind, changed, **options):
        super().__init__()
        # Such a checkpoint cannot tell to which of several groups each lost parameter belonged.
        if changed and kind != "default":
            self.gained = nn.Linear(2, 2)
        else:
            self.lost = nn.Linear(2, 2)
        if kind == "local":
            self.table = nn.Embedding(9, 6)
        else:
            self.table = pskv.torch.Embedding(9, 6, kv, f"{kind}_table", **options)
        self.first, self.tied, self.frozen = (nn.Linear(6, 6) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        if kind == "default":
            self.same_table = pskv.torch.EmbeddingBag(9, 6, kv, f"{kind}_table", **options)
        self.register_buffer("mask", torch.rand(6) > 0.5)
        self.register_buffer("phase", torch.randn(2, dtype=torch.complex64))

    def forward(self, inputs):
        hidden = inputs + self.table((inputs[:, 0] * 9).long() % 9)
        return (self.tied(self.frozen(self.first(hidden)).tanh()) + self.mask)[:, :3]


def groups_of(model, kind):
    if kind == "default":  # a table's parameter had one dimension, and has two
        return [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
    # One group is in the model's order, and the other is not.
    late = [model.tied.bias, model.first.bias]
    early = [each for each in model.parameters() if all(each is not other for other in late)]
    return [{"params": early}, {"params": late, "lr": 0.03}]


class Run:
    def __init__(self, kv, seed, compiled=False, changed=False, **table_options):
        torch.manual_seed(seed)
        self.kv, self.models, self.optimizers = kv, [], []
        for kind, (wrap, options) in KINDS.items():
            model = Model(kv, kind, changed, **table_options)
            if compiled:
                model.first = torch.compile(model.first, backend="eager")
            adam = optim.Adam(groups_of(model, kind), lr=0.01)
            shown = torch.compile(model, backend="eager") if compiled else model
            self.optimizers.append(wrap(adam, shown, kv, name=kind, **options))
            self.models.append(model)
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.9)
        self.average = nn.Linear(2, 2)
        average = torch.compile(self.average, backend="eager") if compiled else self.average
        self.others = self.scheduler, average, *self.optimizers[1:]

    def train(self, steps):
        for step in steps:
            for model, optimizer in zip(self.models, self.optimizers):
                checks.train(self.kv, model, optimizer, [step])
            self.scheduler.step()

    def outcome(self):
        values = {"average": self.average.weight.detach().clone()}
        for kind, model in zip(KINDS, self.models):
            with torch.no_grad():
                values[f"{kind} rows"] = model.table(torch.arange(9))
            for name, each in model.state_dict().items():
                if name.split(".")[0] in ("first", "tied", "frozen", "mask", "phase"):
                    values[f"{kind} {name.replace('_orig_mod.', '')}"] = each.clone()
        return values


def write(kv, folder):
    run = Run(kv, seed=0, compiled=True)
    run.train(range(4))
    run.optimizers[0].save(folder, *run.others, position=10 + kv.rank)
    saved = run.outcome()
    run.train(range(4, 8))
    if kv.rank == 0:
        torch.save([saved, run.outcome()], folder / "expected.pt")


def resume(kv, folder):
    saved, later = torch.load(folder / "expected.pt")
    run = Run(kv, seed=1)
    assert run.optimizers[0].restore(folder, *run.others) == 10 + kv.rank
    checks.assert_close(run.outcome(), saved, within=0)
    run.train(range(4, 8))
    checks.assert_close(run.outcome(), later, within=1e-12)
    run.optimizers[2].join()


def export_with_padding(folder):
    """That version kept a random row on the servers for the padding, like any of these."""
    with pskv.create("local", settings={"DMLC_NUM_WORKER": 1}) as kv:
        run = Run(kv, seed=1, padding_idx=PADDING)
        with pytest.warns(UserWarning, match="saved by 2 workers"):
            run.optimizers[0].restore(folder, *run.others)
        with tempfile.TemporaryDirectory() as new:
            run.optimizers[0].save(new, *run.others)
            subprocess.run(["pskv-worker", "checkpoint", "export", new, f"{new}/out"], check=True)
            tensors = safetensors.torch.load_file(f"{new}/out")
            run.optimizers[0].restore(new, *run.others)
        for kind in "default", "on_servers":
            expected = torch.load(folder / "expected.pt")[0][f"{kind} rows"]
            assert expected[PADDING].all()
            expected[PADDING] = 0
            ids = tensors[f"{kind}_table.ids"].long()
            assert PADDING in ids
            checks.assert_close(tensors[f"{kind}_table.rows"], expected[ids], within=0)
            checks.assert_close(run.outcome()[f"{kind} rows"], expected, within=0)
        assert not [name for name in tensors if "#" in name]


def train_alone(folder, changed):
    """The layers that are gained and lost take no part in the output."""
    with pskv.create("local", settings={"DMLC_NUM_WORKER": 1}) as kv:
        run = Run(kv, seed=1, changed=changed)
        with pytest.warns(UserWarning, match="saved by 2 workers"):
            run.optimizers[0].restore(folder, *run.others, partial=changed)
        run.train(range(4, 8))
        return run.outcome()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    sample = Path(sys.argv[1])
    with pskv.create() as kv:
        resume(kv, sample)
    export_with_padding(sample)
    checks.assert_close(train_alone(sample, changed=True), train_alone(sample, False), within=0)
