"""The variables by which torch.distributed, and the frameworks above it, find the other workers."""

from __future__ import annotations

import contextlib
import json
import random
from collections.abc import Collection, Mapping, MutableMapping
from dataclasses import dataclass

MEETING_NAMES = ("MASTER_ADDR", "MASTER_PORT")
# These describe one process of one job, so a surrounding job's must not be inherited.
_SEAT_NAMES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "TORCHELASTIC_USE_AGENT_STORE",
)
_RUN_PREFIX = "pskv-"
# What a launcher has given to its worker, for a launcher that the worker runs.
_GIVEN = "_PSKV_TORCHRUN_VARIABLES"

# These are apart from schedulers' ports and from the kernel's ephemeral ones, so a port stays free
# however long worker 0 takes to listen on it.
_CHOSEN_PORTS = range(29600, 30000)


@dataclass(frozen=True)
class Seat:
    """A worker's place among all workers and among those of its host, and its host's place."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host_rank: int
    num_hosts: int


@dataclass(frozen=True)
class Run:
    """The job's name, and where worker 0 listens for the others. Port 0 stands for none."""

    job: str
    address: str
    port: int


def ports_to_try() -> list[int]:
    """The last, 0, stands for any."""
    return [*random.sample(_CHOSEN_PORTS, len(_CHOSEN_PORTS)), 0]


def standard(seat: Seat, run: Run, restarts: int, max_restarts: int) -> dict[str, str]:
    """What torchrun would set."""
    values = {
        "RANK": seat.rank,
        "WORLD_SIZE": seat.size,
        "LOCAL_RANK": seat.local_rank,
        "LOCAL_WORLD_SIZE": seat.local_size,
        "GROUP_RANK": seat.host_rank,
        "GROUP_WORLD_SIZE": seat.num_hosts,
        "ROLE_NAME": "default",
        "ROLE_RANK": seat.rank,
        "ROLE_WORLD_SIZE": seat.size,
        "MASTER_ADDR": run.address,
        **({"MASTER_PORT": run.port} if run.port else {}),
        # By this, Lightning knows to start no processes itself.
        "TORCHELASTIC_RUN_ID": _RUN_PREFIX + run.job,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
    }
    return {name: str(value) for name, value in values.items()}


def for_frameworks(seat: Seat, has_accelerator: bool) -> dict[str, str]:
    """Defaults without which Accelerate, Trainer or Lightning would train a copy in each worker."""
    variables = {}
    if seat.num_hosts > 1:
        variables["PL_TRAINER_NUM_NODES"] = variables["LT_NUM_NODES"] = str(seat.num_hosts)
    if seat.size > 1:
        variables["PL_TRAINER_DEVICES"] = str(seat.local_size)
    if seat.size > 1 and not has_accelerator:
        variables["ACCELERATE_USE_CPU"] = "true"
        # Fabric prefers this to the script's own `devices`, which on GPUs may say which to use.
        variables["LT_DEVICES"] = str(seat.local_size)
    return variables


def for_interface(name: str, chosen_by_user: bool) -> dict[str, str]:
    """Unless the user has chosen, NCCL finds its own way: it does not go by the host's name."""
    nccl = {"NCCL_SOCKET_IFNAME": f"={name}"} if chosen_by_user else {}
    return {"GLOO_SOCKET_IFNAME": name, **nccl} if name else {}


def stale(inherited: Collection[str]) -> list[str]:
    """The inherited names that are another job's. A user may export an address and a port for all
    workers, but not a rank."""
    names = _SEAT_NAMES + MEETING_NAMES if "RANK" in inherited else _SEAT_NAMES
    return [name for name in names if name in inherited]


def changes(
    wanted: Mapping[str, str], present: Collection[str], dropped: Collection[str]
) -> dict[str, str | None]:
    """What to set in an environment, and with None to remove. Names that stay keep their values."""
    given = {name: text for name, text in wanted.items() if name in dropped or name not in present}
    return {**dict.fromkeys(dropped), **given, _GIVEN: json.dumps(given) if given else None}


def forget_outer_job(environment: MutableMapping[str, str]) -> None:
    """Removes what an outer launcher gave to the worker that runs this one, unless a torchrun has
    come between. It would pass for an engine's variables, or for the user's."""
    given = environment.pop(_GIVEN, "")
    if environment.get("TORCHELASTIC_RUN_ID", "").startswith(_RUN_PREFIX):
        with contextlib.suppress(ValueError, TypeError):
            for name, text in dict(json.loads(given)).items():
                if environment.get(name) == text:
                    del environment[name]
