"""What the PyTorch jobs share. Importing torch is slow, so one job runs many checks.

A check is a function `check_*(kv)` that every worker runs. The reference is plain PyTorch in the
same process, trained on all workers' batches together.
"""

import itertools
import os
import time

import torch
from torch import nn
from torch.nn import functional

import pskv
import pskv.torch

_keys = itertools.count()


def run(namespace, *store, **options):
    """Runs the checks of a module, or those whose names contain TEST_TORCH_CHECK."""
    torch.set_default_dtype(torch.float64)
    wanted = os.environ.get("TEST_TORCH_CHECK", "")
    with pskv.create(*store, **options) as kv:
        for name, check in list(namespace.items()):
            if name.startswith("check_") and wanted in name:
                start = time.monotonic()
                check(kv)
                kv.barrier()
                print(f"passed {name} in {time.monotonic() - start:.1f} s", flush=True)


def wait_for(path):
    """Until another worker makes this file."""
    deadline = time.monotonic() + 200
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never came"
        time.sleep(0.02)


def new_key():
    return f"key{next(_keys)}"


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def batch(rank, step):
    """Inputs and targets, whose number differs between ranks and between steps."""
    generator = torch.Generator().manual_seed(1000 * rank + step)
    size = 2 + (2 * rank + step) % 5
    return torch.randn(size, 6, generator=generator), torch.randn(size, 3, generator=generator)


def together(ranks, step, make_batch=batch):
    return [torch.cat(parts) for parts in zip(*(make_batch(rank, step) for rank in ranks))]


def loss_of(model, inputs, targets):
    return functional.mse_loss(model(inputs), targets)


def plain_step(model, optimizer, inputs, targets, step=None):
    optimizer.zero_grad()
    loss_of(model, inputs, targets).backward()
    optimizer.step()


def wrapped(kv, make_model=mlp, make_optimizer=sgd, **options):
    """Each rank begins with other weights. Rank 0's are those of `seeded(make_model)`."""
    model = seeded(make_model, kv.rank)
    return model, pskv.torch.DistributedOptimizer(make_optimizer(model), model, kv, **options)


def train(kv, model, optimizer, steps, take_step=plain_step, make_batch=batch):
    for step in steps:
        inputs, targets = make_batch(kv.rank, step)
        optimizer.set_weight(len(inputs))
        take_step(model, optimizer, inputs, targets, step)


def compare(kv, make_model=mlp, make_optimizer=sgd, take_step=plain_step, steps=6, **options):
    """Requires that the job trains as one process does. Returns the job's model and optimizer."""
    model, optimizer = wrapped(kv, make_model, make_optimizer, **options)
    train(kv, model, optimizer, range(steps), take_step)
    serial = seeded(make_model)
    serial_optimizer = make_optimizer(serial)
    for step in range(steps):
        take_step(serial, serial_optimizer, *together(range(kv.num_workers), step), step)
    assert distance(serial, seeded(make_model)) > 1e-4
    assert_close(model.state_dict(), serial.state_dict(), f"{optimizer} {options}")
    return model, optimizer


def distance(one, other):
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs if a.numel())


def assert_close(actual, expected, what="", within=1e-10):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=within, msg=lambda message: f"{message}\n{what}"
    )


def assert_same_everywhere(kv, value):
    with torch._tensor_str.printoptions(precision=20, threshold=10**9):
        gathered = kv.allgather(repr(value).encode())
    assert len(set(gathered)) == 1, gathered
