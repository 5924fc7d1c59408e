"""Init first: how keys come to exist, and what a mistake costs."""

import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv


@pytest.mark.sanitize
def test_each_mistake_is_a_clear_error_and_training_goes_on(cluster):
    def worker(kv):
        ones = np.ones((2, 3), np.float32)
        kv.init("fc1.weight", 0 * ones, optimizer=pskv.Add())

        def init(value=ones, **options):
            kv.init("fc1.weight", value, **{"optimizer": pskv.Add(), **options})

        mistakes = [
            (lambda: kv.pull("nothing"), pskv.NoKeyError, '"nothing"'),
            (lambda: kv.push("nothing", ones), pskv.NoKeyError, '"nothing"'),
            (lambda: kv.version("nothing"), pskv.NoKeyError, '"nothing"'),
            (lambda: kv.pull("fc1_weight"), pskv.NoKeyError, 'did you mean "fc1.weight"'),
            (lambda: kv.push(["fc1.weight", "nothing"], [ones, ones]), pskv.NoKeyError, "nothing"),
            (lambda: kv.push("fc1.weight", ones[:1]), pskv.MismatchError, r"\(2, 3\).*\(1, 3\)"),
            (lambda: kv.push("fc1.weight", np.ones((2, 3))), pskv.MismatchError, "32.*float64"),
            (lambda: init(ones.T), pskv.MismatchError, r"(?=.*2, 3)(?=.*3, 2)"),
            (lambda: init(np.ones((2, 3))), pskv.MismatchError, "(?=.*float32)(?=.*float64)"),
            (lambda: init(reduce="mean"), pskv.MismatchError, "(?=.*sum)(?=.*mean)"),
            (lambda: init(mode="async"), pskv.MismatchError, "async"),
            (lambda: init(optimizer=pskv.SGD()), pskv.MismatchError, "(?=.*Add)(?=.*SGD)"),
        ]
        for step, (mistake, kind, message) in enumerate(mistakes, 1):
            if kv.rank == step % 3:
                with pytest.raises(kind, match=message):
                    mistake()
            assert_array_equal(kv.pushpull("fc1.weight", ones), 3 * step)

        init(100 * ones)
        assert_array_equal(kv.pull("fc1.weight"), 3 * len(mistakes))

    cluster.run(worker, workers=3, servers=2)


@pytest.mark.slow
def test_rank_0_may_be_5_s_late_and_orders_may_differ(cluster):
    def worker(kv):
        keys = ["a", "b", "ключ", 7]
        order = keys[kv.rank :] + keys[: kv.rank]
        if kv.rank == 0:
            time.sleep(5)
        for key in order:
            kv.init(key, np.full(300_000, 10.0 * kv.rank + keys.index(key)))
        assert [value[-1] for value in kv.pull(["a", "b", "ключ", "7"])] == [0, 1, 2, 3]
        for key in order:
            kv.push(key, np.full(300_000, float(keys.index(key))))
        assert [value[-1] for value in kv.pull(keys)] == [0, 3, 6, 9]

    env = {"PSKV_TIMEOUT": 3, "PSKV_JOIN_TIMEOUT": 60}
    cluster.run(worker, workers=3, servers=2, env=env)


@pytest.mark.sanitize
def test_who_supplies_a_keys_first_value(cluster):
    def worker(kv):
        # The lowest rank that is not sitting out.
        if kv.rank > 0:
            kv.init("late", np.full((2, 2), kv.rank), optimizer=pskv.Add())
        kv.barrier()

        # Rank 0 never calls init, but can use the key.
        assert kv.describe("late") == pskv.KeyInfo("int64", (2, 2), "sum", "sync", None)
        assert_array_equal(kv.pull("late"), 1)
        assert_array_equal(kv.pushpull("late", np.full((2, 2), 10)), 31)

        # Rank 0, even when one that disagrees comes first.
        if kv.rank == 2:
            with pytest.raises(pskv.MismatchError, match=r"(?=.*worker 0)(?=.*worker 2)"):
                kv.init(["disputed", "agreed"], [np.zeros(5), np.zeros(1)])
        else:
            time.sleep(0.3)
            kv.init(["disputed", "agreed"], [np.ones(4), np.ones(1)])
        assert_array_equal(kv.pushpull("disputed", np.ones(4)), 3)
        assert kv.pull("agreed") == 1

    cluster.run(worker, workers=3, servers=2)


def test_a_key_too_large_for_the_server_is_refused_and_the_rest_works(cluster):
    def worker(kv):
        with pytest.raises(pskv.OutOfMemoryError, match='"huge"'):
            kv.init("huge", np.zeros(100 << 20, np.int32))
        kv.init("small", 0.0)
        return float(kv.pushpull("small", 1.0))

    job = cluster.start(worker, env={"PSKV_SERVER_MEMORY": 256 << 20})
    assert job.finish(quiet=False) == [2, 2]


def test_thousands_of_keys_in_one_call(cluster):
    def worker(kv):
        keys = range(5000)
        values = [np.full(1 + key % 300, key, np.float32) for key in keys]
        kv.init(keys, values)
        kv.pushpull(keys, values, out=values)
        assert all((value == 2 * key).all() for key, value in zip(keys, values))

    cluster.run(worker, servers=3)


def test_long_lists_in_different_orders_with_a_refusal_in_the_middle(cluster):
    def worker(kv):
        kv.init("1000", np.zeros(2))
        names = [str(key) for key in np.random.default_rng(kv.rank).permutation(2000)]
        with pytest.raises(pskv.MismatchError, match='"1000"'):
            kv.init(names, [np.full(1, int(name) + kv.rank) for name in names])
        return [value[0] for value in kv.pull(list(range(2000)))]

    assert cluster.run(worker, workers=3, servers=2) == [[*range(1000), 0, *range(1001, 2000)]] * 3
