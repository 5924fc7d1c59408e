"""Usage: build/venv/bin/python tests/bench/http_crowd.py [KEYS]

Compares a job's step time with and without a hundred badly behaved clients of its HTTP endpoint.
A step is 5 ms of sleep, a pushpull of 1 MiB and a barrier, which is what needs the scheduler.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "cluster/support"))

from harness import Cluster
from monitor_crowd import Crowd
from monitoring import Endpoint

PAIRS = 8
PHASE_S = 2


def phase():
    start = time.monotonic()
    time.sleep(PHASE_S)
    return start, time.monotonic()


def measure(cluster, num_keys):
    flags = cluster.flags

    def worker(kv):
        value, ends = np.ones(1 << 18, np.float32), []
        kv.init(list(range(num_keys)), [np.zeros(1)] * num_keys)
        kv.init("w", value)
        while not flags.is_set("stop"):
            time.sleep(0.005)
            kv.pushpull("w", value)
            kv.barrier()
            ends.append(time.monotonic())
        return ends

    job = cluster.start(worker)
    endpoint = Endpoint.of(job)
    endpoint.wait(lambda status: status["generation"] > 0)
    phases = {"alone": [], "crowded": []}
    for _ in range(PAIRS):
        phases["alone"].append(phase())
        with Crowd(endpoint, 100):
            phases["crowded"].append(phase())
        time.sleep(0.5)
    flags.set("stop")
    ends = np.array(job.finish()[0])
    return {
        name: np.concatenate([np.diff(ends[(ends > a) & (ends < b)]) for a, b in spans]) * 1e3
        for name, spans in phases.items()
    }


def main(num_keys="100000"):
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            steps_ms = measure(cluster, int(num_keys))
        except BaseException:
            cluster.clean_up()
            raise
    measures = {
        "median": np.median,
        "mean": statistics.fmean,
        "p99": lambda s: np.percentile(s, 99),
    }
    for name, of in measures.items():
        alone, crowded = of(steps_ms["alone"]), of(steps_ms["crowded"])
        print(f"{name:>6}: {alone:.2f} ms alone, {crowded:.2f} ms crowded: {crowded / alone:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
