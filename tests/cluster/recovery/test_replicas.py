"""Servers that die, freeze or are cut off in a job with replicas."""

import re
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from harness import wait_until
from launching import last_line
from rig import require, rig_fixture, unbuilt_rig_fixture  # noqa: F401
from surviving import (
    ENV,
    Progress,
    await_event,
    await_new_backups,
    kill_and_restart,
    push_ones,
    train,
)

REPLICATED = {**ENV, "PSKV_REPLICAS": 2}


def strike_in_turn(job, progress):
    """Kills server 0, freezes server 1 and kills server 2, of three."""
    progress.await_steps()
    kill_and_restart(job, "server 0")
    progress.await_steps()

    job.signal("server 1", signal.SIGSTOP)
    await_event(job, "died", 2)
    progress.await_steps()
    job.signal("server 1", signal.SIGCONT)
    assert job["server 1"].wait() == 1
    assert "this process was declared dead" in job["server 1"].stderr
    job.start("server 1")
    await_new_backups(job, 2)

    progress.await_steps()
    kill_and_restart(job, "server 2")
    progress.await_steps()
    job.cluster.flags.set("stop")


@pytest.mark.sanitize
def test_totals_are_exact_while_servers_are_killed_and_frozen(cluster, tmp_path):
    progress = Progress(tmp_path)
    job = cluster.start(push_ones(cluster.flags, progress), workers=3, servers=3, env=REPLICATED)
    strike_in_turn(job, progress)
    job.finish(quiet=False)
    assert [job[name].stderr for name in job.workers] == [""] * 3


@pytest.mark.slow
def test_sync_training_gives_the_bits_of_an_undisturbed_run(cluster, tmp_path):
    progress = Progress(tmp_path)
    env = {**REPLICATED, "PSKV_TRANSPORT": "tcp", "PSKV_SERVER_THREADS": 2}
    job = cluster.start(train(cluster.flags, progress), workers=3, servers=3, env=env)
    strike_in_turn(job, progress)
    results = job.finish(quiet=False)
    assert cluster.run(train(cluster.flags, progress, results[0][0]), workers=3) == results


@pytest.mark.slow
def test_a_table_that_evicts_is_copied_with_its_heat(cluster, tmp_path):
    """One worker's run is reproducible even so, if every copy evicts the same rows."""
    progress, flags = Progress(tmp_path), cluster.flags

    def worker(kv, steps=None):
        kv.init_table("t", 16, init="zeros", optimizer=pskv.Adagrad(lr=0.1), max_bytes=4 << 20)
        random, step = np.random.default_rng(0), 0
        while step != steps and (steps or not flags.is_set("stop")):
            ids = (random.pareto(0.3, 2000) % 200_000).astype(np.uint64)
            kv.push_rows("t", ids, kv.pull_rows("t", ids) + 1)
            step += 1
            progress.step()
        return step, kv.pull_rows("t", np.arange(200_000), create=False)

    job = cluster.start(worker, workers=1, servers=2, env=REPLICATED)
    progress.await_steps(200)
    for name in "server 0", "server 1", "server 0":
        kill_and_restart(job, name)
        progress.await_steps()
    flags.set("stop")
    [(steps, rows)] = job.finish(quiet=False)
    [(_, expected)] = cluster.run(lambda kv: worker(kv, steps), workers=1, servers=2, env=ENV)
    assert 10_000 < np.count_nonzero(expected[:, 0]) <= (4 << 20) // (2 * 64 + 32)
    assert_array_equal(rows, expected)


@pytest.mark.slow
def test_full_servers_decline_backups_until_one_has_room(cluster, tmp_path):
    progress, flags = Progress(tmp_path), cluster.flags

    def worker(kv):
        kv.init_table("t", 256, init="zeros", optimizer=pskv.Add())
        ones, filled = np.ones((1000, 256), np.float32), 0
        with pytest.raises(pskv.FullError):
            while True:
                kv.push_rows("t", np.arange(filled, filled + 1000), ones)
                kv.pull_rows("t", [0])
                filled += 1000
        steps = 0
        while not flags.is_set("stop"):
            kv.push_rows("t", np.arange(1000), ones)
            steps += 1
            progress.step()
        rows = kv.pull_rows("t", np.arange(filled - 1000), create=False)
        assert len(rows) > 40_000
        assert (rows[:1000] == 1 + steps).all() and (rows[1000:] == 1).all()

    env = {**REPLICATED, "PSKV_SERVER_MEMORY": "32M"}
    job = cluster.start(worker, workers=1, servers=4, env=env)
    progress.await_steps()
    job.signal("server 0", signal.SIGKILL)
    job["server 0"].wait()
    wait_until(lambda: "no room for more backups" in job["scheduler"].stderr, "a refusal")
    progress.await_steps(200)
    job.start("server 0")
    await_new_backups(job, 1)
    flags.set("stop")
    job.finish(quiet=False)
    assert job["scheduler"].stderr.count("no room for more backups") <= 4


def test_the_job_fails_when_every_copy_is_lost(cluster, tmp_path):
    progress = Progress(tmp_path)
    job = cluster.start(push_ones(cluster.flags, progress), servers=3, env=REPLICATED)
    progress.await_steps()
    for number in signal.SIGSTOP, signal.SIGKILL:
        job.signal("server 0", number)
        job.signal("server 1", number)
    job.wait()
    for name in "scheduler", "worker 0", "worker 1":
        assert job[name].status == 1
        assert "it had the only whole copy of partition" in last_line(job[name])


@pytest.mark.slow
def test_a_server_dies_during_a_barrier_and_a_save(cluster, tmp_path):
    flags, count = cluster.flags, 8 << 20

    def worker(kv):
        kv.init("w", np.zeros(count, np.float32), optimizer=pskv.Add())
        kv.push("w", np.ones(count, np.float32))
        flags.set(f"pushed {kv.rank}")
        if kv.rank == 1:
            flags.wait("replaced")
        kv.barrier()
        kv.save(tmp_path / "ckpt")
        kv.push("w", np.ones(count, np.float32))
        kv.restore(tmp_path / "ckpt")
        flags.set(f"restored {kv.rank}")
        flags.wait("replaced again")
        return np.unique(kv.pull("w")).tolist()

    job = cluster.start(worker, servers=2, env={"PSKV_REPLICAS": 2})
    flags.wait("pushed 0", "pushed 1")
    kill_and_restart(job, "server 0")
    # Both primaries are now on server 1.
    flags.set("replaced")
    wait_until(lambda: list(tmp_path.glob("ckpt/**/*.safetensors")), "the save to begin")
    kill_and_restart(job, "server 1")
    flags.wait("restored 0", "restored 1")
    kill_and_restart(job, "server 0")
    flags.set("replaced again")
    assert job.finish(quiet=False) == [[2], [2]]


def test_the_launcher_restarts_servers_and_then_goes_on_without(cluster, tmp_path):
    progress = Progress(tmp_path)
    flags = ["--replicas", 2, "--max-restarts", 1]
    job = cluster.launch(push_ones(cluster.flags, progress), servers=3, flags=flags)
    launcher = job["launcher"]
    progress.await_steps()
    job.signal("server 1", signal.SIGKILL)
    wait_until(lambda: "restart 1 of 1" in launcher.stderr, "the restart")
    wait_until(lambda: "every partition has a backup again" in launcher.stderr, "the new backups")
    job.signal("server 2", signal.SIGKILL)
    wait_until(lambda: "not restarted: server 2" in launcher.stderr, "the second death")
    progress.await_steps()
    cluster.flags.set("stop")
    job.finish(quiet=False)
    assert not cluster.running()


def test_replicas_need_two_servers(cluster):
    launcher = cluster.launch(["true"], servers=1, flags=["--replicas", 2])["launcher"]
    assert launcher.wait() == 2
    assert "--replicas 2 needs at least 2 servers" in launcher.stderr
    scheduler = cluster.prepare(["true"], env={"PSKV_REPLICAS": 2}).start("scheduler")
    assert scheduler.wait() == 2
    assert "2 replicas need at least 2 servers" in scheduler.stderr


def start_on_hosts(rig, worker):
    """A server on each of three hosts, and all else on a fourth."""
    job = rig.job(worker)
    job.env |= {
        **REPLICATED,
        "DMLC_NUM_WORKER": 3,
        "DMLC_NUM_SERVER": 3,
        "DMLC_PS_ROOT_URI": rig["login"].address,
        "DMLC_PS_ROOT_PORT": 9091,
        "PSKV_SECRET": "0123456789abcdef" * 2,
    }
    rig.spawn(job, "login", "scheduler", ["pskv-scheduler", "--events"])
    for rank, host in enumerate(("alpha", "beta", "gamma")):
        rig.spawn(job, host, f"server {rank}", ["pskv-server", "--rank", rank])
        rig.spawn(job, "login", f"worker {rank}", job.worker_command, {"DMLC_WORKER_ID": rank})
    return job


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["totals", "bits"])
def test_a_server_that_is_cut_off_is_fenced(rig, tmp_path, kind):
    """It loses only the scheduler, and so could go on serving workers beside its successor."""
    require("nft")
    cluster, progress = rig.cluster, Progress(tmp_path)
    job = start_on_hosts(rig, (train if kind == "bits" else push_ones)(cluster.flags, progress))
    progress.await_steps()
    rig["beta"].drop("tcp sport 9091")
    await_new_backups(job, 1)
    progress.await_steps()
    rig["gamma"].drop("meta l4proto tcp")
    await_event(job, "died", 2)
    progress.await_steps()
    cluster.flags.set("stop")
    job.wait()
    assert [job.statuses[name] for name in job.workers + job.servers] == [0, 0, 0, 0, 1, 1]
    if kind == "bits":
        expected = cluster.run(train(cluster.flags, progress, job.results[0][0]), workers=3)
        assert job.results == expected


@pytest.mark.slow
def test_servers_that_cannot_reach_each_other_are_named_at_the_start(rig):
    require("nft")
    rig["beta"].drop(f"ip saddr {rig['alpha'].address}")
    job = start_on_hosts(rig, lambda kv: None).wait()
    assert job["scheduler"].status == 1
    assert re.search(
        r"server 0 on alpha cannot reach its backup, server 1 on beta", job["worker 0"].stderr
    )
