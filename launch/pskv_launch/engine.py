"""--launcher slurm and mpi: runs srun or mpirun, whose tasks are this launcher again."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from urllib.parse import quote, unquote_to_bytes

from . import hosts, task, torchrun
from .console import Console
from .errors import NOT_FOUND, USAGE, LaunchError
from .fleet import LOCAL_AGENT, Fleet
from .job import Job
from .options import Options
from .outcome import ENGINE, STEP_NOTE, Process
from .plan import add_fresh_identity, job_variables

# A task is given the user's words as one encoded word, as mpirun would take a ":" for its own.
TASK_FLAG = "--task"
_OPEN_MPI, _INTEL_MPI, _MPICH = "Open MPI", "Intel MPI", "MPICH"
_VERSION_LIMIT_S = 30
_SCANCEL_LIMIT_S = 5


def encode(argv: list[str]) -> str:
    return ",".join(quote(os.fsencode(word), safe="/=") for word in argv)


def decode(text: str) -> list[str]:
    return [os.fsdecode(unquote_to_bytes(word)) for word in text.split(",")]


def _own_command() -> list[str]:
    if os.path.basename(sys.argv[0]) == "__main__.py":
        return [sys.executable, "-m", "pskv_launch"]
    return [sys.executable, os.path.abspath(sys.argv[0])]


@functools.cache
def _mpi_maker() -> str:
    try:
        result = subprocess.run(
            ["mpirun", "--version"], capture_output=True, timeout=_VERSION_LIMIT_S, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return _OPEN_MPI
    text = result.stdout + result.stderr
    return _INTEL_MPI if b"Intel(R) MPI" in text else _OPEN_MPI if b"Open" in text else _MPICH


def _tasks_per_host(options: Options, environment: Mapping[str, str]) -> Counter[str]:
    if not options.hostfile:
        return Counter()
    if not options.num_workers:
        raise LaunchError("-n, the number of workers, is required with -H", USAGE)
    placed, _ = hosts.place(hosts.read(options.hostfile), None, options.num_workers, 0)
    if special := next((host for host in placed if host.user or host.port), None):
        raise LaunchError(
            f"{options.hostfile}: mpirun takes no user or port for {special.name}:"
            " put them in ~/.ssh/config",
            USAGE,
        )
    names = [host.name for host in placed]
    if _mpi_maker() != _OPEN_MPI:
        # In an allocation, other MPIs start tasks by srun, which takes nodes in its own order.
        order = {name: at for at, name in enumerate(task.slurm_hosts(environment, "JOB"))}
        names.sort(key=lambda name: order.get(name, len(order)))
    return Counter(names)


def _mpirun(options: Options, exported: list[str], counts: Counter[str]) -> list[str]:
    argv = ["mpirun", *(["-n", str(options.num_workers)] if options.num_workers else [])]
    if _mpi_maker() == _INTEL_MPI:
        # Intel MPI takes no count after a name, but a name may repeat.
        return argv + (["-ppn", "1", "-hosts", ",".join(counts.elements())] if counts else [])
    if _mpi_maker() == _MPICH:
        host_list = ",".join(f"{name}:{count}" for name, count in counts.items())
        return argv + (["-hosts", host_list] if counts else [])
    # By default a task would be bound to one core, and share it with its server.
    if not any("-bind-to" in word for word in options.engine_option):
        argv += ["--bind-to", "none"]
    if counts:
        # Other mappings give rank 0 to mpirun's own host, wherever it is in the list.
        argv += ["--map-by", "seq", "--host", ",".join(counts.elements())]
    return argv + [word for name in exported for word in ("-x", name)]


def command(
    options: Options, argv: list[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The engine's words, and the variables that it passes on: the secret, or its file's name."""
    variables = job_variables(options, environment)
    add_fresh_identity(variables)
    if options.launcher == "slurm":
        words = ["srun", "--export=ALL", "--kill-on-bad-exit=1"]
        words += [f"--ntasks={options.num_workers}"] if options.num_workers else []
        if task.in_slurm_shell(environment):
            # The shell of `srun --pty` is a step that holds the cores, and srun would wait for
            # them. An old srun would refuse --overlap, while it ignores the variable.
            variables["SLURM_OVERLAP"] = "1"
    else:
        counts = _tasks_per_host(options, environment)
        if len(counts) > 1:
            variables["DMLC_PS_ROOT_URI"] = next(iter(counts))
            variables[task.LAYOUT_VARIABLE] = ",".join(map(str, counts.values()))
        named = ["PATH", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"]
        named += set(torchrun.MEETING_NAMES).difference(torchrun.stale(environment))
        named += [*options.env_worker, *options.env_server]
        exported = {*variables, *(name for name in named if name in environment)}
        words = _mpirun(options, sorted(exported), counts)
    return [*words, *options.engine_option, *_own_command(), TASK_FLAG, encode(argv)], variables


def prepare_task(options: Options, environment: Mapping[str, str], console: Console) -> None:
    """Prepares a task for the way in which `_signal_tasks` will stop it."""
    if options.launcher == "mpi":
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
    elif environment.get("SLURM_PROCID") == "0":
        step = [environment.get(f"SLURM_{name}_ID", "") for name in ("JOB", "STEP")]
        console.note(STEP_NOTE + ".".join(step))


def _signal_tasks(process: Process) -> int:
    """Returns the signal that the engine itself should get, or 0.

    After a SIGTERM srun kills its tasks at once, and mpirun in a second: no time to save.
    """
    if process.title == "mpirun":
        return signal.SIGUSR1 if _mpi_maker() == _OPEN_MPI else signal.SIGTERM
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if process.slurm_step:
            words = ["scancel", "--signal=TERM", process.slurm_step]
            subprocess.run(words, capture_output=True, timeout=_SCANCEL_LIMIT_S, check=True)
            return 0
    return signal.SIGTERM


def run(
    argv: list[str], variables: dict[str, str], limit_s: float, fleet: Fleet, console: Console
) -> None:
    """Runs the engine under an agent, so that it is stopped even if the launcher is killed."""
    if not shutil.which(argv[0]):
        raise LaunchError(f"{argv[0]}: command not found", NOT_FOUND)
    link = fleet.connect("this machine", LOCAL_AGENT, remote=False)
    fleet.replies([link])
    process = Process(ENGINE, None, link.host, argv[0])
    job = Job(fleet, console, {process: link})
    job.signal_for_engine = _signal_tasks
    job.start(process, argv, variables)
    job.wait_for_processes()
    job.conclude(limit_s)
