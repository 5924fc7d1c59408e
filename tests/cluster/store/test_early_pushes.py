"""Pushes that come before the rest of their round, where a server has no room to hold them."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from checkpoints import peak_bytes
from harness import LONG_JOB_S, wait_until
from monitoring import Endpoint
from reference import noise

MIB = 1 << 20
NO_ROOM = {"PSKV_HOLD_BYTES": 0, "PSKV_CHUNK_BYTES": "16K"}


def gradient(rank, step, shape):
    """Of very different sizes, so that the order of summing shows in the bits."""
    return noise((rank, step), shape, np.float32) * np.float32(100.0 ** (rank % 3))


def in_rank_order(workers, step, shape):
    return functools.reduce(np.add, [gradient(rank, step, shape) for rank in range(workers)])


def wait_for_deferrals(job):
    endpoint = Endpoint.of(job)
    wait_until(
        lambda: any(each.get("deferred_pushes") for each in endpoint.status()["servers"]),
        "a push to be deferred",
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "env",
    [{}, {"PSKV_TRANSPORT": "tcp", "PSKV_SERVER_THREADS": 3}, {"PSKV_REPLICAS": 2}],
    ids=["shared", "tcp", "replicas"],
)
def test_sums_stay_in_rank_order_while_rank_0_is_late(cluster, env):
    flags, shape, ids = cluster.flags, (20_000, 16), np.arange(20_000)

    def worker(kv):
        kv.init("w", np.zeros(shape, np.float32))
        kv.init_table("t", shape[1])
        if kv.rank == 0:
            flags.wait("deferred")
        totals = []
        for step in range(3):
            mine = gradient(kv.rank, step, shape)
            ticket = kv.push_rows_async("t", ids, mine)
            totals += [kv.pushpull("w", mine), kv.pull_rows("t", ids)]
            ticket.wait()
        return totals

    job = cluster.start(worker, workers=4, servers=2, env={**NO_ROOM, **env})
    wait_for_deferrals(job)
    flags.set("deferred")
    expected = [in_rank_order(4, step // 2, shape) for step in range(6)]
    backwards = functools.reduce(np.add, [gradient(rank, 0, shape) for rank in (3, 2, 1, 0)])
    assert not np.array_equal(backwards, expected[0])
    for totals in job.finish():
        assert_array_equal(totals, expected)


@pytest.mark.sanitize
def test_workers_that_push_in_different_orders_neither_deadlock_nor_change_the_bits(cluster):
    shape, keys = 400_000, ["a", "b", "c"]

    def worker(kv):
        kv.init(keys, [np.zeros(shape, np.float32)] * 3)
        for turn in range(3):
            index = (kv.rank + turn) % 3
            mine = gradient(kv.rank, index, shape)
            kv.push(keys[index], mine)
            mine[:] = np.nan  # the push has returned, so this is the caller's again
        return kv.pull(keys)

    for totals in cluster.run(worker, workers=3, env={**NO_ROOM, "PSKV_TIMEOUT": 10}):
        assert_array_equal(totals, [in_rank_order(3, index, shape) for index in range(3)])


def test_a_true_deadlock_is_still_named(cluster):
    def worker(kv):
        kv.init(["a", "b"], [np.zeros(100_000, np.float32)] * 2)
        kv.pushpull("ab"[kv.rank], np.ones(100_000, np.float32))

    job = cluster.start(worker, env=NO_ROOM).wait()
    for name in job.workers:
        for part in ("DeadlockError", '"a"', '"b"'):
            assert part in job[name].stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "auto"])
@pytest.mark.parametrize("kind", ["dense", "nearly full", "table", "async table"])
def test_six_workers_early_pushes_stay_within_the_budget(cluster, kind, transport):
    """Rank 0 pushes only once the others' pushes have returned."""
    flags, rows = cluster.flags, 780_000 if kind == "nearly full" else 400_000

    def worker(kv):
        ones = np.ones((rows, 64), np.float32)
        if "table" in kind:
            mode = "async" if "async" in kind else "sync"
            kv.init_table("t", 64, init="zeros", optimizer=pskv.Add(), mode=mode)
        else:
            kv.init("t", np.zeros_like(ones), optimizer=pskv.Add())
        kv.barrier()
        if kv.rank == 0:
            flags.wait(*[f"pushed {rank}" for rank in range(1, 6)], timeout_s=LONG_JOB_S)
        if "table" in kind:
            kv.push_rows("t", np.arange(rows), ones)
        else:
            kv.push("t", ones)
        flags.set(f"pushed {kv.rank}")
        kv.barrier()
        total = kv.pull_rows("t", np.arange(0, rows, 7)) if "table" in kind else kv.pull("t")
        kv.barrier()
        flags.set("pulled")
        flags.wait("measured")
        return total.min(), total.max()

    env = {"PSKV_SERVER_MEMORY": "200M", "PSKV_TRANSPORT": transport, "PSKV_TIMEOUT": 15}
    job = cluster.start(worker, workers=6, env={**env, "PSKV_SERVER_THREADS": 8})
    flags.wait("pulled", timeout_s=LONG_JOB_S)
    peak = peak_bytes(job.pid("server 0"))
    flags.set("measured")
    assert job.finish() == [(6, 6)] * 6
    print(f"{peak / MIB:.0f} MiB")
    assert peak < 264 * MIB
