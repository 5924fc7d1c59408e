"""How a server's processor time spreads over its threads, with four workers on encrypted TCP."""

import contextlib
import time
from pathlib import Path

from contenders import ENCRYPTED
from figures import median_of, rotations, spread, table, verdict
from jobs import Job, Meter
from networks import Loopback

MAX_PERCENT = 30
WORKERS, STEPS = 4, 10
WORKLOADS = ("big", "resnet50")
ENV = {**ENCRYPTED, "PSKV_SERVER_THREADS": 4, "PSKV_IO_THREADS": 4}


class ThreadMeter(Meter):
    """Also samples each thread of the job's only server."""

    def __init__(self, roles):
        super().__init__(roles)
        [self._server] = [pid for pid, role in roles.items() if role == "server"]
        self._ticks = []

    def sample(self, with_memory):
        super().sample(with_memory)
        ticks = {}
        with contextlib.suppress(OSError):  # it has ended
            for thread in Path(f"/proc/{self._server}/task").iterdir():
                fields = (thread / "stat").read_text().rpartition(")")[2].split()
                ticks[thread.name] = int(fields[11]) + int(fields[12])  # user and system
            self._ticks.append((time.monotonic() * 1e6, ticks))

    def figures(self, blocks_us, ms_per_step):
        start_us, end_us = blocks_us[0][0], blocks_us[-1][1]
        first, *_, last = (ticks for at_us, ticks in self._ticks if start_us <= at_us <= end_us)
        used = sorted((last[thread] - first.get(thread, 0) for thread in last), reverse=True)
        percents = [100 * ticks / sum(used) for ticks in used]
        ours = {"busiest_percent": percents[0], "thread_percents": percents}
        return super().figures(blocks_us, ms_per_step) | ours


def install(options):
    pass


def measure(options):
    runs = {name: [] for name in WORKLOADS}
    for name in rotations(WORKLOADS, options.repeats or 3):
        words = ["pskv-worker", "bench", "--workload", name, "--steps", options.steps or STEPS]
        with Job(Loopback()) as job:
            output = job.start_pskv([*words, "--json"], WORKERS, 1, ENV)
            runs[name].append(job.result(output, ThreadMeter(job.roles)))
            job.finish()
    return runs


def present(runs):
    rows = [
        [
            f"`{name}`",
            spread(own),
            spread(own, "busiest_percent"),
            verdict(median_of(own, "busiest_percent") <= MAX_PERCENT),
        ]
        for name, own in runs.items()
    ]
    heading = ["Workload", "ms per step", "The busiest thread's share, %", f"≤ {MAX_PERCENT}%"]
    return {"threads": table(heading, rows)}, {}
