"""Sends tensors as they become ready, several to a call, and collects the answers."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import NonFiniteError
from .._store import Store
from .._ticket import Ticket
from ._recycling import Recycler
from ._staging import Staged, empty_host, for_store

# Tensors are gathered into calls of this size, as a call costs more than sending a small one.
_CALL_BYTES = 256 << 10
# From this size, a server on the same host gains by working in the store's own memory.
_IN_PLACE_BYTES = 128 << 10


class _Item(NamedTuple):
    key: str
    staged: Staged
    weight: float
    priority: int


class Outbox:
    """Nothing waits for another worker before `collect`, so each may send in its own order."""

    def __init__(self, kv: Store) -> None:
        self._kv = kv
        self._recyclers: defaultdict[str, Recycler] = defaultdict(
            lambda: Recycler(lambda size: kv.empty(size, "uint8"))
        )
        self._copying: deque[_Item] = deque()
        self._ready: list[_Item] = []
        self._ready_bytes = 0
        self._tickets: list[Ticket[Any]] = []
        self._answers: dict[str, Tensor] = {}
        self.keys: set[str] = set()

    def add(self, key: str, tensor: Tensor, weight: float, priority: int) -> None:
        """Pushes and pulls the key. Where it is added twice, the second answer counts."""
        self.keys.add(key)
        self._copying.append(_Item(key, Staged(tensor), weight, priority))
        while self._copying and self._copying[0].staged.has_arrived():
            self._admit(self._copying.popleft())

    def flush(self) -> None:
        while self._copying:
            self._admit(self._copying.popleft())
        self._send()

    def collect(self) -> tuple[dict[str, Tensor], NonFiniteError | None]:
        """Each key's answer, in host memory that is the caller's, and any skipped round."""
        self.flush()
        tickets, answers, skipped = self._tickets, self._answers, None
        self._tickets, self._answers, self.keys = [], {}, set()
        for ticket in tickets:
            try:
                ticket.wait()
            except NonFiniteError as error:
                skipped = skipped or error
        return answers, skipped

    def _admit(self, item: _Item) -> None:
        if self._ready and self._ready[0].weight != item.weight:
            self._send()
        self._ready.append(item)
        self._ready_bytes += item.staged.host().nbytes
        if self._ready_bytes >= _CALL_BYTES:
            self._send()

    def _send(self) -> None:
        items, self._ready, self._ready_bytes = self._ready, [], 0
        if not items:
            return
        keys = [item.key for item in items]
        values, outs = zip(*map(self._buffers, items))
        self._answers.update(zip(keys, outs))
        ticket = self._kv.pushpull_async(
            keys,
            list(map(for_store, values)),
            list(map(for_store, outs)),
            weight=items[0].weight,
            priority=max(item.priority for item in items),
        )
        self._tickets.append(ticket)

    def _buffers(self, item: _Item) -> tuple[Tensor, Tensor]:
        """The value to push, and the place for the answer."""
        host = item.staged.host()
        if item.staged.is_copy:
            return host, host
        # A gradient may share its memory with others that backward has yet to read.
        if host.nbytes < _IN_PLACE_BYTES:
            return host, empty_host(host)
        buffer = self._recyclers[item.key].empty(host.shape, host.dtype).copy_(host)
        return buffer, buffer
