"""Jobs whose workers open a store late, or never."""

import re
import socket

import pytest

from engines import MPIRUN_RACE, TORCHRUN_RACE, WAYS, start_in
from harness import Cluster, Job
from launching import last_line, start_tasks
from rig import Rig, rig_fixture, unbuilt_rig_fixture  # noqa: F401

HOST = socket.gethostname()
# Reminders come after the first of these.
IMPATIENT = {"PSKV_TIMEOUT": 3, "PSKV_JOIN_TIMEOUT": 4}
# Longer than both, and than task 0 waits for others to join.
LONG_S = 6


def start(cluster: Cluster, as_tasks: bool, worker: object, env: dict[str, int]) -> Job:
    if as_tasks:
        return start_tasks(cluster, worker, [0, 1], env)
    return cluster.launch(worker, env=env)


def outlasting(rank: int) -> list[str]:
    """A command that ends at once, except in one rank."""
    return ["sh", "-c", f'[ "$RANK" != {rank} ] || {{ sleep {LONG_S}; echo done; }}']


@pytest.mark.parametrize("as_tasks", [False, True])
@pytest.mark.parametrize("last", [0, 1])
def test_a_command_that_never_joins_ends_quietly_whichever_rank_is_last(
    cluster: Cluster, as_tasks: bool, last: int
) -> None:
    job = start(cluster, as_tasks, outlasting(last), IMPATIENT)
    job.finish()
    assert "".join(each.stdout for each in job.processes.values()) == f"[worker {last}] done\n"
    assert cluster.running() == {}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_it_does_so_on_every_engine(rig: Rig, way: str) -> None:
    command = ["sh", "-c", '[ "$RANK" != 2 ] || { sleep 14; touch done; }']
    job = start_in(way, rig, command, 4, {"PSKV_JOIN_TIMEOUT": 10, "OMP_NUM_THREADS": 1})
    job.finish(quiet=False)
    assert TORCHRUN_RACE.sub("", MPIRUN_RACE.sub("", job.stderr)) == ""
    assert (job.folder / "done").exists()
    rig.assert_idle()


def test_a_task_without_a_server_outlives_the_scheduler(cluster: Cluster) -> None:
    job = start_tasks(cluster, ["-s", "1", *outlasting(1)], [0, 1], IMPATIENT)
    job.finish()
    assert job["task 1"].stdout == "[worker 1] done\n"


@pytest.mark.parametrize("as_tasks", [False, True])
def test_all_workers_may_open_the_store_late(cluster: Cluster, as_tasks: bool) -> None:
    script = f"""
        import time, pskv
        time.sleep({LONG_S})
        with pskv.create("dist_sync") as kv:
            print("of", kv.num_workers)
    """
    job = start(cluster, as_tasks, script, IMPATIENT)
    job.finish()
    assert sum(each.stdout.count("of 2") for each in job.processes.values()) == 2


@pytest.mark.parametrize(
    ("absent", "words"),
    [(0, f"worker 0 on {HOST} exited with status 0: it never joined"), (1, "did not join")],
)
def test_a_task_that_left_is_named_when_another_joins_late(
    cluster: Cluster, absent: int, words: str
) -> None:
    script = f"""
        import os, time, pskv
        if os.environ["RANK"] != "{absent}":
            time.sleep({LONG_S})
            pskv.create("dist_sync")
    """
    job = start(cluster, True, script, IMPATIENT).wait()
    assert job["task 0"].status == job[f"task {1 - absent}"].status == 1
    assert re.search(f"(?=.*worker {absent} ).*{words}", last_line(job["task 0"]))


@pytest.mark.parametrize(
    ("flags", "missing"),
    [([], "worker 1, server 1"), (["-s", "1"], "worker 1"), (["--env=MASTER_PORT=1"], "server 1")],
)
def test_a_task_that_never_comes_is_named(cluster: Cluster, flags: list[str], missing: str) -> None:
    job = cluster.prepare(["true"])
    command = ["pskv-launch", "--launcher", "env", *flags, "true"]
    task = job.spawn("task 0", command, {"DMLC_WORKER_ID": 0, **IMPATIENT})
    assert task.wait() == 1
    assert last_line(task).startswith(f"pskv-launch: the job failed: {missing} did not join")
