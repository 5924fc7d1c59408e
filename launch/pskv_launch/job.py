"""Runs processes on the fleet: relays their output, and decides when it is time to stop."""

from __future__ import annotations

import json
import os
import signal
import time
from collections.abc import Mapping
from typing import Callable

from .channel import Message
from .console import STDERR, STDOUT, Console, Source
from .errors import LaunchError
from .fleet import Fleet, Link, interruption
from .outcome import ENGINE, SCHEDULER, SERVER, TASK, WORKER, Outcome, Process
from .recovery import Actions, Recovery, Tolerance

# Waits after a failure: for the others to report it, and for the culprit to exit by itself.
_REPORTS_S = 2.0
_REPORTS_UNSTARTED_S = 0.5
_CULPRIT_S = 4.0
# The wait for workers in other tasks to join, when the scheduler's own worker left without joining.
_OTHER_TASKS_S = 3.0
# Tells a server that its task's worker has exited. One that is still starting misses it.
_WORKER_EXITED = signal.SIGURG
_WORKER_EXITED_REPEAT_S = 0.5
# The wait for a finished job's services to exit, and for the scheduler's summary.
_FAREWELL_S = 10.0

# Only SIGTERM asks for a save. After Ctrl-C or a hangup, the job is gone within 10 s.
_INTERRUPT_S = 5.0


class Job:
    def __init__(self, fleet: Fleet, console: Console, placed: Mapping[Process, Link]) -> None:
        self.outcome = Outcome(list(placed))
        self.port: int | None = None
        self.master_port = 0
        self.signal_for_engine: Callable[[Process], int] = lambda _: signal.SIGTERM
        self._fleet = fleet
        self._console = console
        self._links = dict(placed)
        self._by_name = {process.name: process for process in placed}
        self._sources = {
            (process, fd): console.source(process.name, fd, prefixed=process.role != ENGINE)
            for process in placed
            for fd in (STDOUT, STDERR)
        }
        self._running: set[Process] = set()
        self._events = b""
        self._exit_serial: dict[Process, int] = {}
        self._frozen_at: dict[Process, float] = {}
        self._reported: set[Link] = set()
        self._over = False
        self.tolerate(Tolerance(), lambda _process: False, 0)
        fleet.on_message = self._on_message

    def tolerate(
        self, tolerance: Tolerance, restart: Callable[[Process], bool], timeout_s: float
    ) -> None:
        """Sets which deaths the job survives. `restart` must call `move`, and then `start`."""
        actions = Actions(restart, lambda p: self._signal(p, signal.SIGKILL), self._console.note)
        self._recovery = Recovery(tolerance, self.outcome, actions, timeout_s)

    def move(self, process: Process, link: Link) -> None:
        process.start_afresh(link.host)
        self._links[process] = link
        del self._exit_serial[process]
        if process.role == SCHEDULER:
            self._events = b""

    def start(self, process: Process, argv: list[str], variables: Mapping[str, str | None]) -> None:
        draws = process.role == WORKER and process.rank == 0
        sources = [self._sources[process, fd] for fd in (STDOUT, STDERR)]
        self._running.add(process)
        self._links[process].channel.send(
            "start",
            name=process.name,
            argv=argv,
            variables=variables,
            columns=[self._console.columns(source) if draws else 0 for source in sources],
            may_block=not process.is_service,
        )

    def _on_message(self, _link: Link, message: Message) -> None:
        process = self._by_name[message["name"]]
        if message["op"] == "output":
            self._on_output(process, message["stream"], os.fsencode(message["data"]))
        elif message["op"] == "unfinished":
            self._console.release(self._sources[process, message["stream"]])
        elif message["op"] == "frozen":
            process.frozen = message["frozen"]
            self._frozen_at[process] = time.monotonic()
        elif not self._over:
            if self._fleet.signals or not self._recovery.takes_exit(process, message["status"]):
                self.outcome.on_exit(process, message["status"])
            self._note_exit(process)

    def _note_exit(self, process: Process) -> None:
        self._running.discard(process)
        # Once this ping is answered, every event from before the exit has been seen.
        scheduler = self.outcome.scheduler
        self._exit_serial[process] = self._fleet.ping(self._links[scheduler]) if scheduler else 0

    def _on_output(self, process: Process, fd: int, data: bytes) -> None:
        source = self._sources[process, fd]
        if process.role in (SCHEDULER, TASK) and fd == STDOUT:
            *lines, self._events = (self._events + data).split(b"\n")
            for line in lines:
                self._on_event(source, line)
            return
        if fd == STDERR:
            process.note_errors(data)
        self._console.write(source, data)

    def _on_event(self, source: Source, line: bytes) -> None:
        try:
            event = dict(json.loads(line.decode(errors="replace")))
        except (ValueError, TypeError):
            self._console.write(source, line + b"\n")
            return
        if event.get("event") == "listening":
            self.port = event["port"]
            if event.get("http"):
                self._console.note(f"the job's status is at {event['http']}{self._where()}")
        elif event.get("event") == "master_port":
            self.master_port = event["port"]
        elif event.get("event") == "replicated" and self.outcome.started:
            self._console.note("every partition has a backup again")
        elif event.get("event") == "served":
            path = str(event.get("message"))
            self._console.note(f"serving {path if path.isprintable() else repr(path)}")
        # After a failure, nothing should come between its reports and its cause.
        elif event.get("event") == "summary" and (self._fleet.signals or not self.outcome.failed):
            for text in str(event.get("text")).splitlines():
                self._console.note(text)
        self._recovery.on_event(event)
        self.outcome.on_event(event)

    def _where(self) -> str:
        """Names a remote scheduler's host, since a URL on loopback works only there."""
        scheduler = self.outcome.scheduler
        return f" on {scheduler.host}" if scheduler and self._links[scheduler].remote else ""

    def _caught_up(self, process: Process) -> bool:
        """Whether the process has exited, and all that the scheduler knew of it has arrived."""
        if process not in self._exit_serial:
            return False
        scheduler = self.outcome.scheduler
        if not scheduler or self._links[scheduler].lost:
            return True
        return self._links[scheduler].pong >= self._exit_serial[process]

    def _notice(self) -> None:
        for link in self._fleet.links:
            if link.lost and link not in self._reported:
                self._reported.add(link)
                self._lose(link)
        if not self._fleet.signals:
            self._recovery.step(self._running, self._caught_up)
        for worker in self.outcome.workers:
            absent = worker.status == 0 and not worker.joined and self._caught_up(worker)
            if absent and worker not in self._recovery.abandoned:
                self.outcome.on_absent(worker)

    def _lose(self, link: Link) -> None:
        """Counts a lost host's processes as dead, since an agent that is cut off kills them."""
        lost = [process for process in self._running if self._links[process] is link]
        needless = self.outcome.finished and all(process.is_service for process in lost)
        survived = needless or self._recovery.takes_host(lost)
        if survived:
            self._console.note(link.lost)
        else:
            self.outcome.on_error(LaunchError(link.lost))
        for process in lost:
            if survived:
                self._note_exit(process)
            self._running.discard(process)

    def _has_ended(self, process: Process) -> bool:
        return self._caught_up(process) and process not in self._recovery.undecided

    def _wait(self, done: Callable[[], bool], limit_s: float | None, signals: int = 0) -> bool:
        """Waits until done, the limit, or more than so many signals. Says whether it is done."""
        began = time.monotonic()
        while not done():
            late = limit_s is not None and time.monotonic() - began > limit_s
            if late or len(self._fleet.signals) > signals or self._console.broken():
                return False
            self._fleet.pump()
            self._notice()
        return True

    def _succeed_or(self, done: Callable[[], bool], limit_s: float | None = None) -> bool:
        return (
            self._wait(lambda: self.outcome.failed or done(), limit_s) and not self.outcome.failed
        )

    def wait_for_scheduler(self, limit_s: float) -> bool:
        if self._succeed_or(lambda: self.port is not None, limit_s):
            return True
        self._give_up(f"{self.outcome.scheduler} did not start in {limit_s:g} s")
        return False

    def _give_up(self, message: str) -> None:
        if not (self.outcome.failed or self._fleet.signals or self._console.broken()):
            self.outcome.on_error(LaunchError(message))

    def wait_for_processes(self) -> None:
        self._succeed_or(lambda: not self._running)

    def _all_frozen_for(self, seconds: float) -> bool:
        since = time.monotonic() - seconds
        return all(p.frozen and self._frozen_at[p] < since for p in self._running)

    def _serve_others(self, done: Callable[[], bool]) -> None:
        """Waits after this task's worker has exited, and says so to the scheduler through the
        task's servers. It ends a job that no worker has joined once all servers have said it."""
        while not (done() or self._fleet.signals or self._console.broken()):
            for process in self._running:
                if process.role == SERVER:
                    self._signal(process, _WORKER_EXITED)
            self._wait(done, _WORKER_EXITED_REPEAT_S)

    def wait_for_workers(self, patience_s: float, whole: bool) -> None:
        """Waits for the workers, then for the services. `whole`: no other task has processes."""
        outcome = self.outcome
        if not self._succeed_or(lambda: all(map(self._has_ended, outcome.workers))):
            return
        if outcome.scheduler and not outcome.any_worker_joined:
            # The command does not use pskv, unless it does so in another task.
            if whole:
                return
            self._succeed_or(lambda: False, _OTHER_TASKS_S)
        if not whole:
            # Other tasks' workers may need this task's services for hours yet.
            self._serve_others(
                lambda: outcome.failed or outcome.finished or self._all_frozen_for(patience_s)
            )
        scheduler = outcome.scheduler
        if not scheduler:
            return  # the scheduler's task says whether the job could do without a frozen server
        limit_s = 2 * patience_s
        if self._succeed_or(lambda: outcome.finished, limit_s):
            self._succeed_or(lambda: not self._running or scheduler.frozen, _FAREWELL_S)
        else:
            left = ", ".join(sorted(map(str, self._running)))
            self._give_up(f"still running {limit_s:g} s after the last worker: {left}")

    def _wait_for_reports(self, whole: bool) -> None:
        outcome = self.outcome
        began = time.monotonic()

        def done() -> bool:
            busy = {process for process in self._running if not process.frozen}
            # All tasks wait alike, so that the first to fail is the first to say so.
            limit_s = _REPORTS_S if outcome.started or not whole else _REPORTS_UNSTARTED_S
            if outcome.started and outcome.blamed in busy:
                limit_s = _CULPRIT_S
            return not busy or time.monotonic() - began > limit_s

        self._wait(done, None)

    def _signal(self, process: Process, number: int) -> None:
        self._links[process].channel.send("interrupt", name=process.name, number=number)

    def _interrupt(self, number: int, limit_s: float, whole: bool) -> None:
        """Lets the workers act on the signal while the servers and the scheduler still serve."""
        others = {p for p in self._running if not (p.is_service or p.frozen)}
        for process in others:
            as_is = number == signal.SIGINT and process.role == WORKER
            other = self.signal_for_engine(process) if process.role == ENGINE else signal.SIGTERM
            self._signal(process, number if as_is else other)

        def done() -> bool:
            # Other tasks' workers may still need this task's services, which end with the job.
            served = whole or not self._running or any((p.status or 0) < 0 for p in others)
            return served and not others & self._running

        if number != signal.SIGTERM:
            limit_s = min(limit_s, _INTERRUPT_S)
        self._wait(done, limit_s, signals=1)

    def conclude(self, stop_timeout_s: float, whole: bool = True) -> None:
        """Raises the first cause, if anything went wrong. The caller then stops the fleet."""
        if self.outcome.failed:
            self._wait_for_reports(whole)
            cause = self.outcome.first_cause()
        elif self._fleet.signals:
            cause = interruption(self._fleet.signals[0])
            self._interrupt(self._fleet.signals[0], stop_timeout_s, whole)
        else:
            cause = self._console.broken()
        self._over = True
        # Asked to stop, a service would tell the workers, whose complaints would hide the cause.
        for process in self._running:
            if process.is_service:
                self._signal(process, signal.SIGKILL)
        if cause:
            raise cause
