"""What workers send each other besides gradients. Two workers, and one server of limited memory."""

import contextlib
import copy
import functools
import importlib
import sys
from unittest import mock

import checks
import numpy as np
import pytest
import torch
from checks import assert_close, seeded, wrapped
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD
from traffic import sent_and_received

WRAPS = [
    DistributedOptimizer,
    functools.partial(DistributedOptimizer, on_servers=True),
    functools.partial(LocalSGD, local_steps=2),
]
LARGE_BYTES, LITTLE_BYTES = 6 << 20, 100 << 10
sprung = []


def spring():
    sprung.append(True)


class Trap:
    def __reduce__(self):
        return spring, ()


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def adapted(frozen_seed):
    """A small trained part beside a large frozen one, as with LoRA."""
    model = checks.mlp()
    generator = torch.Generator().manual_seed(frozen_seed)
    model.base = nn.Identity()
    model.base.frozen = nn.Parameter(torch.rand(LARGE_BYTES // 8, generator=generator), False)
    return model


@contextlib.contextmanager
def moving(kv, sent, received):
    """Requires that this worker moves so many bytes, and little more."""
    kv.barrier()
    before = sent_and_received()
    yield
    kv.barrier()
    moved = np.subtract(sent_and_received(), before)
    assert all(0 < extra < LITTLE_BYTES for extra in moved - (sent, received)), moved


def check_a_peers_bytes_run_no_code(kv):
    _, optimizer = wrapped(kv)
    if kv.rank == 0:
        with torch.serialization.safe_globals([spring]):
            optimizer.join(Holder(Trap()))
    else:
        with pytest.raises(pskv.DataError, match=r"state of worker 0: it has a __main__\.spring"):
            optimizer.join(Holder(None))
        assert not sprung


def check_state_that_cannot_be_loaded_is_refused_everywhere(kv):
    _, optimizer = wrapped(kv)
    with pytest.raises(pskv.ArgumentError, match=r"cannot go to the other workers.*safe_globals"):
        optimizer.join(Holder(Trap()))
    optimizer.join()


def check_pytorchs_schedulers_pass_a_join(kv):
    _, optimizer = wrapped(kv)
    schedules = optim.lr_scheduler
    others = [
        schedules.OneCycleLR(optimizer, 1, 10),
        schedules.CyclicLR(optimizer, 0.1, 1),
        schedules.MultiStepLR(optimizer, [2]),
        schedules.ReduceLROnPlateau(optimizer),
        schedules.LambdaLR(optimizer, functools.partial(pow, 0.5)),
        schedules.ChainedScheduler([schedules.CosineAnnealingWarmRestarts(optimizer, 3)]),
        optim.swa_utils.SWALR(optimizer, 0.1),
        Holder(np.float32(kv.rank + 2)),
    ]
    optimizer.join(*others)
    assert others[-1].value == 2


def check_a_pytorch_that_loads_unsafely_is_refused(kv):
    old = torch.torch_version.TorchVersion("2.9.1+cpu")
    with mock.patch.dict(sys.modules), mock.patch.object(torch, "__version__", old):
        for name in [name for name in sys.modules if name.startswith("pskv.torch")]:
            del sys.modules[name]
        with pytest.raises(ImportError, match=r"needs PyTorch 2\.10 or later, but this is 2\.9\.1"):
            importlib.import_module("pskv.torch")


def check_frozen_parameters_move_once_and_only_if_they_differ(kv):
    for wrap in WRAPS:
        for differ in (False, True):
            model = adapted(frozen_seed=differ * kv.rank)
            large = differ * LARGE_BYTES
            with moving(kv, *((0, large) if kv.rank else (large, 0))):
                optimizer = wrap(checks.sgd(model), model, kv)
            assert model.base.frozen.equal(adapted(frozen_seed=0).base.frozen)
            average = copy.deepcopy(model)
            for steps in (3, 1 + 2 * kv.rank):
                checks.train(kv, model, optimizer, range(steps))
                average[0].bias.data += kv.rank
                with moving(kv, 0, 0):
                    optimizer.join(average)
                checks.assert_same_everywhere(kv, [model[0].bias.data, average[0].bias.data])


def check_a_parameter_that_is_frozen_later_moves_no_more(kv):
    for wrap in WRAPS[1:]:
        model = checks.mlp()
        model.append(nn.Linear(3, LITTLE_BYTES // 8)).append(nn.Linear(LITTLE_BYTES // 8, 3))
        optimizer = wrap(optim.SGD(model.parameters(), lr=1e-4), model, kv)
        checks.train(kv, model, optimizer, range(1 + 3 * kv.rank))
        optimizer.join()
        model[3:].requires_grad_(False)
        with moving(kv, 0, 0):
            checks.train(kv, model, optimizer, range(1 + 3 * kv.rank))
            optimizer.join()
        checks.assert_same_everywhere(kv, [each.sum().item() for each in model.parameters()])


def check_receivers_of_buffers_upload_nothing(kv):
    model, optimizer = wrapped(kv)
    model.register_buffer("large", torch.full([LARGE_BYTES // 8], 1.0 + kv.rank))
    with moving(kv, *((0, LARGE_BYTES) if kv.rank else (LARGE_BYTES, 0))):
        checks.train(kv, model, optimizer, range(1))
    assert model.large.unique().tolist() == [1]


def check_a_join_needs_no_room_on_a_full_server(kv):
    pairs = [(model := seeded(checks.mlp), wrap(checks.sgd(model), model, kv)) for wrap in WRAPS]
    for model, optimizer in pairs:
        checks.train(kv, model, optimizer, range(2))
    if kv.rank == 0:
        for size in (1 << bits for bits in range(24, 3, -2)):
            with contextlib.suppress(pskv.OutOfMemoryError):
                while True:
                    kv.init(checks.new_key(), np.zeros(size, np.int32))
    kv.barrier()
    for model, optimizer in pairs:
        checks.train(kv, model, optimizer, range(kv.rank))
        holder = Holder(torch.full([LARGE_BYTES // 8], kv.rank))
        optimizer.join(holder)
        assert_close(holder.value.unique().tolist(), [1])


if __name__ == "__main__":
    checks.run(globals(), settings={"PSKV_TRANSPORT": "tcp"})
