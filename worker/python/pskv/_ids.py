"""Row ids as 64-bit words. They never pass through a float, which would merge large ones."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from . import _core, _tensors
from ._arguments import MAX_WORD
from ._errors import ArgumentError
from ._tensors import Array

_WORDS = (np.dtype(np.uint64), np.dtype(np.int64))


def to_ids(table: str, ids: object) -> Array:
    """A contiguous uint64 array in the shape of `ids`. A negative id stands for its 64 bits."""
    if type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype in _WORDS and ids.flags.carray:
        return ids if ids.dtype is _WORDS[0] else ids.view(np.uint64)
    what = f'table "{table}": ids'
    if isinstance(ids, (list, tuple, range, int)):
        array = _as_objects(ids, what)
    elif isinstance(ids, (str, bytes, bytearray, set, frozenset)):
        raise ArgumentError(f"{what} must be an array or a list, not {type(ids).__name__}")
    else:
        array = _tensors.to_read(ids, what)
    if array.ndim >= _core.MAX_DIMS:
        raise ArgumentError(f"{what} can have at most {_core.MAX_DIMS - 1} dimensions")
    if array.size == 0:
        # Frameworks make floats of an empty list.
        return np.empty(array.shape, np.uint64)
    if array.dtype.kind == "O":
        words = [_word(each, what) for each in array.ravel().tolist()]
        return np.array(words, np.uint64).reshape(array.shape)
    if array.dtype.kind not in "iu":
        raise _not_integers(what, _tensors.dtype_name(array.dtype), array.dtype.kind in "SUT")
    wide = np.int64 if array.dtype.kind == "i" else np.uint64
    if array.dtype != wide or not (array.flags.c_contiguous and array.flags.aligned):
        array = np.array(array, wide, order="C")
    return array.view(np.uint64)


def _not_integers(what: str, kind: str, is_text: bool) -> ArgumentError:
    remedy = ": pskv.hash_ids makes ids of strings" if is_text else ""
    return ArgumentError(f"{what} must be integers, not {kind}{remedy}")


def _as_objects(ids: object, what: str) -> Array:
    try:
        return np.array(ids, dtype=object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{what} is not an array: {error}") from error


def _word(value: Any, what: str) -> int:
    if type(value) is not int:
        if isinstance(value, (list, tuple, np.ndarray)) and np.ndim(value) > 0:
            raise ArgumentError(f"{what} has rows of different lengths: flatten it")
        try:
            if isinstance(value, (bool, np.bool_)):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            is_text = isinstance(value, (str, bytes))
            raise _not_integers(what, type(value).__name__, is_text) from None
    if not -(2**63) <= value <= MAX_WORD:
        raise ArgumentError(f"{what} must fit in 64 bits, unlike {value}")
    return int(value) & MAX_WORD
