"""What a key's arrays look like, and how other arrays are converted to that or refused."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from . import _core
from ._errors import ArgumentError, MismatchError

Array = npt.NDArray[Any]

# By pskv_dtype.
DTYPE_NAMES = {1: "float32", 2: "float64", 3: "float16", 4: "bfloat16", 5: "int32", 6: "int64"}
_DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}


class Layout(NamedTuple):
    """A key's name, dtype and shape. The extension reads these fields by position.

    It takes an array that fits as it is, and calls `source` or `target` for anything else.
    """

    name: str
    dtype_code: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None  # None for bfloat16 without ml_dtypes

    @staticmethod
    def of_key(name: str, dtype_code: int, shape: tuple[int, ...]) -> Layout:
        return Layout(name, dtype_code, shape, _numpy_dtype(DTYPE_NAMES[dtype_code]))

    @staticmethod
    def of_array(name: str, array: Array) -> Layout:
        dtype_code = _DTYPE_CODES.get(array.dtype.name)
        if dtype_code is None:
            raise ArgumentError(
                f'key "{name}" cannot have dtype {array.dtype}: '
                f"use one of {', '.join(_DTYPE_CODES)}"
            )
        if array.ndim > _core.MAX_DIMS:
            raise ArgumentError(
                f'key "{name}" cannot have {array.ndim} dimensions: the most is {_core.MAX_DIMS}'
            )
        return Layout.of_key(name, dtype_code, array.shape)

    def empty(self) -> Array:
        if self.dtype is None:
            raise ArgumentError(f'key "{self.name}" holds bfloat16: install ml_dtypes to pull it')
        return np.empty(self.shape, self.dtype)

    def source(self, value: object) -> Array:
        """The bytes to push for `value`: its own if possible, or else a copy's."""
        array = as_array(self.name, value)
        if _is_plain_numbers(value):
            array = self._cast(array)
        self._check(array, "the value")
        return _as_bytes(np.require(array, self.dtype, ["C_CONTIGUOUS", "ALIGNED"]))

    def target(self, out: object) -> Array:
        """The bytes of `out`. A copy would lose the result, so what does not fit is refused."""
        if not isinstance(out, np.ndarray):
            out = self._view_of_buffer(out)
        self._check(out, "out")
        for holds, need in (
            (out.flags.writeable, "writable"),
            (out.flags.c_contiguous, "contiguous and row-major"),
            (out.flags.aligned, "aligned"),
            (out.dtype.isnative, "in native byte order"),
        ):
            if not holds:
                raise ArgumentError(f'key "{self.name}": out must be {need}')
        return _as_bytes(as_array(self.name, out))

    def _view_of_buffer(self, out: Any) -> Array:
        try:
            return np.asarray(memoryview(out))
        except TypeError:
            kind = type(out).__name__
            raise ArgumentError(f'key "{self.name}": out must be an array, not {kind}') from None

    def _cast(self, array: Array) -> Array:
        """Python's numbers have no dtype, so they take the key's if it can stand for them."""
        if self.dtype is None or array.dtype.kind not in "iuf":
            return array
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype)
        return cast if self.dtype.kind != "i" or np.array_equal(cast, array) else array

    def _check(self, array: Array, what: str) -> None:
        dtype = DTYPE_NAMES[self.dtype_code]
        if array.dtype.name != dtype:
            raise MismatchError(
                f'key "{self.name}" has dtype {dtype}, but {what} has dtype {array.dtype.name}'
            )
        if array.shape != self.shape:
            raise MismatchError(
                f'key "{self.name}" has shape {self.shape}, but {what} has shape {array.shape}'
            )


def as_array(name: str, value: object) -> Array:
    try:
        array = np.asanyarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f'key "{name}": the value is not an array: {error}') from error
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise ArgumentError(f'key "{name}": the array has masked elements: fill them first')
    return np.asarray(array)


def _is_plain_numbers(value: object) -> bool:
    while isinstance(value, (list, tuple)):
        value = value[0] if value else 0
    return type(value) in (int, float)


def _as_bytes(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)


def _numpy_dtype(name: str) -> np.dtype[Any] | None:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        return None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype
