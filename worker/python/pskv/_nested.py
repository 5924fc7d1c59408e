"""A nested dict of arrays under one name: a dense key for each array, named by its path."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from . import _arguments
from ._errors import ArgumentError, MismatchError

Nested = Mapping[Any, Any]


class Nesting:
    """The structure that `init` was given. It holds none of the arrays."""

    def __init__(self, name: str, nested: Nested) -> None:
        self.name = name
        # Sorted, so that workers agree whatever the order of their dicts.
        self.keys = tuple(sorted(_by_key(name, nested)))
        self._outline = _mapped(nested, name, lambda key, _: key)
        if not self.keys:
            raise ArgumentError(f'the dict for "{name}" has no array in it')

    def flatten(self, nested: object, what: str) -> list[Any]:
        """The arrays in the order of `keys`."""
        if not isinstance(nested, Mapping):
            raise MismatchError(
                f'"{self.name}" is a nested dict, but {what} has type {type(nested).__name__}'
            )
        arrays = _by_key(self.name, nested)
        try:
            listed = [arrays.pop(key) for key in self.keys]
        except KeyError as error:
            raise self._mismatch(f'{what} lacks "{error.args[0]}"') from None
        if arrays:
            raise self._mismatch(f'{what} also has "{min(arrays)}"')
        return listed

    def nest(self, arrays: list[Any]) -> Any:
        by_key = dict(zip(self.keys, arrays))
        return _mapped(self._outline, self.name, lambda key, _: by_key[key])

    def _mismatch(self, difference: str) -> MismatchError:
        return MismatchError(
            f'"{self.name}" keeps the structure that init gave it, but {difference}: give another '
            "structure another name"
        )


def _by_key(name: str, nested: Nested) -> dict[str, Any]:
    arrays: dict[str, Any] = {}

    def add(key: str, array: object) -> None:
        if key in arrays:
            raise ArgumentError(f'two arrays would both be key "{key}": rename one')
        arrays[key] = array

    _mapped(nested, name, add)
    return arrays


def _mapped(node: Any, path: str, function: Callable[[str, Any], Any]) -> Any:
    """The same containers, with `function(key, array)` for each array. None stays, as in JAX."""
    if isinstance(node, Mapping):
        entries = {
            name: _mapped(child, f"{path}/{_step(path, name)}", function)
            for name, child in node.items()
        }
        if not isinstance(node, dict):
            return type(node)(entries)  # type: ignore[call-arg]
        result = copy.copy(node)  # a defaultdict cannot be made from its entries
        result.update(entries)
        return result
    if isinstance(node, (list, tuple)):
        names = getattr(node, "_fields", range(len(node)))
        items = [_mapped(child, f"{path}/{name}", function) for name, child in zip(names, node)]
        return getattr(node, "_make", type(node))(items)
    return None if node is None else function(path, node)


def _step(path: str, name: object) -> str:
    try:
        return _arguments.key_name(name)
    except ArgumentError as error:
        raise ArgumentError(f'the dict at "{path}": {error}') from None
