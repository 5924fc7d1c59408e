"""What the tests of serving share: a serving job, and a model whose every value tells its step."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import pskv
from harness import PATIENCE_S, Cluster, Job, wait_until
from surviving import settings_of

# Every key has chunks on every server.
CHUNKS = {"PSKV_CHUNK_BYTES": "16K"}
COUNT = 20_000
IDS = np.arange(3000, dtype=np.uint64) << np.uint64(40)
# Each step changes these, and the other rows stay at zero.
BUSY = IDS[::30]


def start_serving(cluster: Cluster, directory: Path, servers: int = 2, **variables: object) -> Job:
    env = {**CHUNKS, "PSKV_SERVE": 1, **variables}
    return cluster.start(["pskv-worker", "serve", directory], 1, servers, env)


def attach(job: Job) -> pskv.Store:
    return pskv.attach(settings=settings_of(job))


def await_report(job: Job, words: str) -> None:
    wait_until(lambda: words in job.stderr, f"the job to report {words!r}")


def declare(kv: pskv.Store) -> None:
    kv.init("w", np.zeros(COUNT, np.float32), optimizer=pskv.Add())
    kv.init_table("items", 4, init="zeros", optimizer=pskv.Add())
    kv.set_rows("items", IDS, np.zeros((len(IDS), 4), np.float32))


@contextlib.contextmanager
def local_trainer() -> Iterator[pskv.Store]:
    with pskv.create("local") as kv:
        declare(kv)
        yield kv


def step_and_save(kv: pskv.Store, directory: Path, keep: int = 3, full: bool = False) -> int:
    """Returns the step that was saved."""
    kv.push("w", np.ones(COUNT, np.float32))
    kv.push_rows("items", BUSY, np.ones((len(BUSY), 4), np.float32))
    kv.save(directory, keep=keep, full=full)
    return kv.version("w")


def read_step(kv: pskv.Store) -> int:
    """Reads all of the model in a snapshot, and requires that it is of one step."""
    with kv.snapshot():
        step = kv.version("w")
        assert np.unique(kv.pull("w")).tolist() == [step]
        assert (kv.pull_rows("items", IDS) == step * np.isin(IDS, BUSY)[:, None]).all()
    return step


def await_step(kv: pskv.Store, step: int) -> None:
    assert kv.wait_version("w", step - 1, timeout=PATIENCE_S) == step
    assert read_step(kv) == step


@contextlib.contextmanager
def steady_reads(job: Job) -> Iterator[Callable[[], None]]:
    """Two observers of two threads each read without a pause. None may fail, or go back.

    It gives a function that returns once all the reads that are under way have ended.
    """
    stop = threading.Event()
    seen: list[list[int]] = [[] for _ in range(4)]

    def outlast_reads() -> None:
        for reader, steps in zip(readers, seen):
            goal = len(steps) + 2
            wait_until(lambda r=reader, s=steps, g=goal: r.done() or len(s) >= g, "a read")

    def read(kv: pskv.Store, steps: list[int]) -> None:
        while not stop.is_set():
            steps.append(read_step(kv))
            assert len(np.unique(kv.pull("w"))) == 1
        assert steps == sorted(steps)

    with attach(job) as first, attach(job) as second, ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read, *each) for each in zip([first, second] * 2, seen)]
        try:
            outlast_reads()
            yield outlast_reads
        finally:
            stop.set()
        for reader in readers:
            reader.result()


def damage(checkpoint: Path) -> None:
    """Flips a bit in each part that no other checkpoint shares."""
    parts = [each for each in checkpoint.glob("*part*") if each.stat().st_nlink == 1]
    assert parts
    for part in parts:
        data = bytearray(part.read_bytes())
        data[-1] ^= 1
        part.write_bytes(data)
