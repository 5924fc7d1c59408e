"""The state of the random generators that a model draws from."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn


def random_state(*models: nn.Module) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    for name, device in _gpus(models).items():
        state[name] = torch.cuda.get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Tensor], *models: nn.Module) -> None:
    torch.set_rng_state(state["cpu"])
    for name, device in _gpus(models).items():
        if name in state:
            torch.cuda.set_rng_state(state[name], device)


def _gpus(models: tuple[nn.Module, ...]) -> dict[str, torch.device]:
    """The GPUs, named by their order in the models, as a resumed worker may get other devices."""
    tensors = (each for m in models for each in itertools.chain(m.parameters(), m.buffers()))
    devices = dict.fromkeys(each.device for each in tensors if each.is_cuda)
    return {f"cuda{number or ''}": device for number, device in enumerate(devices)}
