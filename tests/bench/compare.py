"""Times pskv beside the wire floor, and the dataset readers. Programs come from PATH.

Timings drift, so every repeat runs each contender once, in rotating order, and a ratio is the
median of the ratios within repeats.
"""

import argparse
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path

import readers

# Bytes of values that a worker sends and receives in a step, and the default number of steps.
WORKLOADS = {
    "big": (64 << 20, 20),
    "resnet50": (25_557_032 * 4, 15),
    "small": (1000 << 10, 500),
    "tiny": (4, 5000),
    "sparse": (4096 * 64 * 4, 500),
}
# Each row's id is sent with the push and with the pull, and does not come back.
ID_BYTES = {"sparse": 2 * 4096 * 8}
FLOOR = "wire floor"
SETUPS = {
    "tcp": {"PSKV_TRANSPORT": "tcp", "PSKV_SECURITY": "auth"},
    "encrypted": {"PSKV_TRANSPORT": "tcp", "PSKV_SECURITY": "encrypt"},
    "shared memory": {},
}
PATIENCE_S = 900


def say(text):
    print(text, file=sys.stderr, flush=True)


def run(command, env=None):
    """Returns the command's output. Its settings of transport and job are ours alone."""
    ours = ("DMLC_", "PSKV_TRANSPORT", "PSKV_SECURITY")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        env={**inherited, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        timeout=PATIENCE_S,
    )
    if done.returncode:
        sys.exit(f"failed with status {done.returncode}: {' '.join(words)}")
    return done.stdout


def time_floor(workload, steps, workers, tuning):
    ids = ID_BYTES.get(workload, 0)
    flags = ["--bytes", WORKLOADS[workload][0] + ids, "--unreturned-bytes", ids]
    flags += ["--steps", steps, "--workers", workers]
    return json.loads(run(["wire-floor", *flags, *tuning]))["ms_per_step"]


def tune_floor(workload, steps, workers):
    """The floor's fastest flags on this machine: a short trial of each, then of the best again."""
    size = WORKLOADS[workload][0]
    sizes = [(256, 512), (256, 1024), (512, 2048), (1024, 4096), (4096, 16384)]
    distinct = {(min(chunk << 10, size), min(window << 10, size)) for chunk, window in sizes}
    tunings = [
        ["--chunk-bytes", chunk, "--window-bytes", window, "--socket-bytes", buffers]
        for (chunk, window), buffers in itertools.product(sorted(distinct), (0, 4 << 20))
    ]

    def trial(tuning):
        return time_floor(workload, max(1, steps // 4), workers, tuning)

    finalists = sorted(tunings, key=trial)[:3]
    return min(finalists, key=lambda tuning: trial(tuning) + trial(tuning))


def time_pskv(workload, steps, options, setup):
    job = ["pskv-launch", "-n", options.workers, "-s", options.servers, "--no-prefix"]
    bench = ["pskv-worker", "bench", "--workload", workload, "--steps", steps, "--json"]
    result = json.loads(run([*job, *bench], SETUPS[setup]))
    if result["bytes"] != WORKLOADS[workload][0]:
        sys.exit(f"{workload}: pskv moved {result['bytes']} bytes, which the floor does not")
    return result["ms_per_step"]


def summarise(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def compare(workload, options):
    steps = options.steps or WORKLOADS[workload][1]
    say(f"{workload}: tuning the wire floor")
    tuning = tune_floor(workload, steps, options.workers)
    names = [FLOOR, *options.setups]
    times = {name: [] for name in names}
    for repeat in range(options.repeats):
        say(f"{workload}: repeat {repeat + 1} of {options.repeats}")
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(
                time_floor(workload, steps, options.workers, tuning)
                if name == FLOOR
                else time_pskv(workload, steps, options, name)
            )
    contenders = {
        name: {
            "runs_ms": runs,
            "ms_per_step": summarise(runs),
            "ratio_to_floor": summarise([a / b for a, b in zip(runs, times[FLOOR])]),
        }
        for name, runs in times.items()
    }
    return {"steps": steps, "floor_flags": " ".join(map(str, tuning)), "contenders": contenders}


def compare_readers(options):
    say("timing the readers")
    rates = readers.measure(options.reader_mb, options.repeats)
    return {name: {way: summarise(runs) for way, runs in ways.items()} for name, ways in rates}


def spread(summary, style):
    return "{median:{0}} ({min:{0}} to {max:{0}})".format(style, **summary)


def print_table(rows):
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    print()


def report(results):
    print(
        "{processor}, {cores} cores; workers {workers}, servers {servers}; "
        "median (least to most) of {repeats} runs\n".format(**results)
    )
    rows = [
        [workload, name, spread(c["ms_per_step"], ".4g"), spread(c["ratio_to_floor"], ".2f")]
        for workload, result in results["workloads"].items()
        for name, c in result["contenders"].items()
    ]
    if rows:
        print_table([["workload", "how", "ms per step", "time / floor's"], *rows])
    rates = results["readers_mb_per_s"]
    rows = [[name, *(spread(s, ".0f") for s in ways.values())] for name, ways in rates.items()]
    if rows:
        print_table([["reader, MB/s", *next(iter(rates.values()))], *rows])


def processor():
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__.partition(".")[0])
    everything = [*WORKLOADS, "readers"]
    add = parser.add_argument
    add("--workloads", nargs="+", choices=everything, default=everything, help="default: all")
    add("--setups", nargs="+", choices=list(SETUPS), default=list(SETUPS), help="default: all")
    add("--repeats", type=positive, default=5, metavar="N", help="runs of each (default: 5)")
    add("--steps", type=positive, metavar="N", help="timed steps in a run (default: by workload)")
    add("--workers", type=positive, default=2, metavar="N", help="default: 2")
    add("--servers", type=positive, default=1, metavar="N", help="default: 1, as the floor has")
    add("--reader-mb", type=positive, default=200, metavar="N", help="of each file (default: 200)")
    add("--json", type=argparse.FileType("w"), metavar="FILE", help="also write JSON; - for only")
    return parser.parse_args()


def main():
    options = parse_options()
    results = {
        "processor": processor(),
        "cores": len(os.sched_getaffinity(0)),
        "workers": options.workers,
        "servers": options.servers,
        "repeats": options.repeats,
        "workloads": {w: compare(w, options) for w in WORKLOADS if w in options.workloads},
        "readers_mb_per_s": compare_readers(options) if "readers" in options.workloads else {},
    }
    if options.json is not sys.stdout:
        report(results)
    if options.json:
        print(json.dumps(results, indent=2), file=options.json, flush=True)


if __name__ == "__main__":
    main()
