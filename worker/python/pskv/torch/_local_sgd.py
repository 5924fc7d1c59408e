"""Training for slow links: many local steps for each exchange, as in DiLoCo."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn, optim

from .. import _arguments, _optimizers
from .._errors import ArgumentError
from .._store import Store
from ._outbox import Outbox
from ._staging import Staged, as_real, copy_back, empty_host
from ._state import Stateful, named_parameters
from ._table import table_of
from ._wrapper import Closure, Wrapper


@dataclass(eq=False)
class _Shared:
    key: str
    parameter: Tensor
    start: Tensor  # on the host: the servers' value, from which the local steps began
    is_known: bool = False  # whether this worker has called init for it
    was_trained: bool = False  # in this round


class LocalSGD(Wrapper):
    """Lets `optimizer` take `local_steps` steps alone. The servers then take one step of SGD with
    Nesterov momentum on the weighted mean of the workers' changes, and all go on from there.

    A worker's weight in a round is the sum of its steps' weights. With `outer_lr=1` and
    `outer_momentum=0`, a round is plain averaging of the models.
    """

    def __init__(
        self,
        optimizer: optim.Optimizer,
        model: nn.Module,
        kv: Store,
        *,
        local_steps: int = 50,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, model, kv, name)
        self._local_steps = _arguments.integer(local_steps, "local_steps", 1, 2**63)
        self._rule = _optimizers.SGD(outer_lr, outer_momentum, nesterov=outer_momentum != 0)
        if any(map(table_of, named_parameters(model, optimizer).values())):
            raise ArgumentError("a pskv Embedding needs the servers at every step: not in LocalSGD")
        if not self._peers.store_is_sync():
            raise ArgumentError('LocalSGD averages rounds, so it needs a "dist_sync" store')
        self._shared: dict[Tensor, _Shared] = {}
        self._group_sizes: list[int] = []
        self._round_steps, self._round_weight = 0, 0.0
        self._start_alike()
        self._adopt()
        self._pull([each for each in self._shared.values() if each.parameter.requires_grad])

    def step(self, closure: Closure | None = None) -> Any:  # type: ignore[override,unused-ignore]
        self._adopt()
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        for shared in self._shared.values():
            shared.was_trained |= shared.parameter.requires_grad
        self._steps += 1
        self._round_steps += 1
        self._round_weight += self._weight
        if self._round_steps == self._local_steps:
            self._end_round()
        return loss

    def join(self, *others: Stateful | None) -> None:
        """Sends the steps of an unfinished round, and waits for all workers.

        Each then has the servers' parameters, and the buffers, hyperparameters and `others` of the
        one that went furthest. The optimizer's state for each parameter stays the worker's own.
        """
        state = self._state_with(others)
        if self._round_steps > 0:
            self._end_round()
        self._adopt()
        keys = [shared.key for shared in self._shared.values() if shared.is_known]
        met = self._meet(steps=self._steps, keys=keys)
        served = {key for news in met.values() for key in news["keys"]}
        self._pull([shared for shared in self._shared.values() if shared.key in served])
        furthest = max(met, key=lambda rank: met[rank]["steps"])
        known = [each.parameter for each in self._shared.values() if each.is_known]
        self._follow(furthest, state, without=known, moments=False)

    def _adopt(self) -> None:
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes == self._group_sizes:
            return
        self._group_sizes = sizes
        trained = {parameter for group in self.param_groups for parameter in group["params"]}
        for name, parameter in named_parameters(self._model, self.optimizer).items():
            if parameter in trained and parameter not in self._shared:
                start = empty_host(parameter).copy_(parameter.detach())
                self._shared[parameter] = _Shared(self._peers.weight_key(name), parameter, start)

    def _create_keys(self, shared: list[_Shared]) -> None:
        new = [each for each in shared if not each.is_known]
        keys, values = [each.key for each in new], [as_real(each.start) for each in new]
        self._peers.kv.init(keys, values, reduce="mean", optimizer=self._rule)
        for each in new:
            each.is_known = True

    def _pull(self, shared: list[_Shared]) -> None:
        self._create_keys(shared)
        values = [empty_host(each.parameter) for each in shared]
        self._peers.kv.pull([each.key for each in shared], list(map(as_real, values)))
        for each, value in zip(shared, values):
            each.start = value
            copy_back(each.parameter, value)

    def _end_round(self) -> None:
        trained = [shared for shared in self._shared.values() if shared.was_trained]
        self._create_keys(trained)
        outbox = Outbox(self._peers.kv)
        for shared in trained:
            # The servers descend, so they get the change with its sign reversed.
            change = shared.start - Staged(shared.parameter).host()
            outbox.add(shared.key, change, self._round_weight, priority=0)
        self._round_steps, self._round_weight = 0, 0.0
        values, skipped = outbox.collect()
        for shared in trained:
            shared.start, shared.was_trained = values[shared.key], False
            copy_back(shared.parameter, shared.start)
        if skipped is not None:
            raise skipped
