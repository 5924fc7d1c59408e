"""What people do with torch.nn's embeddings: ours do the same, or raise and say what works."""

import copy
import io
import itertools
import subprocess
import tempfile
from pathlib import Path

import checks
import numpy as np
import pytest
import safetensors.torch
import torch
from checks import assert_close, new_key, seeded
from tables import DIM, ROWS, Tower, adagrad, assert_alike, batch, compare, pair, sgd
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, Embedding, EmbeddingBag, LocalSGD

ALL = torch.arange(ROWS)


def refused(remedy, error=pskv.ArgumentError):
    return pytest.raises(error, match=remedy)


def stored(kv, module, ids=range(ROWS)):
    return torch.from_numpy(kv.pull_rows(module.key, ids, create=False))


def train(kv, model, optimizer, steps=2):
    checks.train(kv, model, optimizer, range(steps), make_batch=batch)


def exported(optimizer, key):
    """The table's rows by id."""
    optimizer.save(key)
    with tempfile.TemporaryDirectory() as own:
        file = Path(own) / "export"
        command = ["pskv-worker", "checkpoint", "export", key, file, key]
        subprocess.run(command, check=True, capture_output=True)
        tensors = safetensors.torch.load_file(file)
    return dict(zip(tensors[f"{key}.ids"].view(torch.int64).tolist(), tensors[f"{key}.rows"]))


class Tied(nn.Module):
    def __init__(self, table, history):
        super().__init__()
        self.table, self.history = table, history
        self.top = seeded(lambda: nn.Linear(DIM, 3), 1)

    def forward(self, ids):
        return self.top(self.table(ids[:, 0]) * self.history(ids))


def tied_pair(kv, paddings=(None, None)):
    key = new_key()
    ours = Tied(
        Embedding(ROWS, DIM, kv, key, padding_idx=paddings[0]),
        EmbeddingBag(ROWS, DIM, kv, key, padding_idx=paddings[1]),
    )
    first = stored(kv, ours.table)
    theirs = Tied(
        nn.Embedding.from_pretrained(first, freeze=False, padding_idx=paddings[0], sparse=True),
        nn.EmbeddingBag(ROWS, DIM, padding_idx=paddings[1], sparse=True),
    )
    theirs.history.weight = theirs.table.weight
    return ours, theirs


def check_modules_on_one_key_train_like_tied_weights(kv):
    padding = int(batch(0, 0)[0][0, 0])
    for paddings, on_servers in zip(
        itertools.product((None, padding), repeat=2), itertools.cycle((False, True))
    ):
        models = tied_pair(kv, paddings)
        compare(kv, models, adagrad, on_servers=on_servers)
        assert kv.version(models[0].table.key) == 10
        assert_close(models[0].table(ALL), models[1].table(ALL), paddings)


def check_tied_modules_share_all_that_tied_weights_do(kv):
    weight, key = seeded(lambda: torch.randn(ROWS, DIM)), new_key()
    first = Embedding(ROWS, DIM, kv, key, weight=weight)
    for second in (
        Embedding(ROWS, DIM, kv, key, padding_idx=3),
        Embedding(ROWS, DIM, kv, key, weight=weight),
    ):
        assert_close(second(ALL), weight)
    second.requires_grad_(False)
    second.optimizer = pskv.SGD(lr=0.5)
    assert not first(ALL).requires_grad
    assert first.optimizer == pskv.SGD(lr=0.5)
    with refused("more than one parameter group", ValueError):
        optim.SGD([{"params": each.parameters()} for each in (first, second)])
    with refused("where it is first created", pskv.MismatchError):
        Embedding(ROWS, DIM, kv, key, weight=-weight)
    for name, value in {"std": 0.5, "optimizer": pskv.Adam(), "device": "meta"}.items():
        with refused(f"share one table, but this one has {name}=", pskv.MismatchError):
            EmbeddingBag(ROWS, DIM, kv, key, **{name: value})

    drawn = Embedding(ROWS, DIM, kv, new_key())
    with refused("give all its modules padding_idx=0"):
        Embedding(ROWS, DIM, kv, drawn.key, padding_idx=0)


def check_a_table_steps_in_one_wrapper_only(kv):
    model, _ = tied_pair(kv)
    earlier, later = (
        DistributedOptimizer(sgd(each), each, kv) for each in (model.table, model.history)
    )
    checks.loss_of(model.requires_grad_(True), *batch(kv.rank, 0)).backward()
    later.step()
    with refused("give it to one optimizer only"):
        earlier.step()
    assert kv.version(model.table.key) == 1


def check_staleness_leaves_the_step_as_it_is(kv):
    for make, on_servers in (sgd, False), (adagrad, True):
        serial = pair(kv)[1]
        table = Embedding(ROWS, DIM, kv, new_key(), weight=serial.table.weight, staleness=2)
        compare(kv, (Tower(table), serial), make, on_servers=on_servers)


def check_compiled_models(kv):
    def compiled(function):
        return torch.compile(function, backend="aot_eager", dynamic=True)

    for way in ("before", "after", "part", "step"):
        model, serial = tied_pair(kv, (3, 3))
        runner = compiled(model) if way == "before" else model
        optimizer = DistributedOptimizer(adagrad(runner), runner, kv)
        if way == "after":
            runner = compiled(model)
        if way == "part":
            model.history.compile(backend="aot_eager")
        step = compiled(checks.plain_step) if way == "step" else checks.plain_step
        checks.train(kv, runner, optimizer, range(3), step, batch)
        serial_optimizer = adagrad(serial)
        for number in range(3):
            everything = checks.together(range(kv.num_workers), number, batch)
            checks.plain_step(serial, serial_optimizer, *everything)
        assert_alike(kv, model, serial, way)
    torch.compiler.reset()
    with refused("use fullgraph=False", RuntimeError):
        torch.compile(model, backend="aot_eager", fullgraph=True)(batch(0, 0)[0])


def check_the_weight_cannot_be_used(kv):
    def initialise(module):
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            nn.init.normal_(module.weight, std=0.02)

    def check(table):
        [parameter], linear, rows = table.parameters(), nn.Linear(DIM, ROWS), torch.ones(ROWS, DIM)
        for use in (
            lambda: setattr(table, "weight", nn.Parameter(rows)),
            lambda: setattr(table, "weight", rows),
            lambda: setattr(linear, "weight", table.weight),
            lambda: hasattr(table, "weight"),
            lambda: table.apply(initialise),
            lambda: nn.utils.parametrizations.orthogonal(table),
            lambda: nn.init.normal_(parameter, std=0.01),
            lambda: nn.init.zeros_(parameter),
            lambda: nn.init.trunc_normal_(parameter),
            lambda: [nn.init.xavier_uniform_(p) for p in table.parameters() if p.dim() > 1],
            lambda: parameter.data.uniform_(),
            lambda: parameter.detach().cpu().clone(),
            lambda: setattr(parameter, "data", rows),
            lambda: setattr(parameter, "grad", torch.ones_like(parameter)),
            lambda: parameter.register_hook(lambda gradient: gradient / 2),
            lambda: sum(each.square().sum() for each in table.parameters()),
            lambda: nn.utils.parameters_to_vector(table.parameters()),
            lambda: torch.zeros_like(parameter).lerp_(parameter, 0.1),
        ):
            with refused(f'table "{table.key}": .* weight= or std= .* penalise rows'):
                use()
        with refused("Make a module on a new key"):
            table.reset_parameters()

    check(Embedding(ROWS, DIM, kv, new_key()))
    check(EmbeddingBag(ROWS, DIM, kv, new_key()))


def check_autograd_grad_gives_no_false_gradient(kv):
    model, serial = pair(kv)
    DistributedOptimizer(sgd(model), model, kv)
    ours, theirs = (
        torch.autograd.grad(checks.loss_of(each, *batch(0, 0)), list(each.parameters()))
        for each in (model, serial)
    )
    assert_close(ours[1:], theirs[1:])
    with refused("only backward"):
        ours[0].norm()


def check_what_cannot_be_copied_says_what_to_do(kv):
    model, ids = pair(kv)[0], batch(0, 0)[0]
    for use in (
        lambda: copy.deepcopy(model),
        lambda: copy.deepcopy(list(model.parameters())),
        lambda: torch.save(model, io.BytesIO()),
        lambda: optim.swa_utils.AveragedModel(model),
        lambda: torch.export.export(model, (ids,)),
        lambda: torch.jit.trace(model, (ids,)),
        lambda: torch.jit.script(model),
    ):
        with refused("save.. and restore.*checkpoint export.*other layers"):
            use()
    optim.swa_utils.AveragedModel(model.top)


def check_a_state_loads_only_while_the_rows_are_its_own(kv):
    model, serial = pair(kv)
    optimizer = DistributedOptimizer(sgd(model), model, kv)
    older = {name: each.clone() for name, each in model.state_dict().items()}
    model.load_state_dict(older)
    with refused("another step or table"):
        pair(kv)[0].load_state_dict(older)
    train(kv, model, optimizer)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    for strict in (True, False):
        with refused('another step or table.*delete "table.anchor"'):
            model.load_state_dict(older, strict)
        with refused("give it to the module as weight="):
            model.load_state_dict(serial.state_dict(), strict)
    del older["table.anchor"]
    model.load_state_dict(older)
    assert_close(model.top.state_dict(), serial.top.state_dict())


def check_a_state_goes_with_the_checkpoint_of_its_step(kv):
    model, _ = pair(kv)
    optimizer = DistributedOptimizer(sgd(model), model, kv)
    train(kv, model, optimizer)
    kv.save("with_a_state", keys_only=True)
    saved = copy.deepcopy(model.state_dict())
    train(kv, model, optimizer)
    later = copy.deepcopy(model.state_dict())
    kv.restore("with_a_state", keys_only=True)
    model.load_state_dict(saved)
    with refused("another step"):
        model.load_state_dict(later)


def check_the_store_does_not_change_a_rule_that_a_wrapper_sets(kv):
    model, serial = pair(kv)
    served = DistributedOptimizer(sgd(model), model, kv, on_servers=True, name="served")
    dense = checks.mlp()
    local = LocalSGD(checks.sgd(dense), dense, kv, name="local")
    for key, remedy in {
        model.table.key: "parameter group",
        "served/top.bias": "parameter group",
        "local/0.bias": "outer_lr",
    }.items():
        with refused(f'"{key}".*{remedy}'):
            kv.set_lr(0.0, key)
        with refused(f'"{key}".*{remedy}'):
            kv.set_optimizer(pskv.SGD(lr=0.0), [key])
    with refused("other keys, name them"):
        kv.set_lr(0.0)
    with refused("parameter group"):
        kv.set_optimizer(pskv.Assign(), "served/top.bias")
    local.join()

    # A program may still write rows of its own between steps.
    kv.set_optimizer(pskv.Assign(), model.table.key)
    kv.push_rows(model.table.key, range(ROWS), np.ones((ROWS, DIM)))
    serial.table.weight.data.fill_(1)
    train(kv, model, served, 1)
    checks.plain_step(serial, sgd(serial), *checks.together(range(kv.num_workers), 0, batch))
    assert_alike(kv, model, serial, "written")


def check_first_values_for_a_table_that_exists(kv):
    table = Embedding(ROWS, DIM, kv, new_key())
    with refused("where it is first created", pskv.MismatchError):
        Embedding(ROWS, DIM, kv, table.key, weight=torch.ones(ROWS, DIM))

    key, ones = new_key(), torch.ones(1, DIM)
    kv.init_table(key, values=ones, ids=[7], reduce="mean", std=1.0)
    rows = Embedding(None, DIM, kv, key, padding_idx=0)(torch.tensor([7, 0]))
    assert_close(rows, torch.cat([ones, 0 * ones]))


def check_a_frozen_table_creates_and_evicts_no_rows(kv):
    ones = torch.ones(ROWS, DIM)
    table = Embedding(None, DIM, kv, new_key(), weight=ones, max_bytes=64 * 20 * ROWS)
    table.requires_grad_(False)
    for number in range(1, 20):
        ids = torch.arange(1000) + 10**6 * number
        if number % 2:
            table.prefetch(ids)
        table(ids)
    assert_close(stored(kv, table), ones)


def check_the_padding_row_is_never_other_than_zeros_in_an_export(kv):
    for max_bytes in (None, 64 * 500):
        table = Embedding(None, DIM, kv, new_key(), padding_idx=5, max_bytes=max_bytes)
        optimizer = DistributedOptimizer(sgd(table), table, kv)
        for ids in ALL, torch.arange(100, 5000), ALL:
            table.prefetch(ids)
            table(ids).sum().backward()
            optimizer.step()
        rows = exported(optimizer, table.key)
        # A table that evicts may lack the row, like any other.
        assert max_bytes or 5 in rows
        assert not rows.get(5, torch.zeros(DIM)).any()
        assert not table(ALL)[5].any()
        assert rows[ROWS - 1].all()


def check_the_arguments_of_pytorch(kv):
    weight = seeded(lambda: torch.randn(ROWS, DIM))
    for ours, theirs in (Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag):
        for options in {}, {"freeze": False, "padding_idx": 2, "sparse": True, "max_norm": None}:
            table = ours.from_pretrained(weight, kv, new_key(), **options)
            rows, expected = table(ALL.view(-1, 2)), theirs.from_pretrained(weight, **options)
            assert_close(rows, expected(ALL.view(-1, 2)))
            assert rows.requires_grad == expected.weight.requires_grad
        for name, value, remedy in (
            ("sparse", False, "leave sparse out"),
            ("max_norm", 1.0, "torch.renorm"),
            ("scale_grad_by_freq", True, "Adagrad"),
        ):
            with refused(remedy):
                ours(ROWS, DIM, kv, new_key(), **{name: value})
            with refused(remedy):
                setattr(table, name, value)


def check_unsigned_ids(kv):
    table = EmbeddingBag(None, DIM, kv, new_key(), mode="sum", padding_idx=2**64 - 2)
    words = [2**64 - 1, 2**63, 2**64 - 2, 7]
    ids, offsets = (torch.tensor(each, dtype=torch.uint64) for each in (words, [0, 1]))
    rows = stored(kv, table, words)
    table.prefetch(ids)
    assert_close(table(ids, offsets), torch.stack([rows[0], rows[1] + rows[3]]))
    with refused("id -1 is negative"):
        Embedding(ROWS, DIM, kv, new_key())(ALL - 1)


def check_conversions(kv):
    for convert in (nn.Module.float, nn.Module.bfloat16, lambda each: each.to("cpu", torch.half)):
        model, serial = pair(kv)
        assert_close(convert(model).table(ALL), convert(serial).table(ALL), within=0)
        with refused("weight= or std="):
            nn.init.zeros_(next(model.parameters()))
    model, serial = pair(kv)
    with refused("on the device"):
        pair(kv)[0].to("meta").to_empty(device="cpu").table(ALL)
    model.table.float().double().share_memory()
    compare(kv, (model, serial), sgd)
    assert "Embedding(30, 4" in repr(model)
    assert model.table.key in f"{next(model.parameters())}"


if __name__ == "__main__":
    checks.run(globals())
