"""Plans one task's part of a job from the variables of the engine that started the task.

Tasks cannot talk before the scheduler is up, so each works out the same answers by itself.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable

from . import hosts, reaper
from .errors import USAGE, LaunchError
from .options import MAX_SERVERS, Options
from .plan import LOOPBACK, Plan, job_variables, read_secret_file, timeout_s

# Below the kernel's ephemeral ports, torchrun's defaults and Kubernetes' node ports.
_FIRST_PORT = 20000
_PORTS = 9000
# Slurm numbers the steps that it makes for batch scripts and interactive shells from here.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
# From `--launcher mpi -H` to its tasks: how many tasks each host has, which mpirun does not say.
LAYOUT_VARIABLE = "_PSKV_TASKS_PER_HOST"
# A pod may wait for a node to be added, and then for an image of many gigabytes.
_POD_JOIN_TIMEOUT_S = 3600


@dataclass
class Task:
    rank: int
    size: int | None
    local_rank: int = 0
    local_size: int = 1
    job: str = ""
    first_host: str = ""
    # This task's host among the job's, and their number, which is 0 if the engine does not say.
    host_rank: int = 0
    num_hosts: int = 0
    is_torchrun: bool = False


def _number(variables: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = variables.get(name, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise LaunchError(f'expected a number in {name}, found "{text}"', USAGE)
    return int(text)


def slurm_hosts(variables: Mapping[str, str], scope: str) -> list[str]:
    """The nodes of the "JOB" or the "STEP". Outside Slurm there is one, and its name is empty."""
    name = f"SLURM_{scope}_NODELIST"
    try:
        return hosts.expand(variables.get(name, ""))
    except ValueError as error:
        raise LaunchError(f"{name}: {error}", USAGE) from None


def _slurm_local_size(variables: Mapping[str, str]) -> int:
    """Reads this node's entry in a list of counts such as "2(x3),1"."""
    counts = variables.get("SLURM_STEP_TASKS_PER_NODE") or variables.get("SLURM_TASKS_PER_NODE", "")
    node = _number(variables, "SLURM_NODEID", 0)
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return 1


def _torchrun(variables: Mapping[str, str]) -> Task | None:
    if "RANK" not in variables or "WORLD_SIZE" not in variables:
        return None
    return Task(
        _number(variables, "RANK"),
        _number(variables, "WORLD_SIZE"),
        _number(variables, "LOCAL_RANK", 0),
        _number(variables, "LOCAL_WORLD_SIZE", 1),
        "torchrun-{}-{}".format(*map(variables.get, ("TORCHELASTIC_RUN_ID", "MASTER_PORT"))),
        variables.get("MASTER_ADDR", ""),
        _number(variables, "GROUP_RANK", 0),
        _number(variables, "GROUP_WORLD_SIZE", 0),
        is_torchrun=True,
    )


def _open_mpi(variables: Mapping[str, str]) -> Task | None:
    if "OMPI_COMM_WORLD_RANK" not in variables:
        return None
    return Task(
        _number(variables, "OMPI_COMM_WORLD_RANK"),
        _number(variables, "OMPI_COMM_WORLD_SIZE"),
        _number(variables, "OMPI_COMM_WORLD_LOCAL_RANK", 0),
        _number(variables, "OMPI_COMM_WORLD_LOCAL_SIZE", 1),
        "mpi-" + variables.get("PMIX_NAMESPACE", ""),
        slurm_hosts(variables, "JOB")[0],
    )


def _mpich_control_address() -> str:
    """MPICH puts no job id in the environment. But on each host the parent of its tasks is told
    where mpirun listens, which no two running jobs have in common."""
    pid = os.getpid()
    while status := reaper.status_of(pid):
        pid = status.parent
        with contextlib.suppress(OSError):
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes())
            if match := re.match(r"[^\0]*hydra_pmi_proxy\0--control-port\0([^\0]+)", words):
                return match[1]
    return ""


def _mpich(variables: Mapping[str, str]) -> Task | None:
    # srun can set PMI_RANK too, but only MPICH's launcher gives local ranks by these names.
    if "PMI_RANK" not in variables or "MPI_LOCALRANKID" not in variables:
        return None
    job = variables.get("I_MPI_HYDRA_UUID") or _mpich_control_address()
    return Task(
        _number(variables, "PMI_RANK"),
        _number(variables, "PMI_SIZE"),
        _number(variables, "MPI_LOCALRANKID"),
        _number(variables, "MPI_LOCALNRANKS", 1),
        "mpi-" + (job or variables.get("SLURM_JOB_ID", "")),
        slurm_hosts(variables, "JOB")[0],
    )


def in_slurm_shell(variables: Mapping[str, str]) -> bool:
    """Whether this is a shell of `salloc` or `srun --pty`. Tasks started there inherit its
    variables, but not its terminal."""
    with contextlib.suppress(OSError), open(os.ctermid(), "rb"):
        return "SLURM_PTY_PORT" in variables
    return False


def _slurm(variables: Mapping[str, str]) -> Task | None:
    # A batch script and a shell from `srun --pty` have SLURM_PROCID as well, and are no tasks.
    step = variables.get("SLURM_STEP_ID", "")
    ordinary = step.isdecimal() and int(step) < _SLURM_SPECIAL_STEPS
    if "SLURM_PROCID" not in variables or not ordinary or in_slurm_shell(variables):
        return None
    return Task(
        _number(variables, "SLURM_PROCID"),
        _number(variables, "SLURM_STEP_NUM_TASKS", 0) or _number(variables, "SLURM_NTASKS"),
        _number(variables, "SLURM_LOCALID", 0),
        _slurm_local_size(variables),
        f"slurm-{variables.get('SLURM_JOB_ID')}.{step}",
        slurm_hosts(variables, "STEP")[0],
        _number(variables, "SLURM_NODEID", 0),
        _number(variables, "SLURM_STEP_NUM_NODES", 0),
    )


def _indexed(variables: Mapping[str, str]) -> Task | None:
    """A pod of an indexed Job, or a task that a script of the user's has numbered."""
    for name in ("JOB_COMPLETION_INDEX", "DMLC_WORKER_ID"):
        if name in variables:
            size = _number(variables, "DMLC_NUM_WORKER", 0) or None
            return Task(_number(variables, name), size, job="indexed")
    return None


# Innermost first: torchrun may run under mpirun or srun, and mpirun under Slurm.
_ENGINES: dict[str, tuple[Callable[[Mapping[str, str]], Task | None], ...]] = {
    "env": (_torchrun, _open_mpi, _mpich, _slurm, _indexed),
    "mpi": (_open_mpi, _mpich),
    "slurm": (_slurm,),
}


def detect(launcher: str, variables: Mapping[str, str]) -> Task | None:
    return next(filter(None, (engine(variables) for engine in _ENGINES[launcher])), None)


def port_of(job: str) -> int:
    """A port that all tasks agree on. Jobs that are numbered in sequence never share one."""
    mixed = 0
    for digits in re.findall(r"[0-9]{1,18}", job):
        mixed = mixed * 7919 + int(digits)
    return _FIRST_PORT + mixed % _PORTS


def _size(task: Task, options: Options) -> int:
    size = task.size or options.num_workers
    if size is None:
        raise LaunchError("-n is required, as this engine does not give the number of tasks", USAGE)
    if options.num_workers not in (None, size):
        raise LaunchError(f"-n is {options.num_workers}, but the engine runs {size} tasks", USAGE)
    if task.rank >= size:
        raise LaunchError(f"this task has rank {task.rank}, but there are {size} workers", USAGE)
    return size


def _with_layout(task: Task, size: int, layout: str) -> Task:
    counts = [int(count) for count in re.findall(r"[0-9]+", layout)]
    if sum(counts) != size:
        return task
    slots = [(host, slot) for host, count in enumerate(counts) for slot in range(count)]
    host, slot = slots[task.rank]
    return replace(
        task, host_rank=host, num_hosts=len(counts), local_rank=slot, local_size=counts[host]
    )


def _host_of(task: Task, size: int) -> tuple[int, int]:
    """The task's host, and the number of hosts. Where the engine does not say, hosts are taken to
    have equally many tasks, in blocks. In any layout, only task 0 is then the first on host 0."""
    if task.num_hosts:
        return task.host_rank, task.num_hosts
    each = max(task.local_size, 1)
    num_hosts, first = math.ceil(size / each), task.rank - task.local_rank
    return min(math.ceil(first / each), num_hosts - 1), num_hosts


def _servers_of(task: Task, size: int, num_servers: int) -> list[int]:
    """Hosts take the servers in turn, so that replicas are apart however the tasks are laid out."""
    if task.num_hosts:
        on_this_host = range(num_servers)[task.host_rank :: task.num_hosts]
        return list(on_this_host[task.local_rank :: task.local_size])
    return [rank for rank in range(num_servers) if rank * size // num_servers == task.rank]


def plan(task: Task | None, options: Options, environment: Mapping[str, str]) -> Plan:
    """One worker, an even share of the servers, and in task 0 the scheduler."""
    if task is None:
        raise LaunchError(
            "found no rank in the environment: run this once for each task, under srun, mpirun,"
            " torchrun --no-python or a Kubernetes indexed Job",
            USAGE,
        )
    size = _size(task, options)
    num_servers = options.num_servers or min(size, MAX_SERVERS)
    variables = job_variables(options, environment)
    variables["PSKV_JOB"] = variables.get("PSKV_JOB") or task.job
    if "JOB_COMPLETION_INDEX" in environment and not variables.get("PSKV_JOIN_TIMEOUT"):
        variables["PSKV_JOIN_TIMEOUT"] = f"{max(_POD_JOIN_TIMEOUT_S, 10 * timeout_s(variables)):g}"

    address, public_port = options.scheduler_address or (environment.get("DMLC_PS_ROOT_URI"), None)
    address = address or (LOOPBACK if task.local_size == size else task.first_host)
    if not address:
        message = "the engine does not say where task 0 runs: give that host to --scheduler-address"
        raise LaunchError(message, USAGE)
    port = options.scheduler_port or public_port or _number(environment, "DMLC_PS_ROOT_PORT", 0)
    if port > hosts.MAX_PORT:
        raise LaunchError(f"expected a port in DMLC_PS_ROOT_PORT, found {port}", USAGE)
    laid_out = _with_layout(task, size, environment.get(LAYOUT_VARIABLE, ""))
    return Plan(
        num_workers=size,
        num_servers=num_servers,
        workers={task.rank: None},
        servers=dict.fromkeys(_servers_of(laid_out, size, num_servers)),
        scheduler_places=[None] if task.rank == 0 else [],
        port=port or port_of(variables["PSKV_JOB"]),
        address=address,
        public_port=public_port,
        variables=variables,
        secret_in_file=read_secret_file(variables),
        local_task=(task.local_rank, task.local_size),
        task_host=_host_of(laid_out, size),
        first_host=LOOPBACK if task.local_size == size else address,
        under_torchrun=task.is_torchrun,
    )
