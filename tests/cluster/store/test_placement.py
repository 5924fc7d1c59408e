"""Each server's share of the keys, where some share hosts with workers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pskv
from monitoring import Endpoint
from reference import noise

SMALL_CHUNKS = {"PSKV_CHUNK_BYTES": "64K"}


def run_on_hosts(cluster, worker, worker_hosts, server_hosts, env=()):
    """Hosts are letters. Returns the results, and each server's share of the bytes."""

    flags = cluster.flags

    def saving(kv):
        result = worker(kv)
        kv.save("parts")
        flags.set("saved")
        flags.wait("seen")
        return result

    job = cluster.prepare(
        saving, len(worker_hosts), len(server_hosts), {**SMALL_CHUNKS, **dict(env)}
    )
    job.start("scheduler")
    for name, host in zip(job.workers + job.servers, worker_hosts + server_hosts):
        job.start(name, {"PSKV_HOST_NAME": host})
    flags.wait("saved")
    primaries = [each["primary"] for each in Endpoint.of(job).status()["partitions"]]
    flags.set("seen")
    results = job.finish()
    [folder] = job.folder.glob("parts/checkpoint-*")
    parts = [(folder / f"part-{i}.safetensors").stat().st_size for i in range(len(primaries))]
    sizes = np.bincount(primaries, parts)
    return results, sizes / sizes.sum()


def byteps_shares(n, k):
    """For n servers beside one worker each, and then k apart."""
    return np.array([n - k] * n + [2 * (n - 1)] * k) / (n * n + k * n - 2 * k)


@pytest.mark.parametrize(
    ("workers", "servers", "env", "shares"),
    [
        ("abcd", "abcdxy", {}, byteps_shares(4, 2)),
        ("abc", "xabc", {}, np.roll(byteps_shares(3, 1), 1)),
        ("abc", "abcxyz", {}, byteps_shares(3, 3)),
        # Three servers on one link: it is they that get less.
        ("abc", "abcxxx", {}, [0.2] * 3 + [0.4 / 3] * 3),
        ("abc", "abcx", {"PSKV_PLACEMENT": "even"}, [0.25] * 4),
    ],
)
def test_links_carry_equal_loads(cluster, workers, servers, env, shares):
    def worker(kv):
        sizes = [1 << 20, 100_001, 20_000, *[3000] * 60, 1, 0]
        kv.init(list(range(len(sizes))), [np.zeros(size, np.float32) for size in sizes])
        values = [np.arange(size, dtype=np.float32) for size in sizes]
        for total, value in zip(kv.pushpull(list(range(len(sizes))), values), values):
            assert_array_equal(total, kv.num_workers * value)

    assert_allclose(run_on_hosts(cluster, worker, workers, servers, env)[1], shares, atol=0.012)


@pytest.mark.sanitize
def test_results_and_checkpoints_do_not_depend_on_it(cluster, tmp_path):
    def step(kv, number):
        return kv.pushpull(["plain", "coded"], [noise((number, kv.rank), 70_001, np.float32)] * 2)

    def first(kv):
        kv.init("plain", np.zeros(70_001, np.float32), optimizer=pskv.Adam())
        kv.init("coded", np.zeros(70_001, np.float32), optimizer=pskv.Adam(), compression="2bit")
        step(kv, 0)
        kv.save(tmp_path / "ckpt")
        return step(kv, 1)

    def second(kv):
        kv.restore(tmp_path / "ckpt")
        return step(kv, 1)

    expected = run_on_hosts(cluster, first, "abc", "axb")[0][0]
    for servers in "x", "xbyc":
        assert_array_equal(run_on_hosts(cluster, second, "abc", servers)[0][0], expected)


def test_room_comes_before_balance(cluster):
    def worker(kv):
        with pytest.raises(pskv.Error, match="no room for key"):
            for count in range(100):
                kv.init(count, np.zeros(1 << 15, np.float32))
        return count

    results, _ = run_on_hosts(cluster, worker, "abc", "ax", {"PSKV_SERVER_MEMORY": "1M"})
    assert results[0] >= 13  # of 128 KiB each, in 2 MiB


def test_tables_are_spread_evenly_whatever_the_shares(cluster):
    def worker(kv):
        kv.init_table("t", 16)
        kv.pull_rows("t", np.arange(60_000))

    assert_allclose(run_on_hosts(cluster, worker, "abcd", "abcdxy")[1], 1 / 6, atol=0.012)
