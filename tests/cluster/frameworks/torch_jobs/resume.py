"""100 Adam steps in uneven epochs, with every kind of wrapper: resume.py PHASE FOLDER.

"whole" runs through. "killed" saves in mid-epoch, while rank 0 waits in join(), and dies a little
later. "resumed" goes on from there, and "resized" does so with fewer workers.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

import checks
import numpy as np
import pytest
import torch
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD

EPOCHS, LENGTHS, SAVED_STEP = 5, (13, 20, 16), 55
FIXED = {"mask", "floor"}
KINDS = {
    "default": (DistributedOptimizer, {}),
    "own_buffers": (DistributedOptimizer, {"broadcast_buffers": False}),
    "on_servers": (DistributedOptimizer, {"on_servers": True}),
    "local": (LocalSGD, {"local_steps": 4}),
}


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.norm, self.dropout = table, nn.BatchNorm1d(6), nn.Dropout(0.2)
        self.early, self.late, self.tied, self.twin = (nn.Linear(6, 6) for _ in range(4))
        self.twin.weight = self.tied.weight
        self.early.requires_grad_(False)
        self.late.requires_grad_(False)
        self.register_buffer("mask", torch.rand(6) > 0.5)
        self.register_buffer("floor", torch.tensor([-torch.inf, -torch.rand(()), -9]))

    def forward(self, inputs):
        hidden = self.norm(inputs) + self.table((inputs[:, 0] * 9).long() % 50)
        hidden = self.twin(self.tied(self.late(self.early(self.dropout(hidden)))).tanh())
        return (hidden + self.mask)[:, :3].maximum(self.floor)


class Run:
    def __init__(self, kv, kind, seed):
        torch.manual_seed(seed + kv.rank)
        wrap, options = KINDS[kind]
        has_table = wrap is DistributedOptimizer
        table = pskv.torch.Embedding(None, 6, kv, kind) if has_table else nn.Embedding(50, 6)
        self.kv, self.model = kv, Model(table)
        adam = optim.Adam(self.model.parameters(), lr=0.01)
        self.optimizer = wrap(adam, self.model, kv, name=kind, **options)
        self.scheduler = optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: np.cos(n / 80))
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=7)
        self.others = self.scheduler, self.scaler

    def train(self, position=0, after_step=lambda position: False):
        """Until the end, or that of the epoch in which `after_step` returns true."""
        optimizer, stop = self.optimizer, False
        while optimizer.epochs < EPOCHS and not stop:
            # One is thawed before the save and again after it; the other only after it.
            self.model.early.requires_grad_(optimizer.epochs in (1, 4))
            self.model.late.requires_grad_(optimizer.epochs >= 3)
            for number in range(position, LENGTHS[self.kv.rank]):
                inputs, targets = checks.batch(self.kv.rank, 100 * optimizer.epochs + number)
                optimizer.zero_grad()
                optimizer.set_weight(len(inputs))
                self.scaler.scale(checks.loss_of(self.model, inputs, targets)).backward()
                self.scaler.step(optimizer)
                self.scaler.update()
                self.scheduler.step()
                stop |= after_step(number + 1)
            optimizer.join(*self.others)
            position = 0
            stop = any(pskv.torch.all_sum(self.kv, stop))

    def outcome(self):
        with torch.no_grad():
            rows = self.model.table(torch.arange(50))
        others = [self.scheduler.get_last_lr()[0].item(), self.scaler.get_scale()]
        return [self.model.state_dict(), rows, self.optimizer.steps, others]


def run_phase(kv, kind, phase, folder):
    # What is restored owes nothing to the new job's seed.
    run = Run(kv, kind, seed=0 if phase in ("whole", "killed") else 99)
    optimizer, directory = run.optimizer, folder / kind

    def save(position):
        if optimizer.steps != SAVED_STEP:
            return False
        if phase == "killed":
            optimizer.save(folder / phase / kind, *run.others, position=position)
        if phase == "killed" and kv.rank == 1:
            torch.save(run.outcome(), f"{directory}.saved")
        return phase == "killed"

    if phase in ("whole", "killed"):
        assert optimizer.restore(folder / "none", *run.others, missing_ok=True) is None
        run.train(after_step=save)
    elif phase == "resumed":
        position = optimizer.restore(folder / "killed" / kind, *run.others)
        assert (position, optimizer.sitting_out) == ((15, False) if kv.rank else (None, True))
        assert (optimizer.steps, optimizer.epochs) == (SAVED_STEP, 2)
        # Rank 0 takes no notice, and runs through its batches again, to no effect.
        run.train(position or 0)
    else:
        warns = pytest.warns(UserWarning, match="saved by 3 workers, and the job has 2")
        with contextlib.nullcontext() if kv.rank else warns:
            assert optimizer.restore(folder / "killed" / kind, *run.others) is None
        checks.assert_close(run.outcome(), torch.load(f"{directory}.saved"), kind, within=0)
        run.train()
        checks.assert_same_everywhere(kv, run.outcome())

    if phase == "whole":
        assert optimizer.steps == 100
        torch.save(run.outcome(), f"{directory}.whole{kv.rank}")
    if phase == "resumed":
        expected, saved = (
            torch.load(f"{directory}.{each}") for each in (f"whole{kv.rank}", "saved")
        )
        assert {name for name in saved[0] if saved[0][name].equal(expected[0][name])} == FIXED
        assert not saved[1].equal(expected[1])
        checks.assert_close(run.outcome(), expected, kind, within=0)
    print(f"{phase} {kind}", flush=True)


if __name__ == "__main__":
    with pskv.create() as kv:
        for kind in KINDS:
            run_phase(kv, kind, sys.argv[1], Path(sys.argv[2]))
        kv.barrier()
        if sys.argv[1] == "killed" and kv.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        kv.barrier()
