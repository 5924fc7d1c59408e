"""The store, and `create`, which opens one."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsFloat, cast

import numpy as np

from . import _arguments, _core
from ._arguments import Key
from ._dense import DenseCalls
from ._ending import Ending, store_in_job
from ._errors import ArgumentError, ClosedError, Error, SetbackError, SkippedError
from ._keys import ASYNC, SYNC, with_staleness
from ._tables import TableCalls
from ._tensors import Array
from ._ticket import Ticket, check_process, timeout_seconds

if TYPE_CHECKING:
    from ._model_copy import ModelCopy

# The start of a state that a wrapper of pskv.torch has saved.
TORCH_MARK = b"pskv.torch "

# MXNet's "device" says where one machine's GPUs are summed, which changes nothing here.
STORE_MODES = {
    "dist_sync": SYNC,
    "dist_async": ASYNC,
    "local": SYNC,
    "dist": SYNC,
    "dist_device_sync": SYNC,
    "dist_sync_device": SYNC,
    "dist_device_async": ASYNC,
    "dist_async_device": ASYNC,
    "device": SYNC,
    "nccl": SYNC,
    "local_update_cpu": SYNC,
    "local_allreduce_cpu": SYNC,
    "local_allreduce_device": SYNC,
}


def create(
    type: str = "dist_sync",
    *,
    staleness: int | None = None,
    settings: Mapping[str, object] | None = None,
) -> Store:
    """Joins the job that the environment describes, and returns once all its nodes have.

    Without a job, the store runs inside this process, which "local" insists on. `type` is
    "dist_sync", "dist_async" or "local"; `staleness` bounds how far a worker may run ahead.
    `settings` take precedence over environment variables of the same names.
    """
    mode, bound = with_staleness(_arguments.choice(type, STORE_MODES, "store type"), staleness)
    local = not type.lower().startswith("dist")
    given = dict(settings or {})
    if not local and (shared := store_in_job()) and shared._is_unclaimed:
        if mode != SYNC or given:
            raise ArgumentError(
                'init_process_group("pskv") has opened this process\'s store, as "dist_sync" and '
                "with no settings: call pskv.create before it"
            )
        shared._is_unclaimed = False
        return shared
    store = Store(_open(given, mode=mode, staleness=bound, local=local), is_sync=mode == SYNC)
    has_scheduler = given.get("DMLC_PS_ROOT_URI", os.environ.get("DMLC_PS_ROOT_URI"))
    if store.num_workers > 1 or (has_scheduler and not local):
        # Dropping the store says nothing: only the exit shows whether the program succeeded.
        store._ending.watch_process(store)
    return store


def shared_store() -> Store:
    """The store with which this process is in its job. If this opens it, the next `create` gets
    the same one, as a worker can have no second."""
    store = store_in_job()
    if store is None:
        store = create()
        store._is_unclaimed = True
    return store


def attach(
    *,
    settings: Mapping[str, object] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Store:
    """An observer: a store that reads from a running job, without being one of its workers.

    It needs DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT and the job's secret, from the environment or from
    `settings`. Once the job has finished, its calls raise ClosedError. With `checkpoint` it needs
    no job, and loads the values of that checkpoint, of a directory's newest, or of an export.
    """
    if checkpoint is not None:
        core = _open(settings or {}, _arguments.directory(checkpoint), attach=True)
        return Store(core, is_observer=True)
    core = _open(settings or {}, attach=True)
    core.keep_until_exit()
    return Store(core, is_observer=True)


def refuse_model_keys(keys: set[str]) -> None:
    if keys:
        raise ArgumentError(
            f'restore(keys=) cannot load "{min(keys)}" into the model, which the workers hold: use '
            "the optimizer's restore(partial=True), or before wrapping, copy that value from "
            "pskv.attach(checkpoint=). To restore only the servers' key, pass keys_only=True"
        )


class Store(DenseCalls, TableCalls):
    """A worker's connection to the job; see `create`. Any thread may use it.

    Where a call takes a key and an array, it also takes a list of each.
    """

    def __init__(self, core: _core.Store, is_sync: bool = False, is_observer: bool = False) -> None:
        super().__init__(core)
        self._is_sync, self._is_observer = is_sync, is_observer
        self._rank, self._num_workers, self._num_servers, self._restarted = core.membership()
        self._ending = Ending(core)
        self._model_copies: list[ModelCopy] = []
        # If the workers hold a model: the calls to use in place of "save" and "restore".
        self._calls_for_model: Mapping[str, str] = {}
        self._saving: Ticket[None] | None = None  # of the latest save_async
        self._is_unclaimed = False  # `shared_store` opened it, and `create` has yet to return it
        self._has_half_a_restore = False  # restored a wrapper's keys, but not its model
        # The keys of the tensors that workers hold, and those that a restore has named.
        self._model_keys: set[str] = set()
        self._named_keys: set[str] = set()

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def num_workers(self) -> int:
        return self._num_workers

    @property
    def num_servers(self) -> int:
        return self._num_servers

    @property
    def restarted(self) -> bool:
        """Whether this process took the place of a worker that died.

        It sits out until the others' next `barrier`, which its own first `barrier` meets.
        """
        return bool(self._restarted)

    def wait_version(self, key: Key, newer_than: int, timeout: float | None = None) -> int:
        """For an observer: returns the key's version once it is above `newer_than`.

        It also returns if a restore takes the key back below `newer_than`, having been seen that
        high. A key that does not exist yet is waited for. After `timeout` seconds it raises
        PendingError.
        """
        return self._core.wait_version(
            _arguments.key_name(key),
            _arguments.integer(newer_than, "newer_than", 0, _arguments.MAX_WORD),
            -1 if timeout is None else math.ceil(1000 * timeout_seconds(timeout)),
        )

    def __repr__(self) -> str:
        return (
            f"<pskv.Store rank={self.rank} num_workers={self.num_workers} "
            f"num_servers={self.num_servers}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError(
            "a store cannot be copied, or sent to another process: pass what that needs, such as "
            "kv.rank, or call pskv.attach there"
        )

    # ---- Collectives, and the end ----

    def barrier(self) -> None:
        """Sits out all rounds until every worker has arrived or closed, and all pushes are in."""
        with self._edits.meeting():
            self._core.barrier()

    def allgather(self, data: bytes | bytearray | memoryview | Array) -> list[bytes | None]:
        """A barrier that returns every rank's bytes; None for a worker that is closed or dead."""
        gathered: list[bytes | None] = []
        try:
            with self._edits.meeting():
                self._core.allgather(_to_bytes(data, "allgather"), gathered)
        except Error as error:
            error.result = gathered or None
            raise
        return gathered

    def report(self, /, **numbers: SupportsFloat) -> None:
        """Shows numbers such as `loss=0.3` on the job's dashboard. It never waits."""
        self._core.report(
            tuple(
                (_arguments.text(name, "a reported name"), _arguments.number(value, name))
                for name, value in numbers.items()
            )
        )

    def save(
        self,
        directory: str | os.PathLike[str],
        state: bytes | bytearray | memoryview | Array = b"",
        *,
        keep: int = 3,
        full: bool = False,
        keys_only: bool = False,
    ) -> None:
        """A collective that adds a checkpoint to `directory`, and leaves the newest `keep` there.

        `state` is this worker's own, such as its reader's position. A worker that waits in
        `barrier`, or has closed, counts as arrived. It writes only what has changed since the last
        save there, unless `full` is set. Where pskv.torch or pskv.mxnet keeps a model in the
        workers, it is refused unless `keys_only` accepts a checkpoint without that model.
        """
        self._check_no_model("save", keys_only)
        with self._edits.meeting():
            self._core.save(*_save_arguments(directory, state, keep, full))

    def save_async(
        self,
        directory: str | os.PathLike[str],
        state: bytes | bytearray | memoryview | Array = b"",
        *,
        keep: int = 3,
        full: bool = False,
        keys_only: bool = False,
    ) -> Ticket[None]:
        """Like `save`, but it returns once the instant is fixed, and training can go on.

        The ticket is done when the checkpoint is on disk. The next save or restore waits for that,
        and so does `close`. A failure that `wait` has not raised comes from the next collective.
        """
        self._check_no_model("save", keys_only)
        with self._edits.meeting():
            request = self._core.save_async(*_save_arguments(directory, state, keep, full))
        return self._ticket_of_save(request)

    def _ticket_of_save(self, request: _core.Request) -> Ticket[None]:
        ticket = Ticket(request, None, self._pid)
        self._keep_save(ticket)
        return ticket

    def _keep_save(self, ticket: Ticket[None]) -> None:
        """Keeps the ticket, as the failure of one that was dropped would only be a warning."""
        earlier, self._saving = self._saving, ticket
        # A collective has reported the earlier save's failure by now, so that needs no warning.
        if earlier is not None and earlier.done():
            with contextlib.suppress(Error):
                earlier.wait()

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[int]:
        """On a serving job or a checkpoint: what this thread reads inside is from one checkpoint.

        It gives a number that is the same for the same checkpoint, and higher for a later one.
        """
        core = self._core
        number = core.begin_snapshot()
        try:
            yield number
        finally:
            core.end_snapshot()

    def restore(
        self,
        directory: str | os.PathLike[str],
        *,
        keys: Key | Sequence[Key] | None = None,
        missing_ok: bool = False,
        partial: bool = False,
        keys_only: bool = False,
    ) -> list[bytes | None]:
        """A collective that loads a checkpoint, or the newest in a directory.

        Returns every saved rank's state; None for one that was in a barrier or had closed. With
        `missing_ok`, the list is empty if there is no checkpoint. `partial` accepts that the job
        and the checkpoint do not have the same keys, and `keys` restores only those. Where a
        restarted worker skips the restore, the result is true, and reading a state from it raises
        SkippedError. `keys_only` is as in `save`; `keys` needs it only for a model's weights.
        """
        names = None if keys is None else _arguments.key_names(keys)
        named = set() if names is None or keys_only else set(names)
        refuse_model_keys(named & self._model_keys)
        keys_only = keys_only or names is not None
        self._check_no_model("restore", keys_only)
        states: list[bytes | None] = []
        try:
            with self._edits.restoring():
                self._core.restore(
                    _arguments.directory(directory), missing_ok, partial, states, (), names
                )
        except SkippedError as error:
            return cast("list[bytes | None]", _NoStates(str(error)))
        except Error as error:
            error.result = states if states or isinstance(error, SetbackError) else None
            raise
        finally:
            self._has_half_a_restore |= not keys_only and any(
                state and state.startswith(TORCH_MARK) for state in states
            )
        self._named_keys |= named
        return states

    def _check_no_model(self, call: str, keys_only: bool) -> None:
        if self._calls_for_model and not keys_only:
            raise ArgumentError(
                f"the store's {call}() would leave out the model, which the workers hold: use "
                f"{self._calls_for_model[call]}. To {call} only what the servers hold, pass "
                "keys_only=True"
            )

    def abort(self, reason: object = "no reason given") -> None:
        """Counts as this worker's death, which by default fails the whole job with `reason`."""
        check_process(self._pid)
        self._ending.abort(str(reason))

    def close(self) -> None:
        """Finishes the requests in flight and leaves. The job goes on without this worker.

        While an exception passes through, as in `finally`, it aborts instead. In an `except`
        block or an atexit handler it returns at once, and a failing exit still aborts.
        """
        if not self._ending.close():
            self._core = cast(_core.Store, _Closed())

    def _check_at_end(self, check: Callable[[], object]) -> None:
        """Calls `check` once, before the store closes, at the exit too.

        If it raises, the worker aborts instead, and `close` raises that or the exit status is 1.
        """
        self._ending.checks.append(check)

    def __enter__(self) -> Store:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._ending.leave_block(exception)


class _Closed:
    """Stands for the core of a store that the program has closed, but that has yet to leave."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ClosedError("the store is closed")


class _NoStates:
    """The result of a skipped restore, which is an error only in a program that reads it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return "<no states: this worker was restarted>"

    def __bool__(self) -> bool:
        return True  # the job is under way, so nothing may start afresh

    def _refuse(self, *_: object) -> NoReturn:
        raise SkippedError(self._reason)

    __len__ = __iter__ = __getitem__ = _refuse


def _open(
    settings: Mapping[str, object],
    *checkpoint: bytes,
    mode: int = SYNC,
    staleness: int = 0,
    local: bool = False,
    attach: bool = False,
) -> _core.Store:
    entries = tuple(_setting(name, value) for name, value in settings.items())
    thread = threading.main_thread().ident
    return _core.Store(mode, staleness, local, attach, entries, thread, *checkpoint)


def _setting(name: str, value: object) -> str:
    if not (isinstance(name, str) and name.startswith(("PSKV_", "DMLC_"))):
        raise ArgumentError(f"a setting's name starts with PSKV_ or DMLC_, unlike {name!r}")
    shown = int(value) if isinstance(value, bool) else "" if value is None else value
    return _arguments.text(f"{name}={shown}", "a setting")


def _save_arguments(
    directory: str | os.PathLike[str], state: object, keep: int, full: bool
) -> tuple[bytes, bytes, int, bool]:
    return _arguments.directory(directory), _to_bytes(state, "save"), _arguments.keep(keep), full


def _to_bytes(data: Any, call: str) -> bytes:
    if isinstance(data, bytes):
        return data
    if isinstance(data, (bytearray, memoryview)):
        return bytes(data)
    if isinstance(data, (np.ndarray, np.generic)) and not data.dtype.hasobject:
        return data.tobytes()
    raise ArgumentError(f"{call} takes bytes or an array, not {type(data).__name__}")
