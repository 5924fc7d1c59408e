"""Observers: processes that attach to a running job."""

import contextlib
import itertools
import math
import os
import signal

import numpy as np
import pytest

import pskv
from harness import PATIENCE_S, python_command, wait_until
from monitoring import Endpoint, status_command
from proxy import Proxy
from surviving import COUNT, ENV, Progress, await_event, settings_of


def trainer(flags, progress):
    def worker(kv):
        kv.init("w", np.zeros(COUNT, np.float64), optimizer=pskv.Add())
        kv.init("still", np.full(3, 1.5, np.float32), compression="float16")
        kv.init("stop", np.zeros(1))
        kv.init_table("t", 2, init="normal", std=1, optimizer=pskv.Add())
        kv.push_rows("t", [7], np.ones((1, 2), np.float32))
        rows = kv.pull_rows("t", [7, 8], create=False)
        while not kv.pushpull("stop", np.array([float(flags.is_set("stop"))]))[0]:
            kv.push("w", np.ones(COUNT))
            progress.step()
        return rows

    return worker


def check_status_after_failover(job):
    endpoint = Endpoint.of(job)
    status = endpoint.status()
    assert (status["replicas"], status["num_unbacked"], status["num_observers"]) == (2, 16, 1)
    assert status["partitions"] == [
        {"partition": number, "primary": 1, "backup": None, "whole": False} for number in range(16)
    ]
    assert [(each["rank"], each["host"]) for each in status["observers"]] == [(0, status["host"])]
    assert "\npskv_unbacked_partitions 16\n" in endpoint.text("/metrics")
    printed = status_command(job.cluster, endpoint.url).stdout
    assert "PRIMARY  BACKUP\n        0        1    none\n" in printed
    assert "OBSERVER    HEARD  HOST\n       0 " in printed


@pytest.mark.sanitize
def test_an_observer_follows_a_job_through_a_failover(cluster, tmp_path):
    progress = Progress(tmp_path)
    env = {**ENV, "PSKV_TIMEOUT": 10, "PSKV_REPLICAS": 2, "PSKV_JOB": "named"}
    job = cluster.start(trainer(cluster.flags, progress), servers=2, env=env)
    progress.await_steps()
    with pskv.attach(settings=settings_of(job)) as kv:
        assert (kv.num_workers, kv.num_servers, kv.restarted) == (2, 2, False)
        version = 0
        for turn in range(20):
            newer = kv.wait_version("w", version)
            assert newer > version
            assert kv.pull("w").min() >= 2 * newer
            version = newer
            if turn == 10:
                job.signal("server 0", signal.SIGKILL)
        await_event(job, "died", 1)
        check_status_after_failover(job)
        rows = kv.pull_rows("t", [7, 8])
        assert kv.pull("still").tolist() == [1.5] * 3
        with pytest.raises(pskv.PendingError, match='"still" is still at version 0'):
            kv.wait_version("still", 0, timeout=0.05)
        with pytest.raises(pskv.NoKeyError):
            kv.pull("absent")
        for call in [
            lambda: kv.push("w", np.ones(COUNT)),
            lambda: kv.init("new", np.ones(1)),
            lambda: kv.init_table("new", 1),
            lambda: kv.save(tmp_path),
            kv.barrier,
        ]:
            with pytest.raises(pskv.ArgumentError, match="is for workers"):
                call()
        cluster.flags.set("stop")
        with pytest.raises(pskv.ClosedError, match="the job has finished"):
            kv.wait_version("still", 0)
    job.wait()
    assert job["scheduler"].status == 0
    assert (rows == job.results[0]).all()


def test_observers_come_die_and_go_without_the_job_noticing(cluster, tmp_path):
    progress = Progress(tmp_path)
    job = cluster.start(trainer(cluster.flags, progress), env=ENV)
    progress.await_steps()
    script = "import os, pskv; kv = pskv.attach(); kv.pull_async('w'); "
    for ending, status in ("os._exit(9)", 9), ("kv.abort('why')", 0), ("1 / 0", 1), ("pass", 0):
        observer = job.spawn("observer", python_command("-c", script + ending))
        assert observer.wait() == status
        del job.processes["observer"]
    frozen = job.spawn("observer", python_command("-c", script + "os.kill(os.getpid(), 19)"))
    assert os.waitid(os.P_PID, frozen.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_status == 19
    with pytest.raises(pskv.RefusedError, match="secret"):
        pskv.attach(settings={**settings_of(job), "PSKV_SECRET": "x" * 32})
    progress.await_steps()
    cluster.flags.set("stop")
    job.wait(but=["observer"])
    assert frozen.status is None
    assert [job[name].status for name in ("scheduler", "server 0", *job.workers)] == [0] * 4


def test_attach_needs_an_address_and_only_observers_wait_for_versions():
    with pytest.raises(pskv.ConfigError, match="set DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT,"):
        pskv.attach()
    with pskv.create("local") as kv:
        kv.init("w", np.zeros(1))
        with pytest.raises(pskv.ArgumentError, match="only an observer"):
            kv.wait_version("w", 0)


@pytest.mark.sanitize
def test_a_pull_is_from_before_a_restore_or_from_after_it(cluster, tmp_path):
    flags, count, ids = cluster.flags, 1 << 20, np.arange(50_000)

    def worker(kv):
        kv.init(["v", "w"], [np.zeros(count, np.float32)] * 2, optimizer=pskv.Add())
        kv.init_table("t", 8, init="zeros", optimizer=pskv.Add())
        for name in "one", "two":
            kv.push(["v", "w"], [np.ones(count, np.float32)] * 2)
            kv.push_rows("t", ids, np.ones((len(ids), 8), np.float32))
            kv.save(tmp_path / name)
        flags.set("saved")
        for name in itertools.cycle(["one", "two"]):
            kv.restore(tmp_path / name)
            if flags.is_set("stop"):
                break

    job = cluster.start(worker, workers=1, servers=3, env={"PSKV_CHUNK_BYTES": "64K"})
    flags.wait("saved")
    seen = []

    def has_seen_enough(kv):
        for values in kv.pull(["v", "w"]), kv.pull_rows("t", ids[::10]):
            seen.append((np.min(values), np.max(values)))
            assert seen[-1] in [(1, 1), (2, 2)]
        return sum(before != after for before, after in itertools.pairwise(seen)) >= 20

    with pskv.attach(settings=settings_of(job)) as kv:
        wait_until(lambda: has_seen_enough(kv), "twenty restores to show")
    flags.set("stop")
    job.finish()


def test_a_restore_that_gives_a_server_no_key_holds_no_observer_up(cluster, tmp_path):
    def worker(kv):
        kv.init("saved", np.zeros(1))
        kv.save(tmp_path / "ckpt")
        kv.init("later", np.arange(COUNT))
        kv.restore(tmp_path / "ckpt", partial=True)
        cluster.flags.set("restored")
        cluster.flags.wait("read")

    job = cluster.start(worker, workers=1, servers=3, env={"PSKV_CHUNK_BYTES": "16K"})
    cluster.flags.wait("restored")
    with pskv.attach(settings=settings_of(job)) as kv:
        assert (kv.pull_async("later").wait(PATIENCE_S) == np.arange(COUNT)).all()
    cluster.flags.set("read")
    job.finish()


def test_a_primary_that_was_replaced_does_not_answer(cluster):
    """Neither it nor the observer hears of the failover, until the pull has had time to end."""
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(COUNT), optimizer=pskv.Add())
        flags.set("ready")
        flags.wait("replaced")
        kv.pushpull("w", np.ones(COUNT))
        flags.set("pushed")
        flags.wait("read")

    env = {"PSKV_REPLICAS": 2, "PSKV_CHUNK_BYTES": "16K", "PSKV_TIMEOUT": 60}
    job = cluster.prepare(worker, workers=1, servers=2, env=env)
    job.start("scheduler")
    with Proxy(job.env["DMLC_PS_ROOT_PORT"]) as proxy:
        by_proxy = {"DMLC_PS_ROOT_PORT": proxy.server_env["PSKV_ADVERTISE_PORT"]}
        job.start("server 0", by_proxy)
        job.start("server 1")
        job.start("worker 0")
        flags.wait("ready")
        with pskv.attach(settings={**settings_of(job), **by_proxy}) as kv:
            assert not kv.pull("w").any()
            proxy.allow(0)
            job.spawn("successor", ["pskv-server"], {"DMLC_SERVER_ID": 0})
            await_event(job, "replicated", 2)
            flags.set("replaced")
            flags.wait("pushed")
            pull = kv.pull_async("w")
            with contextlib.suppress(pskv.PendingError):
                pull.wait(0.5)
            proxy.allow(math.inf)
            assert np.unique(pull.wait()).tolist() == [1]
        flags.set("read")
        job.wait()
    assert job["scheduler"].status == 0


def test_a_wait_for_a_version_ends_when_a_restore_goes_back(cluster, tmp_path):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(1), optimizer=pskv.Add())
        for step in range(5):
            kv.pushpull("w", np.ones(1))
            if step == 1:
                kv.save(tmp_path / "ckpt")
        flags.set("trained")
        flags.wait("seen")
        kv.restore(tmp_path / "ckpt")
        flags.wait("done")

    job = cluster.start(worker, workers=1)
    flags.wait("trained")
    with pskv.attach(settings=settings_of(job)) as kv:
        assert kv.wait_version("w", 0) == 5
        flags.set("seen")
        assert kv.wait_version("w", 5, timeout=PATIENCE_S) == 2
        for newer_than in 2, 6:
            with pytest.raises(pskv.PendingError):
                kv.wait_version("w", newer_than, timeout=0.02)
    flags.set("done")
    job.finish()
