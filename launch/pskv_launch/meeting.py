"""Arranges for the workers to meet in torch.distributed. They may never do so, so an address or a
port that cannot be found fails no job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable

from . import torchrun
from .channel import Message
from .machine import is_loopback
from .network import Ask, Network
from .options import Options
from .outcome import WORKER, Process
from .plan import LOOPBACK, Place, Plan

# The kernel sends a lost packet again after 1 s. A job behind a firewall waits for all of this.
_PROBE_S = 1.25


class Meeting:
    def __init__(
        self, options: Options, plan: Plan, facts: Mapping[Place, Message], ask: Ask
    ) -> None:
        self._options = options
        self._plan = plan
        self._facts = facts
        self._ask = ask
        self._has_chosen_network = bool(plan.variables.get("DMLC_INTERFACE"))
        self._run: torchrun.Run | None = None
        self._interfaces: dict[Place, str] = {}
        self._has_accelerator: dict[Place, bool] = {}

    @property
    def port(self) -> int:
        """The port that was chosen, or 0."""
        return self._run.port if self._run else 0

    def arrange(self, network: Network, ask_task_0: Callable[[], int]) -> None:
        """Finds worker 0's address and port, and the interfaces. Without it, workers get none of
        the variables."""
        address = self._plan.first_host or self._address(network)
        self._run = torchrun.Run(self._plan.variables["PSKV_JOB"], address, self._port(ask_task_0))
        places = set(self._plan.workers.values())
        self._has_accelerator = self._find_accelerators(places)
        if self._has_chosen_network:
            self._interfaces = {p: next(iter(network.chosen_addresses(p).values())) for p in places}
        elif not is_loopback(address):
            # Gloo tells the other workers to come to the address of its host's name.
            replies = self._ask("correct_name", {place: {"peer": address} for place in places})
            self._interfaces = {place: reply["interface"] for place, reply in replies.items()}

    def variables(self, process: Process, place: Place, max_restarts: int) -> dict[str, str | None]:
        """What to set for the process, and with None to remove."""
        facts, wanted = self._facts[place], {}
        if process.role == WORKER and process.rank is not None and self._run:
            seat, interface = self._plan.seat(process.rank), self._interfaces.get(place, "")
            wanted = {
                **torchrun.standard(seat, self._run, process.restarts, max_restarts),
                **torchrun.for_frameworks(seat, self._has_accelerator[place]),
                **torchrun.for_interface(interface, self._has_chosen_network),
            }
        return torchrun.changes(wanted, facts["variable_names"], self._dropped(place, process.role))

    def _dropped(self, place: Place, role: str) -> list[str]:
        """Those of torchrun's variables that a process would inherit, and must not."""
        if role == WORKER and self._plan.under_torchrun and not self._options.no_torchrun_variables:
            return []
        return torchrun.stale(set(self._facts[place]["variable_names"]) - set(self._options.env))

    def _address(self, network: Network) -> str:
        """If the other workers reach none of worker 0's addresses, it is the likeliest."""
        place = self._plan.workers[0]
        others = network.apart_from(place, self._plan.workers.values())
        candidates = network.candidates(place) if others else []
        if len(candidates) > 1:
            return network.best_address(place, 0, others, _PROBE_S)[0]
        return next(iter(candidates), LOOPBACK)

    def _has_port_already(self, place: Place) -> bool:
        kept = set(self._facts[place]["variable_names"]) - set(self._dropped(place, WORKER))
        return "MASTER_PORT" in {*kept, *self._options.env_worker}

    def _port(self, ask_task_0: Callable[[], int]) -> int:
        places = list(self._plan.workers.values())
        if self._plan.under_torchrun or all(map(self._has_port_already, places)):
            return 0
        if 0 not in self._plan.workers:
            return ask_task_0()
        reply = self._ask("claim_port", {places[0]: {"ports": torchrun.ports_to_try()}})[places[0]]
        return reply["port"] or 0

    def _find_accelerators(self, places: set[Place]) -> dict[Place, bool]:
        name, variables = self._options.command[0], self._options.env_worker
        requests = {
            place: {"program": self._facts[place]["found"][name], "variables": variables}
            for place in places
        }
        return {p: reply["found"] for p, reply in self._ask("find_accelerator", requests).items()}
