"""LocalSGD against DiLoCo written out in one process."""

import contextlib

import checks
import pytest
import torch
from checks import assert_close, mlp, seeded
from torch import optim

import pskv

LOCAL_STEPS = 3


def adamw(model):
    return optim.AdamW(model.parameters(), lr=0.02)


def serial_round(shared, outer, workers, steps):
    """`steps` has the batch numbers of each rank."""
    changes, weights = [], []
    for rank, ((model, optimizer), numbers) in enumerate(zip(workers, steps)):
        model.load_state_dict(shared.state_dict())
        for number in numbers:
            checks.plain_step(model, optimizer, *checks.batch(rank, number))
        changes.append([a.data - b.data for a, b in zip(shared.parameters(), model.parameters())])
        weights.append(sum(len(checks.batch(rank, number)[0]) for number in numbers))
    for parameter, *parts in zip(shared.parameters(), *changes):
        parameter.grad = sum(w * part for w, part in zip(weights, parts)) / sum(weights)
    outer.step()


def check_rounds_match_the_definition(kv):
    for rate, momentum in [(0.7, 0.9), (1, 0)]:
        model = seeded(mlp, kv.rank)
        options = {"outer_lr": rate, "outer_momentum": momentum} if rate == 1 else {}
        optimizer = pskv.torch.LocalSGD(adamw(model), model, kv, local_steps=LOCAL_STEPS, **options)
        shared = seeded(mlp)
        outer = optim.SGD(shared.parameters(), rate, momentum, nesterov=momentum > 0)
        workers = [(each, adamw(each)) for each in (mlp() for _ in range(kv.num_workers))]
        for epoch, lengths in enumerate([(6, 6, 6), (4, 8, 0), (0, 2, 7)]):
            numbers = [range(10 * epoch, 10 * epoch + n) for n in lengths[: kv.num_workers]]
            checks.train(kv, model, optimizer, numbers[kv.rank])
            optimizer.join()
            for start in range(0, max(map(len, numbers)), LOCAL_STEPS):
                steps = [each[start : start + LOCAL_STEPS] for each in numbers]
                serial_round(shared, outer, workers, steps)
            assert_close(model.state_dict(), shared.state_dict(), (rate, epoch))


def check_join_shares_buffers_and_the_schedule(kv):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(6), mlp())
    model[1][0].requires_grad_(False)
    optimizer = pskv.torch.LocalSGD(adamw(model), model, kv, local_steps=LOCAL_STEPS)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(2 + kv.rank):
        checks.train(kv, model, optimizer, [step])
        scheduler.step()
    optimizer.join(scheduler)
    assert optimizer.steps == scheduler.last_epoch == kv.num_workers + 1
    assert model[0].num_batches_tracked == kv.num_workers + 1
    checks.assert_same_everywhere(kv, (model.state_dict(), optimizer.param_groups[0]["lr"]))


def check_two_wrappers_train_as_each_does_alone(kv):
    """Workers run out in mid-round, and join the wrappers in another order than they step them."""

    def train(count):
        models = [seeded(mlp) for _ in range(count)]
        wrappers = [pskv.torch.LocalSGD(adamw(m), m, kv, local_steps=LOCAL_STEPS) for m in models]
        for step in range(1 + 3 * kv.rank):
            for model, optimizer in zip(models, wrappers):
                checks.train(kv, model, optimizer, [step])
        for optimizer in reversed(wrappers):
            optimizer.join()
        return [model.state_dict() for model in models]

    assert_close(train(2), 2 * train(1), within=0)


def check_a_nan_in_an_unfinished_round_is_raised_once_all_have_joined(kv):
    model = seeded(mlp)
    optimizer = pskv.torch.LocalSGD(adamw(model), model, kv)
    inputs, targets = checks.batch(kv.rank, 0)
    if kv.rank:
        checks.plain_step(model, optimizer, inputs, targets * torch.nan)
    with pytest.raises(pskv.NonFiniteError) if kv.rank else contextlib.nullcontext():
        optimizer.join()
    assert optimizer.epochs == 1
    assert_close(model.state_dict(), seeded(mlp).state_dict(), within=0)


def check_bad_options(kv):
    model = mlp()
    with pytest.raises(pskv.ArgumentError, match="local_steps"):
        pskv.torch.LocalSGD(adamw(model), model, kv, local_steps=0)
    with pytest.raises(pskv.ArgumentError, match="lr"):
        pskv.torch.LocalSGD(adamw(model), model, kv, outer_lr=-1)


if __name__ == "__main__":
    checks.run(globals())
