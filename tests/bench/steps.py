"""The time of a step: pskv beside the wire floor and its peers, with a verdict on each target."""

import contextlib
import functools
import itertools

from contenders import CONTENDERS
from figures import median_of, number, peak_mib, ratio, rotations, spread, table, verdict
from jobs import say
from networks import LINK_MBIT, Loopback, Shaped, can_shape
from workloads import ROW_FLOATS, TABLE_ROWS, WORKLOADS

SHAPED_HOSTS = 4
# Workload, pskv's setup, the other contender, and the target. Against the floor that is the most
# time, and against a peer the least speed. Those of TCP and shared memory are for two workers.
TARGETS = [
    ("big", "tcp", "floor", 1.3),
    ("big", "tcp", "mxnet", 4),
    ("big", "shared", "gloo", 1.6),
    ("big", "in-place", "gloo", 4),
    ("resnet50", "tcp", "floor", 1.4),
    ("resnet50", "tcp", "mxnet", 2),
    ("resnet50", "shared", "gloo", 1.5),
    ("resnet50", "in-place", "gloo", 3.5),
    ("small", "tcp", "gloo", 1.2),
    ("small", "tcp", "mxnet", 10),
    ("small", "shared", "gloo", 2),
    ("tiny", "tcp", "gloo", 1),
    ("tiny", "shared", "gloo", 1),
    ("sparse", "tcp", "floor", 3),
    ("sparse", "shared", "tcp", 1),
    ("shaped", "encrypted", "gloo", 1.35),
]


def install(options):
    return [name for name in options.contenders if CONTENDERS[name][1].install()]


def _steps(options, workload, workers):
    return options.steps or max(min(workload.steps, 3), workload.steps * 2 // workers)


def _tune(contender, workload, steps):
    """A short trial of each tuning, and another of the best two."""
    tunings = contender.tunings(workload)
    if len(tunings) == 1:
        return tunings[0]

    def trial(tuning):
        return contender.run(workload, max(1, steps // 2), tuning)["ms_per_step"]

    times = {tuning: trial(tuning) for tuning in tunings}
    if workload.name == "shaped" or len(tunings) == 2:
        return min(times, key=times.get)
    return min(sorted(times, key=times.get)[:2], key=lambda tuning: times[tuning] + trial(tuning))


def _compare(options, network, workers, servers, workloads, repeats):
    results, tuned = {}, {}
    with contextlib.ExitStack() as stack:
        everyone = {
            name: stack.enter_context(CONTENDERS[name][1](network, workers, servers))
            for name in install(options)
        }
        for workload in workloads:
            title = f"{workload.name}, {workers} workers"
            say(title)
            steps = _steps(options, workload, workers)
            takers = {name: one for name, one in everyone.items() if one.takes(workload)}
            # To all but MXNet, the two large workloads are the same stream of bytes.
            kinds = {name: (name, workload.name) for name in takers}
            if workload.name == "resnet50":
                kinds |= {name: (name, "big") for name in takers if name != "mxnet"}
            for name in takers:
                if kinds[name] not in tuned:
                    tuned[kinds[name]] = _tune(takers[name], workload, steps)
            runs = {name: [] for name in takers}
            for name in rotations(takers, repeats if takers else 0):
                runs[name].append(takers[name].run(workload, steps, tuned[kinds[name]]))
            results[title] = {
                "workload": workload.name,
                "workers": workers,
                "servers": servers,
                "tunings": {name: tuned[kinds[name]] for name in takers},
                "runs": runs,
            }
    return results


def _setups(options):
    """Yields a network, the numbers of workers and servers, the workloads, and usual repeats."""
    chosen = [w for name, w in WORKLOADS.items() if name in options.workloads and name != "shaped"]
    for workers in options.workers:
        yield Loopback(), workers, options.servers, chosen, 5 if workers <= 2 else 2
    if "shaped" in options.workloads and can_shape():
        with Shaped(SHAPED_HOSTS) as network:
            yield network, SHAPED_HOSTS, SHAPED_HOSTS, [WORKLOADS["shaped"]], 3


def measure(options):
    results = {}
    for *setup, repeats in _setups(options):
        results |= _compare(options, *setup, options.repeats or repeats)
    return results


def cases(options):
    def run(contender, workload):
        steps = _steps(options, workload, contender.workers)
        return {"ms": contender.run(workload, steps)["ms_per_step"]}

    for network, workers, servers, workloads, _ in _setups(options):
        for workload, name in itertools.product(workloads, options.contenders):
            kind = CONTENDERS[name][1]
            if kind.takes(workload):
                title = f"{workload.name}, {workers} workers, {name}"
                yield title, functools.partial(run, kind(network, workers, servers), workload)


def _judged(results, workload):
    workers = SHAPED_HOSTS if workload == "shaped" else 2
    return results.get(f"{workload}, {workers} workers", {"runs": {}})


def _speed_verdicts(results):
    for workload, ours, other, target in TARGETS:
        runs = _judged(results, workload)["runs"]
        if ours in runs and other in runs:
            slowness = ratio(runs[ours], runs[other])
            if other == "floor":
                aim, found, holds = f"≤ {target}x the floor's time", slowness, slowness <= target
            else:
                aim = f"≥ {target}x the speed of {CONTENDERS[other][0]}"
                found, holds = 1 / slowness, 1 / slowness >= target
            yield workload, CONTENDERS[ours][0], aim, f"{found:.2f}x", holds


def _memory_bounds_mib(workload, servers):
    given = workload.bytes
    stored = TABLE_ROWS * ROW_FLOATS * 4 * 2 if workload.name == "sparse" else given
    return {"server": 1.25 * stored / servers / 2**20 + 64, "worker": 2 * given / 2**20 + 64}


def _memory_verdicts(results):
    """For each role, the run that comes nearest to its bound."""
    for role, aim in ("server", "1.25x its state"), ("worker", "its buffers"):
        cases = [
            (
                peak_mib(runs, role),
                _memory_bounds_mib(WORKLOADS[r["workload"]], r["servers"])[role],
                title,
                label,
            )
            for title, r in results.items()
            for name, runs in r["runs"].items()
            # In place, a server's resident size counts its workers' buffers.
            if "pskv" in (label := CONTENDERS[name][0]) and (name, role) != ("in-place", "server")
        ]
        if cases:
            peak, bound, title, label = max(cases, key=lambda case: case[0] - case[1])
            aim = f"a {role} holds ≤ {aim} + 64 MiB: {bound:.0f}"
            yield title, label, aim, f"{peak:.0f} MiB", peak <= bound


def _rows(result):
    runs = result["runs"]
    limit_ms = WORKLOADS["shaped"].bytes * 8 / LINK_MBIT / 1000
    for name, own in runs.items():
        to_floor = ratio(own, runs["floor"]) if "floor" in runs else None
        if result["workload"] == "shaped":
            to_floor = median_of(own) / limit_ms
        memory = (peak_mib(own, role) for role in ("worker", "server"))
        yield [
            f"`{result['workload']}`" if name == next(iter(runs)) else "",
            CONTENDERS[name][0],
            spread(own),
            to_floor and f"{to_floor:.2f}",
            number(median_of(own, "cpu_ms_per_step")),
            *(None if mib is None else f"{mib:.0f}" for mib in memory),
        ]


def present(results):
    groups, blocks, plots = {}, {}, {}
    for result in results.values():
        shaped = result["workload"] == "shaped"
        groups.setdefault("shaped" if shaped else f"{result['workers']}-workers", []).append(result)
    heading = ["Workload", "", "ms per step", "/ floor", "CPU ms", "Worker MiB", "Server MiB"]
    for group, members in groups.items():
        blocks[f"steps-{group}"] = table(heading, [row for r in members for row in _rows(r)])
    panels = {
        f"{name}, {result['workers']} workers": {
            CONTENDERS[contender][0]: [run["ms_per_step"] for run in runs]
            for contender, runs in result["runs"].items()
        }
        for name in WORKLOADS
        if (result := _judged(results, name))["runs"]
    }
    if panels:
        plots["steps"] = panels, "ms per step"
    verdicts = [*_speed_verdicts(results), *_memory_verdicts(results)]
    rows = [[*row, verdict(holds)] for *row, holds in verdicts]
    blocks["targets"] = table(["Workload", "", "Target", "Measured", ""], rows)
    return blocks, plots
