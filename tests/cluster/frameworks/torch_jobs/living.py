"""The reference for min_count, ttl and missing: plain PyTorch, and a dict of each id's age."""

import torch
from torch import nn

import pskv


def first_values(key, count, dim):
    """They depend only on the key and the id, so a plain table in another store has them."""
    with pskv.create("local", settings={"DMLC_NUM_WORKER": 1}) as alone:
        alone.init_table(key, dim, std=1.0, dtype="float64")
        return torch.from_numpy(alone.pull_rows(key, range(count)))


class Living:
    """`weight` is what evaluation gives for each id. Adagrad steps it."""

    def __init__(self, first, padding, min_count=1, ttl=None, missing="init"):
        self.first, self.padding, self.min_count, self.ttl = first.clone(), padding, min_count, ttl
        self.first[padding] = 0
        self.absent = self.first * (missing == "init" and min_count == 1)
        self.weight = nn.Parameter(self.absent.clone())
        self.optimizer = torch.optim.Adagrad([self.weight], lr=0.1)
        self.version, self.expired, self.counts, self.named_at = 0, 0, {}, {}

    def rows(self):
        return {id for id, count in self.counts.items() if count >= self.min_count}

    def look_up(self, ids):
        """Call it before a forward pass that trains."""
        for id in self._distinct(ids) - self.rows() if self.min_count == 1 else ():
            self._count(id)

    def step(self, ids):
        for id in self._distinct(ids):
            self._count(id)
            self.weight.grad[id] *= id in self.rows()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.version += 1
        for id, version in list(self.named_at.items()):
            if self.ttl and self.version - version > self.ttl:
                self.expired += id in self.rows()
                self.delete(id)

    def delete(self, id):
        self.counts.pop(id, None)
        self.named_at.pop(id, None)
        self.weight.data[id] = self.absent[id]
        self.optimizer.state[self.weight]["sum"][id] = 0

    def _count(self, id):
        self.counts[id], self.named_at[id] = self.counts.get(id, 0) + 1, self.version
        if self.counts[id] == self.min_count:
            self.weight.data[id] = self.first[id]

    def _distinct(self, ids):
        return set(ids.flatten().tolist()) - {self.padding}
