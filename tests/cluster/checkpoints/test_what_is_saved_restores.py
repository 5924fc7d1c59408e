"""Jobs in awkward states: keys whose chunks are at odds, full servers, and very many keys."""

import contextlib
import math
import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from checkpoints import peak_bytes
from harness import wait_until
from proxy import Proxy

COUNT = 8_000_000


@pytest.mark.parametrize(
    ("mode", "steps", "rule"),
    [
        ("sync", 0, pskv.Adam(lr=0.1)),
        ("sync", 2, pskv.Adam(lr=0.1)),
        ("async", 2, pskv.SGD(lr=0.1, momentum=0.9)),
    ],
)
def test_a_push_that_a_death_tore_resumes_to_the_same_bits(cluster, tmp_path, mode, steps, rule):
    flags, ones = cluster.flags, lambda: np.ones(COUNT, np.float32)

    def go_on(kv):
        kv.set_optimizer(rule, "w")
        return kv.pushpull("w", -3 * ones())[::997]

    def live(kv):
        kv.init("w", 0 * ones(), optimizer=pskv.Adam(lr=0.1), mode=mode)
        for _ in range(steps):
            kv.pushpull("w", ones())
        kv.set_optimizer(rule, "w")
        kv.barrier()
        if kv.rank == 1:
            flags.set("ready")
            flags.wait("go")
            kv.push("w", ones())
            kv.pull("w")
        kv.barrier()
        assert len(np.unique(kv.pull("w"))) == 2, "it is torn"
        kv.save(tmp_path / "ckpt")
        return go_on(kv)

    def resumed(kv):
        kv.restore(tmp_path / "ckpt")
        return go_on(kv)

    job = cluster.prepare(live, env={"PSKV_TRANSPORT": "tcp", "PSKV_MIN_WORKERS": 1})
    with Proxy(cluster.reserve_port()) as proxy:
        for name in "scheduler", "server 0", *job.workers:
            job.start(name, proxy.server_env if name == "server 0" else None)
        flags.wait("ready")
        goal = proxy.relayed_bytes + COUNT
        proxy.allow(COUNT)
        flags.set("go")
        wait_until(lambda: proxy.relayed_bytes >= goal, "a quarter of the push to pass")
        job.signal("worker 1", signal.SIGKILL)
        job["worker 1"].wait()
        proxy.allow(math.inf)
        expected = job.wait().results[0]
    assert len(np.unique(expected)) == 2
    assert_array_equal(cluster.run(resumed, workers=1)[0], expected)


def test_a_table_whose_chunks_were_last_updated_by_different_rules(cluster, tmp_path):
    ids, ones = np.arange(500), np.ones((500, 4), np.float32)

    def go_on(kv):
        kv.set_optimizer(pskv.Adam(lr=0.1), "t")
        kv.push_rows("t", ids, -3 * ones)
        return kv.pull_rows("t", ids)

    def live(kv):
        kv.init_table("t", 4, optimizer=pskv.Adam(lr=0.1), mode="async")
        kv.set_optimizer([pskv.Adam(lr=0.1), pskv.Adagrad()][kv.rank], "t")
        for _ in range(200):
            kv.push_rows("t", ids, ones)
        kv.save(tmp_path)
        return go_on(kv) if kv.rank == 0 else None

    def resumed(kv):
        kv.restore(tmp_path)
        return go_on(kv)

    expected = cluster.run(live, servers=2)[0]
    assert_array_equal(cluster.run(resumed, workers=1, servers=2)[0], expected)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("options", [{}, {"min_count": 2, "ttl": 10_000}], ids=["plain", "lives"])
def test_servers_that_filled_up_under_a_rule_with_less_state(cluster, tmp_path, options, replicas):
    dims = {"narrow": 3, "middle": 16, "wide": 64}

    def push_all(kv, ids):
        for table, dim in dims.items():
            with contextlib.suppress(pskv.FullError):
                kv.push_rows(table, ids, np.ones((len(ids), dim), np.float32))
                kv.barrier()

    def held(kv):
        return [(stats.rows, stats.candidates) for stats in map(kv.table_stats, dims)]

    def live(kv):
        for table, dim in dims.items():
            kv.init_table(table, dim, optimizer=pskv.SGD(), **options)
        for ids in np.split(np.arange(120_000), 60):
            push_all(kv, ids), push_all(kv, ids)
        assert kv.table_stats("wide").rows < 100_000
        kv.delete_rows("wide", np.arange(9000))
        kv.set_optimizer(pskv.Adam(), list(dims))
        push_all(kv, np.arange(9000, 9100))
        before = held(kv)
        kv.save_async(tmp_path)
        kv.restore(tmp_path)
        assert held(kv) == before
        return before

    def resumed(kv):
        kv.restore(tmp_path)
        return held(kv)

    env = {
        "PSKV_SERVER_MEMORY": f"{12 * replicas}M",
        "PSKV_REPLICAS": replicas,
        "PSKV_LOG": "error",
    }
    expected = cluster.run(live, workers=1, servers=2, env=env)
    assert cluster.run(resumed, workers=1, servers=2, env=env) == expected


def test_many_small_keys_cost_the_worker_little_memory(cluster, tmp_path):
    count = 10_000

    def worker(kv):
        keys, ones = [f"k{i}" for i in range(count)], [np.ones(4, np.float32)] * count
        kv.init(keys, ones, optimizer=pskv.Adam())
        kv.pushpull(keys, ones)
        before = peak_bytes(os.getpid(), reset=True)
        kv.save(tmp_path)
        saving = peak_bytes(os.getpid()) - before
        kv.restore(tmp_path)
        return saving / count, (peak_bytes(os.getpid()) - before) / count

    [(saving, restoring)] = cluster.run(worker, workers=1, servers=2)
    assert saving < 2000
    assert restoring < 5000
