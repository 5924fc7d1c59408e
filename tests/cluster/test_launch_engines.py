"""Jobs under real mpirun, torchrun and Slurm, each inside the rig's hosts."""

import os
import re
import secrets
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import wait_until
from launching import (
    AWKWARD,
    STUBBORN,
    TRAIN,
    add_ranks,
    checksum,
    checksum_on_one_machine,
    last_line,
    wait_for_lines,
)
from rig import CLUSTER, require, rig_fixture, unbuilt_rig_fixture  # noqa: F401

pytestmark = pytest.mark.slow

TEMPLATES = Path(__file__).parents[2] / "launch/templates"
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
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
MpiDefault=none
MailProg=/bin/true
NodeName={nodes} CPUs=4
PartitionName=all Nodes=ALL Default=YES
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
    engine = run(rig, [*mpirun, *AS_TASK], add_ranks, AS_ROOT)["engine"]
    assert engine.wait() != 0
    assert "openssl rand -hex 32" in engine.stderr
    assert_trains(rig, [*mpirun, *AS_TASK], with_secret(rig, AS_ROOT))
    rig.assert_idle()


def test_the_short_form_for_mpirun_over_three_hosts(rig):
    require("mpirun")
    words = ["pskv-launch", "-n", 3, "--launcher", "mpi", "-H", "hosts"]
    # mpirun's own host is not the first in the file.
    job = run(rig, words, add_ranks, AS_ROOT, host="beta")
    assert job.finish(quiet=False) == [6, 6, 6]
    assert MPIRUN_RACE.sub("", job.stderr) == ""
    assert_short_form_works(rig, words, AS_ROOT)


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


@pytest.mark.parametrize("way", ["scancel", "slurm", "mpi"])
def test_under_an_engine_workers_have_time_to_save(rig, way):
    ckpt, flags = rig.folder / "ckpt", rig.cluster.flags

    def worker(kv):
        signalled = []
        signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))
        flags.set(kv.rank)
        wait_until(lambda: signalled, "SIGTERM")
        time.sleep(2 * kv.rank)  # longer than the launcher gives to what it stops
        kv.save(ckpt)

    require("mpirun")
    env = AS_ROOT if way == "mpi" else start_slurm(rig, ["alpha"])
    hosts = ["-H", "hosts"] if way == "mpi" else []
    sbatch = ["sbatch", "--parsable", "--ntasks=3", TEMPLATES / "job.sbatch"]
    words = sbatch if way == "scancel" else ["pskv-launch", "-n", 3, "--launcher", way, *hosts]
    engine = run(rig, words, worker, env)["engine"]
    flags.wait(0, 1, 2)
    if way == "scancel":
        scancel = [f"SLURM_CONF={env['SLURM_CONF']}", "scancel", engine.stdout.strip()]
        subprocess.run(rig["alpha"].command(scancel), check=True)
    else:
        engine.popen.terminate()
    wait_until(lambda: any(ckpt.glob("checkpoint-*")), "the checkpoint")
    rig.assert_idle()
