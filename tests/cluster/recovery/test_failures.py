"""No silent hang: dead and frozen nodes, deadlocks, and workers that are merely slow."""

import concurrent.futures
import ctypes
import itertools
import signal
import socket
import time

import numpy as np
import pytest

import pskv
from harness import wait_until

ROLES = ["worker 1", "server 1", "scheduler"]
SHORT_TIMEOUT = {"PSKV_TIMEOUT": 3, "PSKV_JOIN_TIMEOUT": 60}
# A death must be noticed without the timeout's help, so for it the timeout is far longer than this.
IN_TIME_S = 20
ENV_FOR = {signal.SIGKILL: {"PSKV_TIMEOUT": 80}, signal.SIGSTOP: SHORT_TIMEOUT}


def endless_training(flags):
    def worker(kv):
        value = np.zeros(1_000_000, np.float32)
        kv.init("w", value)
        for step in itertools.count():
            kv.pushpull("w", value, out=value)
            if step == 2:
                flags.set(kv.rank)
            time.sleep(0.02 * kv.rank)

    return worker


def last_line(process):
    return process.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "number",
    [pytest.param(signal.SIGKILL, marks=pytest.mark.sanitize), signal.SIGSTOP],
    ids=["kill", "freeze"],
)
@pytest.mark.parametrize("victim", ROLES)
def test_every_survivor_names_a_node_lost_in_mid_round(cluster, victim, number):
    job = cluster.start(endless_training(cluster.flags), servers=2, env=ENV_FOR[number])
    cluster.flags.wait(0, 1)
    job.signal(victim, number)
    job.wait(but=[victim], timeout_s=IN_TIME_S)
    for name, process in job.processes.items():
        if name != victim:
            assert process.status == 1
            assert victim in last_line(process)
    if victim != "scheduler":
        assert f"{victim} on {socket.gethostname()}" in last_line(job["worker 0"])
    if number == signal.SIGSTOP:
        job.signal(victim, signal.SIGCONT)
        assert job[victim].wait(IN_TIME_S) == 1


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["kill", "freeze"],
)
@pytest.mark.parametrize("victim", ROLES)
def test_the_launcher_ends_with_the_node_lost_in_mid_round(cluster, victim, number):
    job = cluster.launch(endless_training(cluster.flags), servers=2, env=ENV_FOR[number])
    cluster.flags.wait(0, 1)
    job.signal(victim, number)
    assert job["launcher"].wait(IN_TIME_S) != 0
    assert victim in last_line(job["launcher"])
    assert cluster.running() == {}


def test_the_launcher_ends_with_a_workers_exception(cluster):
    def worker(kv):
        kv.init("w", 0.0)
        if kv.rank == 1:
            raise RuntimeError("the disk is full")
        kv.pushpull("w", 1.0)

    launcher = cluster.launch(worker, workers=3)["launcher"]
    assert launcher.wait() == 1
    assert "worker 1" in last_line(launcher)
    assert "RuntimeError: the disk is full" in launcher.stderr


@pytest.mark.sanitize
def test_abort_fails_every_call_and_ticket_with_its_reason(cluster):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(1_000_000))
        if kv.rank == 1:
            flags.wait("pushed")
            kv.abort("the loss diverged")
            return
        ticket = kv.pushpull_async("w", np.ones(1_000_000))
        flags.set("pushed")
        for call in (ticket.wait, ticket.wait, kv.barrier, lambda: kv.pull("w"), kv.close):
            with pytest.raises(pskv.JobFailedError, match=r"worker 1 on .*the loss diverged"):
                call()
        flags.set("checked")

    job = cluster.start(worker).wait()
    assert flags.is_set("checked")
    assert job["scheduler"].status == job["server 0"].status == 1


@pytest.mark.sanitize
def test_workers_that_wait_on_different_keys_get_the_deadlock_error(cluster):
    def worker(kv):
        kv.init(["left", "right"], [0.0, 0.0])
        kv.pushpull(["left", "right"][kv.rank], 1.0)

    job = cluster.start(worker, servers=2).wait(timeout_s=IN_TIME_S)
    for name in job.workers:
        assert job[name].status == 1
        for part in ("DeadlockError", "worker 0", '"left"', "worker 1", '"right"'):
            assert part in last_line(job[name])


@pytest.mark.slow
def test_waiting_for_a_key_that_rank_0_never_creates_is_a_deadlock(cluster):
    def worker(kv):
        kv.init("w", 0.0)
        if kv.rank == 1:
            kv.init("only mine", 0.0)
        kv.pushpull("w", 1.0)

    job = cluster.start(worker).wait(timeout_s=IN_TIME_S)
    assert "DeadlockError" in last_line(job["worker 1"])
    assert '"only mine"' in last_line(job["worker 1"])


@pytest.mark.slow
def test_a_deadlock_can_be_a_warning_for_a_thread_that_comes_later(cluster):
    flags = cluster.flags

    def worker(kv):
        mine, theirs = ["left", "right"][kv.rank], ["right", "left"][kv.rank]
        kv.init(["left", "right"], [0.0, 0.0])
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(lambda: (flags.wait("warned"), kv.push(theirs, 1.0)))
            return float(kv.pushpull(mine, 1.0))

    job = cluster.start(worker, env={"PSKV_DEADLOCK": "warn"})
    wait_until(lambda: "deadlock" in job.stderr, "the warning")
    flags.set("warned")
    assert job.finish(quiet=False) == [2, 2]


@pytest.mark.slow
def test_a_worker_that_sleeps_for_several_timeouts_is_not_dead(cluster):
    def worker(kv):
        kv.init("w", 0.0)
        if kv.rank == 0:
            # This keeps the GIL, as a long computation in an extension would.
            ctypes.PyDLL(None).sleep(7)
        return float(kv.pushpull("w", 1.0))

    assert cluster.run(worker, env={"PSKV_TIMEOUT": 2, "PSKV_JOIN_TIMEOUT": 60}) == [2, 2]


@pytest.mark.slow
def test_it_is_no_deadlock_while_a_thread_that_has_used_the_store_is_busy(cluster):
    def worker(kv):
        mine, theirs = ["left", "right"][kv.rank], ["right", "left"][kv.rank]
        kv.init(["left", "right"], [0.0, 0.0])

        def push_late():
            time.sleep(7)
            kv.push(theirs, 1.0)

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(kv.version, theirs).result()
            pool.submit(push_late)
            return float(kv.pushpull(mine, 1.0))

    assert cluster.run(worker, env=SHORT_TIMEOUT) == [2, 2]
