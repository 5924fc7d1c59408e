"""LocalSGD with no join(), on two workers: unfinished.py FOLDER.

A worker fails for the first wrapper whose model it should not end with.
"""

import sys
from pathlib import Path

import checks
import torch
from checks import wait_for

import pskv
from pskv.torch import LocalSGD

folder = Path(sys.argv[1])
torch.set_default_dtype(torch.float64)
kv = pskv.create()
for name, steps in {"whole": 6, "saved": 4, "uneven": 3 + 3 * kv.rank, "short": 4}.items():
    model = checks.mlp()
    optimizer = LocalSGD(checks.sgd(model), model, kv, local_steps=3, name=name)
    checks.train(kv, model, optimizer, range(steps))
    if name == "saved":
        optimizer.save(folder / "saved")
    kv.barrier()
# Or the first to fail could end the other's barrier.
(folder / f"flag-{kv.rank}").touch()
wait_for(folder / f"flag-{1 - kv.rank}")
