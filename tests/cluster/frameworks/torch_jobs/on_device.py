"""Dense models on a device, against plain PyTorch on the same one: on_device.py cpu|cuda."""

import copy
import sys
from typing import Any

import checks
import torch
from checks import assert_close, seeded
from torch import Tensor, nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD

KIND = sys.argv[1]
# Of several GPUs, one that is not the current one.
DEVICE = torch.device(KIND, torch.cuda.device_count() - 1) if KIND == "cuda" else torch.device(KIND)
MODES = [{}, {"overlap": False}, {"on_servers": True}, {"on_servers": True, "overlap": False}]
LOCAL_STEPS = 3


def network(dropout: float = 0) -> nn.Module:
    """The middle matrix is large enough to travel in a buffer of the store's."""
    layers = [nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 200), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(200, 3)).to(DEVICE)


def sgd(model: nn.Module) -> optim.Optimizer:
    return optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def keep_the_device_busy() -> None:
    """The host then runs ahead, so that a copy which waits for nothing reads stale memory."""
    if KIND == "cuda":
        with torch.cuda.device(DEVICE):
            torch.cuda._sleep(20_000_000)


def step(model: nn.Module, optimizer: Any, inputs: Tensor, targets: Tensor, _: int = 0) -> None:
    optimizer.zero_grad()
    loss = checks.loss_of(model, inputs.to(DEVICE), targets.to(DEVICE))
    keep_the_device_busy()
    loss.backward()
    optimizer.step()


def check_both_modes_train_as_one_process(kv: pskv.Store) -> None:
    for mode in MODES:
        model, _ = checks.compare(kv, network, sgd, step, **mode)
        assert {each.device for each in model.parameters()} == {DEVICE}


def check_a_join_brings_the_model_and_the_optimizers_state(kv: pskv.Store) -> None:
    for mode in MODES:
        model, optimizer = checks.wrapped(kv, network, sgd, **mode)
        serial = seeded(network)
        serial_optimizer = sgd(serial)
        for longest in range(kv.num_workers):
            checks.train(kv, model, optimizer, range(3 if kv.rank == longest else 1), step)
            optimizer.join()
            for number, ranks in enumerate([range(kv.num_workers), [longest], [longest]]):
                step(serial, serial_optimizer, *checks.together(ranks, number))
            assert_close(model.state_dict(), serial.state_dict(), mode)


def check_local_sgd_averages_the_workers_models(kv: pskv.Store) -> None:
    model = seeded(network, kv.rank)
    optimizer = LocalSGD(
        sgd(model), model, kv, local_steps=LOCAL_STEPS, outer_lr=1, outer_momentum=0
    )
    serials = [seeded(network) for _ in range(kv.num_workers)]
    serial_optimizers = [sgd(serial) for serial in serials]
    for numbers in range(LOCAL_STEPS), range(LOCAL_STEPS, 2 * LOCAL_STEPS):
        checks.train(kv, model, optimizer, numbers, step)
        weights = [0] * kv.num_workers
        for rank, serial in enumerate(serials):
            for number in numbers:
                inputs, targets = checks.batch(rank, number)
                step(serial, serial_optimizers[rank], inputs, targets)
                weights[rank] += len(inputs)
        states = [serial.state_dict() for serial in serials]
        mean = {
            name: sum(w * state[name] for w, state in zip(weights, states)) / sum(weights)
            for name in states[0]
        }
        for serial in serials:
            serial.load_state_dict(mean)
        assert_close(model.state_dict(), mean)
    optimizer.join()


def check_a_restore_repeats_dropout_to_the_bit(kv: pskv.Store) -> None:
    """LocalSGD saves in the middle of a round."""
    wrappers = [
        (DistributedOptimizer, {}),
        (DistributedOptimizer, {"on_servers": True}),
        (LocalSGD, {"local_steps": LOCAL_STEPS}),
    ]
    for number, (wrapper, options) in enumerate(wrappers):
        model = seeded(lambda: network(dropout=0.5), kv.rank)
        optimizer = wrapper(sgd(model), model, kv, **options)
        checks.train(kv, model, optimizer, range(4), step)
        optimizer.save(f"dropout-{number}")
        checks.train(kv, model, optimizer, range(4, 8), step)
        optimizer.join()
        expected = copy.deepcopy(model.state_dict())
        optimizer.restore(f"dropout-{number}")
        checks.train(kv, model, optimizer, range(4, 8), step)
        optimizer.join()
        assert_close(model.state_dict(), expected, (wrapper, options), within=0)


def check_a_scaler_skips_the_step_in_which_one_worker_overflows(kv: pskv.Store) -> None:
    overflowing, steps, first_scale = 2, 6, 256.0
    for mode in MODES:
        model, optimizer = checks.wrapped(kv, lambda: network().float(), sgd, **mode)
        scaler = torch.amp.GradScaler(KIND, init_scale=first_scale)
        serial = seeded(network)
        serial_optimizer = sgd(serial)
        for number in range(steps):
            inputs, targets = (x.to(DEVICE, torch.float32) for x in checks.batch(kv.rank, number))
            if (kv.rank, number) == (1, overflowing):
                targets *= 1e9
            optimizer.zero_grad()
            optimizer.set_weight(len(inputs))
            with torch.autocast(KIND, torch.float16):
                loss = checks.loss_of(model, inputs, targets)
            keep_the_device_busy()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if number != overflowing:
                step(serial, serial_optimizer, *checks.together(range(kv.num_workers), number))
        assert (optimizer.steps, scaler.get_scale()) == (steps - 1, first_scale / 2), mode
        assert checks.distance(model, serial) < checks.distance(serial, seeded(network)) / 50


if __name__ == "__main__":
    checks.run(globals())
