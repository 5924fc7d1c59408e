"""An optimizer that takes the place of another on a model with a table."""

import functools
import itertools

import checks
import pytest
import torch
from checks import assert_close
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer

IDS = torch.arange(10)
OPTIMIZERS = [
    functools.partial(optim.Adagrad, lr=0.5),
    functools.partial(optim.SGD, lr=0.01, momentum=0.9),
    functools.partial(optim.RMSprop, lr=0.02),
]


def model_with(kv=None, key=None):
    torch.manual_seed(0)
    rows = torch.randn(10, 4)
    if kv:
        first = pskv.torch.Embedding(10, 4, kv, key or checks.new_key(), weight=rows)
    else:
        first = nn.Embedding.from_pretrained(rows, freeze=False)
    return nn.Sequential(first, nn.Linear(4, 1))


def train(model, optimizer, scheduler=None):
    for _ in range(4):
        checks.plain_step(model, optimizer, IDS, torch.linspace(-1, 1, 10)[:, None])
        scheduler and scheduler.step()
    return model(IDS).detach()


def check_a_new_optimizer_has_no_state_in_tables(kv):
    for make, on_servers in itertools.product(OPTIMIZERS, [False, True]):
        plain, model = model_with(), model_with(kv)
        for _ in range(2):
            optimizer = DistributedOptimizer(
                make(model.parameters()), model, kv, on_servers=on_servers
            )
            assert_close(train(model, optimizer), train(plain, make(plain.parameters())))
        with pytest.raises(pskv.ArgumentError, match="wrap a new optimizer"):
            optimizer.optimizer.state.clear()


def check_an_optimizer_that_goes_on_keeps_the_state_of_tables(kv):
    make, plain, model = OPTIMIZERS[0], model_with(), model_with(kv)
    reference, first, second = (make(each.parameters()) for each in (plain, model, model))
    for inner in first, first, second:
        inner.load_state_dict(first.state_dict())
        assert_close(train(model, DistributedOptimizer(inner, model, kv)), train(plain, reference))
    late = DistributedOptimizer(make(model.parameters()), model, kv)
    with pytest.raises(pskv.ArgumentError, match="load that before wrapping"):
        late.load_state_dict(second.state_dict())


if __name__ == "__main__":
    checks.run(globals(), "dist_sync")
