"""Jobs under real Open MPI, MPICH, torchrun and Slurm, each inside the rig's hosts."""

import os
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest

from engines import AS_TASK, MPIRUN_RACE, start_slurm, with_mpi, with_secret
from harness import wait_until
from launching import (
    AS_ROOT,
    AWKWARD,
    STUBBORN,
    TEMPLATES,
    TRAIN,
    add_ranks,
    checksum,
    checksum_on_one_machine,
    last_line,
    wait_for_lines,
)
from rig import CLUSTER, require, rig_fixture, unbuilt_rig_fixture  # noqa: F401

pytestmark = pytest.mark.slow


def fail_in_rank_1(kv):
    kv.barrier()
    if kv.rank == 1:
        raise ValueError("bad batch")
    kv.barrier()


def run(rig, words, worker, env, host="alpha"):
    job = rig.job(worker)
    rig.spawn(job, host, "engine", [*words, *job.worker_command], env)
    return job


def assert_trains(rig, words, env):
    expected = checksum_on_one_machine(rig.cluster, 3)
    engine = run(rig, words, TRAIN, env)["engine"]
    assert engine.wait() == 0
    assert checksum(engine.stdout) == expected


def assert_short_form_works(rig, words, env):
    """Words arrive whole, the first cause comes last, and a killed launcher leaves nothing."""
    # Through files, as srun interleaves the long lines of different tasks.
    script = 'printf "%s\\0" "$@" > arguments-$DMLC_WORKER_ID'
    job = run(rig, words, ["sh", "-c", script, "sh", *AWKWARD], env)
    assert job["engine"].wait() == 0
    for rank in range(3):
        received = os.fsdecode((job.folder / f"arguments-{rank}").read_bytes())
        assert received.split("\0")[:-1] == AWKWARD

    engine = run(rig, words, fail_in_rank_1, env)["engine"]
    assert engine.wait() != 0
    assert "bad batch" in last_line(engine)

    script = 'echo "secret $PSKV_SECRET"' + STUBBORN + "exec sleep 600"
    engine = run(rig, words, ["sh", "-c", script], env)["engine"]
    wait_for_lines(engine, "ready", 3)
    [secret] = set(re.findall(r"secret (\w{64})", engine.stdout))
    assert not any(secret in line for line in rig.processes().values())
    os.killpg(engine.pid, signal.SIGKILL)
    rig.assert_idle()


def test_under_mpirun(rig):
    mpirun = [require("mpirun"), "--oversubscribe", "-n", 3]
    assert_trains(rig, [*mpirun, *AS_TASK], AS_ROOT)
    rig.assert_idle()


def test_the_short_form_for_mpirun_over_three_hosts(rig):
    require("mpirun")
    words = ["pskv-launch", "-n", 3, "--launcher", "mpi", "-H", "hosts"]
    # mpirun's own host is not the first in the file.
    job = run(rig, words, add_ranks, AS_ROOT, host="beta")
    assert job.finish(quiet=False) == [6, 6, 6]
    assert MPIRUN_RACE.sub("", job.stderr) == ""
    assert_short_form_works(rig, words, AS_ROOT)


@pytest.mark.parametrize("maker", ["Open MPI", "MPICH", "Intel"])
def test_each_mpirun_follows_the_hosts_file_and_keeps_replicas_apart(rig, maker):
    def worker(kv):
        return os.uname().nodename, add_ranks(kv)

    job = rig.job(worker, workers=4, hosts="gamma slots=3\nalpha\n")
    flags = ["-n", 4, "-s", 2, "--replicas", 2, "--launcher", "mpi", "-H", "hosts"]
    command = ["pskv-launch", *flags, "--env-server", "PSKV_LOG=info", *job.worker_command]
    rig.spawn(job, "beta", "engine", command, with_mpi(rig, maker))
    assert job.finish(quiet=False) == [("gamma", 10)] * 3 + [("alpha", 10)]
    for rank, name in enumerate(["gamma", "alpha"]):
        assert f"server {rank} is at {rig[name].address} " in job.stderr
    rig.assert_idle()


def test_two_mpich_jobs_at_once(rig):
    flags = rig.cluster.flags

    def worker(kv):
        print("training")
        flags.wait("go")
        return os.environ["PSKV_JOB"], add_ranks(kv)

    mpirun = [require("mpirun.mpich"), "-hosts", "alpha,beta", "-n", 3]
    # A user's script may come between MPICH and the launcher.
    words = [*mpirun, "sh", "-c", '"$@"; exit $?', "sh", *AS_TASK, "--scheduler-address", "alpha"]
    env = with_secret(rig, {})
    jobs = []
    for _ in range(2):
        jobs.append(rig.job(worker))
        engine = rig.spawn(jobs[-1], "alpha", "engine", [*words, *jobs[-1].worker_command], env)
        wait_for_lines(engine, "training", 3)
    flags.set("go")
    [first], [second] = (set(job.finish()) for job in jobs)
    assert first[0] != second[0]
    assert first[1] == second[1] == 6


@pytest.fixture
def torchrun():
    path = Path(os.environ.get("TEST_TORCH_PREFIX", "/nonexistent")) / "bin/torchrun"
    if not path.exists():
        pytest.skip("needs PyTorch in TEST_TORCH_PREFIX, which tests/run --all installs")
    return [path, "--no-python"]


def test_under_torchrun(rig, torchrun):
    words = [*torchrun, "--standalone", "--nproc-per-node", 3, *AS_TASK]
    assert_trains(rig, words, with_secret(rig, {}))
    rig.assert_idle()


def test_under_torchrun_on_two_hosts(rig, torchrun):
    rig.name_hosts(rig["alpha"], own_address="127.0.1.1")
    job = rig.job(add_ranks, workers=4)
    env = with_secret(rig, {})
    for number, host in enumerate(["alpha", "beta"]):
        flags = ["--nnodes=2", f"--node-rank={number}", "--nproc-per-node=2", "--master-addr=alpha"]
        rig.spawn(job, host, host, [*torchrun, *flags, *AS_TASK, *job.worker_command], env)
    assert job.finish(quiet=False) == [10] * 4


def test_the_sbatch_script_on_one_node(rig):
    expected = checksum_on_one_machine(rig.cluster, 3)
    words = ["sbatch", "--parsable", "--ntasks=3", TEMPLATES / "job.sbatch"]
    env = start_slurm(rig, ["alpha"])
    job = run(rig, words, TRAIN, env)
    job.finish()
    number = job["engine"].stdout.strip()
    show = rig["alpha"].command(
        [f"SLURM_CONF={env['SLURM_CONF']}", "scontrol", "show", "job", number]
    )

    def state():
        return subprocess.check_output(show, text=True).split("JobState=")[1].split()[0]

    wait_until(lambda: state() not in ("PENDING", "RUNNING", "COMPLETING"), "the batch job")
    log = (job.folder / f"pskv-{number}.log").read_text()
    assert state() == "COMPLETED", log
    assert checksum(log) == expected
    rig.assert_idle()


def test_the_short_form_for_slurm_over_three_nodes(rig):
    env = start_slurm(rig, CLUSTER)
    words = ["pskv-launch", "-n", 3, "--launcher", "slurm", "--engine-option=--nodes=3"]
    assert run(rig, words, add_ranks, env, host="beta").finish(quiet=False) == [6, 6, 6]
    assert_short_form_works(rig, words, env)


def test_mpich_in_an_allocation_whose_nodes_are_in_another_order(rig):
    env = start_slurm(rig, ["alpha", "beta"]) | with_mpi(rig, "MPICH")
    job = rig.job(lambda kv: (os.uname().nodename, add_ranks(kv)), hosts="beta slots=2\nalpha\n")
    words = ["salloc", "--nodes=2", "pskv-launch", "-n", 3, "--launcher", "mpi", "-H", "hosts"]
    rig.spawn(job, "alpha", "engine", [*words, *job.worker_command], env)
    assert job.finish(quiet=False) == [("alpha", 6), ("beta", 6), ("beta", 6)]


def test_from_the_interactive_shells_of_slurm(rig):
    env = with_secret(rig, start_slurm(rig, ["alpha"]))
    short_form = ["pskv-launch", "-n", "3", "--launcher", "slurm"]
    for shell, typed in [
        ("salloc --ntasks=3", short_form),
        ("salloc --ntasks=3", ["srun", *AS_TASK]),
        ("srun --ntasks=3 --pty /bin/sh", short_form),
    ]:
        job = rig.job(add_ranks)
        line = shlex.join(map(str, [*typed, *job.worker_command]))
        (job.folder / "typed").write_text(f"env > variables; {line}; exit\n")
        # `script` gives the shell a terminal, and types what it reads.
        terminal = f"{require('script')} --quiet --return --command '{shell}' /dev/null < typed"
        rig.spawn(job, "alpha", "terminal", ["sh", "-c", terminal], {**env, "SHELL": "/bin/sh"})
        assert job.finish() == [6, 6, 6]
        assert "SLURM_PTY_PORT=" in (job.folder / "variables").read_text()
        rig.assert_idle()


@pytest.mark.parametrize("way", ["scancel", "slurm", "Open MPI", "MPICH", "Intel"])
def test_under_an_engine_workers_have_time_to_save(rig, way):
    ckpt, flags = rig.folder / "ckpt", rig.cluster.flags

    def worker(kv):
        signalled = []
        signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))
        flags.set(kv.rank)
        wait_until(lambda: signalled, "SIGTERM")
        time.sleep(2 * kv.rank)  # longer than the launcher gives to what it stops
        kv.save(ckpt)

    slurm = way in ("scancel", "slurm")
    env = start_slurm(rig, ["alpha"]) if slurm else with_mpi(rig, way)
    launcher = ["slurm"] if slurm else ["mpi", "-H", "hosts"]
    sbatch = ["sbatch", "--parsable", "--ntasks=3", TEMPLATES / "job.sbatch"]
    words = sbatch if way == "scancel" else ["pskv-launch", "-n", 3, "--launcher", *launcher]
    engine = run(rig, words, worker, env)["engine"]
    flags.wait(0, 1, 2)
    if way == "scancel":
        scancel = [f"SLURM_CONF={env['SLURM_CONF']}", "scancel", engine.stdout.strip()]
        subprocess.run(rig["alpha"].command(scancel), check=True)
    else:
        engine.popen.terminate()
    wait_until(lambda: any(ckpt.glob("checkpoint-*")), "the checkpoint")
    rig.assert_idle()
