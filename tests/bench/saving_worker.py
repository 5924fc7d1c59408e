"""The worker of saving.py. It takes its orders as JSON, and prints its result so."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import pskv

ORDER = json.loads(sys.argv[1])
DIM, BATCH = ORDER.pop("dim"), 8192
ROW_BYTES, INDEX_BYTES = 8 + 4 * DIM + 4, 16
SCATTER = np.uint64(0x9E3779B97F4A7C15)
random = np.random.default_rng(0)
gradient = random.normal(size=(BATCH, DIM)).astype(np.float32)


def timed(call, *args, **options):
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def push(kv, numbers):
    for start in range(0, len(numbers), BATCH):
        ids = numbers[start : start + BATCH].astype(np.uint64) * SCATTER
        kv.push_rows("t", ids, gradient[: len(ids)])


def step(kv, rows):
    numbers = random.integers(rows, size=BATCH)
    kv.pull_rows("t", numbers.astype(np.uint64) * SCATTER)
    push(kv, numbers)


def files(directory):
    return {(stat := path.stat()).st_ino: stat.st_size for path in directory.glob("*/*")}


def checksums(directory):
    listed = json.loads(max(directory.glob("*/manifest.json")).read_text())["files"]
    return {name: file["sha256"] for name, file in listed.items() if name.startswith("part-")}


def save_beside_training(kv, rows, directory):
    steps_s = [timed(step, kv, rows) for _ in range(100)]
    blocking_s = timed(kv.save, directory, full=True, keep=1)
    expected = checksums(directory)
    shutil.rmtree(max(directory.glob("checkpoint-*")))
    times = [time.perf_counter()]
    ticket = kv.save_async(directory, full=True, keep=1)
    while not ticket.done():
        step(kv, rows)
        times.append(time.perf_counter())
    ticket.wait()
    return {
        "step_s": float(np.median(steps_s)),
        "blocking_s": blocking_s,
        "background_s": times[-1] - times[0],
        "step_in_save_s": float(np.median(np.diff(times))),
        "longest_s": float(np.diff(times).max()),
        "is_equal": checksums(directory) == expected,
    }


def save_changes(kv, rows, directory, served):
    """Of 1% of the rows. The lag runs from the end of the save until an observer reads it."""
    before = files(directory)
    push(kv, random.choice(rows, rows // 100, replace=False))
    kv.push("saves", np.ones(1))
    save_s = timed(kv.save, directory, keep=1)
    lag_s = timed(await_served, kv, served)
    written = sum(size for file, size in files(directory).items() if file not in before)
    return {"save_s": save_s, "lag_s": lag_s, "share": written / (rows * ROW_BYTES)}


def await_served(kv, served):
    while served and served.pull("saves")[0] < kv.pull("saves")[0]:
        time.sleep(0.005)


def command(*words):
    subprocess.run(["pskv-worker", "checkpoint", *words], stdout=subprocess.DEVNULL, check=True)


def init(kv):
    kv.init("saves", np.zeros(1), optimizer=pskv.Add())
    kv.init_table("t", DIM, optimizer=pskv.RowwiseAdagrad())


def read_back(gib, directory):
    export = Path(directory).with_name("export")
    with pskv.create() as kv:
        init(kv)
        result = {"verify_s": timed(command, "verify", directory)}
        # A virtual machine's host may have taken back the free memory, and be slow to return it.
        np.ones(int(max(gib, 3) * 2**30) // ROW_BYTES * (ROW_BYTES + INDEX_BYTES), np.uint8)
        result["restore_s"] = timed(kv.restore, directory)
        result["export_s"] = timed(command, "export", directory, export)
        export.unlink()
        print(json.dumps(result), flush=True)


def save(gib, directory, repeats, serving):
    rows, directory = int(gib * 2**30) // ROW_BYTES, Path(directory)
    with pskv.create() as kv:
        init(kv)
        kv.push("saves", np.ones(1))
        push(kv, np.arange(rows))
        result = {}
        if not serving:
            result["saves"] = [save_beside_training(kv, rows, directory) for _ in range(repeats)]
        kv.save(directory, full=True, keep=1)
        served = serving and pskv.attach(settings=serving)
        if served:
            served.wait_version("saves", 0)
        count = 40 if served else 10
        result["changes"] = [save_changes(kv, rows, directory, served) for _ in range(count)]
        if served:
            served.close()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    {"save": save, "read_back": read_back}[ORDER.pop("task")](**ORDER)
