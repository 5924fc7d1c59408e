"""Turns one of Arrow's columns into NumPy's arrays. No integer passes through a float."""

from __future__ import annotations

import math
import numbers
import warnings
from typing import Any

import numpy as np
import pyarrow as pa

from .._errors import ArgumentError, DataError
from .._hashing import hash_ids
from .._tensors import Array
from .rows import Bags
from .schema import BAG, Form

_DTYPES = {"float32": np.float32, "float64": np.float64, "bool": np.bool_}  # the rest are int64


class Column:
    """A chosen column. `fill` is what the user wants for its nulls, or None."""

    def __init__(self, name: str, form: Form, fill: Any) -> None:
        self.name, self.form = name, form
        self._dtype: np.dtype[Any] = np.dtype(_DTYPES.get(str(form.kind), np.int64))
        self._fill = None if fill is None else self._checked(fill)

    def convert(self, array: Any, fields: tuple[str, ...], file: str) -> Array | Bags:
        """`fields` lead to the column through the structs in `array`."""
        count, lengths, steps = len(array), None, iter(fields)
        if self.form.kind == "raw":
            for field in fields:
                array = _field(_stored(array), field)
            objects = np.empty(count, object)
            for row, value in enumerate(array.to_pylist()):
                objects[row] = value
            return objects
        while (array := _stored(array)).type.num_fields:
            if pa.types.is_struct(array.type):
                array = _field(array, next(steps))
            elif pa.types.is_fixed_size_list(array.type):
                array = _elements(array)
            else:
                lengths = np.asarray(array.value_lengths().fill_null(0))
                array = array.flatten()
        is_bag = self.form.shape[:1] == (BAG,)
        shape = self.form.shape[is_bag:]
        if is_bag and lengths is None:  # this file has only nulls in place of the lists
            lengths = np.zeros(count, np.int64)
        count = count if lengths is None else int(lengths.sum())
        if pa.types.is_null(array.type):
            array = pa.nulls(count * math.prod(shape))
        values = self._values(array, f'{file}: column "{self.name}"').reshape(count, *shape)
        return values if lengths is None else Bags.of_lengths(values, lengths)

    def _values(self, array: Any, where: str) -> Array:
        if self.form.kind == "string":
            ids = hash_ids(array)
            return ids if self._fill is None else self._filled(ids, ids == 0, where)
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if self._dtype.kind == "f":
            if pa.types.is_decimal(array.type):
                array = array.cast(pa.string()).cast(pa.float64())  # Arrow's own cast rounds twice
            values = np.asarray(array, self._dtype)  # with NaN for null
            return values if self._fill is None else self._filled(values, np.isnan(values), where)
        try:
            array = self._as_integers(array, where) if self._dtype.kind == "i" else array
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{where} does not fit in 64 bits ({error}): leave it out (ignore_columns=), or "
                "take Python objects (raw_columns=)"
            ) from None
        if not array.null_count and self._fill is None:
            return np.asarray(array, self._dtype)
        values = np.asarray(array.cast(pa.int64()).fill_null(0), self._dtype)
        return self._filled(values, np.asarray(array.is_null()), where)

    def _as_integers(self, array: Any, where: str) -> Any:
        kind, types = array.type, pa.types
        if types.is_uint64(kind):
            return array.view(pa.int64())
        if types.is_floating(kind):
            return _whole(np.asarray(array), where)
        if types.is_timestamp(kind) or types.is_date(kind):
            array = array.cast(pa.timestamp("ns", getattr(kind, "tz", None)))
        elif types.is_temporal(kind):
            array = array.cast(pa.time64("ns") if types.is_time(kind) else pa.duration("ns"))
        return array.cast(pa.int64())

    def _filled(self, values: Array, nulls: Array, where: str) -> Array:
        if self._fill is None:
            example = "False" if self.form.kind == "bool" else "-1"
            raise DataError(
                f"{where} has a null, which a tensor of {self._dtype} cannot hold: choose a value "
                f'for it, as in fill_nulls={{"{self.name}": {example}}}'
            )
        if self.form.kind in ("integer", "string") and (~nulls & (values == self._fill)).any():
            warnings.warn(
                f'pskv: column "{self.name}" really has the value that fill_nulls gives to its '
                "nulls: if it holds ids, choose another, or they share a row",
                stacklevel=1,
            )
        return np.where(nulls, self._fill, values)

    def _checked(self, fill: Any) -> Array:
        kind = self.form.kind
        is_integer = isinstance(fill, (numbers.Integral, np.bool_))
        if kind == "string" and isinstance(fill, (str, bytes)):
            return hash_ids(fill)
        if self._dtype.kind == "f" and isinstance(fill, numbers.Real):
            return np.array(fill, self._dtype)
        if kind == "bool" and is_integer and fill in (0, 1):
            return np.array(fill, self._dtype)
        if kind not in ("bool", "raw") and is_integer and -(2**63) <= int(fill) < 2**64:
            return np.array(int(fill) % 2**64, np.uint64).view(np.int64)
        raise ArgumentError(
            f'fill_nulls: column "{self.name}" has {kind} values, and cannot hold {fill!r}'
        )


def _stored(array: Any) -> Any:
    return getattr(array, "storage", array)


def _field(structs: Any, name: str) -> Any:
    """Unlike StructArray.field, it is null wherever the struct is."""
    return structs.flatten()[structs.type.get_field_index(name)]


def _elements(lists: Any) -> Any:
    """Of lists of a fixed size, with that many nulls for a null list."""
    if not lists.null_count:
        return lists.flatten()
    nulls = np.repeat(np.asarray(lists.is_null()), lists.type.list_size)
    return lists.flatten().take(pa.array(np.cumsum(~nulls) - 1, mask=nulls))


def _whole(floats: Array, where: str) -> Any:
    """Ids that were saved as floats, as pandas does once a column has a gap."""
    nulls = np.isnan(floats)
    bits = np.finfo(floats.dtype).nmant + 1
    wrong = ~nulls & ((np.abs(floats) >= 2.0**bits) | (floats != np.rint(floats)))
    if wrong.any():
        raise DataError(
            f"{where} has {floats[wrong][0]}, but a {floats.dtype} is an exact id only if it is "
            f'whole and below 2**{bits}: write the file again from integers, in pandas as "Int64"'
        )
    return pa.array(np.where(nulls, 0, floats).astype(np.int64), mask=nulls)
