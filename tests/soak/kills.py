"""The soak: a job with replicas and restarts, whose nodes are killed and started again."""

import http.client
import itertools
import random
import time
from collections import Counter
from pathlib import Path

import pskv
from account import KEYS, LASTING_RANKS, OBSERVERS, WORKERS, Board
from harness import Cluster, python_command
from levels import Levels
from monitoring import Endpoint
from served import ServingJob

SERVERS = 3
TRAFFIC = Path(__file__).with_name("traffic.py")
OVER_TCP = {"worker 1", "worker 3", "observer 2"}
NEVER_KILLED = [*(f"worker {rank}" for rank in LASTING_RANKS), "observer 0", "observer 1"]
# These live through the middle half of the run. A server that lives on gathers all the primaries,
# so partitions fail over only before and after that.
SPARED = ["scheduler", "server 0"]
VICTIMS = {"server": 4, "worker": 3, "scheduler": 2, "observer": 1}
LONGEST_ABSENCE_S = 2
# Workers do not pause just before a kill, so that it finds requests on their way.
HURRY_S = 0.25
STALL_S = 120


class Soak:
    def __init__(self, cluster: Cluster, seed: int, mean_gap_s: float) -> None:
        self.job = cluster.prepare(python_command(TRAFFIC, "worker"), WORKERS, SERVERS)
        address = f"127.0.0.1:{cluster.reserve_port()}"
        self.job.env |= {
            "PSKV_REPLICAS": 2,
            "PSKV_MAX_RESTARTS": 10**9,
            "PSKV_MIN_WORKERS": 2,
            "PSKV_STATE_FILE": self.job.folder / "state",
            "PSKV_CHUNK_BYTES": "16K",
            "PSKV_HTTP": address,
        }
        self.endpoint = Endpoint(f"http://{address}")
        self.board = Board(self.job.folder, "w+")
        self.serving = ServingJob(cluster, self.job.folder / "checkpoints", seed, mean_gap_s)
        self.random = random.Random(seed)
        self.mean_gap_s = mean_gap_s
        self.levels = Levels()
        self.nodes = ["scheduler", *self.job.servers, *self.job.workers]
        self.observers = [f"observer {number}" for number in range(OBSERVERS)]
        self.lives, self.kills = Counter(), Counter()
        self.failovers = 0
        self.restart_at_s = {}
        self.watched = []
        self.audited = set()
        self.started_s = time.monotonic()
        # For each worker and observer, its count on the board and when that last rose.
        self.progress = dict.fromkeys([*self.job.workers, *self.observers], (0, self.started_s))
        self.longest_wait_s = 0.0

    def host(self, name: str) -> str:
        """Tells a process from the earlier ones of its rank, in the status and in messages."""
        return f"{name.replace(' ', '-')}-life-{self.lives[name]}"

    def start(self, name: str) -> None:
        log = self.job.folder / f"{name}.stderr"
        if log.exists():
            log.rename(log.with_name(f"{self.host(name)}.stderr"))
        self.lives[name] += 1
        env = {
            "PSKV_HOST_NAME": self.host(name),
            "PSKV_TRANSPORT": "tcp" if name in OVER_TCP else "auto",
        }
        self.note(f"starting {self.host(name)}")
        if name in self.observers:
            self.job.spawn(name, python_command(TRAFFIC, *name.split()), env)
        else:
            self.job.start(name, env)

    def kill(self, name: str, absence_s: float) -> None:
        self.note(f"killing {self.host(name)}")
        process = self.job.processes.pop(name).popen
        process.kill()
        assert process.wait() == -9, f"{name} had ended by itself, with {process.returncode}"
        self.kills[name.split()[0]] += 1
        self.restart_at_s[name] = time.monotonic() + absence_s

    def note(self, text: str) -> None:
        with (self.job.folder / "story").open("a") as story:
            print(f"{time.monotonic() - self.started_s:9.3f} {text}", file=story)

    def tend(self) -> None:
        """One turn of restarting the dead, and of watching the living."""
        now_s = time.monotonic()
        for name, at_s in list(self.restart_at_s.items()):
            if now_s >= at_s:
                del self.restart_at_s[name]
                self.start(name)
        for name, process in self.job.processes.items():
            assert process.status is None or (self.board.stop and process.status == 0), (
                f"{name} ended with status {process.status}:\n{process.stderr[-2000:]}"
            )
        for name, count in zip(self.progress, self.board.counts.tolist()):
            earlier, since_s = self.progress[name]
            assert now_s - since_s < STALL_S, (
                f"{name} has stood still for {STALL_S} s: {self.status().get('diagnosis')}"
            )
            if count > earlier:
                self.progress[name] = count, now_s
            if earlier and name in NEVER_KILLED and name in self.job.workers:
                self.longest_wait_s = max(self.longest_wait_s, now_s - since_s)
        self.serving.tend(spares=set(SPARED) <= set(self.watched))
        self.levels.sample(
            {name: self.job[name].pid for name in self.watched} | self.serving.watched
        )
        time.sleep(0.02)

    def tend_until(self, condition, what: str) -> None:
        deadline_s = time.monotonic() + STALL_S
        while not condition():
            assert time.monotonic() < deadline_s, f"waited {STALL_S} s for {what}"
            self.tend()

    def tend_for(self, seconds: float) -> None:
        end_s = time.monotonic() + seconds
        while time.monotonic() < end_s:
            self.tend()

    def status(self) -> dict:
        try:
            return self.endpoint.status()
        except (OSError, http.client.HTTPException):
            return {}

    def may_kill(self, name: str) -> bool:
        """A server only when the last one's death is made good. Other deaths may overlap."""
        if name not in self.job.servers or name in self.restart_at_s:
            return name not in self.restart_at_s
        status = self.status()
        return (
            status.get("num_unbacked") == 0
            and self.restart_at_s.keys().isdisjoint(self.job.servers)
            and [each["host"] for each in status["servers"]] == [*map(self.host, self.job.servers)]
        )

    def primaries(self) -> list[str]:
        return [f"server {each['primary']}" for each in self.status().get("partitions", [])]

    def strike(self, name: str, hurry_s: float, absence_s: float) -> None:
        self.tend_until(lambda: self.may_kill(name), f"{name} to be dispensable")
        self.failovers += self.primaries().count(name)
        self.board.hurry[:] = 1
        self.tend_for(hurry_s)
        self.kill(name, absence_s)
        self.board.hurry[:] = 0

    def strike_for(self, seconds: float, spared: list[str]) -> None:
        """Kills all but the spared at random, and measures those."""
        end_s = time.monotonic() + seconds
        self.tend_until(lambda: self.restart_at_s.keys().isdisjoint(spared), "the restarts")
        self.watched = spared
        mortal = [name for name in [*self.nodes, *self.observers] if name not in spared]
        roles = Counter(name.split()[0] for name in mortal)
        weights = [VICTIMS[name.split()[0]] / roles[name.split()[0]] for name in mortal]
        while (left_s := end_s - time.monotonic()) > 0:
            gap_s = self.random.expovariate(1 / self.mean_gap_s)
            absence_s = LONGEST_ABSENCE_S * self.random.random() ** 2
            [name] = self.random.choices(mortal, weights)
            self.tend_for(min(gap_s - HURRY_S, left_s))
            if gap_s > left_s:
                continue
            self.strike(name, min(gap_s, HURRY_S), absence_s)
            self.audit_checkpoint()
        kills = ", ".join(f"{count} {role}s" for role, count in sorted(self.kills.items()))
        print(f"Killed in {time.monotonic() - self.started_s:.0f} s: {kills or 'none'}.")

    def gather_primaries(self) -> None:
        """Gives server 0 every partition now, so that its load is even while it is measured."""
        for name in itertools.cycle(self.job.servers[1:]):
            self.tend_until(lambda: self.may_kill("server 0"), "the backups")
            if set(self.primaries()) == {"server 0"}:
                return
            self.strike(name, HURRY_S, absence_s=1)

    def audit_checkpoint(self) -> list[int | None]:
        """Requires that the newest one holds the steps that it says it does, and returns those."""
        newest = max(self.job.folder.glob("checkpoints/checkpoint-*"), default=None)
        if not newest or newest in self.audited:
            return []
        self.audited.add(newest)
        with pskv.create("local") as kv:
            counts = [int(state) if state else None for state in kv.restore(newest)]
            for key in KEYS:
                value = key.pull(kv)
                for rank, steps in enumerate(counts):
                    if steps is not None:
                        key.check(value, rank, steps, steps)
        return counts

    def begin(self) -> None:
        for name in self.nodes:
            self.start(name)
        self.tend_until(lambda: self.board.steps.all(), "the first step")
        for name in self.observers:
            self.start(name)

    def end(self) -> None:
        self.watched = []
        self.tend_until(lambda: all(map(self.may_kill, self.job.processes)), "the last backups")
        self.tend_until(lambda: not self.restart_at_s, "the last restarts")
        for name in self.observers:
            process = self.job.processes.pop(name).popen
            process.kill()
            process.wait()
        self.board.stop[:] = 1
        self.tend_until(lambda: None not in self.job.statuses.values(), "the job to end")
        self.tend()
        saved, steps = self.audit_checkpoint(), self.board.steps.tolist()
        assert saved == steps, f"the last checkpoint has the steps {saved}, not {steps}"
        self.tend_until(lambda: self.serving.board.steps.tolist() == steps, "it to be served")
        self.serving.end()


def run(cluster: Cluster, seconds: float, seed: int, mean_gap_s: float) -> list[str]:
    soak = Soak(cluster, seed, mean_gap_s)
    soak.begin()
    soak.strike_for(seconds / 4, NEVER_KILLED)
    soak.gather_primaries()
    soak.strike_for(seconds / 2, SPARED + NEVER_KILLED)
    soak.strike_for(seconds / 4, NEVER_KILLED)
    soak.end()
    print(
        f"Totals are exact after {soak.board.steps.sum() * len(KEYS)} pushes and {soak.failovers} "
        f"failovers, in {len(soak.audited)} checkpoints too.\n"
        f"Observers made {soak.board.looks[1:].sum()} visits. A worker that lived waited at most "
        f"{soak.longest_wait_s:.1f} s between steps.\n"
        f"The serving job gave {soak.serving.board.looks[0]} whole snapshots, of "
        f"{soak.serving.board.looks[1]} checkpoints, through {soak.serving.kills} kills."
    )
    # A leak raises the floor, while visits and failovers make peaks.
    return soak.levels.judge(percentile=25)
