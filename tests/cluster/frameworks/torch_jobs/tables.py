"""Embedding and EmbeddingBag against torch.nn's."""

import functools
import itertools
from unittest import mock

import checks
import pytest
import torch
from checks import assert_close, new_key, seeded
from torch import nn, optim

import pskv

ROWS, DIM = 30, 4
# PyTorch's sparse Adagrad warns unless this is chosen.
torch.sparse.check_sparse_tensor_invariants.disable()


def batch(rank, step):
    """Ids that repeat within a batch and between workers."""
    targets = checks.batch(rank, step)[1]
    generator = torch.Generator().manual_seed(1000 * rank + step)
    return torch.randint(ROWS, (len(targets), 3), generator=generator), targets


class Tower(nn.Module):
    """It looks its table up twice."""

    def __init__(self, table):
        super().__init__()
        self.table, self.top = table, seeded(lambda: nn.Linear(DIM, 3), 1)

    def forward(self, ids):
        rows = self.table(ids) * self.table(ids.flip(1)[:, :1] if self.is_bag else ids.flip(1))
        return self.top(rows if self.is_bag else rows.mean(1))

    @property
    def is_bag(self):
        return hasattr(self.table, "mode")


def pair(kv, kind="Embedding", **options):
    """The same model with our table and with torch's."""
    sparse = options.get("mode") != "max"
    theirs = seeded(lambda: getattr(nn, kind)(ROWS, DIM, sparse=sparse, **options))
    weight = theirs.weight + kv.rank
    ours = getattr(pskv.torch, kind)(ROWS, DIM, kv, new_key(), weight=weight, **options)
    return Tower(ours), Tower(theirs)


def assert_alike(kv, model, serial, what):
    rows = torch.from_numpy(kv.pull_rows(model.table.key, range(ROWS)))
    assert_close(rows, serial.table.weight.detach(), what)
    assert_close(model.top.state_dict(), serial.top.state_dict(), what)


def compare(kv, models, make_optimizer, scaled=False, accumulates=False, **mode):
    """Over two uneven epochs, with a scheduler."""

    def make_batch(rank, step):
        ids, targets = batch(rank, step)
        return ids, targets * (torch.inf if scaled and (rank, step) == (0, 2) else 1)

    def train(model, optimizer, scheduler, scaler, ids, targets):
        optimizer.zero_grad()
        share = 1.0
        if accumulates and hasattr(optimizer, "no_sync"):
            share = 0.25
            with optimizer.no_sync():
                scaler.scale(0.75 * checks.loss_of(model, ids, targets)).backward()
        scaler.scale(share * checks.loss_of(model, ids, targets)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    def equip(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=scaled)
        return model, optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.8), scaler

    model, serial = models
    first = serial.table.weight.clone()
    ours = equip(model, pskv.torch.DistributedOptimizer(make_optimizer(model), model, kv, **mode))
    theirs = equip(serial, make_optimizer(serial))
    for step in range(10):
        here = [rank for rank in range(kv.num_workers) if step % 5 < 5 - rank]
        if kv.rank in here:
            ids, targets = make_batch(kv.rank, step)
            ours[1].set_weight(len(ids))
            train(*ours, ids, targets)
        train(*theirs, *checks.together(here, step, make_batch))
        if step % 5 == 4:
            ours[1].join(*ours[2:])
    assert ours[1].steps == 10 - scaled
    assert (serial.table.weight - first).abs().max() > 0.01
    assert_alike(kv, model, serial, f"{ours[1]} {scaled=} {mode}")


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.3)


def adagrad(model):
    return optim.Adagrad(model.parameters(), lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1)


def check_embedding_matches_torch(kv):
    for make, scaled, on_servers in itertools.product((sgd, adagrad), *[(False, True)] * 2):
        compare(kv, pair(kv), make, scaled, on_servers=on_servers)
    compare(kv, pair(kv, padding_idx=-2), adagrad, scaled=True, accumulates=True)


def check_embedding_bag_matches_torch(kv):
    for mode in ("sum", "mean", "max"):
        compare(kv, pair(kv, "EmbeddingBag", mode=mode), adagrad)
    compare(kv, pair(kv, "EmbeddingBag", padding_idx=3), sgd, scaled=True, on_servers=True)

    ours, theirs = pair(kv, "EmbeddingBag", mode="sum", include_last_offset=True)
    bags = torch.tensor([4, 4, 9, 1]), torch.tensor([0, 3, 3, 4]), torch.tensor([1.0, 2, 3, 4])
    assert_close(ours.table(*bags), theirs.table(*bags))


def check_a_table_with_a_rule_of_its_own(kv):
    model, serial = pair(kv)
    model.table.optimizer = pskv.Adagrad(lr=0.1)
    optimizer = pskv.torch.DistributedOptimizer(optim.NAdam(model.parameters()), model, kv)
    checks.train(kv, model, optimizer, range(4), make_batch=batch)
    parts = optim.Adagrad(serial.table.parameters(), lr=0.1), optim.NAdam(serial.top.parameters())
    for step in range(4):
        serial.zero_grad()
        checks.loss_of(serial, *checks.together(range(kv.num_workers), step, batch)).backward()
        for part in parts:
            part.step()
    assert_alike(kv, model, serial, "NAdam")


def check_a_table_that_some_workers_or_steps_leave_out(kv):
    def loss(model, rank, step):
        ids, targets = batch(rank, step)
        outputs = model(ids) if (rank + step) % 3 == 0 else model.top(torch.ones(len(ids), DIM))
        return (outputs - targets).square().sum()

    for on_servers in (False, True):
        model, serial = pair(kv)
        optimizer = pskv.torch.DistributedOptimizer(
            adagrad(model), model, kv, on_servers=on_servers
        )
        serial_optimizer = adagrad(serial)
        for step in range(9):
            for each in (model, serial):
                each.table.requires_grad_(step != 3)
                each.zero_grad()
            loss(model, kv.rank, step).backward()
            optimizer.step()
            ranks = range(kv.num_workers)
            (sum(loss(serial, rank, step) for rank in ranks) / len(ranks)).backward()
            serial_optimizer.step()
        assert_alike(kv, model, serial, on_servers)


def check_gradients_that_are_dropped_stay_dropped(kv):
    def take_step(model, optimizer, ids, targets, step):
        torch.autograd.grad(model(ids).sum(), list(model.parameters()))
        model(ids).sum().backward()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        checks.loss_of(model, ids, targets).backward()
        optimizer.step()

    model, serial = pair(kv)
    optimizer = pskv.torch.DistributedOptimizer(sgd(model), model, kv)
    checks.train(kv, model, optimizer, range(4), take_step, batch)
    for step in range(4):
        everything = checks.together(range(kv.num_workers), step, batch)
        checks.plain_step(serial, sgd(serial), *everything)
    assert_alike(kv, model, serial, "dropped")


def check_prefetch(kv):
    table = pskv.torch.Embedding(None, DIM, kv, new_key())
    optimizer = pskv.torch.DistributedOptimizer(optim.SGD(table.parameters(), lr=1.0), table, kv)
    ids = torch.tensor([-5, 2**62, 7])
    for stale, early in itertools.product((False, True), repeat=2):
        # The first lookup must not use up a prefetch for the second.
        wanted = ids[:2]
        before = table(wanted).detach()
        optimizer.zero_grad()
        if early:
            table.prefetch(wanted, stale=stale)
        loss = table(ids).sum()
        if not early:
            table.prefetch(wanted, stale=stale)
        loss.backward()
        optimizer.step()
        with mock.patch.object(kv, "_exchange_rows", side_effect=AssertionError):
            assert_close(table(wanted).detach(), before if stale else before - 1, (stale, early))


def check_new_rows_and_evaluation(kv):
    table = pskv.torch.Embedding(None, 50, kv, new_key(), std=0.5, seed=3, padding_idx=0)
    rows = table.eval()(torch.arange(200, dtype=torch.int32).view(10, 20)).detach().flatten(0, 1)
    assert not rows[0].any()
    assert rows[1:].std() == pytest.approx(0.5, rel=0.05)
    checks.assert_same_everywhere(kv, rows[:3])
    assert table(torch.zeros(0, 2, dtype=torch.int64)).shape == (0, 2, 50)
    assert list(table.state_dict()) == ["anchor"]
    table.load_state_dict({})


def check_mistakes(kv):
    refused = functools.partial(pytest.raises, pskv.ArgumentError)
    model, _ = pair(kv)
    ids, targets = batch(0, 0)
    with refused(match="ids must be an int64, uint64 or int32 tensor"):
        model.table(ids.double())
    with pytest.raises(pskv.Error, match=str(ROWS)):
        model.table(ids + ROWS)
    with refused(match="nothing would train table"):
        checks.loss_of(model, ids, targets).backward()
    with refused(match="give the Embedding an optimizer= of its own"):
        pskv.torch.DistributedOptimizer(optim.Rprop(model.parameters()), model, kv)
    with refused(match="at every step: use DistributedOptimizer"):
        pskv.torch.LocalSGD(sgd(model), model, kv)
    with refused(match="mode must be"):
        pskv.torch.EmbeddingBag(ROWS, DIM, kv, new_key(), mode="min")

    model, _ = pair(kv)
    optimizer = pskv.torch.DistributedOptimizer(sgd(model), model, kv)
    checks.loss_of(model, ids, targets).backward()
    with refused(match="cannot be clipped"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    nn.utils.clip_grad_norm_(model.top.parameters(), 1)
    optimizer.step()


if __name__ == "__main__":
    checks.run(globals())
