"""The "pskv" back end of torch.distributed. Every call is a sum on the servers.

To gather or broadcast, each rank adds its bytes to zeros, in a place of their own.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed
from torch.distributed import ReduceOp, Work

from .._errors import ArgumentError, PendingError
from .._store import shared_store
from ._compiling import uncompiled
from ._ddp import refuse_restart
from ._staging import Staged, as_real, copy_back_and_wait, follow_caller
from ._sums import DTYPES, Sums

NAME = "pskv"

# The servers only add. For these, each rank gathers all tensors and combines them itself.
_COMBINERS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
# ProcessGroup's other methods, with the functions of torch.distributed that call them.
_LACKING = {
    "_start_coalescing": "coalescing",
    "all_gather_single_coalesced": "coalescing",
    "all_to_all_single": "all_to_all_single",
    "allgather_coalesced": "all_gather_coalesced",
    "allgather_into_tensor_coalesced": "coalescing",
    "allreduce_coalesced": "all_reduce_coalesced",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "monitored_barrier": "monitored_barrier",
    "recv": "recv",
    "recv_anysource": "recv",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "reduce_scatter_single_coalesced": "coalescing",
    "reduce_scatter_tensor_coalesced": "coalescing",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "scatter": "scatter",
    "send": "send",
}


class ProcessGroup(distributed.ProcessGroup):
    def __init__(self, rank: int, size: int, sums: Sums | None) -> None:
        """A group of one needs no `sums`."""
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._sums, self._name, self._description = sums, "", ""

    @uncompiled
    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensor = _only(tensors, "all_reduce")
        kind = getattr(opts, "reduceOp", ReduceOp.SUM if opts is None else opts)
        kind = getattr(kind, "op", kind)
        what = f"all_reduce({kind.name}) of {_describe(tensor)}"
        if kind not in (ReduceOp.SUM, ReduceOp.AVG, *_COMBINERS):
            _refuse(f"all_reduce({kind.name})")
        if kind == ReduceOp.AVG and as_real(tensor).dtype not in DTYPES:
            _refuse(f"all_reduce(AVG) of {tensor.dtype}")
        if kind in _COMBINERS or as_real(tensor).dtype not in DTYPES:
            combine = _COMBINERS.get(kind, torch.add)

            def finish_gathered(hosts: Sequence[Tensor]) -> None:
                copy_back_and_wait(tensor, functools.reduce(combine, hosts))

            return self._gather(what, tensor, range(self.size()), finish_gathered, [tensor], opts)
        staged = Staged(tensor)

        def finish(flat: Tensor) -> None:
            if kind == ReduceOp.AVG:
                flat.div_(self.size(), rounding_mode=None if flat.is_floating_point() else "trunc")
            if staged.is_copy:
                copy_back_and_wait(tensor, staged.host())

        return self._start(what, lambda: as_real(staged.host()).view(-1), finish, [tensor], opts)

    @uncompiled
    def reduce(self, tensors: Any, opts: Any) -> Work:  # type: ignore[override]
        tensor = _only(tensors, "reduce")
        return self.allreduce(tensor if self.rank() == opts.rootRank else tensor.clone(), opts)

    @uncompiled
    def broadcast(self, tensors: Any, opts: Any) -> Work:  # type: ignore[override]
        tensor, root = _only(tensors, "broadcast"), getattr(opts, "rootRank", opts)
        if not 0 <= root < self.size():
            raise ArgumentError(f"cannot broadcast from rank {root} in a group of {self.size()}")
        what = f"broadcast from rank {root} of {_describe(tensor)}"
        return self._gather_into(what, tensor, [root], [tensor], [tensor], opts)

    @uncompiled
    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors, "all_gather")
        outputs = outputs if isinstance(outputs[0], Tensor) else outputs[0]
        if [(e.dtype, e.numel()) for e in outputs] != [
            (tensor.dtype, tensor.numel())
        ] * self.size():
            _refuse("all_gather into anything but one tensor like the input for each rank")
        what = f"all_gather of {_describe(tensor)}"
        return self._gather_into(what, tensor, range(self.size()), outputs, outputs, opts)

    @uncompiled
    def gather(self, outputs: Any, tensors: Any, opts: Any) -> Work:  # type: ignore[override]
        if self.rank() != opts.rootRank:
            outputs = [torch.empty_like(_only(tensors, "gather"))] * self.size()
        return self.allgather(outputs, tensors, opts)

    @uncompiled
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:  # type: ignore[override,unused-ignore]
        tensor, size = _only(tensor, "all_gather"), self.size()
        if (output.dtype, output.numel()) != (tensor.dtype, size * tensor.numel()):
            raise ArgumentError(
                f"cannot gather {_describe(tensor)} from {size} ranks into {_describe(output)}"
            )

        def finish(hosts: Sequence[Tensor]) -> None:
            copy_back_and_wait(output, torch.stack(list(hosts)).view(output.shape))

        what = f"all_gather of {_describe(tensor)}"
        return self._gather(what, tensor, range(size), finish, [output], opts)

    _allgather_base = all_gather_single  # type: ignore[assignment,unused-ignore]

    @uncompiled
    def barrier(self, opts: Any = None) -> Work:  # type: ignore[override,unused-ignore]
        """Not the store's, in which a worker would sit out the rounds of calls still open."""
        nothing = torch.empty(0, dtype=torch.int64, device="cpu")
        return self._start("barrier", lambda: nothing, lambda _: None, [], opts)

    def shutdown(self) -> None:
        if self._sums is not None:
            self._sums.wait_for_all()

    # PyTorch keeps these in a group's C++ back ends, of which this has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _gather_into(
        self,
        what: str,
        tensor: Tensor,
        ranks: Sequence[int],
        targets: Sequence[Tensor],
        results: list[Tensor],
        opts: Any,
    ) -> Work:
        def finish(hosts: Sequence[Tensor]) -> None:
            for rank, target, host in zip(ranks, targets, hosts):
                if not (rank == self.rank() and target is tensor):
                    copy_back_and_wait(target, host.view(target.shape))

        return self._gather(what, tensor, ranks, finish, results, opts)

    def _gather(
        self,
        what: str,
        tensor: Tensor,
        ranks: Sequence[int],
        finish: Callable[[Sequence[Tensor]], None],
        results: list[Tensor],
        opts: Any,
    ) -> Work:
        """Gives `finish` the tensors of `ranks`, on the host."""
        staged = Staged(tensor) if self.rank() in ranks else None
        words = -(-tensor.nbytes // 16) * 2  # so that each place is aligned for any dtype

        def places(flat: Tensor) -> list[Tensor]:
            rows = flat.view(len(ranks), words)
            return [row.view(tensor.dtype)[: tensor.numel()].view(tensor.shape) for row in rows]

        def values() -> Tensor:
            flat = torch.zeros(len(ranks) * words, dtype=torch.int64, device="cpu")
            if staged is not None:
                places(flat)[ranks.index(self.rank())].copy_(staged.host())
            return flat

        return self._start(what, values, lambda flat: finish(places(flat)), results, opts)

    def _start(
        self,
        what: str,
        values: Callable[[], Tensor],
        finish: Callable[[Tensor], None],
        results: list[Tensor],
        opts: Any,
    ) -> Work:
        def alone() -> None:
            finish(values())

        for result in results:
            follow_caller(result)
        # Only in this mode may a tensor that was made in it be written to, and any other may.
        work = torch.inference_mode()(
            alone if self._sums is None else self._sums.enqueue(what, values, finish)
        )
        call = _Call(work, results)
        if getattr(opts, "asyncOp", True):
            # A thread that outlived its call would keep the store from noticing deadlocks.
            threading.Thread(target=call.run, daemon=False).start()
        else:
            call.run()
            call.wait()
        return call


class _Call(Work):
    def __init__(self, work: Callable[[], None], results: list[Tensor]) -> None:
        super().__init__()
        self._work, self._results = work, results
        self._error: BaseException | None = None
        self._ended = threading.Event()
        self._signal: torch.futures.Future[None] = torch.futures.Future()
        # Only an exception in a callback reaches C++, where DistributedDataParallel waits.
        self._future = self._signal.then(lambda _: self.result())

    def run(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self._error = error
        self._ended.set()
        self._signal.set_result(None)

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise PendingError("the call is not done yet")
        if self._error is not None:
            raise self._error
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        return self._future


def _only(tensors: Tensor | Sequence[Tensor], call: str) -> Tensor:
    if not isinstance(tensors, Tensor) and len(tensors) != 1:
        _refuse(f"{call} of several tensors")
    tensor = tensors if isinstance(tensors, Tensor) else tensors[0]
    if tensor.layout != torch.strided:
        remedy = "Use a pskv.torch.Embedding in place of a sparse one, or sparse=False"
        _refuse(f"{call} of sparse tensors", remedy)
    return tensor


def _describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} elements of {tensor.dtype}"


def _refuse(what: str, remedy: str = 'Use a group from new_group(backend="gloo")') -> NoReturn:
    raise NotImplementedError(f'the "{NAME}" back end has no {what}. {remedy}')


def _lacking(what: str) -> Callable[..., NoReturn]:
    return lambda *arguments, **options: _refuse(what)


def _create(options: Any, _: object) -> ProcessGroup:
    rank, size = options.group_rank, options.group_size
    if size == 1:
        return ProcessGroup(rank, size, None)
    if distributed.is_initialized() and size < distributed.get_world_size():
        _refuse("groups of only some ranks")
    kv = shared_store()
    if kv.num_workers != size:
        raise ArgumentError(
            f"the process group has {size} ranks, but the pskv job has {kv.num_workers} "
            f"worker(s): start the program with `pskv-launch -n {size}`"
        )
    refuse_restart(kv)
    name, timeout_s = (
        f"pskv.torch.scratch/group/{options.group_id}",
        options.timeout.total_seconds(),
    )
    return ProcessGroup(rank, size, Sums(kv, name, rank, timeout_s))


for _method, _what in _LACKING.items():
    setattr(ProcessGroup, _method, _lacking(_what))
distributed.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
