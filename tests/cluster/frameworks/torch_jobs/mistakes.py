"""What DistributedOptimizer refuses, rather than train wrongly or hang."""

import copy
import functools

import checks
import pytest
import torch
from checks import batch, loss_of, mlp, sgd, wrapped
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer

refused = functools.partial(pytest.raises, pskv.ArgumentError)


def backward(model):
    loss_of(model, *batch(0, 0)).backward()


def check_arguments(kv):
    model, lazy = mlp(), nn.LazyLinear(3)
    with refused(match="expected a torch optimizer"):
        DistributedOptimizer(model, sgd(model), kv)
    with refused(match="expected the model"):
        DistributedOptimizer(sgd(model), model.parameters(), kv)
    with refused(match="expected a store"):
        DistributedOptimizer(sgd(model), model, "dist_sync")
    with refused(match='"weight" has no shape yet'):
        DistributedOptimizer(sgd(lazy), lazy, kv)
    with refused(match=r"cannot run torch\.optim\.nadam\.NAdam"):
        DistributedOptimizer(optim.NAdam(model.parameters()), model, kv, on_servers=True)
    used = sgd(model)
    checks.plain_step(model, used, *batch(0, 0))
    with refused(match="the optimizer has state"):
        DistributedOptimizer(used, model, kv, on_servers=True)

    model, optimizer = wrapped(kv, name="taken")
    with refused(match='already has an optimizer named "taken"'):
        wrapped(kv, name="taken")
    with refused(match="cannot be copied"):
        copy.deepcopy(optimizer)
    for weight in (-1, torch.nan, "3"):
        with refused(match="weight must be"):
            optimizer.set_weight(weight)
    backward(model)
    optimizer.set_weight(5)
    with refused(match="must come before backward"):
        optimizer.step()


def check_clipping_on_the_servers(kv):
    for overlap in (True, False):
        model, optimizer = wrapped(kv, on_servers=True, overlap=overlap)
        for _ in range(2):
            backward(model)
            for clip in [
                lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1),
                lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=False),
                lambda model: nn.utils.clip_grad_value_(model.parameters(), 1),
                lambda model: model[0].weight.grad.data.mul_(0.5),
            ]:
                with refused(match="cannot be clipped"):
                    clip(model)
            optimizer.step()


def check_what_the_servers_cannot_take_back(kv):
    model, optimizer = wrapped(kv, on_servers=True)
    checks.train(kv, model, optimizer, range(1))
    with refused(match="state is on the servers"):
        optimizer.state_dict()
    backward(model)
    with refused(match=r"zero_grad\(\) came before step"):
        optimizer.zero_grad()
    optimizer.step()

    backward(model)
    optimizer.param_groups[0]["lr"] = 1
    with refused(match="a hyperparameter changed after backward"):
        optimizer.step()

    model, optimizer = wrapped(kv, on_servers=True)
    backward(model)
    with refused(match="one backward pass for each step"):
        backward(model)

    model, optimizer = wrapped(kv, on_servers=True)
    model.load_state_dict(checks.seeded(mlp, 9).state_dict())
    with refused(match=r'"0\.weight" was changed here'):
        backward(model)


def check_a_nan_on_one_worker_never_reaches_the_servers(kv):
    for steps in (0, 1):  # before and after gradients begin to leave early
        model, optimizer = wrapped(kv, on_servers=True)
        checks.train(kv, model, optimizer, range(steps))
        before = copy.deepcopy(model.state_dict())
        inputs, targets = batch(kv.rank, 0)
        with pytest.raises(pskv.NonFiniteError):
            checks.plain_step(model, optimizer, inputs, targets * (1 if kv.rank else torch.nan))
        checks.assert_close(model.state_dict(), before, within=0)
        checks.train(kv, model, optimizer, range(1))
        checks.assert_same_everywhere(kv, model.state_dict())


def check_what_join_needs(kv):
    model, optimizer = wrapped(kv)
    scheduler, scaler = optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu")
    with refused(match="has a scheduler"):
        optimizer.join()
    with refused(match="objects with a state_dict"):
        optimizer.join(3)
    with optimizer.no_sync():
        scaler.scale(loss_of(model, *batch(0, 0))).backward()
    with refused(match=r"call synchronize\(\)"):
        scaler.step(optimizer)
    optimizer.synchronize()
    scaler.step(optimizer)
    with refused(match="stepped by a GradScaler"):
        optimizer.join(scheduler)
    optimizer.join(scheduler, scaler)


def check_a_barrier_in_place_of_join(kv):
    model, optimizer = wrapped(kv)
    checks.train(kv, model, optimizer, range(1 if kv.rank else 3))
    kv.barrier()
    if kv.rank:
        with pytest.raises(pskv.MismatchError, match=r"sat out 2 step.*join\(\)"):
            backward(model)
    optimizer.join()
    checks.train(kv, model, optimizer, range(1))
    checks.assert_same_everywhere(kv, model.state_dict())


def check_models_that_differ(kv):
    if kv.rank != 1:
        wrapped(kv, lambda: nn.Linear(6, 3))
        return
    with pytest.raises(pskv.MismatchError, match=r'"weight".*\(3, 7\).*worker 0 has \(3, 6\)'):
        wrapped(kv, lambda: nn.Linear(7, 3))


if __name__ == "__main__":
    checks.run(globals())
