"""One small round at the end of each backward pass, in which the workers say what they have.

So nobody waits for a gradient that will not come, and none is sent for what nobody used.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .._errors import MismatchError
from .._ticket import Ticket
from ._peers import Peers

# What a worker may say of a parameter's gradient.
USED, SPARSE, GREW_AFTER_SENDING, NONFINITE = range(4)
NUM_FLAGS = 4

_FIRST = 2**31 - 1

Flags = npt.NDArray[np.int32]  # a row for each parameter


class Tally(NamedTuple):
    flags: list[list[int]]  # for each parameter and flag, how many workers raised it
    weights: dict[int, float]  # by rank, of those who took part

    def share(self, weight: float) -> float:
        """The factor that turns a plain mean over the workers into the weighted one."""
        return weight and weight * len(self.weights) / sum(self.weights.values())


class Census:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._roll = peers.sum_key("roll", (peers.kv.num_workers, 2), np.float64)
        # A key's shape is fixed, so parameters that come later get a key of their own.
        self._keys: list[str] = []
        self._ends: list[int] = []
        self._ticket: Ticket[list[Any]] | None = None
        if not peers.sitting_out:
            self.catch_up()

    def grow_to(self, count: int) -> None:
        start = self._ends[-1] if self._ends else 0
        if count > start:
            shape = (count - start, NUM_FLAGS)
            self._keys.append(self._peers.sum_key(f"flags/{start}", shape, np.int32))
            self._ends.append(count)

    def catch_up(self) -> None:
        self._version = self._peers.kv.version(self._roll)

    def check_in_step(self) -> None:
        missed = self._peers.kv.version(self._roll) - self._version
        if missed:
            raise MismatchError(
                f"worker {self._peers.kv.rank} sat out {missed} step(s) in a barrier, so its model "
                "is behind: all workers must call the optimizer's join() before training on"
            )

    def start(self, flags: Flags, weight: float) -> None:
        kv = self._peers.kv
        roll = np.zeros((kv.num_workers, 2))
        roll[kv.rank] = 1, weight
        parts = np.split(flags, self._ends)[:-1]
        self._ticket = kv.pushpull_async([self._roll, *self._keys], [roll, *parts], priority=_FIRST)
        self._version += 1

    def wait(self) -> Tally:
        assert self._ticket is not None
        roll, *parts = self._ticket.wait()
        weights = {rank: weight for rank, (here, weight) in enumerate(roll.tolist()) if here}
        return Tally([row for part in parts for row in part.tolist()], weights)
