"""Arranges for the workers to meet in torch.distributed. They may never do so, so what cannot be
arranged fails no job."""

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

# A job behind a firewall waits for all of this.
_PROBE_S = 0.5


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

    def arrange(self, network: Network, note: Callable[[str], None]) -> None:
        """Finds worker 0's address and port, and the interfaces. Without it, workers get none of
        the variables."""
        address = self._plan.first_host or self._address(network)
        self._run = torchrun.Run(self._plan.variables["PSKV_JOB"], address, self._port(note))
        places = set(self._plan.workers.values())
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
                **torchrun.for_frameworks(seat, facts["has_accelerator"]),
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

    def _port(self, note: Callable[[str], None]) -> int:
        plan = self._plan
        derived = torchrun.port_beside(plan.port)
        if 0 not in plan.workers:
            return derived
        place = plan.workers[0]
        kept = set(self._facts[place]["variable_names"]) - set(self._dropped(place, WORKER))
        ports = [derived] if plan.local_task else torchrun.ports_to_try()
        port: int | None = self._ask("claim_port", {place: {"ports": ports}})[place]["port"]
        if not port and "MASTER_PORT" not in {*kept, *self._options.env_worker}:
            note(
                f"port {derived}, the workers' MASTER_PORT, is in use on {plan.label(place)}:"
                " if they use torch.distributed, choose another with --env MASTER_PORT=N"
            )
        return port or derived
