"""Decides what follows a node's death in a job that is set up to survive one.

The scheduler says whether the job goes on; this says whether the node is started again.
"""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Callable

from .channel import Message
from .errors import LaunchError
from .outcome import SCHEDULER, SERVER, WORKER, Outcome, Process

# For a worker that has aborted to print why, and exit by itself.
_LAST_WORDS_S = 4.0
# What a node says as it exits, if the scheduler has replaced it while it was frozen or cut off.
_SHUT_OUT = b"the job has gone on without it"


@dataclass(frozen=True)
class Tolerance:
    replicas: int = 1
    max_restarts: int = 0
    min_workers: int | None = None

    @staticmethod
    def of(variables: Mapping[str, str], whole: bool) -> Tolerance:
        """Malformed values are left to the scheduler. An engine restarts its own tasks."""

        def number(name: str) -> int:
            text = variables.get(name, "").strip()
            return int(text) if re.fullmatch(r"[0-9]{1,10}", text) else 0

        replicas = number("PSKV_REPLICAS") or 1
        if not whole:
            return Tolerance(replicas)
        return Tolerance(replicas, number("PSKV_MAX_RESTARTS"), number("PSKV_MIN_WORKERS") or None)

    def covers(self, role: str) -> bool:
        return {
            SERVER: self.replicas > 1,
            WORKER: self.max_restarts > 0 or self.min_workers is not None,
            SCHEDULER: self.max_restarts > 0,
        }.get(role, False)


@dataclass
class Actions:
    restart: Callable[[Process], bool]  # false if no host is left for it
    kill: Callable[[Process], None]
    note: Callable[[str], None]


class Recovery:
    def __init__(
        self, tolerance: Tolerance, outcome: Outcome, actions: Actions, timeout_s: float
    ) -> None:
        self._tolerance = tolerance
        self._outcome = outcome
        self._actions = actions
        self._timeout_s = timeout_s
        self._restarts = 0
        self.undecided: dict[Process, int] = {}  # exited processes, and their statuses
        self.abandoned: set[Process] = set()
        self._declared_dead: dict[Process, float] = {}
        self._frozen_since: float | None = None
        self._undecided_since: float | None = None
        self._restarted: set[Process] = set()

    def _may_survive(self, process: Process, status: int) -> bool:
        outcome = self._outcome
        # Only the task that runs the scheduler sees the job start.
        running = outcome.started or not outcome.scheduler
        if process.role == SCHEDULER:
            running = status < 0
        return running and self._tolerance.covers(process.role) and not outcome.failed

    def takes_exit(self, process: Process, status: int) -> bool:
        """Whether the job may survive this exit. If it does, the Outcome never hears of it."""
        if self._may_survive(process, status):
            self.undecided[process] = status
        return process in self.undecided

    def takes_host(self, processes: list[Process]) -> bool:
        """As `takes_exit`, for all on a lost host. A scheduler's state file is lost too."""
        killed = -signal.SIGKILL
        if self._tolerance == Tolerance() or not all(
            process.role != SCHEDULER and self._may_survive(process, killed)
            for process in processes
        ):
            return False
        self.undecided.update(dict.fromkeys(processes, killed))
        return True

    def on_event(self, event: Message) -> None:
        process = self._outcome.process_in(event)
        if event.get("event") == "died" and process and process.joined:
            self._declared_dead.setdefault(process, time.monotonic())

    def _give_up(self) -> None:
        """Hands all undecided exits to the Outcome."""
        while self.undecided:
            process = next(iter(self.undecided))
            self._outcome.on_exit(process, self.undecided.pop(process))

    def step(self, running: set[Process], caught_up: Callable[[Process], bool]) -> None:
        """`caught_up`: whether all that the scheduler knew at a process's exit has arrived."""
        now = time.monotonic()
        self._undecided_since = (self._undecided_since or now) if self.undecided else None
        scheduler = self._outcome.scheduler
        hopeless = scheduler and scheduler.frozen and self._restarts >= self._tolerance.max_restarts
        # The verdict may need a new scheduler, which then waits a timeout for the node.
        late = now - (self._undecided_since or now) > 3 * self._timeout_s + _LAST_WORDS_S
        if self._outcome.failed or hopeless or late:
            self._give_up()
            return
        for process in [process for process in self.undecided if caught_up(process)]:
            self._decide(process, self.undecided[process])
        for process in filter(self._lingers, running):
            self._actions.kill(process)

    def _lingers(self, process: Process) -> bool:
        now = time.monotonic()
        if process.role == SERVER and process.frozen and self._outcome.finished:
            return True  # the scheduler would wait for its goodbye
        if process.role == SCHEDULER and self._tolerance.max_restarts > self._restarts:
            self._frozen_since = (self._frozen_since or now) if process.frozen else None
            return now - (self._frozen_since or now) > self._timeout_s
        if process in self._declared_dead:
            return process.frozen or now - self._declared_dead[process] > _LAST_WORDS_S
        too_late = self._outcome.finished and process in self._restarted and not process.joined
        return too_late and process.role != SCHEDULER

    def _decide(self, process: Process, status: int) -> None:
        outcome = self._outcome
        never_joined = process in self._restarted and not process.joined
        died = process in self._declared_dead or never_joined or process.role == SCHEDULER
        if process.role == SERVER and status != 0:
            survived = status < 0 or _SHUT_OUT in process.errors_tail
            died |= outcome.finished if outcome.scheduler else survived
        ended = process.closed or (
            process.role == SERVER and (status == 0 or not outcome.scheduler)
        )
        if died:
            del self.undecided[process]
            self._replace(process, status)
        elif ended:
            outcome.on_exit(process, self.undecided.pop(process))

    def _replace(self, process: Process, status: int) -> None:
        outcome = self._outcome
        process.status = status
        cause = process.failure()
        self._declared_dead.pop(process, None)
        limit = self._tolerance.max_restarts
        # The last worker's close may still wait for the answer of a scheduler that has finished.
        awaited = process.role == SCHEDULER and any(w.status is None for w in outcome.workers)
        needed = awaited or not outcome.finished
        if needed and self._restarts < limit and self._actions.restart(process):
            self._restarts += 1
            self._restarted.add(process)
            self._frozen_since = self._undecided_since = None
            self._actions.note(f"restart {self._restarts} of {limit}, on {process.host}: {cause}")
            return
        self.abandoned.add(process)
        left = sum(worker not in self.abandoned for worker in outcome.workers)
        too_few = left < (self._tolerance.min_workers or len(outcome.workers))
        if not outcome.finished and (too_few or process.role == SCHEDULER):
            outcome.on_error(LaunchError(f"{cause}, and no restart is left", cause.status))
        elif not outcome.finished:
            self._actions.note(f"not restarted: {cause}")
