"""--launcher env, with each engine's variables set by hand. test_launch_engines.py runs engines."""

import os
import secrets
import socket

import pytest

from harness import wait_until
from launching import AWKWARD, add_ranks, last_line, start_tasks, wait_for_lines
from pskv_launch import engine, options, task
from pskv_launch.errors import LaunchError

SECRET = {"PSKV_SECRET": secrets.token_hex(16)}


def variables(text):
    return {**SECRET, **dict(word.split("=") for word in text.split())}


def plan(environment, *flags):
    parsed = options.parse(["--launcher", "env", *flags, "true"], environment)
    return task.plan(task.detect("env", environment), parsed, environment)


SRUN = """SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_NTASKS=7 SLURM_LOCALID=0
    SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=n[08-11]
    SLURM_JOB_NODELIST=n[07-11] """
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=m MASTER_PORT=29500 "
OPEN_MPI = """OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1
    OMPI_COMM_WORLD_LOCAL_SIZE=2 """


@pytest.mark.parametrize(
    ("text", "rank", "size", "local", "address"),
    [
        (SRUN, 6, 7, (0, 1), "n08"),
        (SRUN + "SLURM_PROCID=5 SLURM_NODEID=2 SLURM_LOCALID=1", 5, 7, (1, 2), "n08"),
        (SRUN + "PMI_RANK=6 PMI_SIZE=7", 6, 7, (0, 1), "n08"),
        (TORCHRUN, 5, 8, (1, 4), "m"),
        (SRUN + TORCHRUN, 5, 8, (1, 4), "m"),
        (SRUN + OPEN_MPI, 3, 4, (1, 2), "n07"),
        (OPEN_MPI + "DMLC_PS_ROOT_URI=r", 3, 4, (1, 2), "r"),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", 1, 2, (1, 2), "127.0.0.1"),
        ("JOB_COMPLETION_INDEX=2 DMLC_NUM_WORKER=3 DMLC_PS_ROOT_URI=p", 2, 3, (0, 1), "p"),
    ],
)
def test_each_engines_variables(text, rank, size, local, address):
    found = plan(variables(text))
    assert (list(found.workers), found.num_workers) == ([rank], size)
    assert (found.local_task, found.address) == (local, address)


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        (variables(""), [], "found no rank"),
        (variables("SLURM_PROCID=0 SLURM_NTASKS=4"), [], "found no rank"),
        (variables(SRUN + "SLURM_STEP_ID=4294967290"), [], "found no rank"),
        (variables(TORCHRUN + "PSKV_SECRET=short"), [], "openssl rand -hex 32"),
        (variables(TORCHRUN), ["-n", "2"], "-n is 2, but the engine runs 8 tasks"),
        (variables(TORCHRUN + "RANK=x"), [], 'expected a number in RANK, found "x"'),
        (variables(OPEN_MPI), [], "--scheduler-address"),
        (variables("JOB_COMPLETION_INDEX=2"), [], "-n is required"),
        (variables("JOB_COMPLETION_INDEX=2"), ["-n", "2"], "has rank 2, but there are 2 workers"),
    ],
)
def test_what_is_missing_is_named(environment, flags, message):
    with pytest.raises(LaunchError, match=message):
        plan(environment, *flags)


@pytest.mark.parametrize("servers", [1, 2, 3, 8, 19])
def test_tasks_agree_on_the_port_and_share_out_the_services(servers):
    plans = [plan(variables(f"{TORCHRUN} RANK={rank}"), "-s", str(servers)) for rank in range(8)]
    assert [rank for each in plans for rank in each.servers] == list(range(servers))
    assert [bool(each.scheduler_places) for each in plans] == [True] + [False] * 7
    assert len({(each.port, each.variables["PSKV_JOB"]) for each in plans}) == 1
    on_first_host = sum(len(each.servers) for each in plans[:4])
    assert on_first_host == (servers + 1) // 2


@pytest.mark.parametrize(
    "seats",
    [["00", "10", "01", "11"], ["00", "01", "02", "03", "04", "10"]],
    ids=["cyclic", "uneven"],
)
@pytest.mark.parametrize("servers", [1, 2, 3, 11])
@pytest.mark.parametrize(
    "text",
    [
        "RANK={rank} WORLD_SIZE={size} LOCAL_RANK={local} LOCAL_WORLD_SIZE={here} MASTER_ADDR=m"
        " GROUP_RANK={host} GROUP_WORLD_SIZE=2",
        SRUN + "SLURM_PROCID={rank} SLURM_NTASKS={size} SLURM_LOCALID={local} SLURM_NODEID={host}"
        " SLURM_STEP_NUM_NODES=2 SLURM_STEP_TASKS_PER_NODE={counts[0]},{counts[1]}",
    ],
    ids=["torchrun", "srun"],
)
def test_hosts_take_the_servers_in_turn_however_tasks_are_laid_out(text, servers, seats):
    counts = [sum(seat[0] == host for seat in seats) for host in "01"]
    placed = []
    for rank, (host, local) in enumerate(map(int, seat) for seat in seats):
        facts = {"rank": rank, "size": len(seats), "host": host, "local": local}
        given = variables(text.format(**facts, here=counts[host], counts=counts))
        placed += [(server, host) for server in plan(given, "-s", str(servers)).servers]
    assert sorted(placed) == [(server, server % 2) for server in range(servers)]


def test_intel_mpi_jobs_differ_in_name_and_port():
    text = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 I_MPI_HYDRA_UUID="
    ids = ["775e0000-4833-3084-e663-06009d6d9b2c", "aa5e0000-969a-3284-e663-0600cc82990d"]
    first, second = (plan(variables(text + each)) for each in ids)
    assert first.port != second.port
    assert first.variables["PSKV_JOB"] != second.variables["PSKV_JOB"]


def test_consecutive_jobs_get_different_ports():
    ports = {plan(variables(f"{SRUN} SLURM_JOB_ID={job}")).port for job in range(4000, 4100)}
    assert len(ports) == 100


def test_words_survive_the_way_to_a_task():
    encoded = engine.encode(AWKWARD)
    assert engine.decode(encoded) == AWKWARD
    assert not set(encoded) & set(" \n:'\"$")


@pytest.mark.parametrize(("given", "seconds"), [(None, "3600"), (60, "60")])
def test_pods_wait_for_one_that_is_still_pulling_its_image(cluster, given, seconds):
    job = start_tasks(cluster, ["printenv", "PSKV_JOIN_TIMEOUT"], [0], {"PSKV_JOIN_TIMEOUT": given})
    job.finish()
    assert job["task 0"].stdout == f"[worker 0] {seconds}\n"


@pytest.mark.slow
def test_the_pods_of_an_indexed_job_train_together(cluster):
    assert start_tasks(cluster, add_ranks, [2, 1, 0]).finish() == [6, 6, 6]
    assert cluster.running() == {}


def test_a_tasks_services_outlast_its_worker(cluster):
    script = f"""
        import time, numpy as np, pskv
        from pathlib import Path
        kv = pskv.create("dist_sync")
        kv.init("w", np.zeros(1 << 18))
        if kv.rank == 1:
            while not Path("{cluster.folder}/flag-go").exists():
                time.sleep(0.01)
            print("sum", kv.pushpull("w", np.ones(1 << 18)).sum())
        kv.close()
        print("closed")
    """
    job = start_tasks(cluster, script, [0, 1])
    wait_for_lines(job["task 0"], "closed", 1)
    wait_until(lambda: sum("PSKV_LOCAL_RANK" in e for e in cluster.running().values()) == 1, "exit")
    cluster.flags.set("go")
    job.finish()
    assert f"sum {float(1 << 18)}" in job["task 1"].stdout


def test_every_task_fails_with_the_first_cause(cluster):
    def worker(kv):
        kv.barrier()
        if kv.rank == 1:
            raise ValueError("bad batch")
        kv.barrier()

    job = start_tasks(cluster, worker, [0, 1, 2]).wait()
    for rank in range(3):
        assert job[f"task {rank}"].status == 1
        assert "bad batch" in last_line(job[f"task {rank}"])
    assert f"worker 1 on {socket.gethostname()}" in last_line(job["task 0"])
    assert cluster.running() == {}


@pytest.mark.parametrize("status", [1, 3])
def test_the_short_form_ends_with_the_engines_status_and_the_tasks_cause(cluster, status):
    srun = cluster.folder / "srun"
    srun.write_text(
        '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\n'
        'SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1 "$@"\n'
        'status=$?; echo "srun: error: task 0 failed" >&2; exit $status\n'
    )
    srun.chmod(0o755)
    flags = ["--launcher", "slurm", "--scheduler-port", cluster.reserve_port()]
    env = {"PATH": f"{cluster.folder}:{os.environ['PATH']}"}
    launcher = cluster.launch(["sh", "-c", f"exit {status}"], 1, 1, env, flags).wait()["launcher"]
    assert launcher.status == status
    assert last_line(launcher).endswith(f"0 on {socket.gethostname()} exited with status {status}")
