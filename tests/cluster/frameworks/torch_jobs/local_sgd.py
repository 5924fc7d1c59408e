"""LocalSGD against DiLoCo written out in one process."""

import contextlib
import copy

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
    is_whole = max(map(len, steps)) == LOCAL_STEPS
    (outer if is_whole else optim.SGD(shared.parameters(), lr=1)).step()


def normalised():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(6), mlp())


def check_saves_change_nothing_and_each_resumes(kv):
    """Workers run out within a round, at its end and before it, and wait through the saves."""
    lengths = [(2, 8, 3), (7, 0, 4)]

    def run(model, optimizer, position=0, saves=False):
        while optimizer.epochs < len(lengths):
            for number in range(position, lengths[optimizer.epochs][kv.rank]):
                checks.train(kv, model, optimizer, [10 * optimizer.epochs + number])
                if saves:
                    optimizer.save(f"step-{optimizer.steps}", position=number + 1)
            optimizer.join()
            position = 0
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

    outcomes = []
    for saves in (False, True):
        model = seeded(normalised)
        optimizer = pskv.torch.LocalSGD(adamw(model), model, kv, local_steps=LOCAL_STEPS)
        outcomes.append(run(model, optimizer, saves=saves))
    assert_close(outcomes[1], outcomes[0], within=0)
    for step in range(1, 16):
        # A worker that sits out runs through its batches again, to no effect.
        position = optimizer.restore(f"step-{step}") or 0
        assert_close(run(model, optimizer, position), outcomes[0], step, within=0)


def check_each_round_averages_batch_norms_statistics(kv):
    model = seeded(normalised)
    optimizer = pskv.torch.LocalSGD(adamw(model), model, kv, local_steps=LOCAL_STEPS)
    expected = torch.nn.BatchNorm1d(6)
    for lengths in [(3, 3, 3), (1, 3, 0), (2, 1, 1)]:
        checks.train(kv, model, optimizer, range(lengths[kv.rank]))
        if min(lengths) < LOCAL_STEPS:
            optimizer.join()
        norms, weights = [copy.deepcopy(expected) for _ in lengths], []
        for rank, norm in enumerate(norms):
            weights.append(sum(len(norm(checks.batch(rank, n)[0])) for n in range(lengths[rank])))
        for name in ("running_mean", "running_var"):
            mean = sum(w * norm.get_buffer(name) for w, norm in zip(weights, norms)) / sum(weights)
            assert_close(model[0].get_buffer(name), expected.get_buffer(name).copy_(mean), lengths)


def check_rounds_match_the_definition(kv):
    for rate, momentum in [(0.7, 0.9), (1, 0)]:
        model = seeded(mlp, kv.rank)
        options = {"outer_lr": rate, "outer_momentum": momentum} if rate == 1 else {}
        optimizer = pskv.torch.LocalSGD(adamw(model), model, kv, local_steps=LOCAL_STEPS, **options)
        shared = seeded(mlp)
        outer = optim.SGD(shared.parameters(), rate, momentum, nesterov=momentum > 0)
        workers = [(each, adamw(each)) for each in (mlp() for _ in range(kv.num_workers))]
        for epoch, lengths in enumerate([(6, 6, 6), (4, 8, 0), (0, 2, 7), (3, 1, 3)]):
            numbers = [range(10 * epoch, 10 * epoch + n) for n in lengths[: kv.num_workers]]
            checks.train(kv, model, optimizer, numbers[kv.rank])
            optimizer.join()
            for start in range(0, max(map(len, numbers)), LOCAL_STEPS):
                steps = [each[start : start + LOCAL_STEPS] for each in numbers]
                serial_round(shared, outer, workers, steps)
            assert_close(model.state_dict(), shared.state_dict(), (rate, epoch))


def check_join_shares_buffers_and_the_schedule(kv):
    model = normalised()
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


def check_two_wrappers_on_one_model_train_as_one_does(kv):
    def train(split):
        model = seeded(mlp)
        wrappers = [
            pskv.torch.LocalSGD(adamw(part), model, kv, local_steps=LOCAL_STEPS)
            for part in ([model[0], model[2]] if split else [model])
        ]
        for step in range([0, 4, 5][kv.rank]):
            model.zero_grad()
            checks.loss_of(model, *checks.batch(kv.rank, step)).backward()
            for optimizer in wrappers:
                optimizer.step()
        for optimizer in wrappers:
            optimizer.join()
        return model.state_dict()

    assert_close(train(split=True), train(split=False), within=0)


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


def check_weights_that_are_loaded_after_wrapping_are_refused(kv):
    model = torch.nn.ModuleList([mlp(), torch.nn.Embedding(2, 9, max_norm=0.1)])
    optimizer = pskv.torch.LocalSGD(adamw(model), model, kv)
    model[1](torch.arange(2))
    model[0].load_state_dict(model[0].state_dict())
    optimizer.step()
    optimizer.join()
    model[0].load_state_dict(seeded(mlp, 9).state_dict())
    for call in (optimizer.step, optimizer.join):
        with pytest.raises(pskv.ArgumentError, match=r'"0\.0\.weight" was changed here'):
            call()


def check_bad_options(kv):
    model = mlp()
    with pytest.raises(pskv.ArgumentError, match="local_steps"):
        pskv.torch.LocalSGD(adamw(model), model, kv, local_steps=0)
    with pytest.raises(pskv.ArgumentError, match="lr"):
        pskv.torch.LocalSGD(adamw(model), model, kv, outer_lr=-1)


if __name__ == "__main__":
    checks.run(globals())
