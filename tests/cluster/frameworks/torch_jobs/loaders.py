"""Training beside a DataLoader's processes. A spawned one imports this file again."""

import functools
import itertools
import os
import warnings
from pathlib import Path

import checks
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

import pskv
from pskv.torch import ShardDataset, ShardSampler, all_sum

EPOCHS, RECORDS = 30, 1001
# PyTorch's advice on machines with fewer than four cores.
warnings.filterwarnings("ignore", "This DataLoader will create")


def part(kv):
    return {"num_parts": kv.num_workers, "part_index": kv.rank}


def write_once(kv, name, lines):
    if kv.rank == 0:
        Path(name).write_text("".join(f"{line}\n" for line in lines))
    kv.barrier()
    return name


def train_in_short_epochs(kv, make_loader, epochs_per_loader):
    inputs = torch.randn(RECORDS, 6, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, inputs[:, :3])
    sampler = ShardSampler(data, **part(kv), seed=1)
    mine = list(ShardSampler(data, **part(kv)))
    model, optimizer = checks.wrapped(kv)
    descriptors, losses = [], []
    for epoch in range(EPOCHS):
        if epoch % epochs_per_loader == 0:
            loader = make_loader(data, 8, sampler=sampler, num_workers=4)
        sampler.set_epoch(epoch)
        for number, batch in enumerate(loader):
            x, y = map(torch.as_tensor, batch)
            optimizer.set_weight(len(x))
            checks.plain_step(model, optimizer, x, y)
            if number == 1 + (epoch + kv.rank) % 3:
                break
        optimizer.join()
        total, count = all_sum(kv, checks.loss_of(model, *data[mine]) * len(mine), len(mine))
        losses.append(total / count)
        assert losses[-1] == pytest.approx(checks.loss_of(model, *data.tensors).item(), rel=1e-12)
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert losses[-1] < losses[0] / 10
    print(f"descriptors: {descriptors}")
    assert len(set(descriptors)) == 1


def check_forked_loaders(kv):
    train_in_short_epochs(kv, functools.partial(DataLoader, multiprocessing_context="fork"), 1)


def as_arrays(samples):
    """A tensor takes a descriptor, and a loader that is left early keeps any number of them."""
    return [each.numpy() for each in default_collate(samples)]


def check_spawned_loaders(kv):
    """Each takes seconds to start, so they stay for all epochs."""
    options = {"multiprocessing_context": "spawn", "persistent_workers": True}
    options["collate_fn"] = as_arrays
    train_in_short_epochs(kv, functools.partial(DataLoader, **options), EPOCHS)


def check_a_dataset_gives_each_record_once(kv):
    path = write_once(kv, "numbers.txt", range(RECORDS))
    for context, loaders in [(None, 0), ("fork", 3), ("spawn", 2)]:
        data = ShardDataset(path, **part(kv), seed=5, transform=int)
        options = {"multiprocessing_context": context, "persistent_workers": loaders > 0}
        loader = DataLoader(data, 16, num_workers=loaders, **options)
        orders = []
        for epoch in (0, 1, 0):
            data.set_epoch(epoch)
            orders.append(torch.cat(list(loader)).tolist())
            everyone = kv.allgather(" ".join(map(str, orders[-1])).encode())
            assert sorted(map(int, b" ".join(everyone).split())) == list(range(RECORDS))
        assert orders[0] == orders[2] != orders[1]


def check_a_dataset_of_parsed_batches(kv):
    path = write_once(kv, "rows.svm", (f"{n} {2**63 + n}:0.5 3:{n}" for n in range(50)))
    loader = DataLoader(ShardDataset(path, **part(kv), batch_size=4), None, num_workers=2)
    count = 0
    for batch in loader:
        labels = batch["labels"].long()
        assert batch["offsets"].tolist() == list(range(0, 2 * len(labels) + 1, 2))
        assert torch.equal(batch["indices"][::2], labels + -(2**63))
        assert torch.equal(batch["values"][1::2], batch["labels"])
        count += len(labels)
    assert all_sum(kv, count) == [50]


def check_a_dataset_keeps_ids_apart(kv):
    ids = [2**24, 2**24 + 1, -(2**62) - 1]
    path = write_once(kv, "ids.csv", ["label,user", *(f"1,{each}" for each in ids)])
    options = {"num_parts": 1, "part_index": 0, "batch_size": 4}
    [batch] = ShardDataset(path, **options, id_columns="user")
    assert batch["ids"][:, 0].tolist() == ids
    [batch] = ShardDataset(path, **options, allow_rounding=True)
    assert torch.equal(batch["values"][:, 0], torch.tensor(ids).float())


def check_the_sampler(kv):
    for size, parts, seed in itertools.product((0, 2, 17), (1, 3), (None, 4)):
        samplers = [
            ShardSampler(size, num_parts=parts, part_index=index, seed=seed)
            for index in range(parts)
        ]
        assert sorted(itertools.chain(*samplers)) == list(range(size))
        for sampler in samplers:
            whole = list(sampler)
            for start in (0, 2, 99):
                sampler.set_epoch(0, start=start)
                assert (list(sampler), len(sampler)) == (whole[start:], len(whole[start:]))
            sampler.set_epoch(1)
            assert size < 17 or (list(sampler) == whole) == (seed is None)
    with pytest.raises(pskv.ArgumentError, match="part_index"):
        ShardSampler(5, num_parts=2, part_index=2)
    with pytest.raises(pskv.ArgumentError, match="no indices"):
        ShardSampler(ShardDataset(__file__, **part(kv)), **part(kv))


if __name__ == "__main__":
    checks.run(globals())
