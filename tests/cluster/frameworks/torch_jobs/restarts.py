"""Workers that die and are restarted, with every kind of wrapper at once: restarts.py FOLDER.

Rank 0 dies in the middle of epoch 1. Rank 1 dies while it sends its state in the join of epoch 3.
"""

import os
import signal
import sys
from pathlib import Path

import checks
import torch
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD, all_sum

EPOCHS, LENGTHS = 7, (4, 6, 5)


def make_batch(rank, step):
    inputs = torch.randn(32, 6, generator=torch.Generator().manual_seed(1000 * rank + step))
    return inputs, inputs[:, :3]


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.top = table, nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))

    def forward(self, inputs):
        return self.top(inputs + 0.1 * self.table((inputs[:, 0] > 0).long()))


def equip(kv, name, wrap, **options):
    shared = wrap is DistributedOptimizer
    model = Model(pskv.torch.Embedding(2, 6, kv, name) if shared else nn.Embedding(2, 6))
    optimizer = wrap(optim.Adam(model.parameters(), lr=0.05), model, kv, name=name, **options)
    return model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def die(*arguments, **options):
    os.kill(os.getpid(), signal.SIGKILL)


def main(kv, folder):
    torch.manual_seed(kv.rank + 10 * kv.restarted)
    runs = [
        equip(kv, "default", DistributedOptimizer),
        equip(kv, "on_servers", DistributedOptimizer, on_servers=True),
        equip(kv, "local", LocalSGD, local_steps=2, outer_momentum=0.3),
    ]
    optimizers = first, _, local = [optimizer for _, optimizer, _ in runs]
    assert first.restore(folder / "none", runs[0][2], missing_ok=True) is None
    assert all(each.sitting_out == kv.restarted for each in optimizers)

    while first.epochs < EPOCHS:
        epoch = first.epochs
        # A restarted worker takes no notice, and runs through its batches to no effect.
        for number in range(LENGTHS[kv.rank]):
            for model, optimizer, scheduler in runs:
                batches = [10 * epoch + number]
                checks.train(kv, model, optimizer, batches, make_batch=make_batch)
                scheduler.step()
            if (kv.rank, epoch, number) == (0, 1, 1):
                die()
            if number == 3:
                first.save(folder / "saved", runs[0][2], *optimizers[1:], keep=1)
        if (kv.rank, epoch) == (1, 3):
            kv.push = die
        for _, optimizer, scheduler in reversed(runs):
            optimizer.join(scheduler)

        assert all_sum(kv, 1) == [kv.num_workers]
        for model, optimizer, scheduler in runs:
            counts = optimizer.epochs, optimizer.steps, scheduler.state_dict()
            checks.assert_same_everywhere(kv, (model.state_dict(), counts))
        checks.assert_same_everywhere(kv, first.state_dict())
        assert local.state_dict()["state"]
        print(f"rank {kv.rank} ended epoch {first.epochs - 1}", flush=True)

    assert kv.version("local/top.0.weight") == EPOCHS * max(LENGTHS) // 2
    for model, optimizer, _ in runs:
        loss = checks.loss_of(model, *make_batch(9, 4))
        print(f"loss {loss:.3f}")
        assert loss < 0.5, "an untrained model has about 2"
        print(f"rank {kv.rank} took {optimizer.steps} steps, restarted: {kv.restarted}")


if __name__ == "__main__":
    with pskv.create() as kv:
        main(kv, Path(sys.argv[1]))
