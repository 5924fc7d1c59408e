"""Networks as they are: links that break or stall, and nodes that start in any order."""

import math
import os
import resource
import signal
import time
from pathlib import Path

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
@pytest.mark.parametrize(
    ("transport", "connections", "bytes_between_cuts"),
    [("tcp", 1, 23 * MIB), ("tcp", 3, 23 * MIB), ("auto", 1, 5000)],
)
def test_cut_connections_lose_and_repeat_nothing(
    cluster, proxy, transport, connections, bytes_between_cuts
):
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
    env["PSKV_CONNECTIONS"] = connections
    job = cluster.start(worker, workers=3, env=env)
    flags.wait(0, 1, 2)
    proxy.cut_after(bytes_between_cuts * count for count in range(1, 7))
    flags.set("cutting")
    assert job.finish(quiet=False) == [[steps, steps, 3 * steps]] * 3
    assert proxy.num_cuts == 6


def test_a_pull_follows_its_push_without_waiting_for_all_of_it(cluster, proxy):
    flags = cluster.flags

    def worker(kv):
        ones, out = np.ones(MIB, np.float32), np.zeros(MIB, np.float32)
        kv.init("w", out)
        flags.set("ready")
        flags.wait("limited")
        push, pull = kv.push_async("w", ones), kv.pull_async("w", out=out)
        wait_until(lambda: out[0] == 1, "the first chunk to come back")
        assert not push.done()
        flags.set("seen")
        push.wait()
        pull.wait()
        assert np.array_equal(out, ones)

    env = {"PSKV_TRANSPORT": "tcp", "PSKV_CHUNK_BYTES": "64K", "PSKV_WINDOW_BYTES": "128K"}
    job = cluster.start(worker, workers=1, env=env | proxy.server_env)
    flags.wait("ready")
    proxy.allow(2 * MIB)
    flags.set("limited")
    flags.wait("seen")
    proxy.allow(math.inf)
    job.finish()


def test_on_one_host_tensor_bytes_stay_off_the_network(cluster, proxy):
    def worker(kv):
        # One mebibyte at a time, as what finds no room in shared memory does go over TCP.
        kv.init("w", np.zeros(MIB // 8))
        for _ in range(50):
            assert (kv.pushpull("w", np.ones(MIB // 8)) == 2).all()

    cluster.run(worker, env=proxy.server_env)
    assert 0 < proxy.relayed_bytes < MIB


@pytest.mark.parametrize("transport", ["tcp", "auto"])
@pytest.mark.parametrize(("security", "readable"), [(None, False), ("auth", True)])
def test_a_forwarder_on_one_host_sees_tensors_only_if_told_to(
    cluster, transport, security, readable
):
    marker = b"a tensor's bytes"

    def worker(kv):
        # The first is too small for shared memory.
        for name, repeats in (("small", 10), ("large", 10_000)):
            value = np.frombuffer(marker * repeats, np.int64)
            kv.init(name, value)
            assert np.array_equal(kv.pull(name), value)

    with Proxy(cluster.reserve_port(), record=True) as proxy:
        env = {**proxy.server_env, "PSKV_TRANSPORT": transport, "PSKV_SECURITY": security}
        cluster.run(worker, workers=1, env=env)
    assert (marker in proxy.recording) == readable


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


def test_a_stalled_server_slows_a_pusher_whose_memory_stays_bounded(cluster, proxy):
    flags = cluster.flags

    def worker(kv):
        value = np.ones(MIB // 8)
        kv.init("w", 0 * value, optimizer=pskv.Add())
        before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        flags.set("ready")
        flags.wait("stalled")
        for _ in range(200):
            kv.push("w", value)
        flags.set("pushed")
        assert (kv.pull("w") == 200).all()
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib) * 1024

    job = cluster.start(worker, workers=1, env={**proxy.server_env, "PSKV_TRANSPORT": "tcp"})
    flags.wait("ready")
    proxy.allow(0)
    flags.set("stalled")
    time.sleep(1)
    assert not flags.is_set("pushed")
    proxy.allow(math.inf)
    assert job.finish()[0] < 64 * MIB


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_worker_that_stops_reading_stalls_nobody_else(cluster, transport):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.ones(8 * MIB), optimizer=pskv.Add())
        kv.barrier()
        if kv.rank == 1:
            ticket = kv.pull_async("w")
            time.sleep(0.005)
            flags.set("stopping")
            os.kill(os.getpid(), signal.SIGSTOP)
            assert np.isin(ticket.wait(), [1, 2]).all()
        else:
            flags.wait("stopping")
            assert (kv.pushpull("w", np.ones(8 * MIB)) == 2).all()
            flags.set("served")

    job = cluster.start(worker, env={"PSKV_TRANSPORT": transport}, type="dist_async")
    flags.wait("served")
    status = Path(f"/proc/{job.pid('worker 1')}/status")
    wait_until(lambda: "stopped" in status.read_text(), "the worker to stop")
    job.signal("worker 1", signal.SIGCONT)
    job.finish()


@pytest.mark.slow
def test_a_link_that_swallows_everything_is_an_error_not_a_hang(cluster, proxy):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", 0.0)
        flags.set("ready")
        flags.wait("stalled")
        kv.pushpull("w", 1.0)

    env = {**proxy.server_env, "PSKV_TIMEOUT": 3, "PSKV_JOIN_TIMEOUT": 60}
    job = cluster.start(worker, workers=1, env=env)
    flags.wait("ready")
    proxy.allow(0)
    flags.set("stalled")
    assert set(job.wait(timeout_s=30).statuses.values()) == {1}
    assert "server 0" in job["worker 0"].stderr.splitlines()[-1]


def test_a_server_listens_and_is_advertised_where_it_is_told(cluster):
    def worker(kv):
        kv.init("w", 0.0)
        return float(kv.pushpull("w", 1.0))

    job = cluster.prepare(worker, workers=1)
    job.start("scheduler")
    job.start("server 0", {"PSKV_BIND": "127.0.0.2", "DMLC_NODE_HOST": "127.0.0.2"})
    job.start("worker 0")
    assert job.finish() == [1]


def test_nodes_start_in_any_order_and_without_ranks(cluster):
    def worker(kv):
        kv.init("w", 0.0)
        return kv.rank, kv.num_workers, kv.num_servers, float(kv.pushpull("w", 1.0))

    job = cluster.prepare(worker, workers=3, servers=2)
    job.start("worker 0", {"DMLC_WORKER_ID": None})
    # The others take the lowest ranks that are free, so only the highest is safe to ask for.
    job.start("worker 1", {"DMLC_WORKER_ID": 2})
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
    job = cluster.prepare(lambda kv: None, workers=1)
    job.start("server 0")
    job.start("scheduler", {"PSKV_JOIN_TIMEOUT": 1})
    assert job["scheduler"].wait() == 1
    assert "worker 0" in job["scheduler"].stderr.splitlines()[-1]


def test_a_worker_of_another_job_is_refused_and_harms_nobody(cluster):
    job = cluster.prepare(lambda kv: kv.rank, env={"PSKV_JOB": "ours"})
    for name in ("scheduler", "server 0", "worker 0"):
        job.start(name)
    wait_until(lambda: len(job.events("joined")) == 2, "two nodes to join")
    for changes, complaint in [
        ({"PSKV_JOB": "theirs"}, "theirs"),
        ({"DMLC_NUM_WORKER": 5}, "5 workers"),
        ({"DMLC_NUM_SERVER": 4}, "4 servers"),
        ({"DMLC_WORKER_ID": 0}, "rank is taken"),
        ({"DMLC_WORKER_ID": 2}, "rank 2"),
    ]:
        stranger = job.start("worker 1", changes)
        assert stranger.wait() == 1
        assert stranger.stderr.splitlines()[-1].startswith("pskv.RefusedError")
        assert complaint in stranger.stderr.splitlines()[-1]
    job.start("worker 1")
    assert job.finish(quiet=False) == [0, 1]
