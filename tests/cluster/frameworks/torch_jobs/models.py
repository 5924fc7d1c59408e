"""DistributedOptimizer with the models and training loops that people write."""

import contextlib
import copy
import functools
from unittest import mock

import checks
import torch
from checks import assert_close, assert_same_everywhere, compare, loss_of, seeded, wrapped
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import pskv
from pskv.torch import _staging

MODES = [{}, {"overlap": False}, {"on_servers": True}, {"on_servers": True, "overlap": False}]


def wide():
    """Its two larger matrices each fill a call of their own."""
    layers = [nn.Linear(6, 200), nn.Linear(200, 200), nn.Linear(200, 200), nn.Linear(200, 3)]
    return nn.Sequential(*layers)


def check_gradients_leave_during_backward_front_first(kv):
    for mode in MODES:
        model, optimizer = wrapped(kv, wide, **mode)
        checks.train(kv, model, optimizer, range(1))
        calls, early = [], []

        def record(keys, *arguments, calls=calls, send=kv.pushpull_async, **options):
            calls.append((keys, options["priority"]))
            return send(keys, *arguments, **options)

        model[0].weight.register_hook(lambda _, early=early, calls=calls: early.extend(calls))
        with mock.patch.object(kv, "pushpull_async", record):
            checks.train(kv, model, optimizer, range(1))
        assert bool(early) == mode.get("overlap", True)
        if early:
            first = {key.rpartition("/")[2]: rank for keys, rank in calls for key in keys}
            assert first["0.weight"] > first["1.weight"] > first["2.weight"]


def check_buffers_are_reused_unless_the_program_keeps_a_gradient(kv):
    model, optimizer = wrapped(kv, wide)
    with mock.patch.object(kv, "empty", wraps=kv.empty) as empty:
        checks.train(kv, model, optimizer, range(5))
        assert empty.call_count == 2
        kept = model[1].weight.grad.t()[:9]
        expected = kept.clone()
        checks.train(kv, model, optimizer, range(5))
        assert empty.call_count == 3
    assert torch.equal(kept, expected)


def check_groups_with_rates_of_their_own(kv):
    def grouped(model):
        groups = [{"params": model[0].parameters(), "lr": 0.01, "betas": (0.5, 0.9)}]
        return optim.AdamW([*groups, {"params": [model[2].weight], "weight_decay": 0.5}], lr=0.05)

    def step_and_regroup(model, optimizer, inputs, targets, step):
        if step == 3:
            optimizer.add_param_group({"params": [model[2].bias], "lr": 0.2})
        model.zero_grad()
        optimizer.param_groups[step % 2]["lr"] *= 0.7
        checks.plain_step(model, optimizer, inputs, targets)

    for mode in MODES:
        compare(kv, checks.mlp, grouped, step_and_regroup, **mode)


def check_accumulation(kv):
    def accumulate(model, optimizer, inputs, targets, step, pause=True):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for number, (x, y) in enumerate(zip(inputs.tensor_split(2), targets.tensor_split(2))):
            pauses = pause and number == 0 and hasattr(optimizer, "no_sync")
            with optimizer.no_sync() if pauses else contextlib.nullcontext():
                (loss_of(model, x, y) * len(x) / len(inputs)).backward()
        optimizer.step()

    for mode in MODES:
        compare(kv, wide, take_step=accumulate, **mode)
    compare(kv, wide, take_step=functools.partial(accumulate, pause=False))


def check_clipping_by_the_global_norm(kv):
    def clip(model, optimizer, inputs, targets, step):
        model.zero_grad()
        loss_of(model, inputs, targets).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()

    compare(kv, take_step=clip)
    compare(kv, make_optimizer=lambda model: checks.sgd(model[2]), take_step=clip)


class Odd(nn.Module):
    """Rows choose their branch, so one worker may use a branch that another does not."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.tied, self.twin, self.rare, self.never = (nn.Linear(6, 6) for _ in range(4))
        self.twin.weight = self.tied.weight
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.turned = nn.Parameter(torch.randn(3, 6).t())
        self.empty = nn.Parameter(torch.zeros(0))
        self.count = nn.Parameter(torch.randint(9, (2,)), requires_grad=False)

    def forward(self, inputs):
        hidden = self.twin(self.tied(self.frozen(inputs)).tanh())
        chosen = inputs[:, :1] > 1.2
        if chosen.any():
            hidden = hidden + chosen * self.rare(hidden)
        return self.scale * hidden @ self.turned + self.empty.sum()


def check_frozen_unused_and_tied_parameters(kv):
    def thaw_and_freeze(model, optimizer, inputs, targets, step):
        model.frozen.weight.requires_grad_(step >= 4)
        model.scale.requires_grad_(step < 8)
        checks.plain_step(model, optimizer, inputs, targets)

    def adamw(model):
        return optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.3)

    ranks = range(kv.num_workers)
    users = {
        sum((checks.batch(r, s)[0][:, 0] > 1.2).any().item() for r in ranks) for s in range(20)
    }
    assert {0, 1} <= users
    for mode in MODES:
        model, _ = compare(kv, Odd, adamw, thaw_and_freeze, steps=20, **mode)
        assert model.twin.weight is model.tied.weight


def check_sparse_and_complex_gradients(kv):
    class Lookup(nn.Embedding):
        def forward(self, inputs):
            return super().forward((inputs[:, 0].abs() * 10).long() % 20)

    class Complex(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs * (1 + 2j)).abs()

    sparse = functools.partial(Lookup, 20, 3, sparse=True)
    compare(kv, sparse, lambda model: optim.SparseAdam(model.parameters(), lr=0.1))
    compare(kv, sparse, lambda model: optim.SGD(model.parameters(), lr=0.1), on_servers=True)
    compare(kv, lambda: Complex(6, 3, dtype=torch.complex128))


def check_activation_checkpoints_that_share_a_layer(kv):
    class Recomputing(nn.Module):
        def __init__(self, reentrant):
            super().__init__()
            self.layers, self.reentrant = wide(), reentrant

        def forward(self, inputs):
            hidden = self.layers[0](inputs)
            for layer in (self.layers[1], self.layers[1], self.layers[3]):
                hidden = checkpoint(layer, hidden, use_reentrant=self.reentrant)
            return hidden

    for mode in MODES:
        compare(kv, lambda: Recomputing(reentrant=False), steps=3, **mode)
        if mode != {"on_servers": True}:
            compare(kv, lambda: Recomputing(reentrant=True), steps=3, **mode)


def check_two_optimizers_on_one_model(kv):
    model, serial = seeded(checks.mlp, kv.rank), seeded(checks.mlp)
    optimizers = [
        pskv.torch.DistributedOptimizer(checks.sgd(model[0]), model, kv),
        pskv.torch.DistributedOptimizer(checks.sgd(model[2]), model, kv, on_servers=True),
    ]
    serial_optimizer = checks.sgd(serial)
    for step in range(4):
        inputs, targets = checks.batch(kv.rank, step)
        for optimizer in optimizers:
            optimizer.zero_grad()
            optimizer.set_weight(len(inputs))
        loss_of(model, inputs, targets).backward()
        for optimizer in optimizers:
            optimizer.step()
        checks.plain_step(serial, serial_optimizer, *checks.together(range(kv.num_workers), step))
    assert_close(model.state_dict(), serial.state_dict())


def check_a_worker_with_nothing_to_give(kv):
    """Its weight is 0, whether it has a NaN from an empty batch or no gradient at all."""
    others = range(1, kv.num_workers)
    for mode in MODES if others else ():
        model, optimizer = wrapped(kv, **mode)
        serial = seeded(checks.mlp)
        serial_optimizer = checks.sgd(serial)
        for step in range(4):
            inputs, targets = checks.batch(kv.rank, step)
            optimizer.zero_grad()
            optimizer.set_weight(len(inputs) if kv.rank else 0)
            if kv.rank or step % 2:
                loss_of(model, inputs, targets if kv.rank else targets * torch.nan).backward()
            optimizer.step()
            checks.plain_step(serial, serial_optimizer, *checks.together(others, step))
        assert_close(model.state_dict(), serial.state_dict(), mode)


def check_buffers(kv):
    def normalised():
        model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))
        model.register_buffer("mask", torch.rand(5) > 0.5)
        return model

    for mode in [*MODES, {"broadcast_buffers": False}]:
        model, optimizer = wrapped(kv, normalised, **mode)
        checks.train(kv, model, optimizer, range(3))
        expected = seeded(normalised)
        for step in range(3):
            expected(checks.batch(0 if mode in MODES else kv.rank, step)[0])
        assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), within=0)


def check_uneven_epochs_with_a_scheduler_and_a_scaler(kv):
    """Each epoch has another longest worker, and one with no batch. One batch overflows."""

    def train(model, optimizer, scheduler, scaler, inputs, targets):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, inputs, targets)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    def make_batch(rank, step):
        inputs, targets = checks.batch(rank, step)
        return inputs, targets * (torch.inf if overflows and (rank, step) == (0, 101) else 1)

    def helpers(optimizer):
        scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=overflows)
        return optim.lr_scheduler.ExponentialLR(optimizer, 0.9), scaler

    def adam(model):
        return optim.Adam(model.parameters(), lr=0.05)

    ranks = range(kv.num_workers)
    for mode, overflows in [(mode, flag) for mode in MODES for flag in (False, True)]:
        model, optimizer = wrapped(kv, checks.mlp, adam, **mode)
        # A scheduler may have been made before the wrapper.
        own = helpers(optimizer if overflows else optimizer.optimizer)
        serial = seeded(checks.mlp)
        serial_optimizer = adam(serial)
        expected = helpers(serial_optimizer)
        for epoch, lengths in enumerate([(0, 2, 5), (4, 0, 3), (2, 2, 2), (1, 3, 0)]):
            for step in range(max(lengths[rank] for rank in ranks)):
                here, number = [rank for rank in ranks if step < lengths[rank]], 100 * epoch + step
                if kv.rank in here:
                    inputs, targets = make_batch(kv.rank, number)
                    optimizer.set_weight(len(inputs))
                    train(model, optimizer, *own, inputs, targets)
                everything = checks.together(here, number, make_batch)
                train(serial, serial_optimizer, *expected, *everything)
            optimizer.join(*own)
            assert_close(model.state_dict(), serial.state_dict(), (mode, epoch))
            assert [each.state_dict() for each in own] == [each.state_dict() for each in expected]
            assert optimizer.param_groups[0]["lr"] == serial_optimizer.param_groups[0]["lr"]
            if not mode.get("on_servers"):
                moments = optimizer.state_dict()["state"]
                assert_close(moments, serial_optimizer.state_dict()["state"])
            assert_same_everywhere(kv, (optimizer.steps, model.state_dict()))
        assert optimizer.steps == own[0].last_epoch - overflows


def check_autocast_with_a_scaler(kv):
    for mode in MODES:
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        model, optimizer = wrapped(kv, lambda: checks.mlp().float(), **mode)
        serial = seeded(checks.mlp)
        serial_optimizer = checks.sgd(serial)
        for step in range(10):
            inputs, targets = checks.batch(kv.rank, step)
            optimizer.zero_grad()
            optimizer.set_weight(len(inputs))
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, inputs.float(), targets.float())
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            if scaler.get_scale() == scale:
                everything = checks.together(range(kv.num_workers), step)
                checks.plain_step(serial, serial_optimizer, *everything)
        assert 3 < optimizer.steps < 10
        assert checks.distance(model, serial) < 2e-3


def check_a_state_dict_carries_training_on(kv):
    model, optimizer = compare(kv, steps=3)
    twin, twin_optimizer = wrapped(kv)
    twin.load_state_dict(copy.deepcopy(model).state_dict())
    twin_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    checks.train(kv, twin, twin_optimizer, range(3, 6))
    assert_close(twin.state_dict(), compare(kv, steps=6)[0].state_dict(), within=0)


def check_copies_that_arrive_late(kv):
    """The path of CUDA tensors, with a stand-in for the stream: a copy is garbage until awaited."""

    class LateCopy:
        def __init__(self, host, source):
            self.host, self.source, self.polls = host.fill_(77), source, 0
            copies.append(self)

        def query(self):
            self.polls += 1
            return self.polls > 2

        def synchronize(self):
            self.host.copy_(self.source)

    copies = []
    with mock.patch.multiple(_staging, start_copy=LateCopy, is_plain=lambda tensor: False):
        for mode in MODES:
            compare(kv, wide, steps=3, **mode)
    assert any(each.polls > 2 for each in copies)


if __name__ == "__main__":
    checks.run(globals())
