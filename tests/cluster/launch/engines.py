"""Sets up Slurm and the MPIs on the rig's hosts, and starts a job in each way that there is."""

import os
import re
import secrets
import subprocess
from pathlib import Path

from frameworks import torch_command
from harness import Job, wait_until
from launching import AS_ROOT
from rig import NAMES, Rig, require

WAYS = ["ssh", "srun", "Open MPI", "MPICH", "torchrun", "indexed"]
AS_TASK = ["pskv-launch", "--launcher", "env"]
# mpirun and its child both set the child's process group, and mpirun warns if it is too late.
MPIRUN_RACE = re.compile(r"(?m)^\S+ plm:\w+: Warning: setpgid\S+ failed in parent .*\(13\)\n")
# At torchrun's exit barrier, node 0 may close its store before the last node has read from it.
TORCHRUN_RACE = re.compile(
    r"(?m)^.* \[c10d\] .* failed on SocketImpl.*\nException raised from .*\n(frame #.*\n)+\n"
    r"E.*\] Error waiting on exit barrier.*\n(E.*/elastic/agent/server/api\.py:.*\n)+"
)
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


def with_secret(rig, env):
    path = rig.folder / "secret"
    path.write_text(secrets.token_hex(32) + "\n")
    return {**env, "PSKV_SECRET_FILE": path}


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


def start_in(
    way: str, rig: Rig, worker: object, workers: int, env: dict[str, object] | None = None
) -> Job:
    """Starts an even number of workers on alpha and beta, or as pods on a host each."""
    half, hosts = workers // 2, ["beta", "alpha"]
    # Without slots, ssh deals the ranks in turn.
    slots = "" if way == "ssh" else f" slots={half}"
    job = rig.job(worker, workers, 2, "".join(f"{host}{slots}\n" for host in hosts))
    env = with_secret(rig, env or {})
    if way == "ssh":
        return rig.start(job, env=env)
    tasks = {"alpha": ["pskv-launch", "-n", workers, "--launcher", "mpi", "-H", "hosts"]}
    if way == "srun":
        env |= start_slurm(rig, hosts)
        srun = ["srun", "--kill-on-bad-exit", "--nodes=2", "--distribution=cyclic"]
        tasks = {"alpha": [*srun, f"--ntasks={workers}", *AS_TASK]}
    elif way == "torchrun":
        torchrun = torch_command("-m", "torch.distributed.run", "--no-python", "--nnodes=2")
        torchrun += [f"--nproc-per-node={half}", "--master-addr=beta", "--master-port=29555"]
        tasks = {host: [*torchrun, f"--node-rank={at}", *AS_TASK] for at, host in enumerate(hosts)}
    elif way == "indexed":
        pod = [*AS_TASK, "-n", workers, "--scheduler-address", f"{NAMES[0]}:9091"]
        tasks = {NAMES[at]: [f"JOB_COMPLETION_INDEX={at}", *pod] for at in range(workers)}
    else:
        env |= with_mpi(rig, way)
    for host, words in tasks.items():
        rig.spawn(job, host, host, [*words, *job.worker_command], env)
    return job
