"""Every kind of wrapper on a full server of 8 MiB: full.py fill|restore FOLDER."""

import functools
import re
import sys
import time
from pathlib import Path

import checks
import pytest
import torch
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD

KINDS = (DistributedOptimizer, functools.partial(DistributedOptimizer, on_servers=True), LocalSGD)


def ids_of(step):
    return 1000 * step + torch.arange(1000)


def scheduler_knows_that_it_is_full(kv):
    with pytest.raises(pskv.OutOfMemoryError) as refusal:
        kv.init("too large", torch.zeros(2**23, dtype=torch.float32))
    return float(re.search(r"holds ([\d.]+) ", str(refusal.value))[1]) in (7.9, 8)


def main(kv, phase, folder):
    torch.manual_seed(phase == "fill")
    tables = nn.ModuleList(pskv.torch.Embedding(None, 64, kv, key) for key in ("users", "items"))
    # The frozen layers have never been on the servers.
    models = [
        nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 4000).requires_grad_(False)) for _ in KINDS
    ]
    owners = [nn.ModuleList([tables, models[0]]), *models[1:]]
    optimizers = [wrap(optim.Adagrad(m.parameters()), m, kv) for wrap, m in zip(KINDS, owners)]
    expected = folder / f"expected{kv.rank}.pt"

    def outcome():
        with torch.no_grad():
            rows = [table(ids_of(step)) for table in tables for step in range(20)]
        return [rows, [model.state_dict() for model in models]]

    if phase == "restore":
        optimizers[0].restore(folder, *optimizers[1:])
        checks.assert_close(outcome(), torch.load(expected), within=0)
    else:
        for model, optimizer in zip(models[1:], optimizers[1:]):
            model(torch.ones(64)).mean().backward()
            optimizer.step()
        # Looking up creates no rows in this mode, so it is a step that finds the servers full.
        tables.eval()
        with pytest.raises(pskv.FullError):
            for step in range(20):
                optimizers[0].zero_grad()
                models[0][0](sum(table(ids_of(step)) for table in tables)).mean().backward()
                optimizers[0].step()
        while not scheduler_knows_that_it_is_full(kv):
            time.sleep(0.05)
        optimizers[0].save(folder, *optimizers[1:])
        torch.save(outcome(), expected)
    optimizers[2].join()


if __name__ == "__main__":
    with pskv.create() as kv:
        main(kv, sys.argv[1], Path(sys.argv[2]))
