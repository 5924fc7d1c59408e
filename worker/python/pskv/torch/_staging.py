"""The store reads and writes row-major host memory. This gets tensors there and back.

A CPU tensor in that order is used as it is. A CUDA tensor goes through pinned memory, on a stream
of its own. PyTorch's allocator recycles that memory, once the copies that use it are done.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .._store import Store
from .._tensors import Array


class Arrival(Protocol):
    """The end of a copy, as a CUDA event."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Staged:
    """A tensor on its way to the host. It must not change until the store is done with `host`."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.detach()
        # Holding the source keeps its memory from being reused while another stream reads it.
        self._source = tensor if tensor.layout == torch.strided else tensor.to_dense()
        self._arrival: Arrival | None = None
        self.is_copy = not is_plain(self._source)
        self._host = empty_host(self._source) if self.is_copy else self._source
        if self.is_copy:
            self._arrival = start_copy(self._host, self._source)

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def host(self) -> Tensor:
        """Waits for the copy."""
        if self._arrival is not None:
            self._arrival.synchronize()
        self._arrival, self._source = None, self._host
        return self._host


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def empty_host(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)


def start_copy(host: Tensor, source: Tensor) -> Arrival | None:
    if not source.is_cuda:
        host.copy_(source)
        return None
    follow_caller(source)
    stream = _copy_stream(source.device)
    # Entering a stream also touches the current device, which need not be the tensor's.
    with torch.cuda.device(source.device), torch.cuda.stream(stream):
        host.copy_(source, non_blocking=True)
    arrival: Arrival = stream.record_event()
    return arrival


def follow_caller(tensor: Tensor) -> None:
    """Later copies to or from `tensor` wait for what the caller has given its device so far."""
    if tensor.is_cuda:
        _copy_stream(tensor.device).wait_stream(torch.cuda.current_stream(tensor.device))


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_back(target: Tensor, host: Tensor) -> Tensor:
    """Starts the copy on the current stream. `host` may then be dropped, but not changed."""
    with torch.no_grad():
        return target.copy_(host, non_blocking=target.is_cuda)


def copy_back_and_wait(target: Tensor, host: Tensor) -> None:
    """For a thread of ours, whose current stream nobody follows. See `follow_caller`."""
    if not target.is_cuda:
        target.detach().copy_(host)
        return
    stream = _copy_stream(target.device)
    with torch.cuda.device(target.device), torch.cuda.stream(stream):
        target.detach().copy_(host)
    # Even a blocking copy returns before the kernel that spreads it over a strided tensor.
    stream.record_event().synchronize()


def placed_like(like: Tensor, host: Tensor) -> Tensor:
    """`host`, or a copy of it with the device and strides of `like`."""
    return host if is_plain(like) else copy_back(torch.empty_like(like, dtype=host.dtype), host)


def as_real(tensor: Tensor) -> Tensor:
    """Keys hold no complex numbers, but their parts average alike."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def for_store(host: Tensor) -> Tensor | Array:
    """The same memory. The store takes a NumPy array several times faster than a tensor."""
    return host if host.dtype == torch.bfloat16 else as_real(host).numpy()


def pull_into(kv: Store, keys: Sequence[str], targets: Sequence[Tensor]) -> None:
    hosts = [empty_host(target) for target in targets]
    kv.pull(keys, out=[as_real(host) for host in hosts])
    for target, host in zip(targets, hosts):
        copy_back(target, host)
