"""Checks of plain arguments, so that a mistake is reported in the caller's terms."""

from __future__ import annotations

import difflib
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, Union

import numpy as np

from ._errors import ArgumentError

Key = Union[str, int, "np.integer[Any]"]
Keys = Union[Key, Iterable[Key]]

MAX_WORD = 2**64 - 1

_T = TypeVar("_T")


def key_name(key: object) -> str:
    """An integer key is its decimal name."""
    if isinstance(key, str):
        return text(key, "a key")
    if isinstance(key, (int, np.integer)) and not isinstance(key, bool):
        return str(int(key))
    raise ArgumentError(f"a key is a str or an int, not {type(key).__name__}")


def several_keys(keys: object) -> tuple[Any, ...] | None:
    """The keys in a list of keys, or None for a single one."""
    if isinstance(keys, (str, int, bytes)) or not isinstance(keys, Iterable):
        return None
    if isinstance(keys, np.ndarray) and keys.ndim == 0:
        return None
    if isinstance(keys, (set, frozenset)):
        raise ArgumentError("a set of keys has no order: pass a list")
    return tuple(keys)


def key_names(keys: object) -> tuple[str, ...]:
    several = several_keys(keys)
    return (key_name(keys),) if several is None else tuple(map(key_name, several))


def one_per_key(arrays: object, count: int, what: str) -> tuple[object, ...]:
    if isinstance(arrays, dict):
        raise ArgumentError(f"a list of keys needs a list of {what}: a dict goes under one name")
    try:
        each = iter(arrays)  # type: ignore[call-overload]
    except TypeError:
        kind = type(arrays).__name__
        raise ArgumentError(f"a list of keys needs a list of {what}, not {kind}") from None
    result = tuple(each)
    if len(result) != count:
        raise ArgumentError(f"there are {count} keys but {len(result)} {what}")
    return result


def text(value: str, what: str) -> str:
    """A string that C can hold."""
    try:
        encoded = value.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"{what} must be valid Unicode, unlike {value!r}") from None
    if b"\0" in encoded:
        raise ArgumentError(f"{what} cannot hold a NUL character")
    return value


def integer(value: Any, what: str, low: int, high: int) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise ArgumentError(f"{what} must be an integer, not {value!r}") from None
    if not low <= result <= high:
        raise ArgumentError(f"{what} must be from {low} to {high}, not {result}")
    return result


def number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, (str, bytes)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ArgumentError(f"{what} must be a number, not {value!r}")


def choice(name: object, choices: Mapping[str, _T], what: str) -> _T:
    if isinstance(name, str) and name.lower() in choices:
        return choices[name.lower()]
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f'did you mean "{close[0]}"?' if close else "use one of " + ", ".join(choices)
    raise ArgumentError(f"unknown {what} {name!r}: {hint}")


def keep(count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count < 2**32:
        raise ArgumentError(f"keep must be a whole number from 1, not {count!r}")
    return count


def directory(path: Any) -> bytes:
    if not isinstance(path, (str, bytes, os.PathLike)) or b"\0" in os.fsencode(path):
        raise ArgumentError(f"a checkpoint's directory must be a path, not {path!r}")
    return os.fsencode(path)
