"""A store that applies pushes on arrival: on_arrival.py [STALENESS]."""

import sys

import checks
import pytest
import torch
from checks import assert_close, seeded
from torch import nn, optim

import pskv


def check_every_gradient_is_applied_once(kv):
    """The loss is linear, so the order of the updates does not matter."""

    def make_model():
        table = pskv.torch.Embedding(4, 2, kv, "rows", weight=torch.zeros(4, 2))
        return nn.ModuleDict({"dense": seeded(checks.mlp, kv.rank), "table": table})

    def step(model, optimizer, inputs, targets, number):
        optimizer.zero_grad()
        loss = model.dense[0].weight.sum() + model.table(torch.tensor([kv.rank, 3])).sum()
        ((kv.rank + 1) * loss).backward()
        optimizer.step()

    model, optimizer = checks.wrapped(
        kv, make_model, lambda model: optim.SGD(model.parameters(), lr=0.5), on_servers=True
    )
    checks.train(kv, model, optimizer, range(5 + 10 * kv.rank), step)
    optimizer.join()
    falls = [0.5 * (rank + 1) * (5 + 10 * rank) for rank in range(2)]
    expected = seeded(checks.mlp)
    expected[0].weight.data -= sum(falls)
    assert_close(model.dense.state_dict(), expected.state_dict())
    assert model.table(torch.arange(4))[:, 0].tolist() == [-falls[0], -falls[1], 0, -sum(falls)]
    assert optimizer.steps == 15


def check_a_model_learns_and_join_makes_the_workers_alike(kv):
    def make_batch(rank, step):
        inputs = checks.batch(rank, step)[0]
        return inputs, inputs[:, :3] - inputs[:, 3:]

    def adam(model):
        return optim.Adam(model.parameters(), lr=0.01)

    model, optimizer = checks.wrapped(kv, lambda: nn.Linear(6, 3), adam, on_servers=True)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for epoch in range(2):
        steps = range(300 * epoch, 300 * epoch + 200 + kv.rank)
        checks.train(kv, model, optimizer, steps, make_batch=make_batch)
        optimizer.join(scheduler)
        scheduler.step()
        checks.assert_same_everywhere(kv, model.state_dict())
    assert checks.loss_of(model, *make_batch(9, 0)) < 0.01


def check_what_needs_rounds_is_refused(kv):
    model = checks.mlp()
    with pytest.raises(pskv.ArgumentError, match="use on_servers=True"):
        pskv.torch.DistributedOptimizer(checks.sgd(model), model, kv)
    with pytest.raises(pskv.ArgumentError, match='needs a "dist_sync" store'):
        pskv.torch.LocalSGD(checks.sgd(model), model, kv)


if __name__ == "__main__":
    checks.run(globals(), "dist_async", staleness=int(sys.argv[1]) if sys.argv[1:] else None)
