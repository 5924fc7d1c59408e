"""Training for slow links: many local steps for each exchange, as in DiLoCo."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn, optim

from .. import _arguments, _optimizers
from .._errors import ArgumentError
from .._keys import Compression
from .._store import Store
from ._compression import Coding
from ._meeting import News, note_rounds
from ._outbox import Outbox
from ._saving import SavingWrapper
from ._staging import Staged, as_real, copy_back, empty_host
from ._state import State, named_parameters
from ._table import table_of
from ._wrapper import Closure


@dataclass(eq=False)
class _Shared:
    name: str
    parameter: Tensor
    start: Tensor | None = None  # on the host: the value from which the local steps began
    key: str | None = None  # made once it is needed, so that a frozen parameter costs nothing
    was_trained: bool = False  # in this round


class LocalSGD(SavingWrapper):
    """Lets `optimizer` take `local_steps` steps alone. The servers then take one step of SGD with
    Nesterov momentum on the weighted mean of the workers' changes, and all go on from there.

    A worker's weight in a round is the sum of its steps' weights. With `outer_lr=1` and
    `outer_momentum=0`, a round is plain averaging of the models.

    join() and save() end a round early. The optimizer's state for each parameter stays the
    worker's own. `compression` and `threshold` are as in DistributedOptimizer.
    """

    _kind = "a LocalSGD"
    _moments_differ = True

    def __init__(
        self,
        optimizer: optim.Optimizer,
        model: nn.Module,
        kv: Store,
        *,
        local_steps: int = 50,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        compression: Compression | None = None,
        threshold: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, model, kv, name, Coding(compression, threshold))
        self._local_steps = _arguments.integer(local_steps, "local_steps", 1, 2**63)
        self._rule = _optimizers.SGD(outer_lr, outer_momentum, nesterov=outer_momentum != 0)
        if any(map(table_of, named_parameters(model, optimizer).values())):
            raise ArgumentError(
                "a pskv Embedding needs the servers at every step: use DistributedOptimizer"
            )
        if not self._peers.store_is_sync():
            raise ArgumentError('LocalSGD averages rounds, so it needs a "dist_sync" store')
        self._shared: dict[Tensor, _Shared] = {}
        self._group_sizes: list[int] = []
        self._round_steps, self._round_weight = 0, 0.0
        self._outbox: Outbox | None = None  # of a round that has left
        note_rounds(kv, self)
        self._compress_weights()
        self._start_alike()
        self._adopt()
        if not self.sitting_out:
            self._pull(
                {each.name for each in self._shared.values() if each.parameter.requires_grad}
            )

    def _step(self, closure: Closure | None) -> Any:
        self._adopt()
        for shared in self._shared.values():
            shared.was_trained |= shared.parameter.requires_grad
            if shared.was_trained and shared.start is None:
                shared.start = empty_host(shared.parameter).copy_(shared.parameter.detach())
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        self._steps += 1
        self._round_steps += 1
        self._round_weight += self._weight
        if self._round_steps >= self._local_steps:
            self._send_round()
            self._collect_round()
        return loss

    def _served(self) -> list[str]:
        return [shared.name for shared in self._shared.values() if shared.key is not None]

    def _progress(self) -> int:
        return self._steps

    def _check_between_steps(self, call: str) -> None:
        self._adopt()

    def _align(self, state: State, met: dict[int, News], furthest: int) -> None:
        known = self._pull(self._served_in(met))
        moments = any(news["returning"] for news in met.values())
        self._follow(furthest, state, without=known, moments=moments)

    def _resume(self, served: set[str], progress: int) -> None:
        self._round_steps, self._round_weight = 0, 0.0
        for shared in self._shared.values():
            shared.start, shared.was_trained = None, False
        self._pull({*served, *self._served()})

    def _adopt(self) -> None:
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes == self._group_sizes:
            return
        self._group_sizes = sizes
        trained = {parameter for group in self.param_groups for parameter in group["params"]}
        for name, parameter in named_parameters(self._model, self.optimizer).items():
            if parameter in trained and parameter not in self._shared:
                self._shared[parameter] = _Shared(name, parameter)

    def _fetch(self, shared: list[_Shared]) -> list[Tensor]:
        """The servers' values. A key that they lack is made."""
        kv, new = self._peers.kv, [each for each in shared if each.key is None]
        firsts = [
            Staged(each.parameter).host() if each.start is None else each.start for each in new
        ]
        keys = self._peers.create_weight_keys([each.name for each in new], [*map(as_real, firsts)])
        for each, key in zip(new, keys):
            each.key = key
        keys, values = (
            [each.key or "" for each in shared],
            [empty_host(e.parameter) for e in shared],
        )
        kv.set_optimizer(self._rule, keys)
        kv.pull(keys, list(map(as_real, values)))
        return values

    def _pull(self, names: set[str]) -> list[Tensor]:
        shared = [each for each in self._shared.values() if each.name in names]
        for each, value in zip(shared, self._fetch(shared)):
            each.start = value
            copy_back(each.parameter, value)
        return [each.parameter for each in shared]

    def _send_round(self) -> None:
        if self._round_steps == 0:
            return
        trained = [shared for shared in self._shared.values() if shared.was_trained]
        thawed = [shared for shared in trained if shared.key is None]
        # A save may have made their keys long ago.
        for shared, value in zip(thawed, self._fetch(thawed)):
            if shared.start is None or not value.equal(shared.start):
                raise ArgumentError(
                    f'parameter "{shared.name}" was changed while it was frozen, but the servers '
                    "hold its value: load weights before wrapping the optimizer"
                )
        self._outbox = outbox = Outbox(self._peers.kv)
        for shared in trained:
            assert shared.start is not None and shared.key is not None
            # The servers descend, so they get the change with its sign reversed.
            change = shared.start - Staged(shared.parameter).host()
            outbox.add(shared.key, change, self._round_weight, priority=0)
        self._round_steps, self._round_weight = 0, 0.0
        outbox.flush()

    def _collect_round(self) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox is None:
            return
        values, skipped = outbox.collect()
        for shared in [each for each in self._shared.values() if each.was_trained]:
            shared.start, shared.was_trained = values[shared.key or ""], False
            copy_back(shared.parameter, shared.start)
        if skipped is not None:
            raise skipped
