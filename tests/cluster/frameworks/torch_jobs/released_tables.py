"""A checkpoint of separate modules, from pskv 0.1.0, in a collection: released_tables.py FOLDER.

That version ran `write` on two workers and two servers. The folder must never be written again.
"""

import sys
from pathlib import Path

import checks
import torch
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, Embedding, EmbeddingBag

IDS = torch.arange(40) * (2**57 + 1)  # of a table with no bound


class Model(nn.Module):
    def __init__(self, kv, collected):
        super().__init__()
        rowwise = pskv.RowwiseAdagrad(lr=0.1)
        modules = {
            "item": Embedding(40, 16, kv, "items"),
            "history": EmbeddingBag(40, 16, kv, "history", mode="mean"),
            "tags": EmbeddingBag(None, 5, kv, "tags", mode="sum", optimizer=rowwise),
        }
        if collected:
            self.together = pskv.torch.EmbeddingCollection(modules, concat=True)
        else:
            self.each = nn.ModuleDict(modules)
        self.top = nn.Linear(37, 3)

    def look_up(self, features):
        if hasattr(self, "together"):
            return self.together(features)
        return torch.cat([self.each[name](ids) for name, ids in features.items()], dim=1)

    def forward(self, inputs):
        ids = (inputs * 1000).long() % 40
        features = {"item": ids[:, 0], "history": ids[:, 1:4], "tags": IDS[ids[:, 4:]]}
        return self.top(self.look_up(features).tanh())


def train(kv, model, optimizer, steps):
    checks.train(kv, model, optimizer, steps)
    rows = kv.pull_rows(
        ["items", "history", "tags"], [range(40), range(40), IDS.numpy()], create=False
    )
    return [*map(torch.from_numpy, rows), model.top.weight.detach().clone()]


def start(kv, seed, collected):
    model = checks.seeded(lambda: Model(kv, collected), seed)
    return model, DistributedOptimizer(optim.Adam(model.parameters(), lr=0.05), model, kv)


def write(kv, folder):
    model, optimizer = start(kv, seed=0, collected=False)
    saved = train(kv, model, optimizer, range(4))
    optimizer.save(folder)
    later = train(kv, model, optimizer, range(4, 12))
    if kv.rank == 0:
        torch.save([saved, later], folder / "expected.pt")


def resume(kv, folder):
    saved, later = torch.load(folder / "expected.pt")
    model, optimizer = start(kv, seed=1, collected=True)
    optimizer.restore(folder)
    checks.assert_close(train(kv, model, optimizer, ()), saved, within=0)
    checks.assert_close(train(kv, model, optimizer, range(4, 12)), later, within=1e-12)
    assert min((one - other).abs().max() for one, other in zip(saved, later)) > 0.05


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    with pskv.create() as kv:
        resume(kv, Path(sys.argv[1]))
