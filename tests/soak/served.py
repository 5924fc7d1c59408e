"""The soak's serving job, whose nodes are killed too. As a program, it is that job's observer."""

import http.client
import random
import time
from pathlib import Path

import numpy as np

import pskv
from account import KEYS, LASTING_RANKS, WORKERS, Board, Key, lane
from harness import Cluster, python_command
from monitoring import Endpoint
from surviving import settings_of

NODES = ["scheduler", "server 0", "server 1", "worker 0"]
SPARED = ["server 0", "worker 0"]
LONGEST_ABSENCE_S = 1


class ServingJob:
    """On its board, the observer keeps the steps that it last read, and counts in `looks` its
    snapshots and their checkpoints."""

    def __init__(self, cluster: Cluster, directory: Path, seed: int, mean_gap_s: float) -> None:
        self.job = cluster.prepare(["pskv-worker", "serve", directory], 1, 2)
        address = f"127.0.0.1:{cluster.reserve_port()}"
        self.job.env |= {
            "PSKV_SERVE": 1,
            "PSKV_REPLICAS": 2,
            "PSKV_MAX_RESTARTS": 10**9,
            "PSKV_STATE_FILE": self.job.folder / "state",
            "PSKV_HTTP": address,
        }
        self.directory = directory
        self.endpoint = Endpoint(f"http://{address}")
        self.board = Board(self.job.folder, "w+")
        self.random = random.Random(seed)
        self.mean_gap_s = mean_gap_s
        self.kills = 0
        self.watched: dict[str, int] = {}
        self.dead: str | None = None
        self.next_s = 0.0
        # How many checkpoints the observer had read when all backups were first seen whole.
        self.backed_at: int | None = None
        self.server_hosts = [self.start(name) for name in NODES][1:3]
        self.job.spawn("observer", python_command(__file__))

    def start(self, name: str) -> str:
        """Returns a host name that tells the process from earlier ones."""
        log = self.job.folder / f"{name}.stderr"
        if log.exists():
            log.rename(log.with_name(f"{name} before kill {self.kills}.stderr"))
        host = f"after-kill-{self.kills}"
        self.job.start(name, {"PSKV_HOST_NAME": host})
        return host

    def is_backed(self) -> bool:
        try:
            status = self.endpoint.status()
        except (OSError, http.client.HTTPException):
            return False
        hosts = [each["host"] for each in status["servers"]]
        return status["num_unbacked"] == 0 and hosts == self.server_hosts

    def may_kill(self, name: str) -> bool:
        """A new backup lacks older checkpoints, so the observer must have left those behind."""
        read = int(self.board.looks[1])
        if self.backed_at is None and self.is_backed():
            self.backed_at = read
        if name in self.job.servers:
            return self.backed_at is not None and read >= self.backed_at + 2
        return read > 0

    def tend(self, spares: bool) -> None:
        """One turn of killing and restarting. While it `spares` some nodes, they are watched."""
        for name, process in self.job.processes.items():
            assert process.status is None or name == self.dead, (
                f"the serving job's {name} ended with {process.status}:\n{process.stderr[-2000:]}"
            )
        spared = SPARED if spares and self.dead not in SPARED else []
        self.watched = {f"served {name[0]}0": self.job[name].pid for name in spared}
        if time.monotonic() < self.next_s:
            return
        if self.dead:
            self.revive()
            self.next_s = time.monotonic() + self.random.expovariate(1 / self.mean_gap_s)
            return
        name = self.random.choice([name for name in NODES if name not in spared])
        if self.may_kill(name):
            self.job[name].popen.kill()
            self.job[name].wait()
            self.dead, self.kills = name, self.kills + 1
        self.next_s = time.monotonic() + LONGEST_ABSENCE_S * self.random.random()

    def revive(self) -> None:
        assert self.dead
        host = self.start(self.dead)
        if self.dead in self.job.servers:
            self.server_hosts[self.job.servers.index(self.dead)] = host
            self.backed_at = None
        self.dead = None

    def end(self) -> None:
        """Requires that all those loads of changes have left the last checkpoint's very rows."""
        if self.dead:
            self.revive()
        with pskv.attach(settings=settings_of(self.job)) as served, pskv.create("local") as saved:
            saved.restore(self.directory)
            for table in "churning", "evicting":
                assert rows_of(served, table) == rows_of(saved, table), f"{table} is served wrong"


def rows_of(kv: pskv.Store, table: str) -> dict[int, bytes]:
    batches = kv.scan_rows(table)
    return {int(each): row.tobytes() for ids, rows in batches for each, row in zip(ids, rows)}


def steps_in(key: Key, value: np.ndarray, rank: int) -> int:
    """Inverts `total` for the first row of a dense key."""
    assert not key.is_table
    return int(np.sqrt(2 * lane(value, rank)[0, 0]))


def read_snapshot(kv: pskv.Store) -> tuple[int, list[int]]:
    """Requires that all keys hold the same steps. A killed worker may have left half of one."""
    with kv.snapshot() as number:
        values = [key.pull(kv) for key in KEYS]
    steps = [steps_in(KEYS[0], values[0], rank) for rank in range(WORKERS)]
    for rank, count in enumerate(steps):
        slack = rank not in LASTING_RANKS
        for key, value in zip(KEYS, values):
            key.check(value, rank, max(count - slack, 0), count + slack)
    return number, steps


def observe(board: Board) -> None:
    with pskv.attach() as kv:
        kv.wait_version(KEYS[0].name, 0)
        last = 0
        while True:
            number, steps = read_snapshot(kv)
            assert number >= last
            assert (steps >= board.steps).all(), f"the steps fell from {board.steps} to {steps}"
            board.steps[:] = steps
            board.looks[:2] += 1, number > last
            last = number
            time.sleep(0.1)


if __name__ == "__main__":
    observe(Board(Path()))
