"""The ids of strings."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core
from ._errors import ArgumentError

Ids = npt.NDArray[np.int64]


def hash_ids(strings: object) -> Ids:
    """An int64 id for each string, the same on every machine and in every release.

    `strings` is a str or bytes, or a list, NumPy array, pandas Series or Arrow array of them, whose
    shape the result has. A str counts as its UTF-8. A missing value gives 0, which no string does.
    """
    # Whoever has Arrow's arrays has imported it.
    arrow = sys.modules.get("pyarrow")
    if arrow and hasattr(getattr(strings, "array", None), "__arrow_array__"):
        strings = arrow.array(strings)  # pandas keeps its text in them
    if arrow and isinstance(strings, arrow.ChunkedArray):
        return np.concatenate([np.empty(0, np.int64), *map(hash_ids, strings.chunks)])
    if arrow and isinstance(strings, arrow.Array):
        return _of_arrow(arrow, strings)
    objects = np.asarray(strings, object)
    encoded = list(map(_encoded, objects.ravel().tolist()))
    present = [each for each in encoded if each is not None]
    ids = np.zeros(len(encoded), np.int64)
    offsets = np.cumsum([0, *map(len, present)], dtype=np.int64)
    ids[[each is not None for each in encoded]] = _of_bytes(b"".join(present), offsets)
    return ids.reshape(objects.shape)


def is_arrow_text(kind: object) -> bool:
    """Whether an Arrow type is one of the many for strings or bytes."""
    name = str(kind).partition("[")[0].removeprefix("large_").removesuffix("_view")
    return name in ("string", "binary", "fixed_size_binary")


def _of_arrow(arrow: Any, strings: Any) -> Ids:
    if strings.null_count == len(strings):
        return np.zeros(len(strings), np.int64)
    if arrow.types.is_dictionary(strings.type):
        known = arrow.array(_of_arrow(arrow, strings.dictionary))
        return np.array(known.take(strings.indices).fill_null(0), np.int64)
    if not is_arrow_text(strings.type):
        raise _not_a_string(strings.type)
    strings = strings.cast(arrow.large_binary())
    _, offsets, data = strings.buffers()
    ids = _of_bytes(data, np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset))
    if strings.null_count:
        ids[np.asarray(strings.is_null())] = 0
    return ids


def _of_bytes(data: object, offsets: Ids) -> Ids:
    ids = np.empty(len(offsets) - 1, np.int64)
    _core.hash_ids(data or b"", np.require(offsets, requirements="A"), ids)
    return ids


def _encoded(value: object) -> bytes | None:
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            raise ArgumentError(f"hash_ids needs valid Unicode, unlike {value!r:.80}") from None
    if isinstance(value, bytes):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    raise _not_a_string(type(value).__name__)


def _not_a_string(kind: object) -> ArgumentError:
    return ArgumentError(
        f"hash_ids takes strings or bytes, in a list or an array, not {kind}: integers are ids as "
        "they are, and lists of different lengths must be flattened"
    )
