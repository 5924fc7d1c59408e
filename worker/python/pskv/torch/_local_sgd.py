"""Training for slow links: many local steps for each exchange, as in DiLoCo."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn, optim

from .. import _arguments, _optimizers
from .._errors import ArgumentError
from .._keys import Compression, RuleKeeper, Threshold
from .._store import Store
from . import _join, _sharing
from ._compression import Coding
from ._join import PeerInfo
from ._outbox import Outbox
from ._saving import SavingWrapper
from ._staging import Staged, as_real, copy_back, empty_host
from ._state import State, named_parameters
from ._statistics import Statistics
from ._table import table_of
from ._wrapper import Closure


@dataclass(eq=False)
class _Shared:
    name: str
    parameter: Tensor
    start: Tensor | None = None  # on the host: the value from which the local steps began
    key: str | None = None  # made once it is needed, so that a frozen parameter costs nothing
    was_trained: bool = False  # in this round
    version: int | None = None  # of the parameter, while it should equal `start`


class LocalSGD(SavingWrapper):
    """Lets `optimizer` take `local_steps` steps alone. The servers then take one step of SGD with
    Nesterov momentum on the weighted mean of the workers' changes, and all go on from there.

    A worker's weight in a round is the sum of its steps' weights. With `outer_lr=1` and
    `outer_momentum=0`, a round is plain averaging of the models.

    Each round also averages BatchNorm's statistics. Training ends with join(), where a round that
    no worker has finished is plain averaging. The optimizer's state for each parameter stays the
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
        threshold: Threshold | None = None,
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
        self._keeper = RuleKeeper(kv, "give LocalSGD an outer_lr, or change the parameter group")
        self._shared: dict[Tensor, _Shared] = {}
        self._group_sizes: list[int] = []
        self._round_steps, self._round_weight = 0, 0.0
        self._outbox: Outbox | None = None  # of a round whose pushes have been sent
        self._compress_weights()
        self._start_alike()
        self._attendance = self._peers.sum_key("roll", (3,), np.int64)
        self._statistics = Statistics(model, self._peers)
        self._restored_statistics: Tensor | None = None
        self._adopt()
        if not self.sitting_out:
            self._pull_first()
        self._register()

    def _check_beside_ddp(self, kv: Store, coding: Coding) -> None:
        if self._ddps:
            raise ArgumentError(
                "DistributedDataParallel averages every step, which LocalSGD is there to avoid: "
                "leave it out. Under Hugging Face's Trainer or Lightning, give local_sgd= to "
                "pskv.torch.transformers.Trainer or pskv.torch.lightning.Strategy"
            )

    def _pull_first(self) -> None:
        self._pull({each.name for each in self._shared.values() if each.parameter.requires_grad})

    def _step(self, closure: Closure | None) -> Any:
        self._adopt()
        self._check_servers_agree()
        for shared in self._shared.values():
            shared.was_trained |= shared.parameter.requires_grad
            shared.version = None if shared.was_trained else shared.parameter._version
        self._start_from_servers([each for each in self._trained() if each.start is None])
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        self._steps += 1
        self._round_steps += 1
        self._round_weight += self._weight
        self._copy.update(self._copy.progress, differs=self._peers.kv.num_workers > 1)
        if self._round_steps >= self._local_steps:
            self._finish_round()
        return loss

    def _served(self) -> list[str]:
        return [shared.name for shared in self._shared.values() if shared.key is not None]

    def _progress(self) -> int:
        return self._steps

    def _check_between_steps(self, call: str) -> None:
        self._adopt()

    def _check_servers_agree(self) -> None:
        """Refuses weights loaded here, which the outer step would magnify as if trained."""
        written = [
            each
            for each in self._shared.values()
            if not each.was_trained
            and each.start is not None
            and each.version not in (None, each.parameter._version)
            and not _is_at_start(each)
        ]
        # With max_norm, an Embedding's forward pass writes to its weight.
        modules = self._model.modules() if written else ()
        limited = {id(each.weight) for each in modules if _has_max_norm(each)}
        self._start_from_servers([each for each in written if id(each.parameter) not in limited])

    def _align(self, state: State, met: dict[int, PeerInfo], furthest: int) -> None:
        known = self._pull(self._outdated_in(met))
        moments = any(info["returning"] for info in met.values())
        self._follow(furthest, state, without=known, moments=moments)
        self._copy.update(self._last_round())

    def _own_state(self) -> dict[str, Any]:
        if self._round_steps == 0:
            return {}
        return {
            "steps": self._round_steps,
            "weight": self._round_weight,
            "parameters": {each.name: each.parameter.detach() for each in self._trained()},
            "statistics": self._own_statistics(),
        }

    def _note_saved(self, served: set[str]) -> None:
        # The count of rounds has moved on if others are within a round, or have finished one.
        if self._copy.differs or self._last_round() != self._copy.progress:
            self._copy.allow_stop(self._model)

    def _resume(self, served: set[str], progress: int, own_state: dict[str, Any]) -> None:
        for shared in self._shared.values():
            shared.start, shared.was_trained = None, False
        self._pull({*served, *self._served()})
        self._round_steps = own_state.get("steps", 0)
        self._round_weight = own_state.get("weight", 0.0)
        self._restored_statistics = own_state.get("statistics")
        for shared in self._shared.values():
            if (value := own_state.get("parameters", {}).get(shared.name)) is not None:
                shared.was_trained = True
                copy_back(shared.parameter, value)
        self._copy.update(self._last_round())
        if self._round_steps > 0 and self._peers.kv.num_workers > 1:
            self._copy.allow_stop(self._model)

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
        firsts = [Staged(each.parameter).host() for each in new]
        keys = self._peers.create_weight_keys([each.name for each in new], [*map(as_real, firsts)])
        for each, key in zip(new, keys):
            each.key = key
        keys = [each.key or "" for each in shared]
        values = [empty_host(each.parameter) for each in shared]
        self._keeper.keep(keys)
        self._keeper.set_optimizer(self._rule, keys)
        kv.pull(keys, list(map(as_real, values)))
        return values

    def _pull(self, names: set[str]) -> list[Tensor]:
        shared = [each for each in self._shared.values() if each.name in names]
        for each, value in zip(shared, self._fetch(shared)):
            each.start, each.version = value, copy_back(each.parameter, value)._version
        return [each.parameter for each in shared]

    def _start_from_servers(self, shared: list[_Shared]) -> None:
        """Sets `start` from the servers, whose values must equal this worker's."""
        for each, value in zip(shared, self._fetch(shared) if shared else ()):
            each.start = value
            if not _is_at_start(each):
                raise ArgumentError(
                    f'parameter "{each.name}" was changed here, but the servers hold its value: '
                    "load weights before wrapping the optimizer"
                )

    # ---- Rounds ----

    def _trained(self) -> list[_Shared]:
        return [shared for shared in self._shared.values() if shared.was_trained]

    def _own_statistics(self) -> Tensor:
        # Batches that a worker runs while it sits out must leave no trace.
        if self.sitting_out and self._restored_statistics is not None:
            return self._restored_statistics
        return self._statistics.read()

    def _finish_round(self) -> None:
        """Ends a round. The attendance key counts the workers that finish it, and those that hold a
        part of it back in a meeting."""
        kv, checksum = self._peers.kv, self._checksum_of_other_buffers()
        finishing, holding, checksums = kv.pushpull(self._attendance, [1, 0, checksum]).tolist()
        self._copy.update(self._last_round(), differs=checksums != finishing * checksum)
        if holding:
            _join.fetch_held_rounds(kv, self._peers.name)
        self._send_round(is_whole=True)
        self._collect_round()

    def _last_round(self) -> int:
        """Workers whose last round is the same have the same weights, whatever their steps."""
        return self._peers.kv.version(self._attendance)

    def _checksum_of_other_buffers(self) -> int:
        """A checksum of the buffers that only a join makes alike."""
        averaged = set(self._statistics.names)
        others = (each for name, each in self._model.named_buffers() if name not in averaged)
        return zlib.crc32(b"".join(map(_sharing.digest, filter(_sharing.has_digest, others))))

    def _hold_round(self) -> bool:
        if self._round_steps > 0:
            self._peers.kv.push(self._attendance, [0, 1, 0])
        return self._round_steps > 0

    def _send_round(self, is_whole: bool) -> None:
        if self._round_steps == 0:
            return
        trained = self._trained()
        # The momentum is that of whole rounds. A short one neither uses nor changes it.
        rule = self._rule if is_whole else _optimizers.SGD(lr=1)
        self._keeper.set_optimizer(rule, [shared.key or "" for shared in trained])
        self._peers.updated.update(shared.name for shared in trained)
        self._outbox = outbox = Outbox(self._peers.kv)
        for shared in trained:
            assert shared.start is not None and shared.key is not None
            # The servers descend, so they get the change with its sign reversed.
            change = shared.start - Staged(shared.parameter).host()
            outbox.add(shared.key, change, self._round_weight, priority=0)
        outbox.flush()
        self._statistics.send(self._own_statistics(), self._round_weight)
        self._round_steps, self._round_weight = 0, 0.0

    def _collect_round(self) -> None:
        outbox, self._outbox = self._outbox, None
        if outbox is None:
            return
        values, skipped = outbox.collect()
        self._statistics.collect()
        for shared in self._trained():
            shared.start, shared.was_trained = values[shared.key or ""], False
            copy_back(shared.parameter, shared.start)
        if skipped is not None:
            raise skipped


def _is_at_start(shared: _Shared) -> bool:
    return shared.start is not None and shared.start.equal(Staged(shared.parameter).host())


def _has_max_norm(module: nn.Module) -> bool:
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
