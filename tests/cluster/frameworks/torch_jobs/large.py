"""Optimizer state of more than 256 MiB: large.py DIRECTORY.

Under LocalSGD each rank has its own, and rank 0 writes the files while it waits in join().
"""

import sys
import warnings
import zlib

import torch
from torch import nn, optim

import pskv
from pskv.torch import DistributedOptimizer, LocalSGD


def digests(model, optimizer):
    moments = [
        state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")
    ]
    return [zlib.crc32(each.detach().numpy()) for each in (*model.parameters(), *moments)]


def save_and_restore(kv, wrap, directory):
    model = nn.ParameterList([torch.zeros(2**24), torch.zeros(2**24 + 2**18)])
    adam = optim.Adam(model.parameters(), fused=True)
    optimizer = wrap(adam, model, kv)
    is_local = wrap is LocalSGD
    for _ in range(1 + kv.rank * is_local):
        optimizer.zero_grad()
        sum(each @ torch.rand(len(each)) for each in model).backward()
        optimizer.step()
    optimizer.zero_grad()
    saved = digests(model, adam)
    if kv.rank == 1 or not is_local:
        optimizer.save(directory, keep=1)
    if is_local:
        optimizer.join()
    else:
        nn.init.zeros_(model[0])
    adam.state.clear()
    optimizer.restore(directory)
    assert digests(model, adam) == saved


if __name__ == "__main__":
    # The job ends within the round that LocalSGD has restored.
    warnings.filterwarnings("ignore", ".*resume from the checkpoint")
    with pskv.create() as kv:
        torch.manual_seed(kv.rank)
        for wrap in DistributedOptimizer, LocalSGD:
            save_and_restore(kv, wrap, sys.argv[1])
