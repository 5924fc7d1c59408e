"""The default mode: the servers average the gradients, and each worker's optimizer steps."""

from __future__ import annotations

from typing import Any

import torch

from .._errors import ArgumentError
from ._exchange import Exchange, Pass, Slot, zero_gradient
from ._staging import as_real, placed_like
from ._used_parameters import GREW_AFTER_SENDING, SPARSE, USED, Flags, Tally
from ._wrapper import Closure


class Averaging(Exchange):
    takes_whole_model = True

    def _create_keys(self, slots: list[Slot]) -> None:
        zeros = [as_real(zero_gradient(slot.parameter, "cpu")) for slot in slots]
        keys = self._peers.create_gradient_keys([slot.name for slot in slots], zeros)
        for slot, key in zip(slots, keys):
            slot.key = key

    def _before_gradients(self) -> None:
        """Any number of passes may precede a step: averaging a mean again leaves it as it is."""

    def _send_early(self, slot: Slot, now: Pass) -> None:
        self._send(slot, now.weight)

    def _send(self, slot: Slot, weight: float) -> None:
        assert slot.key is not None
        gradient = slot.parameter.grad
        if gradient is None or weight == 0:
            gradient = zero_gradient(slot.parameter, "cpu")
        self._outbox.add(slot.key, gradient, weight, -slot.index)

    def _mark(self, slot: Slot, now: Pass, flags: Flags) -> None:
        gradient = slot.parameter.grad
        flags[USED] = 1
        flags[SPARSE] = gradient is not None and gradient.is_sparse
        flags[GREW_AFTER_SENDING] = slot in now.seen_again and slot.key in self._outbox.keys
        # The gradient's first part would be sent twice, and much of it would stay in the residual.
        if flags[GREW_AFTER_SENDING] and self._peers.coding.of(slot.parameter).has_fixed_threshold:
            raise ArgumentError(
                f'the gradient of "{slot.name}" came in several parts, which a fixed threshold '
                "cannot send apart: use overlap=False"
            )

    def _finish(self, now: Pass, tally: Tally) -> None:
        slots = self.dense_slots()
        used = [slot for slot in slots if tally.flags[slot.index][USED]]
        self.need_keys(used)
        for slot in used:
            if slot.key not in self._outbox.keys:
                self._send(slot, now.weight)
            # Reentrant checkpoints that share a parameter run its hook once each.
            if tally.flags[slot.index][GREW_AFTER_SENDING]:
                self._send(slot, now.weight)
        self._outbox.flush()
        self._share_buffers(tally)
        means, _ = self._outbox.collect()
        for slot in slots:
            flags, mean = tally.flags[slot.index], means.get(slot.key or "")
            if mean is not None:
                mean = placed_like(slot.parameter, mean)
                mean = mean.to_sparse(1) if flags[SPARSE] == flags[USED] else mean
            slot.parameter.grad = mean

    def step(self, closure: Closure | None) -> Any:
        if closure is not None and not self.table_slots():
            return self._optimizer.step(lambda: self._evaluate(closure))
        loss = None if closure is None else self._evaluate(closure)
        self.synchronize()
        with torch.no_grad():
            tickets = self._push_tables()
        self._optimizer.step()
        for ticket in tickets:
            ticket.wait()
        return loss
