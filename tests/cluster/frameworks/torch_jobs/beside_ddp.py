"""Tables beside DistributedDataParallel: beside_ddp.py BACKEND [DEVICE]."""

import functools
import os
import sys
from pathlib import Path
from unittest import mock

import checks
import pytest
import torch
import torch.distributed as dist
from checks import assert_close
from living import Living, first_values
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import pskv
from pskv.torch import DistributedOptimizer, EmbeddingCollection, LocalSGD

BACKEND, DEVICE = sys.argv[1], "cpu"
if sys.argv[2:]:
    DEVICE = torch.device(sys.argv[2], int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
ROWS = 20
NO_JOB = {"DMLC_NUM_WORKER": 1}
refused = functools.partial(pytest.raises, pskv.ArgumentError)


class Model(nn.Module):
    """With no store it is plain PyTorch. Its two features share one table."""

    def __init__(self, kv=None, seed=0, key=None):
        super().__init__()
        rows = checks.seeded(lambda: torch.randn(ROWS, 4))
        self.tower = checks.seeded(lambda: nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 1)), seed)
        self.key = key or checks.new_key()
        if kv is None:
            self.item = nn.Embedding.from_pretrained(rows, freeze=False)
            self.seen = nn.EmbeddingBag(ROWS, 4, mode="sum")
            self.seen.weight = self.item.weight
        else:
            item = pskv.torch.Embedding(ROWS, 4, kv, self.key, weight=rows)
            seen = pskv.torch.EmbeddingBag(ROWS, 4, kv, self.key, mode="sum")
            self.tables = EmbeddingCollection({"item": item, "seen": seen}, concat=True)
        self.to(DEVICE)

    def forward(self, ids):
        if ids is None:
            return self.tower(torch.ones(3, 8, device=DEVICE))
        if hasattr(self, "tables"):
            return self.tower(self.tables({"item": ids[:, 0], "seen": ids[:, 1:]}))
        return self.tower(torch.cat([self.item(ids[:, 0]), self.seen(ids[:, 1:])], 1))


def ids_of(rank, step):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(ROWS, (3, 4), generator=generator).to(DEVICE)


def loss_of(model, ids):
    return (model(ids) - 1).square().mean()


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)


def train(kv, model, optimizer, steps, batch=ids_of):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batch(kv.rank, step)).backward()
        optimizer.step()


def assert_as_one_process(kv, model, steps, batch=ids_of):
    """Each of `steps` has the numbers of the batches that it accumulates."""
    serial = Model()
    optimizer = adagrad(serial)
    for numbers in steps:
        optimizer.zero_grad()
        batches = [batch(rank, number) for rank in range(kv.num_workers) for number in numbers]
        (sum(loss_of(serial, ids) for ids in batches) / kv.num_workers).backward()
        optimizer.step()
    assert checks.distance(serial, Model()) > 0.05
    assert_close(model.tower.state_dict(), serial.tower.state_dict())
    rows = torch.from_numpy(kv.pull_rows(model.key, range(ROWS)))
    assert_close(rows, serial.item.weight.detach().cpu())


def one_each(count):
    return [[step] for step in range(count)]


def assert_no_dense_keys(kv, name):
    for key in (f"{name}.scratch/grad/tower.0.weight", f"{name}/tower.0.weight"):
        with pytest.raises(pskv.NoKeyError):
            kv.describe(key)


def check_it_equals_one_process(kv):
    for number, options in enumerate(
        [{}, {"find_unused_parameters": True}, {"static_graph": True, "gradient_as_bucket_view": 1}]
    ):
        model = Model(kv, kv.rank)
        ddp = DDP(model, **options)
        given = model if number == 1 else ddp
        train(kv, ddp, DistributedOptimizer(adagrad(ddp), given, kv, name=f"n{number}"), range(5))
        assert_as_one_process(kv, model, one_each(5))
        assert_no_dense_keys(kv, f"n{number}")


def check_ddp_around_a_part_leaves_the_rest_to_pskv(kv):
    model = Model(kv, kv.rank)
    first = model.tower[0]
    model.tower[0] = DDP(first)
    train(kv, model, DistributedOptimizer(adagrad(model), model, kv, name="part"), range(5))
    model.tower[0] = first
    assert_as_one_process(kv, model, one_each(5))
    assert kv.version("part.scratch/grad/tower.1.weight") == 5
    with pytest.raises(pskv.NoKeyError):
        kv.describe("part.scratch/grad/tower.0.module.weight")


def check_either_no_sync_accumulates_with_no_exchange(kv):
    model = Model(kv, kv.rank)
    ddp, buckets = DDP(model), []

    def count(state, bucket):
        buckets.append(bucket.index())
        work = dist.all_reduce(bucket.buffer().div_(kv.num_workers), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    ddp.register_comm_hook(None, count)
    optimizer = DistributedOptimizer(adagrad(ddp), ddp, kv, name="sum")
    for step, owner in enumerate([ddp, optimizer] * 2):
        optimizer.zero_grad()
        with owner.no_sync():
            loss_of(ddp, ids_of(kv.rank, 2 * step)).backward()
        loss_of(ddp, ids_of(kv.rank, 2 * step + 1)).backward()
        optimizer.step()
    assert_as_one_process(kv, model, [[2 * step, 2 * step + 1] for step in range(4)])
    assert len(buckets) == kv.version("sum.scratch/roll") == 4


def check_a_batch_that_uses_no_table(kv):
    def batch(rank, step):
        return None if rank == step % 4 else ids_of(rank, step)

    model = Model(kv, kv.rank)
    ddp = DDP(model)
    optimizer = DistributedOptimizer(adagrad(ddp), ddp, kv)
    for step in range(5):
        optimizer.zero_grad()
        loss_of(ddp, batch(kv.rank, step)).backward()
        dist.barrier()
        optimizer.step()
    assert_as_one_process(kv, model, one_each(5), batch)


def check_an_overflow_in_one_worker_skips_the_step_in_all(kv):
    model = Model(kv, kv.rank)
    ddp, scaler = DDP(model), torch.amp.GradScaler(torch.device(DEVICE).type)
    optimizer = DistributedOptimizer(adagrad(ddp), ddp, kv)
    for step in range(4):
        optimizer.zero_grad()
        factor = torch.inf if (step, kv.rank) == (1, 0) else 1
        scaler.scale(loss_of(ddp, ids_of(kv.rank, step)) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_as_one_process(kv, model, [[0], [2], [3]])


def check_a_checkpoint_restores_with_ddp_or_without(kv):
    model = Model(kv, kv.rank)
    ddp = DDP(model)
    optimizer = DistributedOptimizer(adagrad(ddp), ddp, kv, name="saved")
    train(kv, ddp, optimizer, range(2))
    optimizer.save("ckpt")
    train(kv, ddp, optimizer, range(7, 9))
    optimizer.restore("ckpt")
    train(kv, ddp, optimizer, range(2, 4))
    optimizer.join()
    assert_as_one_process(kv, model, one_each(4))
    with pskv.create("local", settings=NO_JOB) as alone:
        bare = Model(alone, key=model.key)
        DistributedOptimizer(adagrad(bare), bare, alone, name="saved").restore("ckpt", partial=True)
        assert_close(bare(ids_of(0, 0)), trained_alone(kv, 2)(ids_of(0, 0)))


def check_rows_that_come_and_go_are_saved_and_restored(kv):
    key, life, dense = checks.new_key(), {"min_count": 2, "ttl": 2}, nn.Linear(4, 1).to(DEVICE)
    table = pskv.torch.Embedding(ROWS, 4, kv, key, padding_idx=0, device=DEVICE, **life)
    ddp = DDP(nn.Sequential(table, dense))
    groups = [{"params": table.parameters()}, {"params": dense.parameters(), "lr": 0}]
    optimizer = DistributedOptimizer(torch.optim.Adagrad(groups, lr=0.1), ddp, kv, name="living")

    def batch(rank, step):
        return ids_of(rank, step)[0]

    train(kv, ddp, optimizer, range(4), batch)
    optimizer.save("living")
    train(kv, ddp, optimizer, range(20, 23), batch)
    optimizer.restore("living")
    train(kv, ddp, optimizer, range(4, 10), batch)
    serial = Living(first_values(key, ROWS, 4).to(DEVICE), 0, **life)
    for step in range(10):
        ids = torch.cat([batch(rank, step) for rank in range(kv.num_workers)])
        loss_of(dense, nn.functional.embedding(ids, serial.weight, 0)).backward()
        serial.step(ids)
    assert serial.expired
    assert_close(table.to_torch().weight, serial.weight)


def trained_alone(kv, steps):
    serial = Model()
    optimizer = adagrad(serial)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(serial, torch.cat([ids_of(r, step) for r in range(kv.num_workers)])).backward()
        optimizer.step()
    return serial


def check_what_would_exchange_twice_is_refused(kv):
    dense = checks.mlp().to(DEVICE)
    ddp = DDP(dense)
    for model in (ddp, dense):
        with refused(match="which LocalSGD is there to avoid"):
            LocalSGD(checks.sgd(model), model, kv)
        with refused(match="on_servers=False, or leave it out"):
            DistributedOptimizer(checks.sgd(model), model, kv, on_servers=True)
        with refused(match="nothing to compress"):
            DistributedOptimizer(checks.sgd(model), model, kv, compression="2bit")
    with refused(match="in place of set_weight"):
        DistributedOptimizer(checks.sgd(ddp), ddp, kv).set_weight(3)
    for kind in (DistributedOptimizer, LocalSGD):
        bare = checks.mlp().to(DEVICE)
        optimizer = kind(checks.sgd(bare), bare, kv)
        with refused(match=f'{type(optimizer).__name__} exchanges parameter "0.weight" already'):
            DDP(bare)
    with refused(match="trains only tables"):
        DDP(Model(kv).tables)
    if kv.num_workers > 1:
        with pskv.create("local", settings=NO_JOB) as alone, refused(match="job has 1 worker"):
            model = DDP(Model(alone))
            DistributedOptimizer(adagrad(model), model, alone)


def check_a_save_by_the_main_process_alone_says_so(kv):
    ddp = DDP(Model(kv))
    optimizer = DistributedOptimizer(adagrad(ddp), ddp, kv)
    if kv.rank > 0:
        checks.wait_for(Path("reminded"))
        optimizer.save("alone")
    elif kv.num_workers > 1:

        def warn(text):
            assert "save() has waited" in text and "every worker must call it" in text
            Path("reminded").touch()

        with mock.patch("pskv.torch._ddp._REMINDER_S", 0.1), mock.patch("warnings.warn", warn):
            optimizer.save("alone")


def check_ddps_join_is_refused(kv):
    ddp = DDP(Model(kv))
    optimizer = DistributedOptimizer(adagrad(ddp), ddp, kv)
    with refused(match=r"join\(\) is refused.*same number of batches"), ddp.join():
        train(kv, ddp, optimizer, range(1))


if __name__ == "__main__":
    dist.init_process_group(BACKEND)
    checks.run(globals())
    dist.destroy_process_group()
