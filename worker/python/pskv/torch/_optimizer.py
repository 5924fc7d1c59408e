"""Data-parallel training with any torch optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn, optim

from .._errors import ArgumentError
from .._keys import Compression, Threshold
from .._store import Store
from ._averaging import Averaging
from ._compiling import uncompiled
from ._compression import Coding
from ._ddp import ddp_of
from ._join import PeerInfo
from ._rules import refuse_clearing
from ._saving import SavingWrapper
from ._server_step import ServerStep, check_optimizer
from ._state import State
from ._table import table_of
from ._wrapper import Closure


class DistributedOptimizer(SavingWrapper):
    """Makes `optimizer` step on the weighted mean of all workers' gradients.

    All workers start from rank 0's parameters and buffers. By default the mean is in `.grad` when
    backward returns. With `on_servers`, the servers step instead, in the store's mode.

    `overlap` sends gradients while backward still runs. `broadcast_buffers` gives all workers the
    lowest rank's buffers after each backward pass. `compression` and `threshold` are those of
    Store.init, for float32 parameters that are not small, but the default threshold is "auto". The
    names of the keys start with `name`.

    Gradients and buffers that a DistributedDataParallel exchanges are left to it.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        model: nn.Module,
        kv: Store,
        *,
        on_servers: bool = False,
        overlap: bool = True,
        broadcast_buffers: bool = True,
        compression: Compression | None = None,
        threshold: Threshold | None = None,
        name: str | None = None,
    ) -> None:
        self._on_servers = on_servers
        super().__init__(optimizer, model, kv, name, Coding(compression, threshold))
        if on_servers:
            check_optimizer(optimizer)
            self._compress_weights()
        lockstep = self._peers.store_is_sync()
        if not (lockstep or on_servers):
            raise ArgumentError(
                "this store applies pushes on arrival, so there is no mean for a local optimizer "
                'to step on: use on_servers=True, or a "dist_sync" store'
            )
        self._start_alike()
        self._exchange = (ServerStep if on_servers else Averaging)(
            optimizer,
            self._model,
            self._peers,
            self._ddps,
            lockstep=lockstep,
            overlap=overlap,
            broadcast_buffers=broadcast_buffers,
        )
        self._exchange.adopt()
        self._kind = f"a DistributedOptimizer with on_servers={bool(on_servers)}"
        if not self.sitting_out:
            self._pull_first()
        self._register()

    def _check_beside_ddp(self, kv: Store, coding: Coding) -> None:
        if not self._ddps:
            return
        if self._on_servers or not kv._is_sync:
            raise ArgumentError(
                "under DistributedDataParallel the workers step together on its mean: use a "
                '"dist_sync" store and on_servers=False, or leave it out'
            )
        trained = (each for each in self._model.parameters() if each.requires_grad)
        if coding.compression and all(ddp_of(each) or table_of(each) for each in trained):
            raise ArgumentError(
                "DistributedDataParallel carries the dense gradients, so there is nothing to "
                "compress here: give it a communication hook, or leave it out"
            )

    def _pull_first(self) -> None:
        self._pull(set(self._served()))

    @uncompiled
    def set_weight(self, weight: float | Tensor) -> None:
        """How much this worker's gradient counts, from the next backward pass on.

        For a mean loss, that is the size of the batch, with all that `no_sync` has accumulated.
        """
        if self._ddps:
            raise ArgumentError(
                "DistributedDataParallel counts every worker alike: in place of set_weight(), "
                "multiply the loss by this worker's weight over the mean weight"
            )
        super().set_weight(weight)
        self._exchange.weight = self._weight

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only accumulate. The next one outside sends the sum."""
        was_paused, self._exchange.paused = self._exchange.paused, True
        try:
            with contextlib.ExitStack() as stack:
                for ddp in self._ddps:
                    stack.enter_context(ddp.no_sync())
                yield
        finally:
            self._exchange.paused = was_paused

    @uncompiled
    def synchronize(self) -> None:
        """Does what the end of a backward pass does, unless one has just done it.

        step() calls it. Call it before clipping or unscaling where there was no such pass.
        """
        self._exchange.synchronize()

    def _step(self, closure: Closure | None) -> Any:
        if closure is None and self._exchange.synced_weight not in (None, self._weight):
            raise ArgumentError("set_weight() must come before backward, which sends the gradients")
        try:
            loss = self._exchange.step(closure)
        finally:
            self._exchange.synced_weight = None
        if isinstance(self._exchange, ServerStep) or any(
            table.rule is None for _, table in self._exchange.table_slots()
        ):
            refuse_clearing(self.optimizer)
        self._steps += 1
        self._copy.update(self._steps)
        return loss

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._exchange.check_nothing_is_sent("zero_grad()")
        self._exchange.adopt()
        self._exchange.synced_weight = None
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All workers must do so at the same step. New parameters get rank 0's values."""
        super().add_param_group(param_group)
        self._exchange.adopt()

    def state_dict(self) -> dict[str, Any]:
        self._check_state_is_here()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state_is_here()
        # An adapter restores tables itself, and Accelerate loads an optimizer's own state into it.
        if self._exchange.fresh_table and self._steps == 0 and not self._is_adapted:
            raise ArgumentError(
                f'table "{self._exchange.fresh_table}" began afresh when this optimizer was '
                "wrapped: to go on with an earlier optimizer's state, load that before wrapping"
            )
        super().load_state_dict(state_dict)

    def _check_state_is_here(self) -> None:
        if isinstance(self._exchange, ServerStep):
            raise ArgumentError(
                "with on_servers=True the optimizer's state is on the servers: use save()"
            )

    def _served(self) -> list[str]:
        return self._exchange.served_names() if isinstance(self._exchange, ServerStep) else []

    def _pull(self, served: set[str]) -> list[Tensor]:
        return self._exchange.pull(served) if isinstance(self._exchange, ServerStep) else []

    def _progress(self) -> int:
        return self._exchange.passes

    def _is_lockstep(self) -> bool:
        return self._exchange.lockstep

    def _check_between_steps(self, call: str) -> None:
        self._exchange.check_nothing_is_sent(call)
        self._exchange.adopt()

    def _check_servers_agree(self) -> None:
        if isinstance(self._exchange, ServerStep) and not self.sitting_out:
            self._exchange.check_untouched()

    def _align(self, state: State, met: dict[int, PeerInfo], furthest: int) -> None:
        places = {(info["standing"], info["progress"]) for info in met.values()}
        alike = self._exchange.lockstep and len(places) == 1
        known = [] if alike else self._pull(self._outdated_in(met))
        moments = not (alike or isinstance(self._exchange, ServerStep))
        self._follow(furthest, state, without=known, moments=moments)
        self._exchange.catch_up(met[furthest]["progress"])
        self._copy.update(self._steps)

    def _resume(self, served: set[str], progress: int, own_state: dict[str, Any]) -> None:
        self._pull(served)
        self._exchange.catch_up(progress)
        self._copy.update(self._steps)

    def _note_saved(self, served: set[str]) -> None:
        """Makes this job go on from just where a resumed one would."""
        self._resume(served, self._progress(), {})

    def _before_scaled_step(self) -> None:
        if isinstance(self._exchange, ServerStep):
            self._exchange.overlap = False
        elif self._peers.coding.has_fixed_threshold:
            raise ArgumentError(
                "a GradScaler changes the size of the gradients, but you gave a fixed threshold: "
                "leave it out, or use on_servers=True, which sends them unscaled"
            )
        if self._exchange.synced_weight is None and not self.sitting_out:
            raise ArgumentError(
                "the GradScaler would judge this worker's gradients alone: after no_sync, or "
                "with no backward pass, call synchronize() before it unscales or steps"
            )
