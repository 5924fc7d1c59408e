"""Observers: processes that attach to a running job."""

import signal

import numpy as np
import pytest

import pskv
from harness import python_command
from monitoring import Endpoint, status_command
from surviving import COUNT, ENV, Progress, await_event


def settings_of(job):
    return {
        name: job.env[name] for name in ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "PSKV_SECRET")
    }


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
    assert (status["replicas"], status["num_unbacked"], status["num_observers"]) == (2, 2, 1)
    assert status["partitions"] == [
        {"partition": number, "primary": 1, "backup": None, "whole": False} for number in (0, 1)
    ]
    assert [(each["rank"], each["host"]) for each in status["observers"]] == [(0, status["host"])]
    assert "\npskv_unbacked_partitions 2\n" in endpoint.text("/metrics")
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
            kv.wait_version("absent", 0)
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
