"""Training against DistributedDataParallel and torch.optim."""

import functools
import inspect
from pathlib import Path

import checks
import torch
from checks import assert_close, compare, distance, seeded
from torch import distributed, nn, optim
from torch.nn import functional

import pskv


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 8, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(8 * 11 * 11, 40),  # large enough to leave during backward
        nn.ReLU(),
        nn.Linear(40, 10),
    )


def check_a_cnn_matches_distributed_data_parallel(kv):
    meeting = Path("gloo").absolute().as_uri()
    distributed.init_process_group("gloo", meeting, world_size=kv.num_workers, rank=kv.rank)
    generator = torch.Generator().manual_seed(kv.rank)
    images = torch.rand(50, 8, 1, 28, 28, generator=generator)
    labels = torch.randint(10, (50, 8), generator=generator)

    def train(model, optimizer):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=50)
        for x, y in zip(images, labels):
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            scheduler.step()

    expected = seeded(cnn, kv.rank)
    train(nn.parallel.DistributedDataParallel(expected), checks.sgd(expected))
    assert distance(expected, seeded(cnn)) > 0.01
    # It hands out rank 0's buffers only before the next forward pass.
    for buffer in expected.buffers():
        distributed.broadcast(buffer, 0)
    distributed.destroy_process_group()

    for on_servers in (False, True):
        model, optimizer = checks.wrapped(kv, cnn, on_servers=on_servers)
        train(model, optimizer)
        assert_close(model.state_dict(), expected.state_dict(), within=1e-6)
        print(f"on_servers={on_servers}: {distance(model, expected):.1e} from gloo")


def check_every_dense_optimizer_steps_locally(kv):
    def with_closure(model, optimizer, inputs, targets, step):
        def closure():
            optimizer.zero_grad()
            loss = checks.loss_of(model, inputs, targets)
            loss.backward()
            return loss

        optimizer.step(closure)

    def matrices():  # Muon takes nothing else
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3, bias=False))

    kinds = {kind for _, kind in inspect.getmembers(optim, inspect.isclass)}
    kinds -= {optim.Optimizer, optim.SparseAdam}
    assert len(kinds) >= 14
    options = {optim.LBFGS: {"max_iter": 3, "line_search_fn": "strong_wolfe"}}
    for kind in sorted(kinds, key=lambda kind: kind.__name__):
        make = functools.partial(build, kind, options.get(kind, {}))
        compare(kv, matrices, make, with_closure if kind is optim.LBFGS else checks.plain_step)


def check_the_servers_step_as_torch_does(kv):
    decay = {"lr": 0.02, "weight_decay": 0.1}
    for kind, options in [
        (optim.SGD, {}),
        (optim.SGD, {**decay, "momentum": 0.8, "dampening": 0.3}),
        (optim.SGD, {**decay, "momentum": 0.8, "nesterov": True, "maximize": True}),
        (optim.Adam, {}),
        (optim.Adam, {**decay, "betas": (0.5, 0.6), "eps": 1e-3, "amsgrad": True}),
        (optim.Adam, {**decay, "decoupled_weight_decay": True, "lr": torch.tensor(0.02)}),
        (optim.AdamW, {}),
        (optim.AdamW, {**decay, "amsgrad": True, "maximize": True}),
        (optim.Adagrad, {}),
        (optim.Adagrad, {**decay, "lr_decay": 0.2, "initial_accumulator_value": 0.5}),
        (optim.RMSprop, {}),
        (optim.RMSprop, {**decay, "alpha": 0.7, "momentum": 0.5, "centered": True}),
    ]:
        compare(kv, checks.mlp, functools.partial(build, kind, options), on_servers=True)


def build(kind, options, model):
    return kind(model.parameters(), **options)


def check_sixteen_bit_models(kv):
    for dtype in (torch.bfloat16, torch.float16):
        for on_servers in (False, True):
            model = seeded(checks.mlp, kv.rank).to(dtype)
            optimizer = pskv.torch.DistributedOptimizer(
                checks.sgd(model), model, kv, on_servers=on_servers
            )
            serial = seeded(checks.mlp)
            serial_optimizer = checks.sgd(serial)
            for step in range(6):
                inputs, targets = checks.batch(kv.rank, step)
                optimizer.set_weight(len(inputs))
                checks.plain_step(model, optimizer, inputs.to(dtype), targets.to(dtype))
                everything = checks.together(range(kv.num_workers), step)
                checks.plain_step(serial, serial_optimizer, *everything)
            assert distance(model, serial) < 2 * torch.finfo(dtype).eps
            assert distance(model, seeded(checks.mlp)) > 0.1


if __name__ == "__main__":
    checks.run(globals())
