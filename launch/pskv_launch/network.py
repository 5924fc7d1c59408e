"""The addresses that the job's hosts have, and which of them other hosts reach."""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Iterable, Mapping
from typing import Callable

from .channel import Message
from .errors import LaunchError
from .machine import is_loopback
from .plan import Place, Plan, subnet_of

# Sends a request to the agent of each place, and returns their replies.
Ask = Callable[[str, dict[Place, Message]], dict[Place, Message]]


class Network:
    def __init__(self, plan: Plan, facts: Mapping[Place, Message], ask: Ask) -> None:
        self._plan = plan
        self._facts = facts
        self._ask = ask

    def chosen_addresses(self, place: Place) -> dict[str, str]:
        """All of the place's addresses, or the chosen network's, each with its interface."""
        wanted = self._plan.variables.get("DMLC_INTERFACE", "")
        subnet = subnet_of(wanted)
        return {
            address: name
            for name, address in self._facts[place]["addresses"]
            if (ipaddress.ip_address(address) in subnet if subnet else wanted in ("", name))
        }

    def missing_interface(self, place: Place) -> str:
        wanted = self._plan.variables.get("DMLC_INTERFACE")
        if not wanted or self.chosen_addresses(place):
            return ""
        host, addresses = self._plan.label(place), self._facts[place]["addresses"]
        if subnet_of(wanted):
            listed = ", ".join(f"{address} ({name})" for name, address in addresses)
            return f"{host} has no address in {wanted}: it has {listed}"
        names = ", ".join(dict.fromkeys(name for name, _ in addresses))
        return f'{host} has no interface "{wanted}" with an address: it has {names}'

    def candidates(self, place: Place) -> list[str]:
        """The place's addresses; first those that ssh is seen to use."""
        used = {word for facts in self._facts.values() for word in facts["ssh_connection"]}
        addresses = [each for each in self.chosen_addresses(place) if not is_loopback(each)]
        return sorted(addresses, key=lambda address: address not in used)

    def apart_from(self, place: Place, places: Iterable[Place]) -> list[Place]:
        """Those that do not share the place's loopback."""
        identity = self._facts[place]["identity"]
        return [p for p in dict.fromkeys(places) if self._facts[p]["identity"] != identity]

    def best_address(
        self, place: Place, port: int, others: list[Place], limit_s: float
    ) -> tuple[str, int, list[Place]]:
        """The place's address that most others reach, the port tried, and those that do not."""
        token = secrets.token_hex(8)
        listening = self._ask("listen", {place: {"port": port, "token": token}})[place]
        if "error" in listening:
            host = self._plan.label(place)
            raise LaunchError(f"cannot listen on port {port} on {host}: {listening['error']}")
        candidates, port = self.candidates(place), listening["port"]
        request = {"port": port, "token": token, "limit_s": limit_s}
        missed, wanted = {address: list(others) for address in candidates}, candidates
        # A probe ends soon after its first success, too soon for an address that lost a packet. So
        # an address that some reach is tried again by the others.
        while wanted and all(missed.values()):
            asked = {p: [a for a in wanted if p in missed[a]] for p in others}
            replies = self._ask("probe", {p: {**request, "addresses": asked[p]} for p in others})
            news = [(p, address) for p in others for address in replies[p]["reached"]]
            for other, address in news:
                missed[address].remove(other)
            wanted = [a for a in candidates if news and len(missed[a]) < len(others)]
        self._ask("unlisten", {place: {}})
        best = min(candidates, key=lambda address: len(missed[address]), default="")
        return best, port, missed.get(best, others)
