"""Async workers that push as fast as they can, and never pull, at a server that seldom runs.

As a program, it is one of the workers: flood.py dense|table
"""

import collections
import signal
import sys
import time
from pathlib import Path

import numpy as np

import pskv
from harness import Cluster, Flags, Job, python_command, wait_until
from levels import MIB, Levels

WORKERS = 16
CASES = {
    "dense-tcp": ("dense", "tcp"),
    "dense-shared": ("dense", "auto"),
    "table-tcp": ("table", "tcp"),
    "table-shared": ("table", "auto"),
}
RUN_S, STOP_S = 0.02, 0.18
# Even ranks call push, and odd ranks keep so many tickets open.
TICKETS = 8
# The most that the flood may add. Pushes may fill 9 MiB of a link's shared memory, which counts at
# both ends. A worker also has 16 MiB of copies or its tickets' rows, and the push in hand.
SERVER_RISE_MIB, WORKER_RISE_MIB = 9 * WORKERS, 9 + 16 + 4
# Elements of float32: one key of 8 MiB, 20 of 1 MiB and 64 of 16 KiB.
DENSE = [1 << 21] + [1 << 18] * 20 + [1 << 12] * 64
# 32 MiB in all, of which a push takes 2 MiB.
ROWS, DIM, BATCHES = 1 << 17, 64, 16


class Dense:
    def __init__(self, kv: pskv.Store) -> None:
        self.kv, self.turns = kv, len(DENSE)
        self.ones = np.ones(max(DENSE), np.float32)
        for key, count in enumerate(DENSE):
            kv.init(key, np.zeros(count, np.float32), optimizer=pskv.Add())

    def push(self, turn: int, with_ticket: bool):
        return (self.kv.push_async if with_ticket else self.kv.push)(turn, self.ones[: DENSE[turn]])

    def pull(self, turn: int) -> np.ndarray:
        return self.kv.pull(turn)


class Table:
    def __init__(self, kv: pskv.Store) -> None:
        self.kv, self.turns = kv, BATCHES
        self.ids = np.arange(ROWS).reshape(BATCHES, -1)
        self.ones = np.ones((ROWS // BATCHES, DIM), np.float32)
        kv.init_table("table", DIM, init="zeros", optimizer=pskv.Add())
        for turn in range(BATCHES) if kv.rank == 0 else []:
            self.pull(turn)  # so that no row is created in the flood

    def push(self, turn: int, with_ticket: bool):
        call = self.kv.push_rows_async if with_ticket else self.kv.push_rows
        return call("table", self.ids[turn], self.ones)

    def pull(self, turn: int) -> np.ndarray:
        return self.kv.pull_rows("table", self.ids[turn])


def worker(kind: str) -> None:
    flags = Flags(Path())
    with pskv.create("dist_async") as kv:
        keys = {"dense": Dense, "table": Table}[kind](kv)
        kv.barrier()
        flags.set(f"ready {kv.rank}")
        flags.wait("go")
        tickets, laps = collections.deque(), 0
        while not flags.is_set("stop"):
            for turn in range(keys.turns):
                if ticket := keys.push(turn, with_ticket=kv.rank % 2 == 1):
                    tickets.append(ticket)
                if len(tickets) == TICKETS:
                    tickets.popleft().wait()
            laps += 1
        total = sum(map(int, kv.allgather(b"%d" % laps)))
        for turn in range(keys.turns) if kv.rank == 0 else []:
            found = np.unique(keys.pull(turn)).tolist()
            assert found == [total], f"{total} pushes of ones gave {found}"
        print(laps)


def check_nodes(job: Job, statuses: tuple) -> None:
    for name, process in job.processes.items():
        assert process.status in statuses, (
            f"{name} ended with status {process.status}:\n{process.stderr[-2000:]}"
        )


def flood(job: Job, seconds: float) -> Levels:
    levels = Levels()
    pids = {name: job.pid(name) for name in ["server 0", *job.workers]}
    levels.sample(pids)
    Flags(job.folder).set("go")
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        job.signal("server 0", signal.SIGSTOP)
        time.sleep(STOP_S)
        job.signal("server 0", signal.SIGCONT)
        time.sleep(RUN_S)
        check_nodes(job, (None,))
        levels.sample(pids)
    return levels


def run(cluster: Cluster, case: str, seconds: float) -> list[str]:
    kind, transport = CASES[case]
    command = python_command(__file__, kind)
    job = cluster.start(
        command, WORKERS, env={"PSKV_TRANSPORT": transport, "PSKV_SECURITY": "auth"}
    )
    flags = Flags(job.folder)
    flags.wait(*(f"ready {rank}" for rank in range(WORKERS)))
    levels = flood(job, seconds)
    flags.set("stop")
    wait_until(lambda: None not in job.statuses.values(), "the job to end")
    check_nodes(job, (0,))
    laps = [int(job[name].stdout) for name in job.workers]
    print(f"{case}: totals are exact after {min(laps)} to {max(laps)} laps of each worker.")
    # A worker's queue fills and drains, so only its peaks can be compared.
    faults = levels.judge(percentile=100)
    for name, most in {
        "server 0": SERVER_RISE_MIB,
        **dict.fromkeys(job.workers, WORKER_RISE_MIB),
    }.items():
        if (rise := levels.rise_bytes(name) / MIB) > most:
            faults.append(f"{name} took {rise:.0f} MiB for the flood, which is over {most}")
    return [f"{case}: {fault}" for fault in faults]


if __name__ == "__main__":
    worker(sys.argv[1])
