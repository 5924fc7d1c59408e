"""The command line."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from . import __version__, hosts
from .errors import USAGE, LaunchError

_MAX_WORKERS = 16384
MAX_SERVERS = 1024
LOADER_PROGRAM = "pskv-worker"
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)

# The options that only some launchers take.
_LAUNCHERS_OF = {
    "hostfile": ("ssh", "mpi"),
    "server_hostfile": ("ssh",),
    "sync_dst_dir": ("ssh",),
    "ssh_option": ("ssh",),
    "ssh_config": ("ssh",),
    "ssh_identity": ("ssh",),
    "ssh_port": ("ssh",),
    "scheduler_host": ("ssh",),
    "engine_option": ("slurm", "mpi"),
    "max_restarts": ("local", "ssh"),
    "min_workers": ("local", "ssh"),
    "serve": ("local", "ssh"),
}


@dataclass
class Options:
    launcher: str
    num_workers: int | None
    num_servers: int | None
    command: list[str]
    hostfile: str | None
    server_hostfile: str | None
    sync_dst_dir: str | None
    env: dict[str, str]
    env_worker: dict[str, str]
    env_server: dict[str, str]
    scheduler_port: int | None
    server_ports: str | None
    interface: str | None
    http: str | None
    scheduler_host: str | None
    scheduler_address: tuple[str, int | None] | None
    ssh_option: list[str]
    ssh_config: str | None
    ssh_identity: str | None
    ssh_port: int | None
    engine_option: list[str]
    no_torchrun_variables: bool
    no_prefix: bool
    log_dir: str | None
    stop_timeout: float
    dry_run: bool
    replicas: int | None
    max_restarts: int | None
    min_workers: int | None
    serve: str | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"{message} (see pskv-launch --help)", USAGE)


def _bounded(text: str, what: str, high: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 0 < int(text) <= high:
        raise argparse.ArgumentTypeError(f'expected {what} from 1 to {high}, found "{text}"')
    return int(text)


def _workers(text: str) -> int:
    return _bounded(text, "a number", _MAX_WORKERS)


def _servers(text: str) -> int:
    return _bounded(text, "a number", MAX_SERVERS)


def _restarts(text: str) -> int:
    return 0 if text == "0" else _bounded(text, "0, or a number", 10**9 - 1)


def _port(text: str) -> int:
    return _bounded(text, "a port", hosts.MAX_PORT)


def _ports(text: str) -> str:
    first, dash, last = text.partition("-")
    if _port(first) > _port(last if dash else first):
        raise argparse.ArgumentTypeError(f'the range "{text}" is backwards')
    return text


def _address(text: str) -> tuple[str, int | None]:
    try:
        name, port = hosts.split_port(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name, None if port is None else _port(str(port))


def _http(text: str) -> str:
    match = re.fullmatch(r"(?:\[[^]]+\]|[^:]+):([0-9]{1,5})", text)
    if text != "off" and not (match and int(match[1]) <= hosts.MAX_PORT):
        raise argparse.ArgumentTypeError(f'expected HOST:PORT or off, found "{text}"')
    return text


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'expected a number of seconds, found "{text}"')


def _directory(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected a directory")
    return f"./{text}" if text.startswith("-") else text


def _add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job").add_argument
    add("-n", "--num-workers", type=_workers, metavar="N", help="how many workers run the command")
    add("-s", "--num-servers", type=_servers, metavar="N", help="how many servers (default: -n)")
    add(
        "--serve",
        type=_directory,
        metavar="DIR",
        help="train nothing, and give observers the newest checkpoint in DIR; -s is 1 by default",
    )
    add(
        "--launcher",
        choices=("local", "ssh", "env", "slurm", "mpi"),
        help="default: ssh with -H, else local. env is one task of srun, mpirun, torchrun or"
        " Kubernetes; slurm and mpi run srun or mpirun to make those tasks",
    )
    for flag, whom in (("", "every process"), ("-worker", "workers"), ("-server", "servers")):
        text = f"set a variable for {whom}; with no value, pass it on from here"
        add(f"--env{flag}", action="append", default=[], metavar="NAME[=VALUE]", help=text)
    add(
        "--no-torchrun-variables",
        action="store_true",
        help="give workers no RANK, WORLD_SIZE, MASTER_PORT and the like, so that a framework runs"
        " as a single process in each",
    )
    add("--no-prefix", action="store_true", help='print output without "[worker 0] "')
    add("--log-dir", metavar="DIR", help="also write each process's output to a file there")
    add(
        "--stop-timeout",
        type=_seconds,
        metavar="SECONDS",
        help="how long workers may take to exit after SIGTERM (default: PSKV_STOP_TIMEOUT, or 25)",
    )
    add("--dry-run", action="store_true", help="print what would run where, and start nothing")
    add(
        "--engine-option",
        action="append",
        default=[],
        metavar="WORD",
        help="a word for srun or mpirun, as in --engine-option=--gpus-per-task=1",
    )


def _add_failure_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("surviving failures").add_argument
    add(
        "--replicas",
        type=int,
        choices=(1, 2),
        help="copies of each partition; with 2, a server may die (default: 1)",
    )
    add(
        "--max-restarts",
        type=_restarts,
        metavar="N",
        help="how often, in all, to restart a worker, a replicated server or the scheduler"
        " (default: 0, or 100 with --serve)",
    )
    add(
        "--min-workers",
        type=_workers,
        metavar="M",
        help="go on without dead workers while M remain (default: -n)",
    )


def _add_ssh_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hosts").add_argument
    add("-H", "--hostfile", metavar="FILE", help="a line for each: [user@]host[:port] [slots=N]")
    add("--server-hostfile", metavar="FILE", help="hosts for the servers (default: those of -H)")
    add("--sync-dst-dir", metavar="DIR", help="rsync this directory to DIR on each host; run there")
    add("--ssh-option", action="append", default=[], metavar="KEY=VALUE", help="for ssh -o")
    add("--ssh-config", metavar="FILE", help="for ssh -F")
    add("--ssh-identity", metavar="FILE", help="for ssh -i")
    add("--ssh-port", type=_port, metavar="PORT", help="for hosts that do not give their own")


def _add_network_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("network").add_argument
    add(
        "--scheduler-port",
        type=_port,
        metavar="PORT",
        help="the port that the scheduler listens on (default: a free one)",
    )
    add("--server-ports", type=_ports, metavar="A[-B]", help="ports that servers may listen on")
    add(
        "--interface",
        metavar="NAME|SUBNET",
        help="the network to use on every host: an interface, or a subnet such as 10.1.0.0/16",
    )
    add(
        "--http",
        type=_http,
        metavar="HOST:PORT",
        help="where the scheduler serves the dashboard, or off (default: a free port on loopback);"
        " any other host needs PSKV_HTTP_TOKEN",
    )
    add(
        "--scheduler-host",
        metavar="HOST",
        help="the ssh destination that runs the scheduler (default: here if all hosts can reach"
        " this machine, else server 0's host)",
    )
    add(
        "--scheduler-address",
        type=_address,
        metavar="ADDRESS[:PORT]",
        help="where nodes find the scheduler, such as a proxy (default: found by trying)",
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pskv-launch",
        usage="pskv-launch -n N [-s N] [-H FILE] [OPTION...] COMMAND [ARGUMENT...]\n"
        "       pskv-launch --serve DIR [-s N] [-H FILE] [OPTION...]",
        description="Runs a scheduler, servers, and COMMAND once for each worker."
        " All that follows COMMAND belongs to it.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pskv-launch {__version__}")
    # MXNet's flag for sending by priority, which pskv always does.
    parser.add_argument("--p3", action="store_true", help=argparse.SUPPRESS)
    _add_job_options(parser)
    _add_failure_options(parser)
    _add_ssh_options(parser)
    _add_network_options(parser)
    return parser


def _split(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[list[str], list[str]]:
    """Our words and the command's. argparse must not see the latter: it would read some."""
    takes_value = {
        flag for action in parser._actions if action.nargs != 0 for flag in action.option_strings
    }
    index = 0
    while index < len(argv) and argv[index].startswith("-"):
        if argv[index] == "--":
            return argv[:index], argv[index + 1 :]
        index += 2 if argv[index] in takes_value else 1
    return argv[:index], argv[index:]


def _variables(words: list[str], flag: str, environment: Mapping[str, str]) -> dict[str, str]:
    variables = {}
    for word in words:
        # MXNet writes NAME:VALUE.
        match = re.fullmatch(r"([A-Za-z_][A-Za-z0-9_.]*)(?:[=:](.*))?", word, re.DOTALL)
        if not match:
            raise LaunchError(f'{flag}: expected NAME or NAME=VALUE, found "{word}"', USAGE)
        name, value = match.groups()
        if value is None and name not in environment:
            raise LaunchError(f"{flag} {name}: that variable is not set here", USAGE)
        variables[name] = environment[name] if value is None else value
    return variables


def _command(words: list[str], variables: dict[str, str]) -> list[str]:
    """Takes two forms that MXNet's shell allowed: leading assignments, and one quoted line."""
    while len(words) > 1 and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        variables[assignment[1]] = assignment[2]
        words = words[1:]
    if len(words) == 1 and re.search(r"\s", words[0]) and not os.path.exists(words[0]):
        return ["/bin/sh", "-c", words[0]]
    if not words or not words[0] or _ASSIGNMENT.fullmatch(words[0]):
        raise LaunchError("no command is given, as in: pskv-launch -n 2 python train.py", USAGE)
    return words


def _check_serving(parser: argparse.ArgumentParser, options: Options, command: list[str]) -> None:
    if command:
        parser.error(f'--serve runs no command, found "{command[0]}": start observers yourself')
    for key in ("num_workers", "min_workers", "no_torchrun_variables"):
        if getattr(options, key):
            flag = "-n" if key == "num_workers" else "--" + key.replace("_", "-")
            parser.error(f"{flag} makes no sense with --serve, as a serving job has no workers")


def parse(argv: list[str], environment: Mapping[str, str]) -> Options:
    parser = _parser()
    ours, command = _split(parser, argv)
    values = vars(parser.parse_args(ours))
    del values["p3"]
    launcher = values["launcher"] = values["launcher"] or ("ssh" if values["hostfile"] else "local")
    for key, launchers in _LAUNCHERS_OF.items():
        if values[key] and launcher not in launchers:
            flag = "--" + key.replace("_", "-")
            parser.error(f"{flag} needs --launcher {' or '.join(launchers)}, not {launcher}")
    for key in ("env", "env_worker", "env_server"):
        values[key] = _variables(values[key], "--" + key.replace("_", "-"), environment)
    if values["stop_timeout"] is None:
        try:
            text = {**environment, **values["env"]}.get("PSKV_STOP_TIMEOUT")
            values["stop_timeout"] = _seconds(text or "25")
        except argparse.ArgumentTypeError as error:
            parser.error(f"PSKV_STOP_TIMEOUT: {error}")
    if values["serve"]:
        options = Options(command=[LOADER_PROGRAM, "serve", values["serve"]], **values)
        _check_serving(parser, options, command)
        options.num_workers, options.no_torchrun_variables = 1, True
    else:
        options = Options(command=_command(command, values["env_worker"]), **values)
    if launcher in ("local", "ssh") and options.num_workers is None:
        parser.error("-n, the number of workers, is required")
    if launcher == "ssh" and not options.hostfile:
        parser.error("--launcher ssh needs -H, a hosts file")
    if options.replicas == 2 and (options.num_servers or options.num_workers) == 1:
        parser.error("--replicas 2 needs at least 2 servers: give -s 2")
    if (options.min_workers or 0) > (options.num_workers or 0):
        parser.error(f"--min-workers is more than the {options.num_workers} workers of -n")
    return options
