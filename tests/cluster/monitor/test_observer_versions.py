"""An observer's pulls are of one version, and its waits for a version are woken."""

import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pskv
from harness import PATIENCE_S, python_command, wait_until
from monitoring import Endpoint
from proxy import Proxy
from surviving import COUNT, Progress, await_event, settings_of

CHUNKS = {"PSKV_CHUNK_BYTES": "16K"}
# A parked request ends by itself after the timeout. With this one, a test fails sooner.
UNHURRIED = {"PSKV_TIMEOUT": 10 * PATIENCE_S}


def count_up(flags, progress):
    def worker(kv):
        kv.init("w", np.zeros(COUNT), optimizer=pskv.Add())
        kv.init("half", np.zeros(COUNT, np.float32), compression="float16")
        kv.init("stop", np.zeros(1))
        step = 0
        while not kv.pushpull("stop", np.array([float(flags.is_set("stop"))]))[0]:
            step += 1
            kv.push(["w", "half"], [np.ones(COUNT), np.full(COUNT, step % 512, np.float32)])
            progress.step()
        kv.barrier()
        flags.set("stopped")
        flags.wait("read")

    return worker


def push_when_told(flags, *moments):
    def worker(kv):
        flags.set("started")
        flags.wait("init")
        kv.init("other", np.zeros(1))
        kv.init("w", np.zeros(COUNT), optimizer=pskv.Add())
        for moment in moments:
            flags.wait(moment)
            kv.pushpull("w", np.ones(COUNT))
        flags.wait("done")

    return worker


def start_waiting(pool, kv, *arguments):
    """The pause lets the request be parked; what follows must hold either way."""
    waiting = pool.submit(kv.wait_version, *arguments, timeout=PATIENCE_S)
    time.sleep(0.2)
    return waiting


@pytest.mark.sanitize
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_pull_is_of_one_version_while_training_goes_on_and_when_it_stops(
    cluster, tmp_path, replicas
):
    progress = Progress(tmp_path)
    env = {**CHUNKS, "PSKV_REPLICAS": replicas}
    job = cluster.start(count_up(cluster.flags, progress), servers=2, env=env)
    progress.await_steps()
    seen = set()

    def has_seen_enough(kv):
        for w, half in [each.wait() for each in [kv.pull_async(["w", "half"]) for _ in range(2)]]:
            assert w.min() == w.max()
            assert half.min() == half.max()
            seen.add(w[0])
        return len(seen) >= 100

    # With so small a window, a plain pull takes a round trip for each chunk, and so several steps.
    with pskv.attach(settings={**settings_of(job), "PSKV_WINDOW_BYTES": "16K"}) as kv:
        wait_until(lambda: has_seen_enough(kv), "a hundred versions")
        cluster.flags.set("stop")
        wait_until(lambda: has_seen_enough(kv) and cluster.flags.is_set("stopped"), "the end")
        assert np.unique(kv.pull("w")).tolist() == [2 * kv.version("w")]
    cluster.flags.set("read")
    job.finish()


def test_chunks_that_differ_for_good_are_given_as_they_are(cluster):
    """Worker 1 dies when one server has its push and the other has not. Worker 0 sits out."""
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(COUNT), optimizer=pskv.Add())
        kv.barrier()
        if kv.rank == 1:
            flags.set("ready")
            flags.wait("push")
            kv.pushpull("w", np.ones(COUNT))
        kv.barrier()
        flags.set("alone")
        flags.wait("train")
        while not flags.is_set("stop"):
            kv.pushpull("w", np.zeros(COUNT))

    env = {**CHUNKS, "PSKV_MIN_WORKERS": 1, "PSKV_TRANSPORT": "tcp"}
    job = cluster.prepare(worker, servers=2, env=env)
    with Proxy(cluster.reserve_port()) as proxy:
        for name in "scheduler", "server 0", "worker 0", "worker 1":
            job.start(name)
        job.start("server 1", proxy.server_env)
        flags.wait("ready")
        endpoint = Endpoint.of(job)
        proxy.allow(0)
        flags.set("push")
        wait_until(lambda: endpoint.status()["servers"][0]["pushed_bytes"], "half of the push")
        job.signal("worker 1", signal.SIGKILL)
        await_event(job, "died", 1)
        proxy.cut_after([1])
        proxy.allow(math.inf)
        flags.wait("alone")
        with pskv.attach(settings={**settings_of(job), "PSKV_TIMEOUT": 3}) as kv:
            assert np.unique(kv.pull("w")).tolist() == [0, 1]
            # Were each of these to wait as the first did, they would outlast the test.
            for _ in range(100):
                assert np.unique(kv.pull("w")).tolist() == [0, 1]
            flags.set("train")
            kv.wait_version("w", 10)
            assert np.unique(kv.pull("w")).tolist() == [0, 1]
        flags.set("stop")
        job.wait()
    assert job["scheduler"].status == 0


@pytest.mark.sanitize
def test_waits_for_versions_hold_up_neither_pulls_nor_each_other_nor_a_close(cluster):
    flags = cluster.flags
    job = cluster.start(push_when_told(flags, "one", "two"), servers=2, env=CHUNKS)
    flags.wait("started")
    with ThreadPoolExecutor(5) as pool:
        with pskv.attach(settings={**settings_of(job), **UNHURRIED}) as kv:
            with pytest.raises(pskv.PendingError, match='no worker has initialised key "w" yet'):
                kv.wait_version("w", 0, timeout=0.05)
            absent = start_waiting(pool, kv, "absent", 0)
            never, second, first = [start_waiting(pool, kv, "w", at) for at in (2**64 - 1, 1, 0)]
            flags.set("init")
            with pytest.raises(pskv.PendingError):
                kv.wait_version("w", 0, timeout=0.5)
            assert not kv.pull_async("w").wait(PATIENCE_S).any()
            flags.set("one")
            assert first.result() == 1
            flags.set("two")
            assert second.result() == 2
            with pytest.raises(pskv.PendingError, match="still at version 2"):
                kv.wait_version("w", 2, timeout=0)
            with pytest.raises(pskv.PendingError, match='did you mean "other"'):
                kv.wait_version("others", 0, timeout=0)
        for waiting in absent, never:
            with pytest.raises(pskv.ClosedError):
                waiting.result()
    flags.set("done")
    job.finish()


def test_a_wait_outlives_the_scheduler_and_a_server(cluster, tmp_path):
    flags = cluster.flags
    env = {**CHUNKS, "PSKV_REPLICAS": 2, "PSKV_MAX_RESTARTS": 2, "PSKV_STATE_FILE": tmp_path / "s"}
    job = cluster.start(push_when_told(flags, "one", "two"), servers=2, env=env)
    flags.wait("started")
    await_event(job, "replicated", 1)
    settings = {**settings_of(job), **UNHURRIED}
    with ThreadPoolExecutor(1) as pool, pskv.attach(settings=settings) as kv:
        waiting = start_waiting(pool, kv, "w", 0)
        job.signal("scheduler", signal.SIGKILL)
        job["scheduler"].wait()
        job.start("scheduler")
        flags.set("init")
        flags.set("one")
        assert waiting.result() == 1
        waiting = start_waiting(pool, kv, "w", 1)
        job.signal("server 0", signal.SIGKILL)
        flags.set("two")
        assert waiting.result() == 2
    flags.set("done")
    job.wait()
    assert job["scheduler"].status == 0


def test_a_wait_sends_nothing_until_a_restore_wakes_it(cluster, tmp_path):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(COUNT), optimizer=pskv.Add())
        kv.save(tmp_path / "ckpt")
        kv.pushpull("w", np.ones(COUNT))
        flags.set("trained")
        flags.wait("restore")
        kv.restore(tmp_path / "ckpt")
        flags.wait("done")

    job = cluster.prepare(worker, workers=1, env={**CHUNKS, "PSKV_TRANSPORT": "tcp"})
    with Proxy(cluster.reserve_port()) as proxy, ThreadPoolExecutor(1) as pool:
        job.start("scheduler")
        job.start("worker 0")
        job.start("server 0", proxy.server_env)
        flags.wait("trained")

        def is_quiet():
            before = proxy.relayed_bytes
            time.sleep(0.5)
            return proxy.relayed_bytes == before

        with pskv.attach(settings={**settings_of(job), **UNHURRIED}) as kv:
            waiting = start_waiting(pool, kv, "w", 1)
            wait_until(is_quiet, "the observer to stop asking", PATIENCE_S / 3)
            flags.set("restore")
            assert waiting.result() == 0
        flags.set("done")
        job.finish()


@pytest.mark.parametrize("key", ["w", "absent"])
def test_a_wait_ends_with_an_interruption_and_with_the_job(cluster, key):
    flags = cluster.flags
    flags.set("init")
    job = cluster.start(push_when_told(flags), env=CHUNKS)
    script = f"""
import pskv, pytest
kv = pskv.attach()
with pytest.raises(KeyboardInterrupt):
    print("waiting", flush=True)
    kv.wait_version({key!r}, 0)
with pytest.raises(pskv.PendingError):
    kv.wait_version({key!r}, 0, timeout=0)
print("usable", flush=True)
with pytest.raises(pskv.ClosedError, match="the job has finished"):
    kv.wait_version({key!r}, 0)
"""
    flags.wait("started")
    observer = job.spawn("observer", python_command("-c", script))
    wait_until(lambda: "waiting" in observer.stdout, "the observer")
    time.sleep(0.2)
    os.kill(observer.pid, signal.SIGINT)
    wait_until(lambda: "usable" in observer.stdout or observer.status, "the interruption")
    flags.set("done")
    assert observer.wait() == 0, observer.stderr
    job.wait()
