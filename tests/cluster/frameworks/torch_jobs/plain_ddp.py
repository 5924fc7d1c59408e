"""A script for torchrun, which knows nothing of pskv but a back end: plain_ddp.py BACKEND."""

import copy
import importlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

backend = sys.argv[1]
if backend == "pskv":
    importlib.import_module("pskv.torch")
dist.init_process_group(backend)
assert ("pskv" in sys.modules) == (backend == "pskv")
rank, size = dist.get_rank(), dist.get_world_size()
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
data = TensorDataset(torch.randn(36, 6), torch.randn(36, 3))


def train(model, loader):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()


def new_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 3))


serial = new_model(0)
first = copy.deepcopy(serial)
train(serial, DataLoader(data, 4 * size))
assert (serial[0].weight - first[0].weight).abs().max() > 0.01
for options in (
    {},
    {"bucket_cap_mb": 0.01, "gradient_as_bucket_view": True},
    {"find_unused_parameters": True},
    {"static_graph": True},
):
    model = nn.parallel.DistributedDataParallel(new_model(rank), **options)
    train(model, DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)))
    torch.testing.assert_close(model.module.state_dict(), serial.state_dict(), rtol=0, atol=1e-9)

# Buffers, under torch.compile and with uneven inputs.
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(6), new_model(rank)))
train(torch.compile(model, backend="eager"), DataLoader(data, 18))
with model.join():
    train(model, DataLoader(TensorDataset(*data[: 4 * (1 + rank)]), 4))
weights = [None] * size
dist.all_gather_object(weights, [each.tolist() for each in model.parameters()])
assert weights == weights[:1] * size
print(f"rank {os.environ['RANK']} equals one process")
dist.destroy_process_group()
