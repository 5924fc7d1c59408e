from typing import Any, final

from typing_extensions import Self, TypeAlias

from ._arrays import Layout
from ._shards import Shard

VERSION: str
MAX_DIMS: int
MAX_MIN_COUNT: int
MAX_TTL: int

# A pskv_rule, and fields of pskv_optimizer.
_Optimizer: TypeAlias = tuple[int, dict[str, float]]
_Arrays: TypeAlias = tuple[object, ...]

@final
class Request:
    def wait(self, timeout_ms: int, /) -> None: ...
    def done(self) -> bool: ...

# A key, its ids, a pskv_padding, the padding id and no_create.
_Feature: TypeAlias = tuple[str, int, int, int, int, bool]

@final
class Gradient:
    def is_finite(self) -> bool: ...

@final
class Lookup:
    def matches(self, features: tuple[_Feature, ...], /) -> bool: ...
    def pool(self, bags: tuple[tuple[int, int, int, int, int, int], ...], /) -> None:
        """A pskv_bags for each feature, with addresses for its pointers."""

    def differentiate(self, given: tuple[tuple[int, int, int], ...], /) -> list[Gradient | None]:
        """The same, of pskv_bag_gradients."""

@final
class Store:
    def __new__(
        cls,
        mode: int,
        staleness: int,
        local: bool,
        attach: bool,
        settings: tuple[str, ...],
        main_thread_id: int | None,
        checkpoint: bytes = ...,
        /,
    ) -> Self: ...
    def keep_until_exit(self) -> None: ...
    def close(self) -> None: ...
    def push_before_abort(
        self, layouts: tuple[Layout, ...], values: _Arrays, outs: _Arrays, /
    ) -> None:
        """Leaves a pushpull that is made only if the store is aborted, at the exit too."""
    def abort(self, reason: str, /) -> None: ...
    def admitted(self) -> bool: ...
    def membership(self) -> tuple[int, int, int, int]:
        """The rank, the numbers of workers and servers, and whether it was restarted."""
    def wait_version(self, key: str, newer_than: int, timeout_ms: int, /) -> int: ...
    def init(
        self,
        layouts: tuple[Layout, ...],
        values: _Arrays,
        reduce: int,
        mode: int,
        staleness: int,
        optimizer: _Optimizer | None,
        unsaved: bool,
        compression: int,
        threshold: float,
        /,
    ) -> None: ...
    def init_table(
        self,
        layouts: tuple[Layout],
        values: _Arrays,
        ids: _Arrays | None,
        dtype: int,
        init: int,
        std: float,
        seed: int,
        rows: int,
        max_bytes: int,
        min_count: int,
        ttl: int,
        missing: int,
        reduce: int,
        mode: int,
        staleness: int,
        optimizer: _Optimizer | None,
        /,
    ) -> None: ...
    def set_rows(
        self, layouts: tuple[Layout, ...], values: _Arrays | None, ids: _Arrays | None, /
    ) -> None: ...
    def delete_rows(self, key: str, ids: object, /) -> None: ...
    def scan_rows(
        self, layouts: tuple[Layout], outs: _Arrays, ids: _Arrays, position: bytes, /
    ) -> tuple[int, bytes]:
        """How many rows and ids it wrote, and the next position. The first is empty."""

    def table_stats(self, key: str, /) -> tuple[int, ...]:
        """The fields of a TableStats."""

    def key_name(self, number: int, /) -> str | None: ...
    def describe(
        self, key: str, /
    ) -> tuple[int, tuple[int, ...], int, int, int, int, int, int, float, int, int, int, int]:
        """The fields of a KeyInfo, as numbers."""

    def version(self, key: str, /) -> int: ...
    def set_optimizer(self, keys: tuple[str, ...], optimizer: _Optimizer | None, /) -> None: ...
    def set_lr(self, keys: tuple[str, ...] | None, lr: float, /) -> None: ...
    def exchange(
        self,
        layouts: tuple[Layout, ...],
        values: _Arrays | None,
        outs: _Arrays | None,
        ids: _Arrays | None,
        priority: int,
        weight: float | None,
        no_create: bool,
        /,
    ) -> None:
        """Pushes `values` if given, and pulls into `outs` if given. `ids` make them rows."""

    def exchange_async(
        self,
        layouts: tuple[Layout, ...],
        values: _Arrays | None,
        outs: _Arrays | None,
        ids: _Arrays | None,
        priority: int,
        weight: float | None,
        no_create: bool,
        /,
    ) -> Request: ...
    def look_up(self, features: tuple[_Feature, ...], /) -> Lookup: ...
    def exchange_rows(
        self,
        pushes: tuple[tuple[str, Gradient | None, float], ...],
        pulls: tuple[Lookup, ...],
        priority: int,
        /,
    ) -> Request: ...
    def barrier(self) -> None: ...
    def report(self, numbers: tuple[tuple[str, float], ...], /) -> None: ...
    def save(
        self,
        directory: bytes,
        state: bytes,
        keep: int,
        full: bool,
        layouts: tuple[Layout, ...] = ...,
        values: tuple[object, ...] = ...,
        num_private: int = ...,
        required: str | None = ...,
        /,
    ) -> None: ...
    def save_async(
        self,
        directory: bytes,
        state: bytes,
        keep: int,
        full: bool,
        layouts: tuple[Layout, ...] = ...,
        values: tuple[object, ...] = ...,
        num_private: int = ...,
        required: str | None = ...,
        /,
    ) -> Request: ...
    def begin_snapshot(self) -> int: ...
    def end_snapshot(self) -> None: ...
    def restore(
        self,
        directory: bytes,
        missing_ok: bool,
        partial: bool,
        states: list[bytes | None],
        choices: tuple[tuple[str | None, str | None, bool], ...] = ...,
        keys: tuple[str, ...] | None = ...,
        /,
    ) -> None: ...
    def inspect(
        self, directory: bytes, missing_ok: bool, entries: list[bytes | None], /
    ) -> None: ...
    def read(
        self, checkpoint: bytes, layouts: tuple[Layout, ...], outs: tuple[object, ...], /
    ) -> None: ...
    def allgather(self, data: bytes, gathered: list[bytes | None], /) -> None: ...

@final
class Block:
    def __new__(cls, store: Store, size: int, /) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Tensor:
    def __new__(cls, capsule: object, /) -> Self: ...
    def describe(
        self,
    ) -> tuple[int, bool, int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None]:
        """The address, whether it is read-only, and DLPack's device, dtype, shape and strides."""

@final
class Reader:
    def __new__(
        cls,
        paths: tuple[bytes, ...],
        shard: Shard,
        options: tuple[object, ...],
        like: Reader = ...,
        /,
    ) -> Self: ...
    def describe(self) -> tuple[Any, ...]: ...
    def next(self, with_origin: bool, /) -> bytes | tuple[Any, ...] | None: ...
    def next_batch(self, max_rows: int, /) -> tuple[Any, ...] | None: ...
    def restart(self, shard: Shard, /) -> None: ...
    def save(self) -> bytes: ...
    def restore(self, position: bytes, /) -> int:
        """Returns the saved epoch."""

def shard(n: int, shard: Shard, /) -> bytearray: ...
def hash_ids(data: object, offsets: object, ids: object, /) -> None: ...
def fail_exit(reason: str, /) -> None: ...
def set_exit_reason(reason: str, /) -> None: ...
def thread_has_called() -> bool: ...
