"""What the launcher's tests share: small workers, and ways to read a launcher's output."""

import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from data_files import FASHION_MNIST
from harness import wait_until

TEMPLATES = Path(__file__).parents[3] / "launch/templates"
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}

# Text that each shell, locale or careless parser would change in its own way.
AWKWARD = [
    "two words",
    "",
    'it\'s "quoted"',
    "$(echo no) `echo no` $HOME ~ * !! ;&|<>",
    "line\nbreak\r\n",
    "back\\slash\\",
    "na\u00efve \u6a21\u578b \U0001f600",
    os.fsdecode(b"not utf-8 \xff\xfe"),
    ":",
    "%41,",
    "-n",
    "--",
    "--help",
]

# Prints its arguments, directory and variables as hex, which no locale can change.
REPORTER = [
    sys.executable,
    "-c",
    """import json, os, sys
words = [os.fsencode(word).hex() for word in [os.getcwd(), *sys.argv[1:]]]
print(json.dumps([words, open("/proc/self/environ", "rb").read().hex()]))""",
]

# Leaves a child and a detached grandchild that ignore every polite signal, says so, and goes on.
STUBBORN = """
    trap '' TERM INT HUP
    sleep 600 &
    (setsid sleep 600 &)
    trap - TERM INT HUP
    echo ready
"""


def reports(launcher):
    """(directory, arguments, variables) from each REPORTER, by rank."""
    found = {}
    for rank, text in re.findall(r"(?m)^\[worker (\d+)\] (\[\[.*)$", launcher.stdout):
        words, environment = json.loads(text)
        directory, *arguments = (os.fsdecode(bytes.fromhex(word)) for word in words)
        entries = os.fsdecode(bytes.fromhex(environment)).split("\0")
        found[int(rank)] = directory, arguments, dict(e.partition("=")[::2] for e in entries)
    return found


def last_line(process):
    return process.stderr.splitlines()[-1]


def wait_for_lines(process, text, count):
    def seen():
        ended = process.status is not None
        enough = process.stdout.count(text) >= count
        assert enough or not ended, f"{process.name} ended before it printed {text!r}"
        return enough

    wait_until(seen, f"{count} times {text!r}")


def start_tasks(cluster, worker, order, env=None):
    """Starts launchers as the pods of an indexed Job, named "task 0" and so on."""
    job = cluster.prepare(worker, workers=len(order))
    port = job.env["DMLC_PS_ROOT_PORT"]
    job.env = {"PSKV_SECRET": job.env["PSKV_SECRET"], **(env or {})}
    for rank in order:
        flags = ["--launcher=env", "-n", len(order), f"--scheduler-address=localhost:{port}"]
        command = ["pskv-launch", *flags, *job.worker_command]
        job.spawn(f"task {rank}", command, {"JOB_COMPLETION_INDEX": rank})
    return job


def add_ranks(kv):
    """A worker that returns the sum of rank + 1 over all workers, as every server computed it."""
    size = 1 << 19
    kv.init("w", np.zeros(size, np.float32))
    [total] = set(kv.pushpull("w", np.full(size, kv.rank + 1, np.float32)).tolist())
    return total


def train_for_ever(kv):
    kv.init("w", np.zeros(4, np.float32))
    kv.pushpull("w", np.ones(4, np.float32))
    print("training")
    while True:
        kv.barrier()
        kv.pushpull("w", np.ones(4, np.float32))
        time.sleep(0.02)


TRAIN = ["pskv-worker", "train", "--model", "mlp", "--data", str(FASHION_MNIST)]
TRAIN += ["--kv-store", "dist_sync", "--epochs", "1"]
_checksums = {}


def checksum(output):
    """Of the weights that TRAIN ended with, which must have learnt something."""
    assert float(re.search(r"test accuracy ([0-9.]+)", output)[1]) > 0.7
    return re.search(r"weights checksum (\w+)", output)[1]


def checksum_on_one_machine(cluster, workers):
    if not FASHION_MNIST.exists():
        pytest.skip("needs dataset-fashion-mnist, which tests/run installs")
    if workers not in _checksums:
        job = cluster.launch(TRAIN, workers, servers=1)
        job.finish(quiet=False)
        _checksums[workers] = checksum(job["launcher"].stdout)
    return _checksums[workers]
