"""Tickets that nobody waits for, and workers that run far ahead, take bounded memory."""

import resource
import threading

import numpy as np
import pytest

import pskv
from harness import wait_until

MIB = 1 << 20
COUNT = MIB  # of float32, so 4 MiB


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def is_waiting(kv, made):
    """Whether the loop that appends to `made` stands still while this thread does round trips."""
    before = len(made)
    for _ in range(200):
        kv.pull("idle")
    return 0 < before == len(made)


def init_dense(kv):
    kv.init("w", np.zeros(COUNT, "f4"), optimizer=pskv.Add())
    return lambda: kv.push_async("w", np.ones(COUNT, "f4")), lambda: kv.pull("w")


def init_pulled(kv):
    kv.init("w", np.zeros(COUNT, "f4"), optimizer=pskv.Add())
    ones = np.ones(COUNT, "f4")
    return lambda: kv.pushpull_async("w", ones, ones.copy()), lambda: kv.pull("w")


def init_compressed(kv):
    kv.init("w", np.zeros(2 * COUNT, "f4"), optimizer=pskv.Add(), compression="float16")
    ones = np.ones(2 * COUNT, "f4")
    return lambda: kv.push_async("w", ones), lambda: kv.pull("w")


def init_table(kv):
    kv.init_table("w", 1024, init="zeros", optimizer=pskv.Add())
    ids, rows = np.arange(COUNT // 1024), np.ones((COUNT // 1024, 1024), "f4")
    return lambda: kv.push_rows_async("w", ids, rows), lambda: kv.pull_rows("w", ids)


@pytest.mark.parametrize(
    "init",
    [init_table]
    + [pytest.param(f, marks=pytest.mark.slow) for f in (init_dense, init_pulled, init_compressed)],
)
def test_a_worker_that_runs_far_ahead_waits(cluster, init):
    flags, steps = cluster.flags, 100

    def worker(kv):
        kv.init("idle", 0.0)
        push, pull = init(kv)
        if kv.rank == 1:
            flags.wait("stopped")
            for _ in range(steps):
                push().wait()
            return pull().min()
        made = []

        def run_ahead():
            for step in range(steps):
                push()
                made.append(step)

        before = peak_mib()
        thread = threading.Thread(target=run_ahead)
        thread.start()
        wait_until(lambda: len(made) >= 30 and is_waiting(kv, made), "the loop to stop")
        ahead, grown_mib = len(made), peak_mib() - before
        flags.set("stopped")
        thread.join()
        assert ahead <= 4 + 128 // 4 and grown_mib < 250, (ahead, grown_mib)
        return pull().max()

    assert cluster.run(worker) == [2 * steps] * 2


@pytest.mark.slow
def test_steps_of_any_size_and_reused_arrays_never_wait(cluster):
    flags, keys = cluster.flags, [f"k{i}" for i in range(12)]

    def worker(kv):
        kv.init([*keys, "w"], [np.zeros(COUNT, "f4")] * 13, optimizer=pskv.Add())
        ones = np.ones(COUNT, "f4")
        if kv.rank == 0:
            tickets = [kv.push_async("w", ones) for _ in range(40)]
            tickets += [kv.push_async(key, ones.copy()) for key in keys for _ in range(4)]
            flags.set("made")
            kv.barrier()
            assert all(ticket.done() for ticket in tickets)
        else:
            flags.wait("made")
            kv.barrier()
        return [value.max() for value in kv.pull(["w", *keys])]

    assert cluster.run(worker) == [[40] + [4] * 12] * 2


@pytest.mark.slow
def test_a_wait_for_room_that_cannot_end_says_why(cluster):
    def worker(kv):
        kv.init(["a", "b"], [np.zeros(COUNT, "f4")] * 2, optimizer=pskv.Add())
        for _ in range(100):
            kv.push_async("ab"[kv.rank], np.ones(COUNT, "f4"))

    job = cluster.start(worker)
    job.wait()
    for name in job.workers:
        message = job[name].stderr.splitlines()[-1]
        assert message.startswith("pskv.DeadlockError")
        assert "128.0 MiB of requests were queued" in message and "take turns" in message
        assert 'key "a"' in message and 'key "b"' in message


def test_finished_tickets_keep_only_their_outcome(cluster):
    def worker(kv):
        kv.init_table("t", 1024, init="zeros", optimizer=pskv.SGD(lr=1))
        ids, rows = np.arange(256), np.ones((256, 1024), "f4")
        failed = kv.push_rows_async("t", ids, rows * np.nan)
        before = peak_mib()
        tickets = []
        for _ in range(150):
            tickets.append(kv.push_rows_async("t", ids, rows.copy()))
            kv.pull_rows("t", [0])
        assert peak_mib() - before < 50
        with pytest.raises(pskv.NonFiniteError, match='key "t" was skipped'):
            failed.wait()
        for ticket in tickets:
            ticket.wait()
        return np.unique(kv.pull_rows("t", ids)).tolist()

    assert cluster.run(worker, workers=1) == [[-150]]
