"""What the tests of replicas and restarts share."""

import hashlib
import itertools
import signal

import numpy as np

import pskv
from harness import wait_until

# A frozen node is missed soon, and every key has chunks on every server.
ENV = {"PSKV_TIMEOUT": 3, "PSKV_CHUNK_BYTES": "16K"}
COUNT = 30_000
ROWS = np.arange(500, dtype=np.uint64) << np.uint64(40)


class Progress:
    """The steps that a job has made, in a file, so that a test can strike while it trains."""

    def __init__(self, folder):
        self._path = folder / "progress"
        self._path.touch()

    def step(self):
        with self._path.open("ab") as file:
            file.write(b".")

    def await_steps(self, more=30):
        goal = self._path.stat().st_size + more
        wait_until(lambda: self._path.stat().st_size >= goal, "the job to make progress")


def settings_of(job):
    """What an observer needs in order to attach."""
    return {
        name: job.env[name] for name in ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "PSKV_SECRET")
    }


def await_event(job, kind, count):
    wait_until(lambda: len(job.events(kind)) >= count, f"event {count} of the kind {kind!r}")


def await_new_backups(job, deaths):
    def backed():
        events = [event["event"] for event in job.events("died", "replicated")]
        return events.count("died") == deaths and events[-1] == "replicated"

    wait_until(backed, f"backups after death {deaths}")


def kill_and_restart(job, name):
    deaths = len(job.events("died"))
    job.signal(name, signal.SIGKILL)
    job[name].wait()
    job.start(name)
    await_new_backups(job, deaths + 1)


def push_ones(flags, progress):
    """A worker that adds ones to keys of every kind until told to stop, and checks the totals."""

    def worker(kv):
        add = {"optimizer": pskv.Add(), "mode": "async"}
        kv.init("dense", np.zeros(COUNT, np.int64), **add)
        kv.init_table("table", 4, init="zeros", **add)
        pushes = 0
        while not flags.is_set("stop"):
            kv.push_rows("table", ROWS, np.ones((len(ROWS), 4), np.float32))
            assert kv.pushpull("dense", np.ones(COUNT, np.int64)).min() > pushes
            pushes += 1
            progress.step()
        total = sum(int(each) for each in kv.allgather(b"%d" % pushes))
        assert np.unique(kv.pull("dense")).tolist() == [total]
        assert np.unique(kv.pull_rows("table", ROWS)).tolist() == [total]
        assert kv.version(["dense", "table"]) == [total, total]

    return worker


def train(flags, progress, steps=None):
    """Sync training with Adam until rank 0 is told to stop. Returns the steps and a digest."""

    def worker(kv):
        adam = pskv.Adam(lr=0.01)
        kv.init("w", np.zeros(COUNT, np.float32), reduce="mean", optimizer=adam)
        kv.init("half", np.zeros(COUNT, np.float16), optimizer=pskv.SGD(lr=0.01, momentum=0.9))
        kv.init("stop", np.zeros(1))
        kv.init_table("table", 8, init="normal", std=0.1, optimizer=adam)
        random = np.random.default_rng(kv.rank)
        for step in itertools.count(1):
            ids = random.integers(0, 20_000, 200, np.uint64)
            rows = kv.pull_rows("table", ids)
            noise = random.standard_normal(COUNT, np.float32)
            kv.push("w", kv.pull("w") + noise, weight=1 + kv.rank)
            kv.push("half", noise.astype(np.float16))
            kv.push_rows("table", ids, rows + noise[:1600].reshape(200, 8))
            progress.step()
            ends = step == steps if steps else kv.rank == 0 and flags.is_set("stop")
            if kv.pushpull("stop", np.array([float(ends)]))[0]:
                break
        values = [*kv.pull(["w", "half"]), kv.pull_rows("table", np.arange(20_000), create=False)]
        return step, hashlib.sha256(b"".join(each.tobytes() for each in values)).hexdigest()

    return worker
