"""The store's calls on dense keys."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import numpy.typing as npt

from . import _arguments, _core, _keys, _optimizers, _tensors
from ._arguments import Key, Keys
from ._arrays import Layout, Out, Tensor
from ._errors import ArgumentError, MismatchError, NoKeyError
from ._keys import ABSENT, Call, KeyCalls
from ._nested import Nested, Nesting
from ._optimizers import Optimizer
from ._tensors import Array
from ._ticket import Ticket


class DenseCalls(KeyCalls):
    def init(
        self,
        key: Keys,
        value: Tensor | Sequence[Tensor] | Nested,
        *,
        reduce: _keys.Reduce = "sum",
        optimizer: Optimizer | None = None,
        mode: _keys.Mode | None = None,
        staleness: int | None = None,
        saved: bool = True,
        compression: _keys.Compression | None = None,
        threshold: _keys.Threshold | None = None,
    ) -> None:
        """Creates a key with rank 0's value. A second call that agrees changes nothing.

        `mode` and `staleness` replace the store's for this key. With `saved=False`, checkpoints
        leave it out, and `restore` leaves it alone. `compression` shrinks a float32 key's traffic,
        and feeds the error into the next push; "2bit" sends 0 or ±`threshold` (0.5). With "auto",
        each push takes one from the size of its values, and is rounded at random instead.

        A nested dict makes a key for each of its arrays, such as "key/layer/bias". Later calls on
        `key` then take and give that structure.
        """
        consistency = _keys.encode_consistency(reduce, mode, staleness)
        keys = _arguments.several_keys(key)
        names = _arguments.key_names(key if keys is None else keys)
        values = (value,) if keys is None else _arguments.one_per_key(value, len(keys), "values")
        nesting = None
        if keys is None and isinstance(value, Mapping):
            nesting = self._nestings.get(names[0]) or self._new_nesting(names[0], value)
            names, values = nesting.keys, tuple(nesting.flatten(value, "the value"))
        for name in names:
            _keys.refuse_nested(self._nestings, name)
        arrays = tuple(
            _tensors.to_read(each, f'key "{name}": the value') for name, each in zip(names, values)
        )
        self._core.init(
            tuple(map(Layout.of_array, names, arrays)),
            arrays,
            *consistency,
            None if optimizer is None else _optimizers.encode(optimizer),
            not saved,
            *_keys.encode_compression(compression, threshold),
        )
        if nesting:
            self._nestings[nesting.name] = nesting

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Array:
        """An uninitialised array that servers on this host read and write in place, without copies.

        It is for buffers that are used again and again, and may outlive the store.
        """
        try:
            kind = np.dtype(dtype)
            sizes = [operator.index(size) for size in np.atleast_1d(np.array(shape, object))]
        except TypeError as error:
            raise ArgumentError(f"empty needs a shape and a dtype: {error}") from None
        if kind.hasobject or min(sizes, default=0) < 0:
            raise ArgumentError(f"cannot make an array of {kind} in shape {tuple(sizes)}")
        size = min(math.prod(sizes) * kind.itemsize, 2**63)
        block: Any = _core.Block(self._core, size)
        return np.ndarray(sizes, kind, block)

    def push(
        self,
        key: Keys,
        value: Tensor | Sequence[Tensor] | Nested,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> None:
        """Contributes `value`, and returns once it may be reused.

        `weight` is for keys that reduce by mean. A higher `priority` is sent first.
        """
        self._run(self._arrange(key, value, ABSENT), weight, priority)

    @overload
    def pull(  # type: ignore[overload-overlap]
        self, key: Key, out: None = None, *, priority: int = 0
    ) -> Array: ...
    @overload
    def pull(self, key: Key, out: Out, *, priority: int = 0) -> Out: ...
    @overload
    def pull(
        self, key: Sequence[Key], out: Sequence[Any] | None = None, *, priority: int = 0
    ) -> list[Any]: ...
    @overload
    def pull(self, key: Key, out: Nested, *, priority: int = 0) -> Any: ...
    def pull(self, key: Keys, out: object = None, *, priority: int = 0) -> Any:
        """The key's value, in `out` or a new array. It reflects this worker's earlier pushes."""
        return self._run(self._arrange(key, ABSENT, out), None, priority)

    @overload
    def pushpull(  # type: ignore[overload-overlap]
        self,
        key: Key,
        value: Tensor,
        out: None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Array: ...
    @overload
    def pushpull(
        self,
        key: Key,
        value: Tensor,
        out: Out,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Out: ...
    @overload
    def pushpull(
        self,
        key: Sequence[Key],
        value: Sequence[Tensor],
        out: Sequence[Any] | None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> list[Any]: ...
    @overload
    def pushpull(
        self,
        key: Key,
        value: Nested,
        out: Nested | None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Any: ...
    def pushpull(
        self,
        key: Keys,
        value: object,
        out: object = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Any:
        """`push`, then `pull`, in one round trip. `out` may be `value` itself."""
        return self._run(self._arrange(key, value, out), weight, priority)

    def push_async(
        self,
        key: Keys,
        value: Tensor | Sequence[Tensor] | Nested,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[None]:
        """`push` without waiting."""
        return self._start(self._arrange(key, value, ABSENT), weight, priority)

    @overload
    def pull_async(  # type: ignore[overload-overlap]
        self, key: Key, out: None = None, *, priority: int = 0
    ) -> Ticket[Array]: ...
    @overload
    def pull_async(self, key: Key, out: Out, *, priority: int = 0) -> Ticket[Out]: ...
    @overload
    def pull_async(
        self, key: Sequence[Key], out: Sequence[Any] | None = None, *, priority: int = 0
    ) -> Ticket[list[Any]]: ...
    @overload
    def pull_async(self, key: Key, out: Nested, *, priority: int = 0) -> Ticket[Any]: ...
    def pull_async(self, key: Keys, out: object = None, *, priority: int = 0) -> Ticket[Any]:
        """`pull` without waiting."""
        return self._start(self._arrange(key, ABSENT, out), None, priority)

    @overload
    def pushpull_async(  # type: ignore[overload-overlap]
        self,
        key: Key,
        value: Tensor,
        out: None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[Array]: ...
    @overload
    def pushpull_async(
        self,
        key: Key,
        value: Tensor,
        out: Out,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[Out]: ...
    @overload
    def pushpull_async(
        self,
        key: Sequence[Key],
        value: Sequence[Tensor],
        out: Sequence[Any] | None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[list[Any]]: ...
    @overload
    def pushpull_async(
        self,
        key: Key,
        value: Nested,
        out: Nested | None = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[Any]: ...
    def pushpull_async(
        self,
        key: Keys,
        value: object,
        out: object = None,
        *,
        weight: float | None = None,
        priority: int = 0,
    ) -> Ticket[Any]:
        """`pushpull` without waiting."""
        return self._start(self._arrange(key, value, out), weight, priority)

    def _arrange(self, key: Keys, value: object, out: object) -> Call:
        cache, name = self._layouts, _arguments.key_name
        keys = _arguments.several_keys(key)
        if keys is None:
            try:
                layout = cache[key if type(key) is str else name(key)]
            except MismatchError:  # a nested dict has no layout, and so plain keys pay nothing
                if name(key) not in self._nestings:
                    raise
            else:
                return _keys.call_of_one(layout, value, out)
            return self._arrange_nested(self._nestings[name(key)], value, out)
        layouts = tuple([cache[each if type(each) is str else name(each)] for each in keys])
        return _keys.call_of_several(layouts, value, out)

    def _arrange_nested(self, nesting: Nesting, value: object, out: object) -> Call:
        layouts = tuple([self._layouts[key] for key in nesting.keys])
        values = None if value is ABSENT else tuple(nesting.flatten(value, "the value"))
        if out is ABSENT:
            return layouts, values, None, None, None
        if out is not None:
            return layouts, values, tuple(nesting.flatten(out, "out")), None, out
        outs = list(map(Layout.empty, layouts))
        return layouts, values, tuple(outs), None, nesting.nest(outs)

    def _new_nesting(self, name: str, nested: Nested) -> Nesting:
        try:
            self._core.describe(name)
        except NoKeyError:
            return Nesting(name, nested)
        raise MismatchError(f'key "{name}" exists, and is no nested dict: choose another name')
