"""Rank 0 dies, and its replacement repeats all that the program did with its table at the start."""

import os
import signal

import pytest
import torch

import pskv.torch

with pskv.create() as kv:
    # The replacement has other first rows, and the table has moved on from the state of the start.
    weight = torch.full((2, 1), 100.0 * kv.restarted)
    table = pskv.torch.Embedding(2, 1, kv, "rows", weight=weight)
    state = table.state_dict()
    if not kv.restarted:
        torch.save(state, f"start{kv.rank}")
    table.load_state_dict(torch.load(f"start{kv.rank}"))
    optimizer = pskv.torch.DistributedOptimizer(torch.optim.SGD(table.parameters(), 1), table, kv)
    if kv.restarted:
        with pytest.raises(pskv.ArgumentError, match=r"join\(\) before to_torch"):
            table.to_torch()
    while not optimizer.steps or pskv.torch.all_sum(kv, kv.restarted) != [1]:
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
        if kv.rank == 0 and not kv.restarted:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.join()
    assert table(torch.arange(2)).flatten().tolist() == [0, -optimizer.steps]
    table.load_state_dict(table.state_dict())
print(f"rank {kv.rank} still has a state: {list(table.state_dict())}")
