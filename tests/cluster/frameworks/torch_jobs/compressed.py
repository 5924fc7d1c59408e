"""compression= in both wrappers."""

import tempfile
from pathlib import Path

import checks
import pytest
import torch
from checks import assert_close, distance, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD

KINDS = [
    (DistributedOptimizer, {}),
    (DistributedOptimizer, {"on_servers": True}),
    (LocalSGD, {"local_steps": 2}),
]
TWO_BIT = {"compression": "2bit", "threshold": 0.25}


def wide():
    """Only "2.weight" and "4.weight" are large, and the latter is frozen."""
    layers = [nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40)]
    layers[-1].requires_grad_(False)
    return nn.Sequential(*layers, nn.Linear(40, 3)).float()


def batch(rank, step):
    return [each.float() for each in checks.batch(rank, step)]


def wrapped(kv, wrap, make_model=wide, seed=0, **options):
    model = seeded(make_model, seed + kv.rank)
    return model, wrap(checks.sgd(model), model, kv, **{"name": checks.new_key(), **options})


def shared_folder(kv):
    return Path(kv.allgather(tempfile.mkdtemp(dir=".").encode())[0].decode())


def check_sixteen_bits_train_nearly_as_thirty_two_do(kv):
    for wrap, options in KINDS:
        exact, optimizer = wrapped(kv, wrap, **options)
        checks.train(kv, exact, optimizer, range(6), make_batch=batch)
        assert distance(exact, seeded(wide)) > 0.05
        for compression, within in ("float16", 1e-3), ("bfloat16", 1e-2):
            name = checks.new_key()
            model, optimizer = wrapped(kv, wrap, name=name, compression=compression, **options)
            checks.train(kv, model, optimizer, range(6), make_batch=batch)
            assert 0 < distance(model, exact) < within
            checks.assert_same_everywhere(kv, model.state_dict())
            prefix = f"{name}/" if options else f"{name}.scratch/grad/"
            used = [kv.describe(prefix + each).compression for each in ("0.weight", "2.weight")]
            assert used == [None, compression]


def check_two_bits_delay_a_gradient_and_lose_none(kv):
    for wrap, options in KINDS:
        model = nn.Linear(1024, 1, bias=False).float()
        nn.init.zeros_(model.weight)
        if wrap is LocalSGD:
            options = {"local_steps": 1, "outer_lr": 1, "outer_momentum": 0}
        optimizer = wrap(torch.optim.SGD(model.parameters(), 1), model, kv, **options, **TWO_BIT)
        course = []
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.full((1024,), 3 / 32, dtype=torch.float32)).sum().backward()
            optimizer.step()
            course += model.weight.unique().tolist()
        assert course == [-0.25 * quarters for quarters in (0, 0, 1, 1, 1, 2, 2, 3)]


def check_two_bits_learn_by_default_at_any_scale(kv):
    """All that is trained is compressed. The loss must fall a hundredfold."""
    truth = torch.randn(32, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    generator = torch.Generator().manual_seed(1 + kv.rank)
    for wrap, options in KINDS:
        for scale in (1e-6, 1e3):
            model = nn.Linear(32, 32, bias=False).float()
            nn.init.zeros_(model.weight)
            plain = torch.optim.SGD(model.parameters(), lr=2)
            optimizer = wrap(plain, model, kv, compression="2bit", **options)
            for _ in range(60):
                inputs = torch.randn(64, 32, generator=generator, dtype=torch.float32)
                checks.plain_step(model, optimizer, inputs, inputs @ truth.t() * scale)
            assert (model.weight / scale - truth).square().mean() < 0.01, (wrap, options, scale)


def check_two_bits_by_default_follow_a_scaler_through_an_overflow(kv):
    model, optimizer = wrapped(kv, DistributedOptimizer, compression="2bit")
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        inputs, targets = batch(kv.rank, step)
        optimizer.zero_grad()
        spoilt = targets * (torch.inf if (kv.rank, step) == (1, 1) else 1)
        scaler.scale(checks.loss_of(model, inputs, spoilt)).backward()
        scaler.step(optimizer)
        scaler.update()
    unscaled, optimizer = wrapped(kv, DistributedOptimizer, compression="2bit")
    for step in (0, 2, 3):
        checks.plain_step(unscaled, optimizer, *batch(kv.rank, step))
    assert distance(model, unscaled) < distance(unscaled, seeded(wide)) / 2


def check_served_weights_resume_to_the_bit(kv):
    for wrap, options in KINDS[1:]:
        for coding in (
            {"compression": "bfloat16"},
            {**TWO_BIT, "threshold": 0.01},
            {"compression": "2bit"},
        ):
            folder = shared_folder(kv)
            model, optimizer = wrapped(kv, wrap, **options, **coding)
            checks.train(kv, model, optimizer, range(4), make_batch=batch)
            optimizer.save(folder / "blocking")
            optimizer.save_async(folder / "background")
            outcomes = []
            for saved in "blocking", "background", "blocking":
                # It is thawed after the save, which made its key.
                model[4].requires_grad_(True)
                checks.train(kv, model, optimizer, range(4, 8), make_batch=batch)
                outcomes.append({name: each.clone() for name, each in model.state_dict().items()})
                model[4].requires_grad_(False)
                optimizer.restore(folder / saved)
                assert model[4].weight.equal(seeded(wide)[4].weight)
            assert not outcomes[0]["4.weight"].equal(model[4].weight)
            assert_close(outcomes[1:], outcomes[:1] * 2, within=0)


def check_a_weight_that_another_wrapper_took_is_saved_exactly(kv):
    folder = shared_folder(kv)
    model, first = wrapped(kv, DistributedOptimizer, on_servers=True, **TWO_BIT)
    second = DistributedOptimizer(checks.sgd(model[2]), model[2], kv)
    with torch.no_grad():
        expected = model[2].weight.mul_(1.1).clone()
        first.save(folder)
        model[2].weight.zero_()
    first.restore(folder)
    assert model[2].weight.equal(expected)
    del second


def check_what_two_bits_cannot_do_is_refused(kv):
    for options, message in [
        ({"compression": "2bits"}, 'did you mean "2bit"'),
        ({"compression": "float16", "threshold": 1}, "only 2bit compression has a threshold"),
    ]:
        with pytest.raises(pskv.ArgumentError, match=message):
            wrapped(kv, DistributedOptimizer, checks.mlp, **options)

    model, optimizer = wrapped(kv, DistributedOptimizer, **TWO_BIT)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(checks.loss_of(model, *batch(kv.rank, 0))).backward()
    with pytest.raises(pskv.ArgumentError, match="fixed threshold"):
        scaler.step(optimizer)

    model, optimizer = wrapped(kv, DistributedOptimizer, **TWO_BIT)
    hidden = model[0](batch(kv.rank, 0)[0])
    for _ in range(2):
        hidden = checkpoint(model[2], hidden, use_reentrant=True)
    with pytest.raises(pskv.ArgumentError, match="use overlap=False"):
        hidden.sum().backward()


if __name__ == "__main__":
    checks.run(globals())
