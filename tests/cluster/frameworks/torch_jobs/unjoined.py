"""A loop that knows nothing of join(), like Hugging Face's Trainer: unjoined.py FOLDER.

Rank 0 dies in mid-training. Its replacement takes every step to no effect, and saves at the end.
"""

import copy
import os
import pickle
import signal
import sys
from pathlib import Path

import checks
import torch
from checks import wait_for

import pskv

folder = Path(sys.argv[1])
torch.set_default_dtype(torch.float64)
kv = pskv.create()
model, optimizer = checks.wrapped(kv)
average = copy.deepcopy(model)
for step in range(30):
    checks.train(kv, model, optimizer, [step])
    if (kv.rank, kv.restarted, step) == (0, False, 3):
        os.kill(os.getpid(), signal.SIGKILL)

if kv.rank == 1:
    torch.save(model.state_dict(), folder / "model")
    (folder / "flag-trained").touch()
    wait_for(folder / "flag-tried")
else:
    wait_for(folder / "flag-trained")
    for name, hand_out in {
        "model": model.state_dict,
        "layer": model[2].state_dict,
        "copy": average.state_dict,
        "optimizer": optimizer.state_dict,
        "inner": optimizer.optimizer.state_dict,
        "pickle": lambda: pickle.dumps(model),
    }.items():
        try:
            torch.save(hand_out(), folder / "model")
        except pskv.ArgumentError as error:
            print(f"refused {name}: {error}", flush=True)
    (folder / "flag-tried").touch()
