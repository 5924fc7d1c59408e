"""Decides from exits and the scheduler's events whether a job failed, and what failed first."""

from __future__ import annotations

import os
import re
import signal
from dataclasses import dataclass

from .channel import Message
from .errors import LaunchError

WORKER = "worker"
SERVER = "server"
SCHEDULER = "scheduler"
# Not nodes, but supervised like them: srun or mpirun, rsync, and a task's question to task 0.
ENGINE = "engine"
COPIER = "copier"
TASK = "task"
# How the first task tells the launcher that ran srun what to signal.
STEP_NOTE = "this is Slurm's step "

_TAIL_BYTES = 2048
_TASK_FAILURE = re.compile(rb"(?m)^pskv-launch: (?!stopped by |note: )(.*)\n")
_STEP = re.compile(rb"pskv-launch: note: %b(\d+\.\d+)\n" % STEP_NOTE.encode())
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(eq=False)
class Process:
    role: str
    rank: int | None
    host: str
    title: str = ""  # for a process that is not a node
    status: int | None = None  # negative for a signal
    restarts: int = 0
    frozen: bool = False
    joined: bool = False
    closed: bool = False
    errors_tail: bytes = b""
    task_failure: str = ""  # of an engine: the first failure that a task reported
    slurm_step: str = ""  # of srun

    @property
    def name(self) -> str:
        return self.title or (self.role if self.rank is None else f"{self.role} {self.rank}")

    @property
    def is_service(self) -> bool:
        return self.role in (SERVER, SCHEDULER)

    def __str__(self) -> str:
        return self.title or f"{self.name} on {self.host}"

    def start_afresh(self, host: str) -> None:
        self.host, self.status, self.errors_tail = host, None, b""
        self.frozen = self.joined = False
        self.restarts += 1

    def note_errors(self, data: bytes) -> None:
        text = self.errors_tail + data
        self.errors_tail = text[-_TAIL_BYTES:]
        if self.role == ENGINE and not self.task_failure and (match := _TASK_FAILURE.search(text)):
            self.task_failure = os.fsdecode(match[1])
        if self.role == ENGINE and not self.slurm_step and (match := _STEP.search(text)):
            self.slurm_step = match[1].decode()

    def last_error_line(self) -> str:
        lines = _ESCAPES.sub("", os.fsdecode(self.errors_tail)).strip().splitlines()
        # Nodes begin their messages by saying who they are, as the launcher's line does already.
        signature = rf"^.*{re.escape(str(self))}: |^pskv(-\w+)?: error: "
        return re.sub(signature, "", lines[-1].strip()) if lines else ""

    def failure(self, reason: str = "") -> LaunchError:
        """How the process ended and why: by default, the last line of its standard error."""
        status = self.status or 0
        if self.task_failure:
            return LaunchError(self.task_failure, status if status > 0 else 1)
        if status < 0:
            known = {number.value: number.name for number in signal.Signals}
            text = f"{self} was killed by {known.get(-status, f'signal {-status}')}"
        else:
            text = f"{self} exited with status {status}"
            reason = reason or self.last_error_line()
        return LaunchError(
            f"{text}: {reason}" if reason else text, 128 - status if status < 0 else status or 1
        )


class Outcome:
    """The job's result so far, with no clock or I/O. Under an engine it sees one task only."""

    def __init__(self, processes: list[Process]) -> None:
        self.processes = processes
        self.workers = [process for process in processes if process.role == WORKER]
        self.scheduler = next((p for p in processes if p.role == SCHEDULER), None)
        self.any_worker_joined = False
        self.started = False
        self.finished = False  # every living worker has closed: no service matters any more
        self.blamed: Process | None = None
        self._job_failure = ""
        # In the order seen: processes that failed, the scheduler's message, the launcher's errors.
        self._troubles: list[Process | str | LaunchError] = []

    @property
    def failed(self) -> bool:
        return bool(self._troubles)

    def process_in(self, event: Message) -> Process | None:
        who = (event.get("role", WORKER), event.get("rank"))
        return next((p for p in self.processes if (p.role, p.rank) == who), None)

    def on_event(self, event: Message) -> None:
        kind = event.get("event")
        process = self.process_in(event)
        if kind == "joined":
            self.any_worker_joined |= event.get("role", WORKER) == WORKER
            if process:
                process.joined = True
        elif kind == "closed" and process:
            process.closed = True
        elif kind == "started":
            self.started = True
        elif kind == "finished":
            self.finished = True
        elif kind == "failed" and not (self._job_failure or self.finished):
            self._job_failure = " ".join(str(event.get("message")).splitlines())
            self.blamed = process
            self._troubles.append(self._job_failure)

    def on_exit(self, process: Process, status: int) -> None:
        process.status = status
        if self.finished and process.is_service:
            return
        # A server that exits because another task's scheduler has gone, after this task's worker
        # has succeeded, is no failure: the scheduler's task reports how the job went.
        succeeded = all(worker.status == 0 for worker in self.workers)
        follows = process.role == SERVER and status == 1 and succeeded and not self.scheduler
        if (status != 0 and not follows) or process.role == SCHEDULER:
            self._troubles.append(process)

    def on_error(self, error: LaunchError) -> None:
        self._troubles.append(error)

    def on_absent(self, worker: Process) -> None:
        """A worker exited 0, and the scheduler has never heard of it."""
        if self.any_worker_joined and not self.failed:
            self.on_error(worker.failure("it never joined the job, and the others wait for it"))

    def first_cause(self) -> LaunchError | None:
        if not self._troubles:
            return None
        first = self._troubles[0]
        if isinstance(first, LaunchError):
            return first
        if not self.scheduler:
            # Status 1 is how a server leaves a job that failed elsewhere.
            failed = [trouble for trouble in self._troubles if isinstance(trouble, Process)]
            return min(failed, key=lambda p: p.role == SERVER and p.status == 1).failure()
        if isinstance(first, Process) and first.closed:
            return first.failure()
        # A peer's exit can be seen before the failure that caused it: hosts report separately.
        if self._job_failure and (isinstance(first, str) or first.joined):
            return self._blame()
        assert isinstance(first, Process)
        if self.scheduler.frozen:
            return LaunchError(f"{self.scheduler} is frozen, and was killed")
        return (self.scheduler if first.joined and self.scheduler.status else first).failure()

    def _blame(self) -> LaunchError:
        if self.blamed and self.blamed.status is not None:
            return self.blamed.failure(self._job_failure)
        if self.blamed and self.blamed.frozen:
            return LaunchError(f"{self.blamed} is frozen, and was killed: {self._job_failure}")
        if self.blamed and str(self.blamed) not in self._job_failure:
            return LaunchError(f"the job failed at {self.blamed}: {self._job_failure}")
        return LaunchError(f"the job failed: {self._job_failure}")
