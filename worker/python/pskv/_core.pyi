from typing import final

from typing_extensions import Self, TypeAlias

from ._arrays import Layout

VERSION: str
MAX_DIMS: int

# A pskv_rule, and fields of pskv_optimizer.
_Optimizer: TypeAlias = tuple[int, dict[str, float]]
_Arrays: TypeAlias = tuple[object, ...]

@final
class Request:
    def wait(self, timeout_ms: int, /) -> None: ...
    def done(self) -> bool: ...

@final
class Store:
    def __new__(
        cls,
        mode: int,
        staleness: int,
        local: bool,
        settings: tuple[str, ...],
        main_thread_id: int | None,
        /,
    ) -> Self: ...
    def keep_until_exit(self) -> None: ...
    def close(self) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def membership(self) -> tuple[int, int, int]:
        """The rank, and the numbers of workers and servers."""

    def init(
        self,
        layouts: tuple[Layout, ...],
        values: _Arrays,
        reduce: int,
        mode: int,
        staleness: int,
        optimizer: _Optimizer | None,
        /,
    ) -> None: ...
    def describe(self, key: str, /) -> tuple[int, tuple[int, ...], int, int, int]:
        """The dtype, shape, reduction, mode and staleness."""

    def version(self, key: str, /) -> int: ...
    def set_optimizer(self, keys: tuple[str, ...], optimizer: _Optimizer | None, /) -> None: ...
    def set_lr(self, keys: tuple[str, ...] | None, lr: float, /) -> None: ...
    def exchange(
        self,
        layouts: tuple[Layout, ...],
        values: _Arrays | None,
        outs: _Arrays | None,
        priority: int,
        weight: float | None,
        /,
    ) -> None:
        """Pushes `values` if they are given, and pulls into `outs` if they are."""

    def exchange_async(
        self,
        layouts: tuple[Layout, ...],
        values: _Arrays | None,
        outs: _Arrays | None,
        priority: int,
        weight: float | None,
        /,
    ) -> Request: ...
    def barrier(self) -> None: ...
    def allgather(self, data: bytes, gathered: list[bytes | None], /) -> None: ...

def kept_stores() -> list[Store]: ...
def set_exit_reason(reason: str, /) -> None: ...
def thread_has_called() -> bool: ...
