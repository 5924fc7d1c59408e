"""Sums tensors of any size over all workers, one call after another, on a bounded set of keys.

A key's size is fixed and a key is never removed, so the keys have sizes that double, and a tensor
travels in those whose sizes add up to its own.

A round goes on without a worker that has died or closed. So a small round beside the data checks
that all workers make the same call, and one after it that all of them have seen it through.
"""

from __future__ import annotations

import itertools
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import MismatchError, PendingError
from .._store import Store
from .._ticket import Ticket
from ._staging import for_store

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64)

_SMALLEST_BYTES, _LARGEST_BYTES = 1 << 10, 4 << 20
# A key carries one piece at a time, so each size has several, which take turns.
_KEYS_PER_SIZE = 4
_MAX_OPEN_CALLS = 64
_FIRST = 2**31 - 1


@dataclass
class Turn:
    """A call's place in the order, which is the same in all workers."""

    sent: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)


class Sums:
    def __init__(self, kv: Store, name: str, rank: int, timeout_s: float) -> None:
        self._kv, self._name, self._rank, self._timeout_s = kv, name, rank, timeout_s
        self._made: set[str] = set()
        self._numbers: defaultdict[tuple[torch.dtype, int], Iterator[int]] = defaultdict(
            lambda: itertools.cycle(range(_KEYS_PER_SIZE))
        )
        self._room = threading.Semaphore(_MAX_OPEN_CALLS)
        self._lock = threading.Lock()
        self._last: Turn | None = None
        self._failure: BaseException | None = None
        calls = torch.empty(kv.num_workers, dtype=torch.int64, device="cpu")
        self._create({f"{name}/begun": calls, f"{name}/ended": calls})

    def enqueue(
        self, what: str, values: Callable[[], Tensor], finish: Callable[[Tensor], object]
    ) -> Callable[[], None]:
        """Takes the next turn, and returns the work, which some thread must then do.

        `values` gives a flat tensor on the host, which is summed in place and given to `finish`.
        `what` describes the call, and must be the same in all workers.
        """
        self._room.acquire()
        with self._lock:
            previous, turn = self._last, Turn()
            self._last = turn

        def work() -> None:
            try:
                self._sum(what, values, finish, previous, turn)
            except BaseException as error:
                # The workers' rounds are out of step from here on.
                self._failure = self._failure or error
                raise
            finally:
                turn.sent.set()
                turn.ended.set()
                self._room.release()

        return work

    def wait_for_all(self) -> None:
        if self._last is not None:
            self._last.ended.wait()

    def _sum(
        self,
        what: str,
        values: Callable[[], Tensor],
        finish: Callable[[Tensor], object],
        previous: Turn | None,
        turn: Turn,
    ) -> None:
        self._follow(previous.sent if previous else None)
        deadline, flat = time.monotonic() + self._timeout_s, values()
        begun = self._announce("begun", what)
        whole = len(flat) - len(flat) % (_SMALLEST_BYTES // flat.itemsize)
        rest = flat.new_zeros(_SMALLEST_BYTES // flat.itemsize if whole < len(flat) else 0)
        rest[: len(flat) - whole] = flat[whole:]
        pieces = [*_pieces(flat[:whole]), *_pieces(rest)]
        # Making a key waits for rank 0, which makes none if it is in another call.
        keys = list(map(self._key_for, pieces))
        if not self._made.issuperset(keys):
            self._check(begun, what, deadline)
            self._create(dict(zip(keys, pieces)))
        tickets = [
            self._kv.pushpull_async(key, array, array)
            for key, array in zip(keys, map(for_store, pieces))
        ]
        turn.sent.set()
        self._check(begun, what, deadline)
        for ticket in tickets:
            self._wait(ticket, what, deadline)
        self._follow(previous.ended if previous else None)
        if pieces:
            self._check(self._announce("ended", what), what, deadline)
        flat[whole:] = rest[: len(flat) - whole]
        finish(flat)

    def _follow(self, event: threading.Event | None) -> None:
        if event is not None:
            event.wait()
        if self._failure is not None:
            raise MismatchError(f"an earlier call on this process group failed: {self._failure}")

    def _key_for(self, piece: Tensor) -> str:
        number = next(self._numbers[piece.dtype, len(piece)])
        return f"{self._name}/{str(piece.dtype).removeprefix('torch.')}/{len(piece)}/{number}"

    def _create(self, likes: dict[str, Tensor]) -> None:
        new = {key: torch.zeros_like(like) for key, like in likes.items() if key not in self._made}
        self._kv.init([*new], [*new.values()], mode="sync", saved=False)
        self._made.update(new)

    def _announce(self, stage: str, what: str) -> Ticket[Any]:
        key, own = f"{self._name}/{stage}", np.zeros(self._kv.num_workers, np.int64)
        own[self._rank] = 1 + zlib.crc32(what.encode())
        return self._kv.pushpull_async(key, own, priority=_FIRST)

    def _check(self, announced: Ticket[Any], what: str, deadline: float) -> None:
        calls = self._wait(announced, what, deadline).tolist()
        for rank, call in enumerate(calls):
            if call == 0:
                raise MismatchError(
                    f"rank {rank} took no part in {what}: it has died, ended, or gone on to the "
                    "store's barrier. All ranks must make the same calls, as by taking the same "
                    "number of steps"
                )
            if call != calls[self._rank]:
                raise MismatchError(
                    f"rank {self._rank} is in {what}, but rank {rank} is in another call, or has "
                    "another size or dtype: all ranks must make the same calls in the same order"
                )

    def _wait(self, ticket: Ticket[Any], what: str, deadline: float) -> Any:
        try:
            return ticket.wait(deadline - time.monotonic())
        except PendingError:
            raise PendingError(
                f"rank {self._rank} has waited in {what} for {self._timeout_s:g} s, which is the "
                "process group's timeout: the job's dashboard shows for whom"
            ) from None


def _pieces(flat: Tensor) -> list[Tensor]:
    """Views whose sizes are powers of two."""
    largest = _LARGEST_BYTES // flat.itemsize
    count, rest = divmod(len(flat), largest)
    smaller = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
    return list(flat.split_with_sizes([largest] * count + smaller))
