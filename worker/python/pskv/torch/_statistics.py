"""Averages the running statistics of BatchNorm and its like over the workers."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from .._tensors import Array
from .._ticket import Ticket
from ._peers import Peers
from ._staging import copy_back

_NAMES = ("running_mean", "running_var")


class Statistics:
    def __init__(self, model: nn.Module, peers: Peers) -> None:
        self._model, self._kv = model, peers.kv
        self.names = [name for name, _ in model.named_buffers() if name.split(".")[-1] in _NAMES]
        self._key = peers.sum_key("statistics", (1 + len(self.read()),), np.float64)
        self._ticket: Ticket[Array] | None = None

    def read(self) -> Tensor:
        """All the statistics as one vector, on the CPU."""
        nothing = torch.empty(0, dtype=torch.float64, device="cpu")
        return torch.cat([nothing, *(each.detach().cpu().flatten() for each in self._buffers())])

    def send(self, values: Tensor, weight: float) -> None:
        """Values that are not finite count for nothing, so that this worker gets sound ones."""
        if self.names:
            own = np.append(values.numpy(), 1)
            own = own * weight if np.isfinite(own).all() else np.zeros_like(own)
            self._ticket = self._kv.pushpull_async(self._key, own)

    def collect(self) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is None or (sums := ticket.wait())[-1] == 0:
            return
        buffers = self._buffers()
        means = torch.from_numpy(sums[:-1] / sums[-1])
        for buffer, mean in zip(buffers, means.split_with_sizes([b.numel() for b in buffers])):
            copy_back(buffer.data, mean.view(buffer.shape))

    def _buffers(self) -> list[Tensor]:
        return list(map(self._model.get_buffer, self.names))
