"""What saves cost training, how fast they are read back, and how soon they are served."""

import json
import statistics
import tempfile
from pathlib import Path

from contenders import package_environment
from figures import median_of, number, ratio, ratio_spread, spread, table, verdict
from jobs import ROOT, Job, Meter, say
from networks import Loopback

WORKER = Path(__file__).with_name("saving_worker.py")
SERVED_GIB, DIMS = 1, (16, 64)
MOST_STEP_S, MOST_SHARE, MOST_LAG_S = 0.25, 0.03, 1
MOST_RATIOS = {"restore_s": 2, "export_s": 3}


def install(_):
    return package_environment() / "bin/python"


def _job(options, **order):
    with Job(Loopback()) as job:
        words = [install(options), "-B", WORKER, json.dumps(order)]
        result = job.result(job.start_pskv(words, 1, 2), Meter(job.roles))
        job.finish()
    return result


def _run(options, gib, dim, serves):
    repeats = options.repeats or max(1, 5 // gib)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder, Job(Loopback()) as serving:
        order = {"gib": gib, "dim": dim, "directory": f"{folder}/ckpt"}
        served = serves and serving.start_serving(order["directory"], 2)
        result = _job(options, task="save", repeats=repeats, serving=served, **order)
        if not serves:
            result["reads"] = [_job(options, task="read_back", **order) for _ in range(5)]
    return result


def measure(options):
    results = {}
    for gib in options.saved_gib:
        for dim in DIMS if gib == SERVED_GIB else DIMS[-1:]:
            say(f"saving, {gib} GiB, dim {dim}")
            results[f"{gib} GiB, dim {dim}"] = _run(options, gib, dim, serves=False)
    if SERVED_GIB in options.saved_gib:
        say("saving, with a serving job")
        results["served"] = _run(options, SERVED_GIB, DIMS[-1], serves=True)
    return results


def _column(result):
    saves, changes, reads = result["saves"], result["changes"], result["reads"]
    longest_s, share = max(run["longest_s"] for run in saves), max(run["share"] for run in changes)
    is_equal = all(run["is_equal"] for run in saves)
    column = {
        "A step, ms": number(1000 * median_of(saves, "step_s")),
        "`save` in full, s": spread(saves, "blocking_s"),
        "`save_async` in full, s": spread(saves, "background_s"),
        "A step meanwhile, ms": number(1000 * median_of(saves, "step_in_save_s")),
        f"The longest (< {MOST_STEP_S} s)": f"{longest_s:.3f}, {verdict(longest_s < MOST_STEP_S)}",
        "The same bits as `save`": verdict(is_equal),
        "`save` of 1% of the rows, s": spread(changes, "save_s"),
        f"It writes (< {MOST_SHARE:.0%})": f"{share:.2%}, {verdict(share < MOST_SHARE)}",
        "`verify`, s": spread(reads, "verify_s"),
    }
    verifies = [dict.fromkeys(MOST_RATIOS, run["verify_s"]) for run in reads]
    for field, most in MOST_RATIOS.items():
        holds = verdict(ratio(reads, verifies, field) <= most)
        column[f"`{field[:-2]}` (≤ {most}x that)"] = (
            f"{ratio_spread(reads, verifies, field)}, {holds}"
        )
    return column


def present(results):
    blocks = {}
    if columns := {name: _column(each) for name, each in results.items() if name != "served"}:
        labels = next(iter(columns.values()))
        rows = ([label, *(column[label] for column in columns.values())] for label in labels)
        blocks["saving"] = table(["", *columns], rows)
    if "served" in results:
        lags = [run["lag_s"] for run in results["served"]["changes"]]
        row = [len(lags), number(statistics.median(lags)), number(max(lags))]
        heading = ["Saves", "Median lag, s", "Longest, s", f"≤ {MOST_LAG_S} s"]
        blocks["lag"] = table(heading, [[*row, verdict(max(lags) <= MOST_LAG_S)]])
    return blocks, {}
