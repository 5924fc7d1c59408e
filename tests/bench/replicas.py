"""Usage: build/venv/bin/python tests/bench/replicas.py

Measures what replicas cost, in interleaved jobs with and without them, and for how long training
stands still when a server is killed. Each job has two workers and two servers on this host.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "cluster/support"))

from harness import Cluster

REPEATS = 5
# The floats in the key, and the steps that are timed.
SIZES = {"64 MiB": (16 << 20, 8), "4 bytes": (1, 2000)}


def step_ms(cluster, floats, steps, replicas, transport):
    def worker(kv):
        value = np.ones(floats, np.float32)
        kv.init("w", value)
        out, ends = kv.pushpull("w", value), [time.monotonic()]
        for _ in range(steps):
            kv.pushpull("w", value, out)
            ends.append(time.monotonic())
        return 1000 * np.median(np.diff(ends))

    env = {"PSKV_REPLICAS": replicas, "PSKV_TRANSPORT": transport}
    if transport == "tcp":
        env["PSKV_SECURITY"] = "auth"
    return cluster.run(worker, servers=2, env=env)[0]


def pause_s(cluster, turn):
    """The longest step of a job that trains on 16 MiB while a server is killed."""
    flags = cluster.flags

    def worker(kv):
        value = np.ones(4 << 20, np.float32)
        kv.init("w", value)
        ends = []
        for step in range(60):
            kv.pushpull("w", value)
            ends.append(time.monotonic())
            if step == 10:
                flags.set(f"training {turn}")
        return np.diff(ends).max()

    job = cluster.start(worker, servers=2, env={"PSKV_REPLICAS": 2})
    flags.wait(f"training {turn}")
    job.signal("server 0", signal.SIGKILL)
    job.wait()
    assert len(job.events("died")) == 1
    return max(job.results)


def report(cluster):
    for name, size in SIZES.items():
        for transport in "tcp", "auto":
            pairs = [
                [step_ms(cluster, *size, replicas, transport) for replicas in (1, 2)]
                for _ in range(REPEATS)
            ]
            alone, backed = map(statistics.median, zip(*pairs))
            ratio = statistics.median(b / a for a, b in pairs)
            print(f"{name}, {transport}: {alone:.3g} ms, with replicas {backed:.3g}: {ratio:.2f}x")
    pauses = sorted(pause_s(cluster, turn) for turn in range(REPEATS))
    print(f"after a kill: {statistics.median(pauses):.2f} s, at most {pauses[-1]:.2f}")


def main():
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            report(cluster)
        except BaseException:
            cluster.clean_up()
            raise


if __name__ == "__main__":
    main()
