"""Workers that die around a checkpoint: dying.py save|background|restore|afresh FOLDER [RANK]."""

import os
import signal
import sys
from pathlib import Path

import checks
import torch
from torch import nn

import pskv.torch


class Fatal(nn.Module):
    """A save takes this state once before the workers meet, and again after it."""

    def __init__(self, lives):
        super().__init__()
        self.lives = lives

    def state_dict(self):
        if self.lives == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        self.lives -= 1
        return {}


def save(kv, folder):
    """Rank 0, which alone was to save the model and the optimizer, dies."""
    model, optimizer = checks.wrapped(kv)
    checks.train(kv, model, optimizer, range(3))
    optimizer.save(folder, Fatal(lives=99 if kv.rank else 1), keep=1)
    torch.save([model.state_dict(), optimizer.state_dict()["state"]], folder / "expected.pt")


def background(kv, folder):
    """RANK dies while its tensors are on their way to the disk. The other goes on, and saves."""
    model, optimizer = checks.wrapped(kv)
    checks.train(kv, model, optimizer, range(3))
    optimizer.save_async(folder, position=torch.zeros(4_000_000))
    if kv.rank == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    checks.train(kv, model, optimizer, range(2))
    optimizer.join()
    optimizer.save_async(folder)
    checks.train(kv, model, optimizer, range(2))
    optimizer.restore(folder)
    assert optimizer.steps == 5


def restore(kv, folder):
    """Every worker dies before it has restored."""
    model, optimizer = checks.wrapped(kv)
    kv.restarted or kv.barrier()
    kv.restarted or os.kill(os.getpid(), signal.SIGKILL)
    optimizer.restore(folder, Fatal(lives=99))
    state = [model.state_dict(), optimizer.state_dict()["state"]]
    checks.assert_close(state, torch.load(folder / "expected.pt"), within=0)
    optimizer.join()
    checks.train(kv, model, optimizer, range(2))
    print(f"rank {kv.rank} took {optimizer.steps} steps")


def afresh(kv, folder):
    """The same, with no checkpoint yet. Each process starts from other weights."""
    wrappers = [
        (pskv.torch.DistributedOptimizer, {}),
        (pskv.torch.DistributedOptimizer, {"on_servers": True}),
        (pskv.torch.LocalSGD, {"local_steps": 2}),
    ]
    models = [checks.seeded(checks.mlp, kv.rank + 2 * kv.restarted) for _ in wrappers]
    optimizers = [
        wrap(checks.sgd(model), model, kv, **options)
        for (wrap, options), model in zip(wrappers, models)
    ]
    kv.restarted or kv.barrier()
    kv.restarted or os.kill(os.getpid(), signal.SIGKILL)
    assert optimizers[0].restore(folder, *optimizers[1:], missing_ok=True) is None
    for model, optimizer in zip(models, optimizers):
        checks.train(kv, model, optimizer, range(2))
        assert len(set(kv.allgather(model[0].weight.detach().numpy().tobytes()))) == 1
        optimizer.join()
        print(f"rank {kv.rank} took {optimizer.steps} steps")


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    with pskv.create() as kv:
        globals()[sys.argv[1]](kv, Path(sys.argv[2]))
