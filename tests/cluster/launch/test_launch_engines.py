"""Jobs under real Open MPI, MPICH, torchrun and Slurm, each inside the rig's hosts."""

import os
import re
import secrets
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest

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

AS_TASK = ["pskv-launch", "--launcher", "env"]
# mpirun and its child both set the child's process group, and mpirun warns if it is too late.
MPIRUN_RACE = re.compile(r"(?m)^\S+ plm:\w+: Warning: setpgid\S+ failed in parent .*\(13\)\n")
SLURM_CONF = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
LaunchParameters=use_interactive_step
MpiDefault=none
MailProg=/bin/true
NodeName={nodes} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
# Intel MPI takes 300 MB, so MPICH stands in for it, behind the differences seen in version 2021.19.
INTEL_MPIRUN = """#!/bin/sh
[ "$1" != --version ] || exec echo 'Intel(R) MPI Library for Linux* OS, Version 2021.19.2'
machines=$(mktemp -p .) tasks_in_turn=2
while :; do
    case $1 in
    -n) size=$2 ;;
    -ppn) tasks_in_turn=$2 ;;
    -hosts) names=$2 ;;
    *) break ;;
    esac
    shift 2
done
case $names in *:*) echo "unable to run bstrap_proxy on $names" >&2; exit 255 ;; esac
echo "$names" | tr , '\\n' | sed "s/$/:$tasks_in_turn/" > "$machines"
mpirun.mpich -n "$size" -machinefile "$machines" "$@" <&0
exit $?
"""


def fail_in_rank_1(kv):
    kv.barrier()
    if kv.rank == 1:
        raise ValueError("bad batch")
    kv.barrier()


def with_secret(rig, env):
    path = rig.folder / "secret"
    path.write_text(secrets.token_hex(32) + "\n")
    return {**env, "PSKV_SECRET_FILE": path}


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


def with_mpi(rig, maker):
    """The variables under which `mpirun` is this maker's."""
    if maker == "Open MPI":
        require("mpirun")
        return AS_ROOT
    mpich = require("mpirun.mpich")
    mpirun = rig.folder / "bin/mpirun"
    mpirun.parent.mkdir()
    mpirun.write_text(INTEL_MPIRUN if maker == "Intel" else f'#!/bin/sh\nexec {mpich} "$@"\n')
    mpirun.chmod(0o755)
    return {"PATH": f"{mpirun.parent}:{os.environ['PATH']}"}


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


def start_slurm(rig, nodes):
    """A controller on alpha and a daemon on each node. Returns the variables that commands need."""
    require("srun", "sbatch", "sinfo")
    (rig.folder / "slurm.conf").write_text(SLURM_CONF.format(nodes=",".join(nodes)))
    # No cgroup is used, but the plugin for version 2 would still ask systemd for one.
    (rig.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    key = rig.folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    for name in nodes:
        rig[name].shell("mkdir /run/munge /run/slurm-state /run/slurm-spool")
        files = [f"--key-file={key}", "--seed-file=/run/munge/seed", "--pid-file=/run/munge/pid"]
        rig[name].serve(require("munged"), "--foreground", "--force", *files)
        socket = Path(f"/proc/{rig[name].pid}/root/run/munge/munge.socket.2")
        wait_until(socket.exists, "munged")
    conf = f"SLURM_CONF={rig.folder}/slurm.conf"
    rig["alpha"].serve("env", conf, require("slurmctld"), "-D", port=6817)
    for name in nodes:
        rig[name].serve("env", conf, require("slurmd"), "-D", port=6818)
    sinfo = rig["alpha"].command([conf, "sinfo", "--noheader", "--Node", "--format=%t"])
    wait_until(lambda: subprocess.check_output(sinfo).count(b"idle\n") == len(nodes), "the nodes")
    rig["alpha"].residents = {p for p, line in rig.processes().items() if "slurmscriptd" in line}
    return {"SLURM_CONF": rig.folder / "slurm.conf"}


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
