"""Corners where an unusual order of ordinary calls meets the store's promises."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pskv

MIB = 1 << 20


def test_a_push_without_a_rule_never_replaces_optimized_weights(cluster):
    def worker(kv):
        kv.init("w", np.full(2, 100.0))
        if kv.rank == 0:
            kv.set_optimizer(pskv.SGD(lr=0.1), keys=["w"])
        for _ in range(2 + kv.rank):
            kv.pushpull("w", np.ones(2))
        kv.barrier()
        return kv.pull("w")

    for weights in cluster.start(worker).finish(quiet=False):
        assert_allclose(weights, 100 - 0.1 * 5)


def test_a_key_without_room_is_refused_to_a_worker_that_asked_early(cluster):
    flags = cluster.flags

    def worker(kv):
        value = np.ones(6 * MIB // 4, np.float32)
        if kv.rank == 0:
            flags.wait("asking")
            time.sleep(0.3)
        else:
            flags.set("asking")
        with pytest.raises(pskv.OutOfMemoryError, match='"b"'):
            kv.init(["a", "b"], [value, value])
        return kv.pushpull("a", value)[0]

    assert cluster.run(worker, env={"PSKV_SERVER_MEMORY": 8 * MIB}) == [2, 2]


def test_a_second_close_does_not_hide_a_deadlock(cluster):
    def worker(kv):
        kv.init(["a", "b", "c"], [np.zeros(1)] * 3)
        if kv.rank > 0:
            kv.pushpull("ab"[kv.rank - 1], np.ones(1))
        kv.push("c", np.ones(1))
        threading.Thread(target=kv.close).start()
        kv.close()

    job = cluster.start(worker, workers=3).wait(timeout_s=30)
    assert "deadlock" in job["worker 1"].stderr


def test_rows_that_exist_take_no_room_from_new_ones():
    with pskv.create("local", settings={"PSKV_SERVER_MEMORY": MIB}) as kv:
        kv.init_table("t", 16, init="zeros", optimizer=pskv.Add())
        ids = np.arange(6600)  # three fifths of what fits
        kv.pull_rows("t", ids[:-100])
        kv.push_rows("t", ids, np.ones((len(ids), 16), np.float32))
        assert_array_equal(kv.pull_rows("t", ids), 1)
