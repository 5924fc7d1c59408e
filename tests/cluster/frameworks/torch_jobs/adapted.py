"""What the jobs of Hugging Face's Trainer and of Lightning share: 33 records, and a tiny model.

A job's first argument is its phase. "whole" trains without a break, and leaves checkpoints and its
results in the working directory; "resumed" is another job, which goes on from those.
"""

import collections
import functools
import os
import signal
import sys
from pathlib import Path

import checks
import pytest
import torch
from torch import nn

import pskv
import pskv.torch

RECORDS, EPOCHS, ROWS = 33, 3, 40
# Rounds of two steps do not end with an epoch, which has three.
LOCAL_SGD = {"local_steps": 2, "outer_lr": 0.9, "outer_momentum": 0.5}
# With plain SGD, this is the mean of the gradients.
AS_DDP = {"local_steps": 1, "outer_lr": 1, "outer_momentum": 0}
PHASE, FOLDER = sys.argv[1], Path(sys.argv[2])
refused = functools.partial(pytest.raises, pskv.ArgumentError)


def records():
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "number": torch.tensor(number),
            "ids": torch.randint(ROWS, (3,), generator=generator),
            "labels": torch.randn(1, generator=generator),
        }
        for number in range(RECORDS)
    ]


class Net(nn.Module):
    """With a `key`, its embedding is a table. Every rank begins with other dense weights."""

    def __init__(self, kv, key=None, is_noisy=False, **options):
        super().__init__()
        rows = checks.seeded(lambda: torch.randn(ROWS, 4))
        self.kv, self.key, self.seen = kv, key, collections.Counter()
        self.bag = nn.EmbeddingBag.from_pretrained(rows, freeze=False)
        if key:
            self.bag = pskv.torch.EmbeddingBag(ROWS, 4, kv, key, weight=rows, **options).double()
        torch.manual_seed(kv.rank)
        noise = [nn.Dropout(0.2), nn.BatchNorm1d(6)] if is_noisy else [nn.Identity()] * 2
        self.tower = nn.Sequential(nn.Linear(4, 6), *noise, nn.Tanh(), nn.Linear(6, 1))

    def forward(self, number, ids, labels):
        if self.training:
            self.seen.update(number.tolist())
            die_if_due(self.kv, self.seen.total())
        inputs = self.bag(*ids) if isinstance(ids, (list, tuple)) else self.bag(ids)
        scores = self.tower(inputs).flatten()
        return {"loss": (scores - labels.flatten()).square().mean(), "scores": scores}

    def values(self):
        rows = (self.bag.to_torch() if self.key else self.bag).weight.detach()
        return {"rows": rows, **self.tower.state_dict()}


def living(kv, key, ttl=1):
    """A Net whose rows have 16 bits, expire, and must then be admitted again."""
    return Net(kv, key, dtype=torch.bfloat16, min_count=2, ttl=ttl)


def train_living(kv, train):
    """`train(net)` is a whole run, which leaves checkpoints under the name of the net's key."""
    for key in "same-ttl", "longer-ttl":
        train(net := living(kv, key))
        remember(kv, key, net)
        assert kv.table_stats(key).expired


def resume_living(kv, resume):
    """`resume(net)` goes on from the fourth step of that run. Call this before any other restore,
    which would create the tables with their saved ttl."""
    same, net = living(kv, "same-ttl"), living(kv, "longer-ttl", 100)
    resume(same)
    assert_as_remembered(same.key, same)
    expired = kv.table_stats(same.key).expired
    resume(net)
    assert kv.describe(net.key).ttl == 100 and 0 < kv.table_stats(net.key).expired < expired


def overflowing(kv, key):
    """A Net whose gradients overflow in the first step of rank 1 alone, and a scaler for it."""
    net = Net(kv, key)
    is_due = lambda: kv.rank == 1 and net.seen.total() <= 3  # noqa: E731
    net.tower.register_forward_hook(lambda _, __, out: out * torch.inf if is_due() else out)
    return net, torch.amp.GradScaler("cpu")


def assert_survived_overflow(kv, net, scaler):
    assert_whole(kv, net)
    assert all(each.isfinite().all() for each in net.values().values())
    assert (scaler.get_scale() < 2**16) == (kv.rank == 1 or net.key is not None)
    assert net.key is None or kv.version(net.key) == 3 * EPOCHS - 1


def die_if_due(kv, count):
    """In the phase "killed-R", rank R dies in its second epoch."""
    if f"killed-{kv.rank}" == PHASE and count > 24 and not kv.restarted:
        os.kill(os.getpid(), signal.SIGKILL)


def assert_whole(kv, net, epochs=EPOCHS):
    """The ranks end equal, and have trained on every record in every epoch."""
    checks.assert_same_everywhere(kv, net.values())
    counts = pskv.torch.all_sum(kv, *(net.seen[number] for number in range(RECORDS)))
    # The framework fills the last batches of an epoch with records that it has had.
    assert min(counts) == epochs and sum(counts) <= epochs * (RECORDS + 3), counts


def remember(kv, name, net):
    if kv.rank == 0:
        torch.save(net.values(), FOLDER / f"{name}.pt")


def assert_as_remembered(name, net, what=""):
    checks.assert_close(net.values(), torch.load(FOLDER / f"{name}.pt"), what, within=0)


def write_parquet(kv):
    import pyarrow.parquet

    path = FOLDER / f"records-{kv.rank}.parquet"
    rows = [{name: each.squeeze().tolist() for name, each in row.items()} for row in records()]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=10)
    return path


def shard(kv, seed=0):
    """The parts have 17 and 16 rows, of which 16 would fill their batches."""
    part = {"num_parts": kv.num_workers, "part_index": kv.rank}
    return pskv.torch.ShardDataset(write_parquet(kv), **part, batch_size=4, seed=seed)


class Plain(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def own_shares(kv):
    """As a program cuts them that thinks it must."""
    subset = torch.utils.data.Subset(records(), range(kv.rank, 32, 2))
    half = records()[kv.rank : 32 : 2]
    return (
        records()[kv.rank :: 2],
        half,
        subset,
        torch.utils.data.ConcatDataset([half]),
        Plain(half),
    )


def run(namespace):
    """Runs the checks whose names start with the phase."""
    prefix = f"check_{PHASE.partition('-')[0]}_"
    checks.run({name: each for name, each in namespace.items() if name.startswith(prefix)})
