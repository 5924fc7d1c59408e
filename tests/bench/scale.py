"""Whether costs stay flat as a job grows: in workers, keys, bytes and rows."""

import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from contenders import TCP
from figures import median_of, number, peak_mib, ratio, ratio_spread, rotations, table, verdict
from jobs import Job, Meter, checkout_in_use, run_pskv, say
from networks import Loopback


class Case(NamedTuple):
    name: str
    workers: int
    servers: int
    flags: str
    units: int  # in a step
    unit: str
    needs_gib: int = 2


def _crowded(workers):
    flags = "--workload small --keys 64 --key-bytes 16K --steps 20"
    return Case(f"{workers} workers, 8 servers, 1 MiB", workers, 8, flags, workers, "worker")


def _keys(count):
    flags = f"--workload small --keys {count} --steps 10"
    return Case(f"{count:,} keys of 1 KiB", 2, 2, flags, count, "key")


def _key(mib):
    flags = f"--key-bytes {mib}M --steps 2"
    return Case(f"One key of {mib:,} MiB, 1 worker", 1, 2, flags, mib, "MiB", 1 + 3 * mib // 1024)


def _table(rows):
    flags = f"--workload sparse --rows {rows} --row-floats 8 --steps 200"
    return Case(f"{rows:,} rows of 8", 2, 2, flags, 2 * 4096, "row", 1 + rows // 10**7)


CASES = {
    "workers": [_crowded(8), _crowded(64)],
    "keys": [_keys(10_000), _keys(100_000)],
    "bytes": [_key(512), _key(5120)],
    "rows": [_table(5_000_000), _table(50_000_000)],
}
ROW_TURNS, MOST_ROW_GROWTH = 7, 1.5
CROWDS = (128, 1024)
IDLE_S = 5
IDLER = f"""
import ctypes, sys, time
library, store = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
assert library.pskv_open(None, ctypes.byref(store), None) == 0
print(flush=True)
time.sleep({IDLE_S + 1})
assert library.pskv_close(store, None) == 0
"""


def install(options):
    pass


def _available_gib():
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable")) / 2**20


def _run(case):
    start = time.monotonic()
    words = ["pskv-worker", "bench", "--json", *case.flags.split()]
    result = run_pskv(Loopback(), words, case.workers, case.servers, TCP)
    return {**result, "job_s": time.monotonic() - start}


def _idle_cores():
    library = checkout_in_use() / "build/bench/worker/lib/libpskv.so.0"
    words = [sys.executable, "-c", IDLER, library]
    with Job(Loopback()) as job:
        job.start_pskv(words, 2, 1).readline()
        meter = Meter(job.roles)
        time.sleep(0.5)
        meter.sample(with_memory=False)
        start_us = time.monotonic() * 1e6
        time.sleep(IDLE_S)
        meter.sample(with_memory=False)
        cores = meter.busy_cores([(start_us, time.monotonic() * 1e6)])
        job.finish()
    return cores


def _crowd(workers):
    lines = subprocess.check_output(["crowd", "--workers", str(workers)]).splitlines()
    return list(map(json.loads, lines))


def _chosen(options):
    for case in (case for kind in options.scales for case in CASES.get(kind, ())):
        if case.needs_gib < _available_gib():
            yield case
        else:
            say(f"Leaving out {case.name}, as it needs {case.needs_gib} GiB of memory")


def measure(options):
    results, chosen = {}, list(_chosen(options))
    for kind, pair in CASES.items():
        turns = options.repeats or (ROW_TURNS if kind == "rows" else 1)
        for case in rotations(pair, turns):
            if case in chosen:
                say(case.name)
                results.setdefault(case.name, []).append(_run(case))
    if "crowd" in options.scales:
        for workers in CROWDS:
            results[f"crowd of {workers}"] = _crowd(workers)
    if "idle" in options.scales:
        results["idle"] = _idle_cores()
    return results


def cases(options):
    def job_costs(case):
        run = _run(case)
        return {"ms": run["ms_per_step"], "whole job, s": run["job_s"]}

    def crowd_costs(workers):
        return {f"{p['phase']}, ms": p["scheduler_ms"] + p["servers_ms"] for p in _crowd(workers)}

    for case in _chosen(options):
        yield case.name, functools.partial(job_costs, case)
    for workers in CROWDS if "crowd" in options.scales else ():
        yield f"crowd of {workers}", functools.partial(crowd_costs, workers)
    if "idle" in options.scales:
        yield "idle", lambda: {"% of a core": 100 * _idle_cores()}


def _crowd_table(results):
    small, large = (results[f"crowd of {workers}"] for workers in CROWDS)
    columns = {
        "Messages": ("messages", 1),
        "KiB": ("bytes", 2**10),
        "Peak KiB": ("peak_bytes", 2**10),
        "Scheduler's µs": ("scheduler_ms", 1e-3),
        "Servers' µs": ("servers_ms", 1e-3),
    }

    def cell(phases, field, unit):
        return " → ".join(f"{p[field] / unit / n:,.1f}" for p, n in zip(phases, CROWDS))

    rows = [[p[0]["phase"], *(cell(p, *c) for c in columns.values())] for p in zip(small, large)]
    return table(["For each worker", *columns], rows)


def present(results):
    blocks = {}
    rows = [
        [
            case.name,
            number(median_of(runs)),
            f"{number(1000 * median_of(runs, 'cpu_ms_per_step') / case.units)} a {case.unit}",
            number(median_of(runs, "job_s")),
            *(f"{peak_mib(runs, role):,.0f}" for role in ("worker", "server", "scheduler")),
        ]
        for pair in CASES.values()
        for case in pair
        if (runs := results.get(case.name))
    ]
    if rows:
        heading = ["", "ms per step", "CPU µs", "Whole job, s", "Worker MiB", "Server", "Scheduler"]
        blocks["scale"] = table(heading, rows)
    small, large = (results.get(case.name) for case in CASES["rows"])
    if small and large:
        costs = large, small, "cpu_ms_per_step"
        blocks["row-growth"] = (
            f"A row of the larger table takes {ratio_spread(*costs)} the processor time of one of "
            f"the smaller. The target is at most {MOST_ROW_GROWTH}x: "
            f"{verdict(ratio(*costs) <= MOST_ROW_GROWTH)}."
        )
    if f"crowd of {CROWDS[0]}" in results:
        blocks["crowd"] = _crowd_table(results)
    if "idle" in results:
        blocks["idle"] = (
            f"An idle job of two workers and a server uses {results['idle']:.2%} of a core in all. "
            f"The target is under 1%: {verdict(results['idle'] < 0.01)}."
        )
    return blocks, {}
