"""A small round that ends each backward pass: the workers say which parameters they used.

No worker then waits for a gradient that will not come, none is sent for an unused parameter, and
workers that have drifted apart find out.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .._errors import MismatchError
from .._ticket import Ticket
from ._drift import SAMPLE_SHAPE, Sample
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


class UsedParameters:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._attendance = peers.sum_key("roll", (peers.kv.num_workers, 3), np.float64)
        self._samples = peers.sum_key("samples", SAMPLE_SHAPE, np.float64)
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
        self._version = self._peers.kv.version(self._attendance)

    def check_in_step(self) -> None:
        missed = self._peers.kv.version(self._attendance) - self._version
        if missed:
            raise MismatchError(
                f"worker {self._peers.kv.rank} sat out {missed} step(s) in a barrier, so its model "
                "is behind: all workers must call the optimizer's join() before training on"
            )

    def start(self, flags: Flags, weight: float, sample: Sample) -> None:
        kv = self._peers.kv
        attendance = np.zeros((kv.num_workers, 3))
        attendance[kv.rank] = 1, weight, sample.rates
        keys = [self._attendance, self._samples, *self._keys]
        values: list[Any] = [attendance, sample.weights, *np.split(flags, self._ends)[:-1]]
        self._ticket, self._sample = kv.pushpull_async(keys, values, priority=_FIRST), sample
        self._version += 1

    def wait(self) -> Tally:
        assert self._ticket is not None
        attendance, _, *parts = self._ticket.wait()
        return Tally([row for part in parts for row in part.tolist()], _by_rank(attendance, 1))

    def check_for_drift(self) -> None:
        assert self._ticket is not None
        attendance, samples, *_ = self._ticket.wait()
        self._sample.check(_by_rank(attendance, 2), samples)


def _by_rank(attendance: npt.NDArray[np.float64], column: int) -> dict[int, float]:
    return {rank: row[column] for rank, row in enumerate(attendance.tolist()) if row[0]}
