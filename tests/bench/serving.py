"""A serving job's lookups beside Redis's MGET."""

import json
import tempfile
import time
from pathlib import Path

from contenders import package_environment
from figures import median_of, number, ratio, table, verdict
from jobs import Job, Meter, free_port, from_setup, say
from networks import Loopback
from workloads import BAG_SIZES

READER = Path(__file__).with_name("serving_reader.py")
ROWS = 2_000_000
BY_IDS = {  # calls, samples in each, and the pause before each
    "1": (5000, 1, 0),
    "26": (5000, 26, 0),
    "256": (5000, 256, 0),
    "4096": (500, 4096, 0),
    "1, after a pause": (1000, 1, 0.001),
    "26, after a pause": (1000, 26, 0.001),
    "256, after a pause": (1000, 256, 0.001),
}
BY_SAMPLES = {
    "82": (5000, 1, 0),
    "820": (1000, 10, 0),
    "8200": (300, 100, 0),
    "82, after a pause": (1000, 1, 0.001),
    "820, after a pause": (1000, 10, 0.001),
}
CASES = {  # the dim, a sample's ids in each table, and the lookups
    "1, 16": (16, [1], BY_IDS),
    "1, 64": (64, [1], BY_IDS),
    "26, 16": (16, BAG_SIZES, BY_SAMPLES),
}
TITLES = {
    "redis": "Redis",
    "tcp": "pskv, TCP",
    "shared": "pskv, shared memory",
    "floor": "An empty echo",
}
FIELDS = {"rows_per_s": 1e-3, "median_us": 1, "slow_us": 1}


def install(_):
    from_setup('need_packages "redis-server program redis-server"', "root")
    return package_environment() / "bin/python"


def _run(options, dim, bags, lookups):
    with tempfile.TemporaryDirectory() as folder, Job(Loopback()) as job:
        order = {"directory": f"{folder}/ckpt", "rows": ROWS, "dim": dim, "lookups": lookups}
        order.update(serving=job.start_serving(order["directory"], 1), port=free_port())
        order.update(pids={"pskv": list(job.roles)}, repeats=options.repeats or 5, bags=bags)
        words = ["redis-server", "--bind", "127.0.0.1", "--port", order["port"], "--save", ""]
        order["pids"]["redis"] = [job.start("server", 0, [*words, "--dir", folder]).pid]
        time.sleep(1)
        words = [install(options), "-B", READER, json.dumps(order)]
        return job.result(job.start("worker", 0, words, piped=True).stdout, Meter({}))


def measure(options):
    say("serving")
    return {title: _run(options, *case) for title, case in CASES.items()}


def _lookup_rows(results):
    for case, result in results.items():
        for batch, runs in result["runs"].items():
            for name in filter(runs.get, TITLES):
                cells = [
                    number(median_of(runs[name], each) * unit) for each, unit in FIELDS.items()
                ]
                rate, median, slow = (ratio(runs[name], runs["redis"], each) for each in FIELDS)
                if name == "redis":
                    yield [f"{case}, {batch}", TITLES[name], *cells, "", ""]
                else:
                    holds = "" if name == "floor" else verdict(rate > 1 > max(median, slow))
                    ratios = f"{rate:.2f}x, {median:.2f}x, {slow:.2f}x"
                    yield ["", TITLES[name], *cells, ratios, holds]


def present(results):
    heading = [
        "Tables, dim, ids",
        "",
        "Rows a ms",
        "Median, µs",
        "99th percentile",
        "Beside Redis",
        "",
    ]
    sizes = {case: result["bytes_per_row"] for case, result in results.items()}
    rows = (
        [case, number(size["redis"]), number(size["pskv"]), verdict(size["pskv"] < size["redis"])]
        for case, size in sizes.items()
    )
    return {
        "lookups": table(heading, _lookup_rows(results)),
        "served-bytes": table(["Tables, dim", "Redis, bytes a row", "pskv", ""], rows),
    }, {}
