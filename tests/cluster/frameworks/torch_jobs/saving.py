"""The corners of save() and restore(). All checks share a store, so checkpoints grow."""

import copy
import fractions
import functools
import os

import checks
import pytest
import torch
from checks import assert_close, wrapped
from torch import nn, optim

import pskv

refused = functools.partial(pytest.raises, pskv.ArgumentError)
mismatch = functools.partial(pytest.raises, pskv.MismatchError)


def check_two_wrappers_and_a_module_go_back_together(kv):
    pairs = [wrapped(kv), wrapped(kv, on_servers=True)]
    (_, first), (_, second) = pairs
    average = checks.seeded(checks.mlp, 5)

    def train_on():
        for model, optimizer in pairs:
            checks.train(kv, model, optimizer, range(3))
        average[0].bias.data += pairs[0][0][0].bias
        return copy.deepcopy([each.state_dict() for each in (pairs[0][0], pairs[1][0], average)])

    train_on()
    first.save("both", second, average, position={"rank": kv.rank})
    expected = train_on()
    for _ in range(2):
        assert first.restore("both", second, average) == {"rank": kv.rank}
        assert_close(train_on(), expected, within=0)
    with refused(match=r"a join\(\) of its own"):
        first.join(second)


def check_tensors_of_every_kind(kv):
    class Zoo(nn.Linear):
        def __init__(self):
            super().__init__(6, 3, dtype=torch.bfloat16)
            self.turned = nn.Parameter(torch.randn(3, 2, dtype=torch.complex64).t())
            self.note = torch.rand(()).item()
            for dtype in (torch.uint8, torch.int16, torch.int64, torch.float8_e5m2, torch.half):
                self.register_buffer(str(dtype)[6:] + "s", (torch.rand(4) * 99).to(dtype))
            self.register_buffer("sparse", torch.rand(2, 2).to_sparse())
            self.register_buffer("empty", torch.zeros(0))

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    model, optimizer = wrapped(kv, Zoo)
    optimizer.save("zoo")
    model.load_state_dict(checks.seeded(Zoo, 7).state_dict())
    optimizer.restore("zoo")
    assert_close(model.state_dict(), checks.seeded(Zoo).state_dict(), within=0)


def check_what_cannot_be_saved_or_restored(kv):
    model, optimizer = wrapped(kv)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    with refused(match=r"has a scheduler: pass that to save\(\)"):
        optimizer.save("refused")
    with refused(match=r"fractions\.Fraction.*add_safe_globals"):
        optimizer.save("refused", scheduler, position=fractions.Fraction(1, 2))
    with refused(match="cannot store this state"):
        optimizer.save("refused", scheduler, position=lambda: 0)
    with refused(match="keep must be"):
        optimizer.save("refused", scheduler, keep=0)
    assert not os.path.exists("refused")
    with pytest.raises(pskv.Error, match="refused"):
        optimizer.restore("refused", scheduler)

    kv.save("bare", b"other bytes", keys_only=True)
    with mismatch(match=r"not written by the save\(\)"):
        optimizer.restore("bare", scheduler)
    with torch.serialization.safe_globals([fractions.Fraction]):
        optimizer.save("code", scheduler, position=fractions.Fraction(1, 2))
    with pytest.raises(pskv.DataError, match=r"fractions\.Fraction"):
        optimizer.restore("code", scheduler)
    optimizer.save("good", scheduler)
    with mismatch(match=r"has \['StepLR', 'Linear'\], but the checkpoint in good has \['StepLR'\]"):
        optimizer.restore("good", scheduler, model[0])
    _, newer = wrapped(kv, name="newer")
    for partial in False, True:
        with mismatch(match='no optimizer named "newer"'):
            newer.restore("good", partial=partial)


def check_a_save_on_one_worker_alone(kv):
    model, optimizer = wrapped(kv)
    checks.train(kv, model, optimizer, range(1 + kv.rank))
    with mismatch(match=r"worker 0 called save\(\) while worker 1 went on"):
        optimizer.join() if kv.rank else optimizer.save("alone")
    with mismatch(match=r"all_sum\(\)"):
        pskv.torch.all_sum(kv, 1) if kv.rank else optimizer.save("alone")
    assert not os.path.exists("alone")
    optimizer.join()


def check_a_failed_save_leaves_a_waiting_worker_waiting(kv):
    model, optimizer = wrapped(kv)
    checks.train(kv, model, optimizer, range(1 + kv.rank))
    if kv.rank:
        with pytest.raises(pskv.SystemCallError):
            optimizer.save(f"{__file__}/below a file")
        checks.train(kv, model, optimizer, range(1))
    optimizer.join()
    assert optimizer.steps == 3
    checks.assert_same_everywhere(kv, model.state_dict())


def check_a_frozen_parameter_may_change_after_a_save(kv):
    """The value that was saved must not quietly come back when it is thawed."""
    for wrap in (
        functools.partial(pskv.torch.DistributedOptimizer, on_servers=True),
        functools.partial(pskv.torch.LocalSGD, local_steps=1),
    ):
        model = checks.mlp()
        model[0].requires_grad_(False)
        optimizer = wrap(optim.SGD(model.parameters(), lr=1e-9), model, kv)
        optimizer.save("frozen", keep=1)
        nn.init.constant_(model[0].bias, 5).requires_grad_()
        checks.train(kv, model, optimizer, range(1))
        optimizer.join()
        assert_close(model[0].bias, torch.full((8,), 5.0), within=1e-6)


def check_a_refusal_in_one_worker_changes_nothing_in_any(kv):
    class Fussy(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            if kv.rank == 1 and not state["bias"].equal(latest):
                raise RuntimeError("not this bias")

    for options in {}, {"on_servers": True}:
        (model, optimizer), fussy = wrapped(kv, **options), Fussy(1, 1)
        optimizer.save("fussy", fussy, keep=1)
        checks.train(kv, model, optimizer, range(2))
        latest = fussy.bias.data.add_(1).clone()
        with mismatch(match="not this bias"):
            optimizer.restore("fussy", fussy)
        assert fussy.bias.equal(latest)
        checks.train(kv, model, optimizer, range(2, 4))
        serial = checks.seeded(checks.mlp)
        serial_optimizer = checks.sgd(serial)
        for step in range(4):
            checks.plain_step(serial, serial_optimizer, *checks.together(range(2), step))
        assert_close(model.state_dict(), serial.state_dict())


def check_large_values_of_every_kind(kv):
    """They travel apart from the record. Each rank has its own."""
    numbers = torch.rand(7, 9, 11, 3, generator=torch.Generator().manual_seed(kv.rank))
    position = {
        "odd bytes": (numbers * 99).to(torch.uint8),
        "channels last": numbers.bfloat16().contiguous(memory_format=torch.channels_last),
        "lazily conjugated": torch.complex(numbers, numbers).conj(),
        "a slice": numbers[1:, ::2],
        "others": [numbers.to_sparse(), numbers.numpy(), (1, numbers > 0.5, numbers)],
    }
    _, optimizer = wrapped(kv)
    optimizer.save("large", position=position)
    restored = optimizer.restore("large")
    assert_close(restored, position, within=0)
    assert restored["channels last"].stride() == position["channels last"].stride()


if __name__ == "__main__":
    checks.run(globals())
