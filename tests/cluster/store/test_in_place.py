"""Arrays from `kv.empty`, which a server on the same host reads and writes in place."""

import os
import signal
import time

import numpy as np
import pytest

import pskv
from proxy import Proxy

SIZE = 300_001  # two large chunks and a small one


def gradient(rank, step, dtype=np.float32):
    return np.random.default_rng([rank, step]).standard_normal(SIZE).astype(dtype)


@pytest.mark.sanitize
def test_every_arrangement_gives_the_bits_of_ordinary_arrays(cluster):
    def worker(kv):
        for dtype in np.float32, np.float16:
            for optimizer in None, pskv.Adam(lr=0.1):
                plain, lent = (f"{name} {dtype} {optimizer}" for name in ("plain", "lent"))
                kv.init([plain, lent], [np.zeros(SIZE, dtype)] * 2, optimizer=optimizer)
                shared, own = kv.empty(2 * SIZE + 1, dtype), np.empty(SIZE, dtype)
                first, second = shared[:SIZE], shared[SIZE + 1 :]
                pairs = [(first, first), (first, second), (first, own), (own, second)]
                for step in range(8):
                    value, out = pairs[(step + step // 4 * kv.rank) % 4]
                    value[:] = sent = gradient(kv.rank, step, dtype)
                    shared[SIZE] = 7
                    expected = kv.pushpull(plain, sent)
                    time.sleep(0.02 * (step == kv.rank))
                    assert kv.pushpull(lent, value, out).tobytes() == expected.tobytes()
                    assert kv.pull(lent).tobytes() == expected.tobytes()
                    assert shared[SIZE] == 7
                    assert value is out or np.array_equal(value, sent)

    cluster.run(worker, workers=3, servers=2)


def test_an_array_may_be_reused_once_its_push_has_returned(cluster):
    flags = cluster.flags

    def worker(kv):
        array = kv.empty(1 << 20)
        kv.init("w", array)
        if kv.rank == 1:
            flags.wait("reused")
        array[:] = 1
        kv.push("w", array)
        array[:] = 100
        flags.set("reused")
        assert (kv.pull("w") == 2).all()

    cluster.run(worker)


def test_the_server_writes_the_result_even_while_the_worker_is_stopped(cluster):
    flags = cluster.flags

    def worker(kv):
        array = kv.empty(1 << 16)
        kv.init("w", array)
        array[:] = 1
        if kv.rank == 1:
            flags.wait("stopped")
            kv.pushpull("w", array, array)
            flags.set("summed")
            return
        ticket = kv.pushpull_async("w", array, array)
        time.sleep(0.2)
        if os.fork() == 0:  # a child shares the array
            flags.set("forked")
            flags.wait("summed")
            flags.set("seen" if (array == 2).all() else "unseen")
            flags.set("looked")
            os._exit(0)
        ticket.wait()
        os.wait()

    job = cluster.start(worker)
    flags.wait("forked")
    job.signal("worker 0", signal.SIGSTOP)
    flags.set("stopped")
    flags.wait("looked")
    job.signal("worker 0", signal.SIGCONT)
    job.finish()
    assert flags.is_set("seen")


def test_cut_connections_sum_nothing_twice(cluster):
    def worker(kv):
        array = kv.empty(SIZE)
        kv.init("w", array)
        for step in range(60):
            array[:] = step + kv.rank
            assert (kv.pushpull("w", array, array) == 2 * step + 1).all()

    with Proxy(cluster.reserve_port()) as proxy:
        proxy.cut_after(range(12_000, 80_000, 4_000))
        cluster.run(worker, env=proxy.server_env)
        assert proxy.num_cuts >= 10


def test_a_server_that_wakes_after_the_failure_cannot_touch_the_array(cluster):
    flags = cluster.flags

    def worker(kv):
        array = kv.empty(1 << 16)
        array[:] = 1
        kv.init("w", array, optimizer=pskv.Add())
        flags.set("ready")
        flags.wait("frozen")
        kv.pushpull_async("w", array, array)
        time.sleep(0.2)
        kv.abort("no patience")
        array[:] = 5
        flags.set("aborted")
        flags.wait("thawed")
        time.sleep(0.5)
        flags.set("intact" if (array == 5).all() else "overwritten")

    job = cluster.start(worker, workers=1)
    flags.wait("ready")
    # With the scheduler stopped too, the server does not learn of the failure.
    for name in "server 0", "scheduler":
        job.signal(name, signal.SIGSTOP)
    flags.set("frozen")
    flags.wait("aborted")
    job.signal("server 0", signal.SIGCONT)
    flags.set("thawed")
    job["worker 0"].wait()
    job.signal("scheduler", signal.SIGCONT)
    job.wait()
    assert flags.is_set("intact")


def test_shapes_mistakes_and_outliving_the_store(cluster):
    def worker(kv):
        for shape in (), 0, 5, (2, 0), [2, 3], np.int64(4):
            array = kv.empty(shape, "int64")
            assert (array.shape, array.dtype) == (np.empty(shape).shape, np.int64)
        for shape, dtype in (-1, "f4"), (1.5, "f4"), ("3", "f4"), (3, "nonsense"), (3, object):
            with pytest.raises(pskv.ArgumentError):
                kv.empty(shape, dtype)
        for shape in 1 << 58, (1 << 40, 1 << 40):
            with pytest.raises(pskv.Error, match="no memory for a buffer"):
                kv.empty(shape)
        array = kv.empty(SIZE)
        array[:] = 3
        kv.init("w", array)
        kv.pushpull("w", array, array)
        kv.close()
        with pytest.raises(pskv.Error, match="closed"):
            kv.empty(1)
        assert (array == 3).all()

    cluster.alone(worker)
    cluster.run(worker, workers=1)
