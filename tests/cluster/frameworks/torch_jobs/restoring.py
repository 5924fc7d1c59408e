"""Restoring into another model than the one that was saved. Each check opens stores of its own."""

import contextlib
import copy
import functools
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import checks
import new_optimizers
import pytest
import safetensors.torch
import torch
from checks import assert_close
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD

mismatch = functools.partial(pytest.raises, pskv.MismatchError)

# With one worker, each trains as its optimizer does alone.
KINDS = {
    "default": DistributedOptimizer,
    "on_servers": functools.partial(DistributedOptimizer, on_servers=True),
    "local": functools.partial(LocalSGD, local_steps=2, outer_lr=1, outer_momentum=0),
}


class Model(nn.Module):
    """Each feature has rows and a layer, which only their names tell from the others'."""

    def __init__(self, features, rows, make_rows):
        super().__init__()
        self.rows = nn.ModuleDict({name: make_rows(name, rows) for name in features})
        self.layers = nn.ModuleDict({name: nn.Linear(3, 3) for name in features})
        for name in features:
            self.layers[name].register_buffer("shift", torch.rand(3))

    def forward(self, ids):
        return sum(layer(self.rows[name](ids)) + layer.shift for name, layer in self.layers.items())


def first_rows(name, count):
    return torch.rand(count, 3, generator=torch.Generator().manual_seed(len(name) + count))


def plain_rows(name, count):
    return nn.Embedding.from_pretrained(first_rows(name, count), freeze=False)


def adagrad(model):
    return optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.5)


@contextlib.contextmanager
def opened(kind, features, rows=4, tables=False, seed=0, prepare=lambda model: model):
    with pskv.create("local") as kv:

        def table(name, count):
            return pskv.torch.Embedding(count, 3, kv, name, weight=first_rows(name, count))

        torch.manual_seed(seed)
        model = prepare(Model(features, rows, table if tables else plain_rows))
        yield kv, model, KINDS[kind](adagrad(model), model, kv)


def train(model, optimizer, rows, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        (model(torch.arange(rows)) - step).square().mean().backward()
        optimizer.step()


def values(model, rows):
    with torch.no_grad():
        looked_up = {name: each(torch.arange(rows)) for name, each in model.rows.items()}
    return copy.deepcopy([looked_up, dict(model.layers.state_dict())])


def carried_over(before, after):
    """What a user of plain PyTorch would do by hand. Each is a model and its optimizer."""
    old = dict(before[0].named_parameters())
    for name, parameter in after[0].named_parameters():
        if name in old:
            count = len(old[name])
            parameter.data[:count] = old[name].data
            after[1].state[parameter]["sum"][:count] = before[1].state[old[name]]["sum"]
    for name in before[0].layers.keys() & after[0].layers.keys():
        after[0].layers[name].shift.copy_(before[0].layers[name].shift)


def check_a_model_gains_loses_and_grows(_):
    first = ("user", "item")
    changes = [(("geo", "item", "user"), 4), (("item",), 4), (first, 6), (("geo", "item"), 6)]
    for kind, tables in [
        *((kind, False) for kind in KINDS),
        ("default", True),
        ("on_servers", True),
    ]:
        with opened(kind, first, tables=tables) as (_, model, optimizer):
            train(model, optimizer, 4)
            optimizer.save("day1", position="here")
        for features, rows in changes:
            plain = checks.seeded(functools.partial(Model, first, 4, plain_rows))
            changed = checks.seeded(functools.partial(Model, features, rows, plain_rows), 1)
            before, after = (plain, adagrad(plain)), (changed, adagrad(changed))
            train(*before, 4)
            carried_over(before, after)
            train(*after, rows)
            with opened(kind, features, rows, tables, seed=1) as (kv, model, optimizer):
                with mismatch(match="partial.* accepts that"):
                    optimizer.restore("day1")
                assert optimizer.restore("day1", partial=True) == "here"
                train(model, optimizer, rows)
                assert_close(values(model, rows), values(changed, rows), f"{kind} {features}")
                for key in () if "user" in features else ("user", "model/layers.user.weight"):
                    with pytest.raises(pskv.NoKeyError):
                        kv.describe(key)


def check_a_refused_restore_changes_nothing(_):
    """The job goes on as one does that never tried."""

    def another_key(kv):
        kv.init("extra", [1.0])

    for kind in KINDS:
        tables = kind != "local"
        with opened(kind, ("user", "item"), tables=tables) as (_, model, optimizer):
            train(model, optimizer, 4, steps=5)
            optimizer.save("day1", optim.lr_scheduler.StepLR(optimizer, 1), nn.Linear(1, 1))
        for features, rows, average, partial, add, message in [
            (("user", "item", "geo"), 4, 1, False, None, "geo"),
            (("user", "item"), 3, 1, True, None, r"3 rows|\(3, 3\)"),
            (("user", "item"), 4, 2, True, None, "size mismatch"),
            (("user", "item"), 4, 1, False, another_key, 'Missing from it: "extra"'),
        ]:
            outcomes = []
            for tries in False, True:
                with opened(kind, features, rows, tables, seed=1) as (kv, model, optimizer):
                    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
                    other = nn.Linear(average, 1)
                    train(model, optimizer, rows)
                    scheduler.step()
                    if add:
                        add(kv)
                    if tries:
                        with mismatch(match=message):
                            optimizer.restore("day1", scheduler, other, partial=partial)
                    scheduler.step()
                    train(model, optimizer, rows)
                    outcomes.append(
                        [values(model, rows), other.bias, optimizer.steps, torch.rand(1)]
                    )
            assert_close(*outcomes, f"{kind} {message}", within=0)


def check_groups_and_ties_go_by_name(_):
    def make(kv, names, tied=True):
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names})
        if tied and "a" in names:
            model["b"].weight = model["a"].weight
        groups = [{"params": [each]} for each in model.parameters()]
        return model, DistributedOptimizer(optim.Adam(groups), model, kv)

    with pskv.create("local") as kv:
        saved, optimizer = make(kv, "abc")
        optimizer.param_groups[1]["lr"] = 0.5
        sum(each(torch.ones(2)).sum() for each in saved.values()).backward()
        optimizer.step()
        optimizer.save("ties")
        optimizer.save("scheduled", optim.lr_scheduler.StepLR(optimizer, 1))
    for names, tied, rates in ("cdb", True, [0.5, 1e-3, 1e-3]), ("abc", False, [1e-3, 1e-3, 0.5]):
        with pskv.create("local") as kv:
            model, optimizer = make(kv, names, tied)
            with mismatch():
                optimizer.restore("ties")
            optimizer.restore("ties", partial=True)
            assert all(model[name].weight.equal(saved[name].weight) for name in "bc")
            assert [group["lr"] for group in optimizer.param_groups] == rates
            means = [each["exp_avg"] for each in optimizer.state.values()]
            assert len({each.data_ptr() for each in means}) == len(names.replace("d", ""))
            assert_close(optimizer.state[model["b"].weight]["exp_avg"], torch.full((2, 2), 0.2))
            with mismatch(match="a saved scheduler would not fit"):
                optimizer.restore(
                    "scheduled", optim.lr_scheduler.StepLR(optimizer, 1), partial=True
                )


def export(directory):
    subprocess.run(["pskv-worker", "checkpoint", "export", directory, "out"], check=True)
    return safetensors.torch.load_file("out")


def check_compiling_changes_no_name(_):
    def whole(model):
        return torch.compile(model, backend="eager")

    def in_part(model):
        model.layers["item"] = whole(model.layers["item"])
        return model

    def plain(model):
        return model

    for kind in KINDS:
        exports = []
        for saving, restoring in (plain, whole), (plain, in_part), (whole, plain), (in_part, whole):
            with opened(kind, ("user", "item"), prepare=saving) as (_, model, optimizer):
                average = nn.Linear(2, 2)
                with torch.compiler.set_stance("force_eager"):
                    train(model, optimizer, 4)
                    optimizer.save("compiled", saving(average) if saving is whole else average)
                    train(model, optimizer, 4)
                    expected = model(torch.arange(4))
            exports.append(export("compiled"))
            with opened(kind, ("user", "item"), seed=1, prepare=restoring) as (_, model, optimizer):
                other = nn.Linear(2, 2)
                optimizer.restore("compiled", restoring(other) if restoring is whole else other)
                with torch.compiler.set_stance("force_eager"):
                    train(model, optimizer, 4)
                    assert_close(model(torch.arange(4)), expected, kind, within=0)
                assert other.weight.equal(average.weight)
        names = Model(("user", "item"), 4, plain_rows).state_dict()
        assert exports[0].keys() == {f"model/{name}" for name in names}
        assert_close(exports[1:], exports[:1] * 3, within=0)


def check_the_manuals_export_recipe_on_tied_weights(_):
    def make():
        model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
        model[2].weight = model[0].weight
        model.register_buffer("mask", torch.rand(3) > 0.5)
        model.register_buffer("phase", torch.randn(3, dtype=torch.complex128))
        return model

    page = (Path(__file__).parents[4] / "docs/pytorch-saving.md").read_text()
    [recipe] = [
        each for each in re.findall(r"(?s)```python\n(.*?)```", page) if "load_file" in each
    ]
    for kind, wrap in KINDS.items():
        with pskv.create("local") as kv:
            trained = checks.seeded(make)
            optimizer = wrap(adagrad(trained), trained, kv)
            train(trained, optimizer, 5, steps=2)
            optimizer.save("ckpt")
        model = checks.seeded(make, 1)
        exec(recipe, {"model": model, "torch": torch})
        assert_close(model.state_dict(), trained.state_dict(), kind, within=0)


def check_an_export_within_a_round_has_the_trained_weights(_):
    with pskv.create("local") as kv, tempfile.TemporaryDirectory() as directory:
        model = checks.mlp()
        optimizer = pskv.torch.LocalSGD(checks.sgd(model), model, kv, local_steps=2)
        checks.train(kv, model, optimizer, range(3))
        optimizer.save(directory)
        trained = {f"model/{name}": each for name, each in model.state_dict().items()}
        checks.assert_close(export(directory), trained, within=0)


def check_a_partial_restore_of_nothing_is_refused(_):
    with tempfile.TemporaryDirectory() as directory:
        with pskv.create("local") as kv:
            checks.wrapped(kv)[1].save(directory)
        with pskv.create("local") as kv:
            _, optimizer = checks.wrapped(kv, lambda: nn.ModuleDict({"renamed": checks.mlp()}))
            with mismatch(match='begins with parameter "0.weight"'):
                optimizer.restore(directory, partial=True)


def check_arithmetic_over_a_state_dict_works_with_a_table(_):
    with pskv.create("local") as kv:
        model = nn.Sequential(pskv.torch.Embedding(9, 2, kv, "t"), nn.Linear(2, 1))
        average = {name: each.clone() for name, each in model.state_dict().items()}
        for name, each in model.state_dict().items():
            average[name].mul_(0.5).add_(each, alpha=0.5)
        checks.assert_close(average, model.state_dict(), within=0)


def check_a_save_after_a_bare_restore(_):
    """That puts the model's tensors on the servers, where they grow stale."""
    with opened("default", ("item",)) as (_, model, optimizer):
        optimizer.save("bare")
    with pskv.create("local") as kv:
        kv.restore("bare", keys_only=True)
        assert_close(torch.from_numpy(kv.pull("model/rows.item.weight")), first_rows("item", 4))
        model = Model(("item",), 4, plain_rows)
        optimizer = DistributedOptimizer(adagrad(model), model, kv)
        train(model, optimizer, 4)
        optimizer.save("bare")
        saved = values(model, 4)
        assert export("bare")["model/rows.item.weight"].equal(saved[0]["item"])
        train(model, optimizer, 4)
        optimizer.restore("bare")
        assert_close(values(model, 4), saved, within=0)


def check_the_stores_own_save_and_restore_do_not_pass_for_the_wrappers(_):
    def refused(call):
        return pytest.raises(pskv.ArgumentError, match=rf"optimizer's {call}\(\).*keys_only=True")

    for kind in KINDS:
        with opened(kind, ("item",)) as (kv, model, optimizer):
            kv.init("own", 1.0)
            train(model, optimizer, 4)
            optimizer.save(kind)
            saved = values(model, 4)
            kv.pushpull("own", 2.0)
            with refused("save"):
                kv.save(kind, keep=1)
            with refused("restore"):
                kv.restore(kind, partial=True)
            assert kv.pull("own") == 2
            assert export(kind)["model/rows.item.weight"].equal(saved[0]["item"])
        with pskv.create("local") as kv:
            kv.restore(kind)
            # LocalSGD saved within a round.
            with pytest.raises(pskv.NoKeyError):
                kv.pull("model/rows.item.weight#export")
            model = Model(("item",), 4, plain_rows)
            with refused("restore"):
                KINDS[kind](adagrad(model), model, kv)


def check_a_warm_start_by_key_refuses_what_the_model_would_not_get(_):
    def build(kv):
        kv.init_table("model/t", 2, optimizer=pskv.Add())
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def refused(key):
        return pytest.raises(pskv.ArgumentError, match=rf'"{key}" into the model.*partial=True')

    with pskv.create("local") as kv:
        model = build(kv)
        optimizer = DistributedOptimizer(adagrad(model), model, kv)
        kv.push_rows("model/t", range(9), [[1, 1]] * 9)
        optimizer.save("warm")
        rows = kv.pull_rows("model/t", range(9))
    for kind, key in itertools.product(KINDS.values(), ["model/1.weight", "model/1.running_var"]):
        with pskv.create("local") as kv:
            model = build(kv)
            kv.restore("warm", keys=["model/t", key])
            with refused(key):
                kind(adagrad(model), model, kv)
        with pskv.create("local") as kv:
            model = build(kv)
            optimizer = kind(adagrad(model), model, kv)
            with refused(key):
                kv.restore("warm", keys=["model/t", key])
            assert (kv.pull_rows("model/t", range(9)) != rows).any()
            kv.restore("warm", keys=["model/t"])
            assert (kv.pull_rows("model/t", range(9)) == rows).all()


def check_a_checkpoint_gives_no_other_optimizer_its_rates(_):
    def opened(kv, make, on_servers):
        model = new_optimizers.model_with(kv, "rows")
        inner = make(model.parameters())
        optimizer = DistributedOptimizer(inner, model, kv, on_servers=on_servers)
        return model, optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    for (old, new), on_servers in zip(
        itertools.permutations(new_optimizers.OPTIMIZERS, 2), [False, True] * 3
    ):
        plain = new_optimizers.model_with()
        for make in old, new:
            inner = make(plain.parameters())
            expected = new_optimizers.train(
                plain, inner, optim.lr_scheduler.CosineAnnealingLR(inner, 9)
            )
        with tempfile.TemporaryDirectory() as directory:
            with pskv.create("local") as kv:
                model, optimizer, scheduler = opened(kv, old, on_servers)
                new_optimizers.train(model, optimizer, scheduler)
                optimizer.save(directory, scheduler)
            with pskv.create("local") as kv:
                model, optimizer, scheduler = opened(kv, new, on_servers)
                names = f"has {new.func.__name__}, but .* has {old.func.__name__}"
                with pytest.raises(pskv.MismatchError, match=names):
                    optimizer.restore(directory, scheduler)
                optimizer.restore(directory, scheduler, partial=True)
                assert_close(new_optimizers.train(model, optimizer, scheduler), expected)


if __name__ == "__main__":
    checks.run(globals(), "local")
