"""Notices workers that should compute the same model, and do not.

Processors of different kinds round differently, so every comparison allows for that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, distributed, nn, optim

from .._errors import ArgumentError, MismatchError
from ._staging import as_real
from ._state import all_modules

# Each step looks at this many parameters, in turn, and at this many elements of each.
_PARAMETERS, _ELEMENTS = 8, 1024
SAMPLE_SHAPE = (_PARAMETERS, 3)
# Unlike a plain sum, a projection on this sees changes that cancel, as a softmax layer's do.
_DIRECTION = np.cos(np.arange(_ELEMENTS))
_WEIGHT_TOLERANCE, _RATE_TOLERANCE = 1e-4, 1e-5
_LARGEST = 1e100

Numbers = npt.NDArray[np.float64]


class Sample:
    """A few numbers on a worker's rates and weights, small enough to send after every pass."""

    def __init__(
        self, optimizer: optim.Optimizer, parameters: Sequence[tuple[str, Tensor]], turn: int
    ) -> None:
        rates = (group.get("lr") for group in optimizer.param_groups)
        self._rates = [float(rate) for rate in rates if rate is not None]
        # In logarithms, a small rate counts as much as a large one.
        self.rates = sum(math.log(abs(rate) + math.ulp(0)) for rate in self._rates)
        self.weights: Numbers = np.zeros(SAMPLE_SHAPE)
        self._chosen: list[tuple[str, Tensor]] = []
        count = min(_PARAMETERS, len(parameters))
        for row, number in zip(self.weights, range(turn * count, (turn + 1) * count)):
            cycle, index = divmod(number, len(parameters))
            self._chosen.append(parameters[index])
            values = _some_elements(parameters[index][1], cycle)
            projection = float(values @ _DIRECTION[: len(values)])
            row[:] = projection, projection * projection, values @ values

    def check(self, rates: Mapping[int, float], weights: Numbers) -> None:
        """Takes each rank's `rates`, and the sum of their `weights`. All workers raise, or none."""
        first = min(rates)
        for rank in rates:
            if abs(rates[rank] - rates[first]) > _RATE_TOLERANCE:
                raise MismatchError(
                    f"workers {first} and {rank} have different learning rates (this one has "
                    f"{self._rates}): give every worker's scheduler the same length, and the same "
                    "metrics, as from all_sum()"
                )
        means = (weights / len(rates)).tolist()
        for (name, parameter), (mean, mean_square, size_square) in zip(self._chosen, means):
            tolerance = max(_WEIGHT_TOLERANCE, torch.finfo(parameter.dtype).eps)
            if mean_square - mean * mean > tolerance**2 * size_square:
                raise MismatchError(
                    f'the workers have drifted apart in parameter "{name}": whatever changes '
                    "weights, gradients or the optimizer after backward must do the same on all. "
                    "join() makes them alike"
                )


def _some_elements(parameter: Tensor, cycle: int) -> Numbers:
    """Evenly spread elements of the parameter, and different ones in each cycle."""
    flat: Any = as_real(parameter.detach())
    # NumPy takes a few elements several times faster, where it can see them.
    is_shared = flat.is_cpu and flat.dtype in (torch.float32, torch.float64)
    flat = (flat.numpy(force=True) if is_shared else flat).reshape(-1)
    stride = max(1, -(-len(flat) // _ELEMENTS))
    some = flat[cycle % stride :: stride]
    values: Numbers = some.astype(np.float64) if is_shared else some.cpu().double().numpy()
    if np.abs(values).max(initial=0) <= _LARGEST:
        return values
    # NumPy would warn of values that are not finite, and the store or a GradScaler reports them.
    return np.nan_to_num(values, posinf=0, neginf=0).clip(-_LARGEST, _LARGEST)


def check_batch_norms(model: nn.Module, num_workers: int) -> None:
    """Without torch.distributed, a SyncBatchNorm acts as a plain one and does not say so."""
    has_world = distributed.is_available() and distributed.is_initialized()
    if num_workers <= (distributed.get_world_size() if has_world else 1):
        return
    for module in all_modules(model):
        if isinstance(module, nn.SyncBatchNorm) and module.training and not module.process_group:
            name = next(name for name, each in model.named_modules() if each is module)
            raise ArgumentError(
                f'SyncBatchNorm "{name}" would see only this worker\'s batch: use a plain '
                "BatchNorm, or first call torch.distributed.init_process_group with all "
                f"{num_workers} workers"
            )
