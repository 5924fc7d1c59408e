"""Whether many small keys stay fast with compression, and while a rank sits out."""

from contenders import TCP
from figures import ratio, ratio_spread, rotations, spread, table, verdict
from jobs import run_pskv, say
from networks import Loopback
from workloads import WORKLOADS

MAX_RATIO = 1.5
TRANSPORTS = {"shared memory": {}, "TCP": TCP}
# The number of workers, and their flags. Two workers take the steps in each.
VARIANTS = {
    "plain": (2, []),
    **{f"`{kind}`": (2, ["--compression", kind]) for kind in ("float16", "bfloat16", "2bit")},
    "a third rank sits out": (3, ["--sit-out"]),
}


def install(options):
    pass


def measure(options):
    steps = options.steps or WORKLOADS["small"].steps
    words = ["pskv-worker", "bench", "--workload", "small", "--steps", steps, "--json"]
    results = {}
    for transport, env in TRANSPORTS.items():
        say(f"small keys, {transport}")
        runs = results[transport] = {name: [] for name in VARIANTS}
        for name in rotations(VARIANTS, options.repeats or 5):
            workers, flags = VARIANTS[name]
            runs[name].append(run_pskv(Loopback(), [*words, *flags], workers, 1, env))
    return results


def present(results):
    def cells(transport, runs, name):
        own, plain = runs[name], runs["plain"]
        if name == "plain":
            return transport, name, spread(own), "", ""
        holds = ratio(own, plain) <= MAX_RATIO
        return "", name, spread(own), ratio_spread(own, plain), verdict(holds)

    rows = [cells(transport, runs, name) for transport, runs in results.items() for name in runs]
    heading = ["Transport", "", "ms per step", "/ plain", f"≤ {MAX_RATIO}x"]
    return {"small-keys": table(heading, rows)}, {}
