"""How a step of four workers shortens as their server gets more threads, on many cores."""

import os

from contenders import ENCRYPTED
from figures import rotations, spread, table
from jobs import run_pskv, say
from networks import Loopback

WORKERS, FEWEST_CORES = 4, 16
THREADS = (1, 2, 4, 8)
STEPS = {"sparse": 500, "big": 20}
TRANSPORTS = {"shared memory": {}, "encrypted": ENCRYPTED}


def install(options):
    pass


def measure(options):
    if len(os.sched_getaffinity(0)) < FEWEST_CORES:
        say(f"Leaving out cores, as it needs {FEWEST_CORES} of them")
        return {}
    results = {}
    for workload, steps in STEPS.items():
        words = ["pskv-worker", "bench", "--workload", workload, "--steps", options.steps or steps]
        for transport, env in TRANSPORTS.items():
            runs = {threads: [] for threads in THREADS}
            for threads in rotations(THREADS, options.repeats or 5):
                own = {**env, "PSKV_SERVER_THREADS": threads}
                runs[threads].append(run_pskv(Loopback(), [*words, "--json"], WORKERS, 1, own))
            results[f"`{workload}`, {transport}"] = list(runs.values())
    return results


def present(results):
    heading = ["ms per step", "1 thread", *THREADS[1:]]
    return {
        "cores": table(heading, ([name, *map(spread, own)] for name, own in results.items()))
    }, {}
