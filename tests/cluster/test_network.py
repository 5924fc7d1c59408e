"""Networks as they are: links that break or stall, and nodes that start in any order."""

import math
import time

import numpy as np
import pytest

import pskv
from harness import wait_until
from proxy import Proxy

MIB = 1 << 20


@pytest.fixture
def proxy(cluster):
    with Proxy(cluster.reserve_port()) as proxy:
        yield proxy


@pytest.mark.sanitize
@pytest.mark.parametrize(("transport", "bytes_between_cuts"), [("tcp", 23 * MIB), ("auto", 5000)])
def test_cut_connections_lose_and_repeat_nothing(cluster, proxy, transport, bytes_between_cuts):
    flags = cluster.flags
    size, steps = 200_000, 20

    def worker(kv):
        zeros = np.zeros(size, np.int64)
        kv.init(["sync", "tiny"], [zeros, 0], optimizer=pskv.Add())
        kv.init("async", zeros, optimizer=pskv.Add(), mode="async")
        flags.set(kv.rank)
        flags.wait("cutting")
        mine = np.arange(size) + kv.rank
        for step in range(1, steps + 1):
            kv.push_async("async", mine)
            total, tiny = kv.pushpull(["sync", "tiny"], [mine, 1])
            assert np.array_equal(total, step * (3 * np.arange(size) + 3))
            assert tiny == 3 * step
        kv.barrier()
        assert np.array_equal(kv.pull("async"), total)
        return kv.version(["sync", "tiny", "async"])

    env = {**proxy.server_env, "PSKV_TRANSPORT": transport, "PSKV_GRACE": 20}
    job = cluster.start(worker, workers=3, env=env)
    flags.wait(0, 1, 2)
    proxy.cut_after(bytes_between_cuts * count for count in range(1, 7))
    flags.set("cutting")
    assert job.finish(quiet=False) == [[steps, steps, 3 * steps]] * 3
    assert proxy.num_cuts == 6


def test_on_one_host_tensor_bytes_stay_off_the_network(cluster, proxy):
    def worker(kv):
        kv.init("w", np.zeros(4 * MIB))
        assert (kv.pushpull("w", np.ones(4 * MIB)) == 2).all()

    cluster.run(worker, env=proxy.server_env)
    assert 0 < proxy.relayed_bytes < MIB


def test_a_higher_priority_overtakes_what_is_queued(cluster, proxy):
    flags = cluster.flags

    def worker(kv):
        values = {"bulk": np.ones(6 * MIB), "idle": np.ones(MIB // 8), "urgent": np.ones(MIB // 8)}
        kv.init(list(values), list(values.values()))
        flags.set("ready")
        flags.wait("stalled")
        bulk = kv.pushpull_async("bulk", 2 * values["bulk"])
        idle = kv.pushpull_async("idle", 3 * values["idle"], priority=-1)
        urgent = kv.pushpull_async("urgent", 4 * values["urgent"], priority=1)
        flags.set("queued")
        assert (urgent.wait() == 4).all()
        assert not bulk.done()
        assert not idle.done()
        flags.set("overtaken")
        assert (bulk.wait() == 2).all()
        assert (idle.wait() == 3).all()

    env = {**proxy.server_env, "PSKV_TRANSPORT": "tcp", "PSKV_WINDOW_BYTES": 2 * MIB}
    job = cluster.start(worker, workers=1, env=env)
    flags.wait("ready")
    proxy.allow(0)
    flags.set("stalled")
    flags.wait("queued")
    proxy.allow(24 * MIB)
    flags.wait("overtaken")
    proxy.allow(math.inf)
    job.finish()


def test_nodes_start_in_any_order_and_without_ranks(cluster):
    def worker(kv):
        kv.init("w", 0.0)
        return kv.rank, kv.num_workers, kv.num_servers, float(kv.pushpull("w", 1.0))

    job = cluster.prepare(worker, workers=3, servers=2)
    job.start("worker 0", {"DMLC_WORKER_ID": None})
    job.start("worker 1", {"DMLC_WORKER_ID": 0})
    job.start("server 0", {"DMLC_SERVER_ID": None})
    time.sleep(1)
    job.start("scheduler")
    wait_until(lambda: job.events("listening"), "the scheduler")
    job.start("server 1", {"DMLC_SERVER_ID": None})
    job.start("worker 2", {"DMLC_WORKER_ID": None})
    assert job.finish() == [(rank, 3, 2, 3) for rank in range(3)]


def test_a_server_that_workers_cannot_reach_is_named_at_the_start(cluster):
    port = cluster.reserve_port()
    job = cluster.prepare(lambda kv: None, workers=1, servers=2, env={"PSKV_TIMEOUT": 2})
    job.env["PSKV_JOIN_TIMEOUT"] = 30
    job.start("scheduler")
    job.start("server 0")
    job.start("server 1", {"PSKV_ADVERTISE_PORT": port})
    assert job.start("worker 0").wait() == 1
    message = job["worker 0"].stderr.splitlines()[-1]
    assert "server 1" in message
    assert f"127.0.0.1:{port}" in message
    assert set(job.wait().statuses.values()) == {1}


def test_a_missing_scheduler_is_named_with_its_address(cluster):
    job = cluster.prepare(lambda kv: None, env={"PSKV_JOIN_TIMEOUT": 1})
    for process in (job.start("worker 0"), job.start("server 0")):
        assert process.wait() == 1
        assert f"127.0.0.1:{job.env['DMLC_PS_ROOT_PORT']}" in process.stderr.splitlines()[-1]


def test_a_worker_that_never_comes_is_named(cluster):
    job = cluster.prepare(lambda kv: None, workers=2)
    job.start("server 0")
    job.start("worker 0")
    time.sleep(1)
    job.start("scheduler", {"PSKV_JOIN_TIMEOUT": 2})
    assert job["scheduler"].wait() == 1
    assert "worker 1" in job["scheduler"].stderr.splitlines()[-1]


def test_a_worker_of_another_job_is_refused_and_harms_nobody(cluster):
    job = cluster.prepare(lambda kv: kv.rank, env={"PSKV_JOB": "ours"})
    for name in ("scheduler", "server 0", "worker 0"):
        job.start(name)
    wait_until(lambda: len(job.events("joined")) == 2, "two nodes to join")
    for changes, complaint in [
        ({"PSKV_JOB": "theirs"}, "theirs"),
        ({"DMLC_NUM_WORKER": 5}, "5 workers"),
        ({"DMLC_NUM_SERVER": 4}, "4 servers"),
        ({"DMLC_WORKER_ID": 0}, "rank 0"),
    ]:
        stranger = job.start("worker 1", changes)
        assert stranger.wait() == 1
        assert stranger.stderr.splitlines()[-1].startswith("pskv.RefusedError")
        assert complaint in stranger.stderr.splitlines()[-1]
    job.start("worker 1")
    assert job.finish(quiet=False) == [0, 1]
