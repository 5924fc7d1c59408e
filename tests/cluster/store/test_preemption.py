"""A server's threads wait their turn for a core, unless the cores are never idle."""

import os
import sys
from pathlib import Path

import numpy as np

from harness import wait_until


def policies(pid):
    return {os.sched_getscheduler(int(task.name)) for task in Path(f"/proc/{pid}/task").iterdir()}


def test_a_server_on_a_core_that_another_program_fills_takes_it_when_it_wakes(cluster):
    flags = cluster.flags

    def worker(kv):
        ones = np.ones(1 << 20, np.float32)
        kv.init("w", ones)
        while not flags.is_set("stop"):
            kv.pushpull("w", ones)

    job = cluster.prepare(worker, workers=1)
    job.start("scheduler")
    server = job.start("server 0").pid
    wait_until(lambda: policies(server) == {os.SCHED_BATCH}, "threads that wait their turn")

    spins = f"import os\nwhile not os.path.exists({str(flags.folder / 'flag-stop')!r}): pass"
    other = job.spawn("spinner", [sys.executable, "-c", spins])
    core = {min(os.sched_getaffinity(0))}
    for pid in other.pid, server:
        os.sched_setaffinity(pid, core)
    job.start("worker 0")
    wait_until(lambda: policies(server) == {os.SCHED_OTHER}, "the usual policy")
    flags.set("stop")
    job.wait()
    assert set(job.statuses.values()) == {0}
