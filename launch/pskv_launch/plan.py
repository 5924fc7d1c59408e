"""What runs where, and with which variables."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import math
import os
import secrets
import shlex
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional

from . import hosts, machine
from .errors import USAGE, LaunchError
from .hosts import Host
from .options import MAX_SERVERS, Options
from .outcome import SCHEDULER, SERVER, WORKER
from .torchrun import Seat

# A Place of None is this machine, without ssh.
Place = Optional[Host]

LOOPBACK = "127.0.0.1"
SECRET_CHARACTERS = 32
_DEFAULT_TIMEOUT_S = 30.0
_MIN_PATIENCE_S = 10.0
_SERVING_RESTARTS = 100

# What ssh hosts get from the launcher's environment, beside PATH and every PSKV_ variable.
_FORWARDED = (
    "DMLC_INTERFACE",
    "KMP_AFFINITY",
    "LD_LIBRARY_PATH",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "PYTHONPATH",
    "PYTHONUNBUFFERED",
)


@dataclass
class Plan:
    """The whole job, or under an engine this task's part of it."""

    num_workers: int
    num_servers: int
    workers: dict[int, Place]
    servers: dict[int, Place]
    # Where the scheduler may run, in order of preference; empty if it is another task's.
    scheduler_places: list[Place]
    port: int
    # Where nodes find the scheduler, if that is known before it starts.
    address: str | None
    public_port: int | None
    variables: dict[str, str]
    # Under an engine: this task's local rank, and the number of tasks on its host.
    local_task: tuple[int, int] | None = None
    # Under an engine: this task's host among the job's, and their number.
    task_host: tuple[int, int] | None = None
    # Under an engine: the address of task 0's host.
    first_host: str = ""
    under_torchrun: bool = False
    # What the user's PSKV_SECRET_FILE holds, for hosts that do not have that file.
    secret_in_file: str | None = field(default=None, repr=False)

    def places(self) -> list[Place]:
        everywhere = [*self.scheduler_places, *self.workers.values(), *self.servers.values()]
        return list(dict.fromkeys(everywhere))

    def label(self, place: Place) -> str:
        return str(place or self.variables.get("PSKV_HOST_NAME") or socket.gethostname())

    @functools.cached_property
    def _workers_at(self) -> dict[Place, list[int]]:
        ranks: dict[Place, list[int]] = {}
        for rank, place in self.workers.items():
            ranks.setdefault(place, []).append(rank)
        return ranks

    def local_rank(self, rank: int) -> tuple[int, int]:
        """A worker's number on its host, and how many workers are there."""
        neighbours = self._workers_at[self.workers[rank]]
        return self.local_task or (neighbours.index(rank), len(neighbours))

    def seat(self, rank: int) -> Seat:
        places = list(self._workers_at)
        host = self.task_host or (places.index(self.workers[rank]), len(places))
        return Seat(rank, self.num_workers, *self.local_rank(rank), *host)

    def node_variables(self, role: str, rank: int | None, place: Place) -> dict[str, str | None]:
        """A process's own variables. None removes one that a surrounding job may have left."""
        variables: dict[str, str | None] = {
            "DMLC_ROLE": role,
            "DMLC_NUM_WORKER": str(self.num_workers),
            "DMLC_NUM_SERVER": str(self.num_servers),
            "DMLC_WORKER_ID": str(rank) if role == WORKER else None,
            "DMLC_SERVER_ID": str(rank) if role == SERVER else None,
            "PSKV_HOST_NAME": self.label(place),
            "PSKV_LOCAL_RANK": None,
            "PSKV_LOCAL_SIZE": None,
        }
        if "PSKV_SECRET" in self.variables:
            variables["PSKV_SECRET_FILE"] = None
        elif "PSKV_SECRET_FILE" in self.variables:
            variables["PSKV_SECRET"] = None
        if role == WORKER and rank is not None:
            variables["PSKV_LOCAL_RANK"], variables["PSKV_LOCAL_SIZE"] = map(
                str, self.local_rank(rank)
            )
        return variables

    def describe(self, command: list[str]) -> str:
        choices = " or ".join(map(self.label, self.scheduler_places))
        lines = [f"{SCHEDULER} on {choices}: pskv-scheduler"] if choices else []
        for rank, place in self.servers.items():
            lines.append(f"{SERVER} {rank} on {self.label(place)}: pskv-server")
        for rank, place in self.workers.items():
            local = "local rank {} of {}".format(*self.local_rank(rank))
            lines.append(f"{WORKER} {rank} on {self.label(place)} ({local}): {shlex.join(command)}")
        if self.address and (self.public_port or self.port):
            lines.append(f"nodes dial {self.address} port {self.public_port or self.port}")
        return "\n".join(lines)


def _check_secret(secret: str, origin: str) -> None:
    if len(os.fsencode(secret)) < SECRET_CHARACTERS or "\0" in secret:
        raise LaunchError(
            f"the secret in {origin} must be text of {SECRET_CHARACTERS} characters or more:"
            " make one with `openssl rand -hex 32`",
            USAGE,
        )


def read_secret_file(variables: Mapping[str, str]) -> str | None:
    """The secret in PSKV_SECRET_FILE. It stays out of the variables, which programs log."""
    if not (path := variables.get("PSKV_SECRET_FILE")):
        return None
    try:
        secret = machine.read_secret(path)
    except OSError as error:
        raise LaunchError(f"cannot read PSKV_SECRET_FILE {path}: {error.strerror}", USAGE) from None
    _check_secret(secret, path)
    return secret


def job_variables(options: Options, environment: Mapping[str, str]) -> dict[str, str]:
    """What every process of the job is given, whichever host it is on."""
    variables = {
        name: value
        for name, value in environment.items()
        if name.startswith("PSKV_") or name in _FORWARDED
    }
    variables.setdefault("PYTHONUNBUFFERED", "1")
    variables.update(options.env)
    variables["PSKV_STOP_TIMEOUT"] = f"{options.stop_timeout:g}"
    for name in ("replicas", "max_restarts", "min_workers"):
        if (number := getattr(options, name)) is not None:
            variables[f"PSKV_{name.upper()}"] = str(number)
    if options.interface:
        variables["DMLC_INTERFACE"] = options.interface
    subnet_of(variables.get("DMLC_INTERFACE", ""))  # refuses a malformed one before anything starts
    if options.http:
        variables["PSKV_HTTP"] = options.http
    if options.server_ports:
        variables["PSKV_SERVER_PORTS"] = options.server_ports
    secret, path = variables.pop("PSKV_SECRET", ""), variables.pop("PSKV_SECRET_FILE", "")
    if secret:
        _check_secret(secret, "PSKV_SECRET")
        variables["PSKV_SECRET"] = secret
    elif path:
        variables["PSKV_SECRET_FILE"] = str(Path(path).absolute())
    return variables


def subnet_of(interface: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    """The subnet, or None for the name of an interface, which can have no slash."""
    if "/" not in interface:
        return None
    with contextlib.suppress(ValueError):
        # The servers take a length after the slash, and no mask.
        if interface.partition("/")[2].isdecimal():
            return ipaddress.ip_network(interface, strict=False)
    message = f'expected an interface, or a subnet such as 10.1.0.0/16, found "{interface}"'
    raise LaunchError(message, USAGE)


def add_fresh_identity(variables: dict[str, str]) -> None:
    if "PSKV_SECRET_FILE" not in variables:
        variables.setdefault("PSKV_SECRET", secrets.token_hex(32))
    variables["PSKV_JOB"] = variables.get("PSKV_JOB") or secrets.token_hex(8)


def _add_serving_variables(options: Options, variables: dict[str, str]) -> None:
    """No observer could learn a fresh secret, so by default the nodes use the user's own."""
    if options.hostfile and variables.keys().isdisjoint(("PSKV_SECRET", "PSKV_SECRET_FILE")):
        raise LaunchError(
            "--serve over ssh needs a secret that observers know too: set PSKV_SECRET_FILE or"
            " PSKV_SECRET, made with `openssl rand -hex 32`",
            USAGE,
        )
    variables["PSKV_SERVE"] = "1"
    variables["PSKV_MAX_RESTARTS"] = variables.get("PSKV_MAX_RESTARTS") or str(_SERVING_RESTARTS)
    variables.pop("PSKV_MIN_WORKERS", None)


def timeout_s(variables: Mapping[str, str]) -> float:
    """PSKV_TIMEOUT, or the default if it is malformed: the nodes themselves refuse that."""
    try:
        seconds = float(variables.get("PSKV_TIMEOUT", _DEFAULT_TIMEOUT_S))
    except ValueError:
        return _DEFAULT_TIMEOUT_S
    return seconds if math.isfinite(seconds) else _DEFAULT_TIMEOUT_S


def patience_s(variables: Mapping[str, str]) -> float:
    """How long a host may be silent."""
    return max(timeout_s(variables), _MIN_PATIENCE_S)


def whole_job(options: Options, environment: Mapping[str, str]) -> Plan:
    """The plan of the local and ssh launchers."""
    assert options.num_workers
    num_servers = options.num_servers or min(options.num_workers, MAX_SERVERS)
    workers: list[Place] = [None] * options.num_workers
    servers: list[Place] = [None] * num_servers
    scheduler_places: list[Place] = [None]
    address, public_port = options.scheduler_address or (None, None)
    if options.hostfile:
        entries = hosts.read(options.hostfile)
        server_entries = hosts.read(options.server_hostfile) if options.server_hostfile else None
        placed = hosts.place(entries, server_entries, options.num_workers, num_servers)
        workers, servers = [*placed[0]], [*placed[1]]
        if options.serve and not server_entries:
            workers = servers[:1]
        if options.scheduler_host:
            scheduler_places = [hosts.parse_one(options.scheduler_host, "--scheduler-host")]
        elif not address:
            scheduler_places.append(servers[0])
    variables = job_variables(options, environment)
    if options.serve:
        _add_serving_variables(options, variables)
    else:
        add_fresh_identity(variables)
    return Plan(
        num_workers=options.num_workers,
        num_servers=num_servers,
        workers=dict(enumerate(workers)),
        servers=dict(enumerate(servers)),
        scheduler_places=scheduler_places,
        port=options.scheduler_port or public_port or 0,
        address=address,
        public_port=public_port,
        variables=variables,
        secret_in_file=read_secret_file(variables),
    )
