"""Connects to every host, checks it, finds the scheduler's address, and starts the job."""

from __future__ import annotations

import functools
import glob
import os
import sys
import sysconfig

from . import ssh
from .channel import Message
from .console import Console
from .errors import NOT_FOUND, LaunchError
from .fleet import LOCAL_AGENT, Fleet, Link, fail_with
from .job import Job
from .meeting import Meeting
from .network import Network
from .options import LOADER_PROGRAM, Options
from .outcome import COPIER, SCHEDULER, SERVER, TASK, WORKER, Process
from .plan import LOOPBACK, Place, Plan, patience_s, timeout_s
from .recovery import Tolerance

_SCHEDULER_PROGRAM = "pskv-scheduler"
_SERVER_PROGRAM = "pskv-server"
_SCHEDULER_PROBE_S = 3.0


def own_folders() -> list[str]:
    """Where programs that were installed with this launcher are."""
    if os.path.basename(sys.argv[0]) == "__main__.py":
        return [sysconfig.get_path("scripts")]
    paths = (os.path.realpath(sys.argv[0]), os.path.abspath(sys.argv[0]))
    return list(dict.fromkeys(map(os.path.dirname, paths)))


def working_directory() -> str:
    """The working directory as the shell names it: a link may lead elsewhere on other hosts."""
    try:
        named = os.environ.get("PWD", "")
        same = os.path.isabs(named) and os.path.exists(named) and os.path.samefile(named, ".")
        return named if same else os.getcwd()
    except OSError as error:
        raise LaunchError(f"cannot use the working directory: {error.strerror}") from None


class Startup:
    def __init__(self, options: Options, plan: Plan, fleet: Fleet, console: Console) -> None:
        self._options = options
        self._plan = plan
        self._fleet = fleet
        self._console = console
        self._links: dict[Place, Link] = {}
        self._facts: dict[Place, Message] = {}
        self._places: dict[Process, Place] = {}
        self._state_file = ""
        self._tolerance = Tolerance.of(plan.variables, plan.local_task is None)
        self._network = Network(plan, self._facts, self._ask)
        self._meeting = Meeting(options, plan, self._facts, self._ask)
        self._node_places = list(dict.fromkeys([*plan.workers.values(), *plan.servers.values()]))

    def _ask(self, op: str, requests: dict[Place, Message]) -> dict[Place, Message]:
        replies = self._fleet.ask(op, {self._links[p]: fields for p, fields in requests.items()})
        return {place: replies[self._links[place]] for place in requests}

    def _connect(self) -> None:
        places = self._plan.places()
        if self._options.sync_dst_dir and None not in places:
            places.append(None)
        for place in places:
            argv = ssh.agent_command(self._options, place) if place else LOCAL_AGENT
            link = self._links[place] = self._fleet.connect(
                self._plan.label(place), argv, bool(place)
            )
            link.redial_pauses = ssh.redial_pauses(len(places))
        self._fleet.replies(list(self._links.values()))

    def _prepare(self) -> None:
        copy_to = self._options.sync_dst_dir
        path = self._options.env.get("PATH", os.environ.get("PATH", os.defpath))
        requests = {
            place: {
                "directory": copy_to if place and copy_to else working_directory(),
                "create": bool(place and copy_to),
                "variables": self._plan.variables,
                "path": ":".join([path, *own_folders()]),
            }
            for place in self._links
        }
        self._facts.update(self._ask("prepare", requests))
        hint = "" if copy_to else " (--sync-dst-dir copies this one to every host)"
        fail_with(
            [
                f"{self._plan.label(place)} cannot use the directory"
                f" {requests[place]['directory']}: {facts['error']}{hint}"
                for place, facts in self._facts.items()
                if "error" in facts
            ]
        )

    def _provide_secret(self, secret: str) -> None:
        replies = self._ask("provide_secret", {place: {"secret": secret} for place in self._links})
        fail_with(
            [
                f"cannot copy PSKV_SECRET_FILE to {self._plan.label(place)}: {reply['error']}"
                for place, reply in replies.items()
                if "error" in reply
            ]
        )

    def _copy_directory(self) -> None:
        copies = {
            Process(COPIER, None, self._plan.label(None), f"rsync to {place}"): place
            for place in self._node_places
            if place
        }
        job = Job(self._fleet, self._console, dict.fromkeys(copies, self._links[None]))
        for process, host in copies.items():
            directory, pauses = self._facts[host]["directory"], ssh.redial_pauses(len(copies))
            job.start(process, *ssh.rsync_command(self._options, host, directory, pauses))
        job.wait_for_processes()
        job.conclude(self._options.stop_timeout)

    def _find_programs(self) -> None:
        programs = {
            self._options.command[0]: [self._options.env_worker.get("PATH")],
            _SCHEDULER_PROGRAM: [*own_folders(), None],
            _SERVER_PROGRAM: [*own_folders(), None],
        }
        if self._options.serve:
            programs[LOADER_PROGRAM] = [*own_folders(), None]
        request = {"programs": programs, "version_of": _SERVER_PROGRAM if any(self._links) else ""}
        for place, reply in self._ask("find", dict.fromkeys(self._links, request)).items():
            self._facts[place].update(reply)
        needs = [(place, self._options.command[0]) for place in self._plan.workers.values()]
        needs += [(place, _SERVER_PROGRAM) for place in self._plan.servers.values()]
        problems = [self._lacks(place, program) for place, program in dict.fromkeys(needs)]
        fail_with(problems, NOT_FOUND)

    def _lacks(self, place: Place, program: str) -> str:
        facts, host = self._facts[place], self._plan.label(place)
        if facts["found"][program]:
            return ""
        if program in facts["present"]:
            return f"{program} on {host} is not an executable file"
        if program in (_SCHEDULER_PROGRAM, _SERVER_PROGRAM) or self._options.serve:
            return f"{program} is not found on {host}, beside pskv-launch or on the PATH"
        return f"{program}: command not found on {host}"

    def _check_versions(self) -> None:
        versions = [(p, facts["version"]) for p, facts in self._facts.items() if facts["version"]]
        fail_with(
            [
                f'{self._plan.label(place)} has another version: "{version}",'
                f' while {self._plan.label(versions[0][0])} has "{versions[0][1]}"'
                for place, version in versions
                if version != versions[0][1]
            ]
        )

    def _probe(self, place: Place) -> tuple[str, str]:
        """An address of the place that every host can reach, or else why there is none."""
        others = self._network.apart_from(place, self._node_places)
        if not others:
            return LOOPBACK, ""
        best, port, missed = self._network.best_address(
            place, self._plan.port, others, _SCHEDULER_PROBE_S
        )
        if not missed:
            return best, ""
        tried = ", ".join(self._network.candidates(place)) or "no address"
        return "", (
            f"{', '.join(map(self._plan.label, missed))} cannot reach a scheduler on"
            f" {self._plan.label(place)} (tried port {port} of {tried}): open a port and pin it"
            " with --scheduler-port, or give --scheduler-address"
        )

    def _place_scheduler(self) -> tuple[Place, str]:
        """The first place that can run the scheduler, and its address. Host names often mislead."""
        problems = []
        for place in self._plan.scheduler_places:
            address = self._plan.address
            problem = self._lacks(place, _SCHEDULER_PROGRAM)
            status = NOT_FOUND if problem else 1
            if not problem and not address:
                problem = self._network.missing_interface(place)
            if not problem and not address:
                address, problem = self._probe(place)
            if address and not problem:
                return place, address
            problems.append(problem)
        raise LaunchError("\n".join(problems), status)

    def _ask_task_0(self) -> int:
        """Waits for the scheduler, which has the port that task 0 chose for torch.distributed."""
        plan = self._plan
        [(rank, place)] = plan.workers.items()
        fail_with([self._lacks(place, _SCHEDULER_PROGRAM)], NOT_FOUND)
        variables = plan.node_variables(WORKER, rank, place)
        port = plan.public_port or plan.port
        variables.update(DMLC_PS_ROOT_URI=plan.address, DMLC_PS_ROOT_PORT=str(port))
        process = Process(TASK, rank, plan.label(place))
        job = Job(self._fleet, self._console, {process: self._links[place]})
        argv = [self._facts[place]["found"][_SCHEDULER_PROGRAM], "master-port"]
        job.start(process, argv, {**variables, **self._options.env_worker})
        job.wait_for_processes()
        job.conclude(self._options.stop_timeout)
        return job.master_port

    def _threads(self, process: Process, place: Place) -> dict[str, str]:
        """A share of the host's cores, unless the user has chosen."""
        facts = self._facts[place]
        if process.role != WORKER or "OMP_NUM_THREADS" in facts["variable_names"]:
            return {}
        assert process.rank is not None
        sharers = self._plan.local_rank(process.rank)[1]
        # An engine may have bound this task to its own share already.
        shared = (os.cpu_count() or 1) if self._plan.local_task else facts["cores"]
        shared = min(shared, facts["cpu_quota"] or shared)
        return {"OMP_NUM_THREADS": str(max(1, min(facts["cores"], shared // sharers)))}

    def _note_if_absent(self, directory: str) -> None:
        if not os.path.exists(directory):
            self._console.note(f"waiting for {directory!r}, which does not exist yet")
        elif not glob.glob(glob.escape(directory) + "/checkpoint-*") and not os.path.exists(
            os.path.join(directory, "manifest.json")
        ):
            self._console.note(f"waiting for a checkpoint in {directory!r}, which has none yet")

    def _start(self, job: Job, process: Process, place: Place, address: str, port: int) -> None:
        found = self._facts[place]["found"]
        flags = ["--events", "--supervised"]
        if self._plan.local_task and self._meeting.port:
            flags.append(f"--master-port={self._meeting.port}")
        argv, own = {
            SCHEDULER: ([found[_SCHEDULER_PROGRAM], *flags], {}),
            SERVER: ([found[_SERVER_PROGRAM]], self._options.env_server),
            WORKER: (self._options.command, self._options.env_worker),
        }[process.role]
        if process.role == WORKER and self._options.serve:
            argv = [found[LOADER_PROGRAM], *argv[1:]]
        variables = self._plan.node_variables(process.role, process.rank, place)
        variables.update(DMLC_PS_ROOT_URI=address, DMLC_PS_ROOT_PORT=str(port))
        variables.update(self._meeting.variables(process, place, self._tolerance.max_restarts))
        if process.role == SCHEDULER and self._state_file:
            variables["PSKV_STATE_FILE"] = self._state_file
        self._places[process] = place
        job.start(process, argv, {**variables, **self._threads(process, place), **own})

    def _restart(self, job: Job, address: str, process: Process) -> bool:
        """Restarts a process on its host or, if that is lost, on its role's least busy one."""
        plan = self._plan
        place = self._places[process]
        if self._links[place].lost:
            like = plan.workers if process.role == WORKER else plan.servers
            places = [each for each in like.values() if not self._links[each].lost]
            if not places:
                return False
            place = min(places, key=list(self._places.values()).count)
        port = job.port or plan.port
        job.move(process, self._links[place])
        own_port = process.role == SCHEDULER
        self._start(job, process, place, address, port if own_port else plan.public_port or port)
        return True

    def _check_hosts(self) -> None:
        self._connect()
        self._prepare()
        if self._plan.secret_in_file:
            self._provide_secret(self._plan.secret_in_file)
        fail_with(map(self._network.missing_interface, self._node_places))
        if self._options.sync_dst_dir:
            self._copy_directory()
        self._find_programs()
        self._check_versions()

    def run(self) -> None:
        """Returns when the job has succeeded, and raises its first cause otherwise."""
        plan = self._plan
        self._check_hosts()
        nodes = {
            Process(role, rank, plan.label(place)): place
            for role, places in ((SERVER, plan.servers), (WORKER, plan.workers))
            for rank, place in places.items()
        }
        scheduler: dict[Process, Place] = {}
        address = plan.address or ""
        if plan.scheduler_places:
            place, address = self._place_scheduler()
            scheduler[Process(SCHEDULER, None, plan.label(place))] = place
        if not self._options.no_torchrun_variables:
            self._meeting.arrange(self._network, self._ask_task_0)
        links = {process: self._links[place] for process, place in {**scheduler, **nodes}.items()}
        job = Job(self._fleet, self._console, links)

        limit_s = patience_s(plan.variables)
        whole = len(plan.workers) == plan.num_workers
        restart = functools.partial(self._restart, job, address)
        job.tolerate(self._tolerance, restart, timeout_s(plan.variables))
        for process, place in scheduler.items():
            if self._tolerance.covers(SCHEDULER) and not plan.variables.get("PSKV_STATE_FILE"):
                folder = self._ask("make_scratch", {place: {}})[place]
                fail_with([folder.get("error", "")])
                self._state_file = f"{folder['path']}/scheduler.state"
            self._start(job, process, place, address, plan.port)
        if not scheduler or job.wait_for_scheduler(limit_s):
            port = plan.public_port or job.port or plan.port
            if self._options.serve:
                self._console.note(
                    f"observers attach with DMLC_PS_ROOT_URI={address} DMLC_PS_ROOT_PORT={port}"
                )
                if nodes and all(place is None for place in nodes.values()):
                    self._note_if_absent(os.path.abspath(self._options.serve))
            for process, place in nodes.items():
                self._start(job, process, place, address, port)
            job.wait_for_workers(limit_s, whole)
        job.conclude(self._options.stop_timeout, whole)
