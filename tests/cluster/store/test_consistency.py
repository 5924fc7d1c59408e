"""Keys whose pushes are applied on arrival: bounded staleness and async."""

import random
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_worker_runs_ahead_by_the_staleness_and_no_further(cluster, staleness):
    flags = cluster.flags

    def worker(kv):
        mine = np.eye(3)[kv.rank]
        kv.init("pushes", np.zeros(3), optimizer=pskv.Add())
        assert kv.describe("pushes").staleness == staleness

        if kv.rank == 0:
            for step in range(1, staleness + 1):
                assert_array_equal(kv.pushpull("pushes", mine), [step, 0, 0])
            ticket = kv.pushpull_async("pushes", mine)
            with pytest.raises(pskv.PendingError):
                ticket.wait(timeout=0.3)
            flags.set("blocked")
            assert_array_equal(ticket.wait(), [staleness + 1, 1, 1])
        else:
            flags.wait("blocked")
            kv.push("pushes", mine)
        kv.barrier()

        # The count starts again at a barrier, and a worker that has finished holds nobody back.
        before = np.array([staleness + 1, 1, 1])
        steps = np.array([30, 30, 10])
        delays = random.Random(kv.rank)
        for step in range(1, steps[kv.rank] + 1):
            time.sleep(delays.random() * 0.004 * kv.rank)
            seen = kv.pushpull("pushes", mine) - before
            assert seen[kv.rank] == step
            assert (seen >= np.minimum(step - staleness, steps)).all()
        kv.barrier()
        assert_array_equal(kv.pull("pushes"), before + steps)

    cluster.run(worker, workers=3, servers=2, staleness=staleness)


@pytest.mark.sanitize
def test_async_pushes_wait_for_nobody_and_each_counts_once(cluster):
    flags = cluster.flags
    size = 400_000

    def worker(kv):
        kv.init("total", np.zeros(size, np.int64), optimizer=pskv.Add())
        kv.init("in step", 0.0, mode="sync")
        assert kv.describe("total").mode == "async"
        if kv.rank > 0:
            flags.wait("halfway")
        unit = 1000**kv.rank
        for step in range(1, 21):
            kv.push("total", np.full(size, unit))
            assert (kv.pull("total") // unit % 1000 == step).all()
            if step == 10:
                flags.set("halfway")
        assert kv.pushpull("in step", 1.0) == 3
        kv.barrier()
        assert (kv.pull("total") == 20_020_020).all()
        return kv.version("total")

    assert cluster.run(worker, workers=3, servers=2, type="dist_async") == [60] * 3


@pytest.mark.parametrize("options", [{"mode": "async"}, {"staleness": 1}])
def test_a_key_applied_on_arrival_needs_a_rule_and_refuses_nan(options):
    with pskv.create("local") as kv:
        with pytest.raises(pskv.ArgumentError, match="Add"):
            kv.init("w", 0.0, **options)
            kv.push("w", 1.0)
        kv.init("v", np.zeros(2), optimizer=pskv.SGD(lr=1), **options)
        with pytest.raises(pskv.NonFiniteError, match='"v"'):
            kv.pushpull("v", [1, np.inf])
        assert_array_equal(kv.pushpull("v", [1, 2]), [-1, -2])
        assert kv.version("v") == 1
