"""What the tests of checkpoints share: a small model with a key of every kind, and the command."""

import contextlib
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pskv
from harness import PATIENCE_S, wait_until

IDS = np.array([0, 7, 2**24 + 1, 2**53 + 1, 2**64 - 1, *range(100, 160)], np.uint64)


def declare(kv):
    adam = pskv.Adam(lr=0.01, amsgrad=True)
    kv.init("w", np.ones((300, 7), np.float32), reduce="mean", optimizer=adam)
    kv.init("half", np.ones(900, np.float16), optimizer=pskv.SGD(lr=1e-4, momentum=0.9))
    kv.init(["count", "empty"], [np.zeros(3, np.int64), np.zeros(0)], optimizer=pskv.Add())
    kv.init_table("adam", 5, init="normal", std=0.1, seed=3, optimizer=adam)
    kv.init_table("rowwise", 3, optimizer=pskv.RowwiseAdagrad(initial_accumulator_value=0.5))


def train(kv, steps):
    for _ in range(steps):
        step = kv.version("w")
        random = np.random.default_rng([step, kv.rank])
        kv.push("w", random.normal(size=(300, 7)).astype(np.float32), weight=1 + kv.rank)
        kv.push("half", random.normal(size=900).astype(np.float16))
        kv.push(["count", "empty"], [np.ones(3, np.int64), np.zeros(0)])
        for table, dim in ("adam", 5), ("rowwise", 3):
            kv.pull_rows(table, [1000 + step])
            ids = random.choice(IDS, 4)
            kv.push_rows(table, ids, random.normal(size=(4, dim)).astype(np.float32))
        # Set for the next step, so that at a save no push has carried it yet.
        kv.set_lr(0.01 / (2 + step), keys=["w", "adam"])


def everything(kv):
    dense = kv.pull(["w", "half", "count", "empty"])
    rows = [kv.pull_rows(table, IDS) for table in ("adam", "rowwise")]
    return [*dense, *rows, [kv.version(key) for key in ("w", "empty", "adam")]]


def command(cluster, *words, **options):
    """Runs `pskv-worker checkpoint`."""
    return subprocess.run(
        ["pskv-worker", "checkpoint", *map(str, words)],
        env=cluster.environment({}),
        capture_output=True,
        timeout=PATIENCE_S,
        check=False,
        **options,
    )


def output(cluster, *words):
    done = command(cluster, *words)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout


def refusal(cluster, *words, status=1, **options):
    done = command(cluster, *words, **options)
    assert (done.returncode, done.stdout) == (status, b"")
    return done.stderr.decode(errors="replace")


def in_own_mounts(folder, words, size="64m"):
    """The command that runs `words` with a disk at `folder` that no other process sees."""
    folder.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True, check=False)
    if trial.returncode:
        pytest.skip(f"needs mount namespaces: {trial.stderr}")
    return [*prefix, *words]


def peak_bytes(pid, reset=False):
    """The most memory that a process has had; 0 once it has ended."""
    if reset:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return 1024 * int(found[1])
    return 0


def build_file_faults(folder):
    """The library for LD_PRELOAD that file_faults.c describes."""
    library, source = folder / "file_faults.so", Path(__file__).with_name("file_faults.c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def start_and_stop_saver(job, folder, name, call):
    """Starts the job, and returns once worker 0 has stopped at that call on a file of this name."""
    faults = {"FAULT": "stop", "FAULT_FOLDER": folder, "FAULT_NAME": name, "FAULT_AT": call}
    faults.update(FAULT_LOG=job.folder / "calls", LD_PRELOAD=build_file_faults(job.folder))
    for node in "scheduler", *job.servers, *job.workers:
        job.start(node, faults if node == "worker 0" else None)
    status = Path(f"/proc/{job.pid('worker 0')}/status")
    wait_until(lambda: "T (stopped)" in status.read_text(), "the saver to stop")


def manuals_recipe(words, name="checkpoints.md"):
    """The program in this page of the manual that has these words."""
    page = (Path(__file__).parents[3] / "docs" / name).read_text()
    [recipe] = [each for each in re.findall(r"(?s)```python\n(.*?)```", page) if words in each]
    return recipe
