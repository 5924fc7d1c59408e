"""Sync rounds: what they combine, in every dtype and size."""

import concurrent.futures
import functools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from harness import LONG_JOB_S
from reference import noise

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int32, np.int64]


@functools.lru_cache(maxsize=24)
def contribution(rank, shape, dtype):
    if np.issubdtype(dtype, np.integer):
        # Too many digits to survive a detour through floating point.
        bound = np.iinfo(dtype).max // 4
        return np.asarray(np.random.default_rng(rank).integers(-bound, bound, shape, dtype))
    return noise(rank, shape, dtype)


def sum_in_rank_order(num_workers, shape, dtype):
    wide = np.float32 if np.dtype(dtype).itemsize == 2 else dtype
    terms = [contribution(rank, shape, dtype).astype(wide) for rank in range(num_workers)]
    return np.asarray(functools.reduce(np.add, terms)).astype(dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("transport", "chunk_bytes"), [("auto", 1 << 20), ("tcp", 1 << 16), ("auto", 4096)]
)
def test_sums_are_exact_for_every_dtype_around_chunk_edges(cluster, transport, chunk_bytes):
    def worker(kv):
        for dtype in DTYPES:
            edge = chunk_bytes // np.dtype(dtype).itemsize
            shapes = [(), (0,), (3, 0, 2), (1,), (7, 9), (edge - 1,), (edge,), (2 * edge + 1,)]
            keys = [f"{np.dtype(dtype)} {shape}" for shape in shapes]
            mine = [contribution(kv.rank, shape, dtype) for shape in shapes]
            kv.init(keys, mine)
            for shape, value in zip(shapes, kv.pull(keys)):
                assert value.tobytes() == contribution(0, shape, dtype).tobytes()
            for shape, value in zip(shapes, kv.pushpull(keys, mine)):
                assert (value.shape, value.dtype) == (shape, dtype)
                assert value.tobytes() == sum_in_rank_order(3, shape, dtype).tobytes()
            assert kv.version(keys) == [1] * len(keys)

    env = {"PSKV_TRANSPORT": transport, "PSKV_CHUNK_BYTES": chunk_bytes}
    cluster.run(worker, workers=3, servers=2, env=env)


def available_bytes():
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


@pytest.mark.slow
def test_a_key_over_4_gib(cluster):
    if available_bytes() < 11 << 30:
        pytest.skip("needs 11 GiB of free memory")
    count, block = (1 << 29) + 12345, 1 << 22

    def worker(kv):
        value = np.arange(count, dtype=np.int64)
        kv.init("big", value, optimizer=pskv.Add())
        kv.pushpull("big", value, out=value)
        for start in range(0, count, block):
            part = value[start : start + block]
            assert np.array_equal(part, 2 * np.arange(start, start + len(part)))
        return value.nbytes

    assert cluster.start(worker, workers=1, servers=2).finish(timeout_s=LONG_JOB_S)[0] > 1 << 32


@pytest.mark.sanitize
def test_weights_and_versions(cluster):
    def worker(kv):
        kv.init("mean", np.full(3, 7.0), reduce="mean")
        kv.init("sum", np.zeros(3))
        mine = np.full(3, [1.0, 2.0, 6.0][kv.rank])
        assert kv.version("mean") == 0

        assert_array_equal(kv.pushpull("mean", mine, weight=0), 7)
        assert kv.version("mean") == 0
        assert_array_equal(kv.pushpull("mean", mine), 3)
        assert_array_equal(kv.pushpull("mean", mine, weight=[1, 0.5, 2.5][kv.rank]), 17 / 4)
        assert_array_equal(kv.pushpull("mean", mine, weight=[0, 3, 0][kv.rank]), 2)
        assert kv.version("mean") == 3

        for weight in (-1, float("nan"), float("inf")):
            with pytest.raises(pskv.ArgumentError, match="weight"):
                kv.push("mean", mine, weight=weight)
        with pytest.raises(pskv.Error, match="weight"):
            kv.push("sum", mine, weight=2)

        # Several pushes in a row are as many rounds, and their array is free at once.
        kv.set_optimizer(pskv.Add(), keys=["sum"])
        for step in range(5):
            mine[:] = 10**step
            kv.push("sum", mine)
        mine[:] = np.nan
        assert kv.version("sum") == 5
        assert_array_equal(kv.pull("sum"), 33333)

    cluster.run(worker, workers=3, servers=2)


@pytest.mark.sanitize
def test_a_round_with_nan_is_skipped_whole_and_every_contributor_is_told(cluster):
    size = 600_000

    def worker(kv):
        good = np.ones(size, np.float32)
        kv.init(["w", "other"], [0 * good] * 2, optimizer=pskv.SGD(lr=1, momentum=0.5))
        for poison, where in ((np.nan, 0), (-np.inf, -1)):
            mine = good.copy()
            if kv.rank == 1:
                mine[where] = poison
            with pytest.raises(pskv.NonFiniteError, match='"w"') as caught:
                kv.pushpull(["w", "other"], [mine, good])
            assert_array_equal(caught.value.result[0], 0)
        assert kv.version(["w", "other"]) == [0, 2]
        assert_array_equal(kv.pull("other"), -3 - 4.5)
        assert_array_equal(kv.pushpull("w", good), -3)

        # A plain push has returned before its round, so the news comes with a later call.
        for later_call in (lambda: kv.pull("w"), kv.barrier):
            kv.push("w", mine)
            with pytest.raises(pskv.NonFiniteError, match='"w"'):
                later_call()
        assert_array_equal(kv.pushpull("w", good), -3 - 4.5)

        # With no optimizer, it is an all-reduce like any other.
        kv.init("plain", 0.0)
        assert np.isnan(kv.pushpull("plain", np.nan if kv.rank == 1 else 1.0))

    cluster.start(worker, workers=3, servers=2).finish(quiet=False)


def test_the_check_for_nan_can_be_switched_off():
    with pskv.create("local", settings={"PSKV_CHECK_FINITE": False}) as kv:
        kv.init("w", np.zeros(2), optimizer=pskv.SGD(lr=1))
        assert_array_equal(kv.pushpull("w", [np.nan, 1]), [np.nan, -1])


@pytest.mark.sanitize
def test_tickets_with_any_priorities_in_any_order(cluster):
    sizes = [1, 300_000, 50, 700_000, 0, 4096, 262_144, 3] * 2

    def worker(kv):
        rng = np.random.default_rng(kv.rank)
        kv.init(range(len(sizes)), [np.zeros(n, np.float32) for n in sizes], optimizer=pskv.Add())
        tickets = []
        for step in range(1, 4):
            for key in rng.permutation(len(sizes)):
                value = np.full(sizes[key], key + kv.rank, np.float32)
                ticket = kv.pushpull_async(key, value, out=value, priority=rng.integers(-5, 5))
                tickets.append((ticket, step * (3 * key + 3)))
        for ticket, expected in reversed(tickets):
            assert (ticket.wait() == expected).all()

    # A window smaller than one key: opposite orders must not block each other.
    cluster.run(worker, workers=3, servers=2, env={"PSKV_WINDOW_BYTES": 1 << 20})


@pytest.mark.sanitize
def test_threads_share_a_store(cluster):
    def worker(kv):
        kv.init("shared", np.zeros(1000), mode="async", optimizer=pskv.Add())

        def train(key):
            kv.init(key, np.zeros(5000 * key + 1))
            for step in range(30):
                kv.push("shared", np.ones(1000))
                total = kv.pushpull(key, np.full(5000 * key + 1, float(step * key + kv.rank)))
                assert (total == 3 * step * key + 3).all()

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(train, range(4)))
        kv.barrier()
        assert_array_equal(kv.pull("shared"), 3 * 4 * 30)

    cluster.run(worker, workers=3, servers=2)
