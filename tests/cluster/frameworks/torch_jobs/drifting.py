"""Workers that would train different models get an error. Three workers."""

import functools
from unittest import mock

import checks
import pytest
from checks import wrapped
from torch import distributed, nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD

mismatch = functools.partial(pytest.raises, pskv.MismatchError)


def check_schedules_of_different_lengths(kv):
    """A trainer takes the length from its own shard. Here only a tiny rate depends on it."""

    def grouped(model):
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 1e-9}]
        return optim.SGD(groups, lr=0.1)

    for on_servers in (False, True):
        model, optimizer = wrapped(kv, checks.mlp, grouped, on_servers=on_servers, overlap=False)
        length = 30 + (kv.rank == 2)
        scheduler = optim.lr_scheduler.LambdaLR(
            optimizer, [lambda step: 1, lambda step, length=length: 1 - step / length]
        )
        checks.train(kv, model, optimizer, range(1))
        scheduler.step()
        with mismatch(match="workers 0 and 2 have different learning rates"):
            checks.train(kv, model, optimizer, range(1))


def check_one_weight_that_one_worker_changes(kv):
    model, optimizer = wrapped(kv)
    checks.train(kv, model, optimizer, range(2))
    model[2].weight.data[1, 2] += 0.01 * (kv.rank == 1)
    with mismatch(match=r'drifted apart in parameter "2\.weight"'):
        checks.train(kv, model, optimizer, range(1))
    optimizer.join()
    checks.train(kv, model, optimizer, range(2))
    checks.assert_same_everywhere(kv, model.state_dict())


def check_every_element_of_a_larger_model_gets_its_turn(kv):
    def deep():
        return nn.Sequential(
            *(nn.Linear(6, 6) for _ in range(6)), nn.Linear(6, 400), nn.Linear(400, 3)
        )

    model, optimizer = wrapped(kv, deep)
    model[6].weight.data[-1, -1] += kv.rank
    with mismatch(match=r'drifted apart in parameter "6\.weight"'):
        checks.train(kv, model, optimizer, range(6))


def check_rounding_is_no_drift_and_the_check_takes_no_round_trip(kv):
    model, optimizer = wrapped(kv)
    optimizer.param_groups[0]["lr"] *= 1 + 1e-7 * kv.rank
    model[0].weight.data *= 1 + 1e-7 * kv.rank
    with mock.patch.object(kv, "_core", wraps=kv._core) as core:
        checks.train(kv, model, optimizer, range(5))
    # The census and the gradients leave together.
    assert (core.exchange_async.call_count, core.exchange.call_count) == (2 * 5, 0)


def check_sync_batch_norm(kv):
    def normalised():
        return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))

    refused = functools.partial(pytest.raises, pskv.ArgumentError, match='SyncBatchNorm "0"')
    for wrap in (DistributedOptimizer, LocalSGD):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(normalised())
        with refused():
            wrap(checks.sgd(model), model, kv)

    model, optimizer = wrapped(kv, normalised)
    nn.SyncBatchNorm.convert_sync_batchnorm(model).eval()
    checks.train(kv, model, optimizer, range(1))
    with refused():
        checks.train(kv, model.train(), optimizer, range(1))

    size = {"rank": kv.rank, "world_size": kv.num_workers}
    distributed.init_process_group("gloo", store=distributed.FileStore("group"), **size)
    DistributedOptimizer(checks.sgd(model), model, kv)
    kv.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    checks.run(globals())
