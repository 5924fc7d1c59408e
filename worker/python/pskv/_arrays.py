"""What a key's arrays look like, and how other arrays are converted to that or refused."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, TypeVar, Union

import numpy as np
import numpy.typing as npt

from . import _core, _tensors
from ._errors import ArgumentError, MismatchError
from ._tensors import Array, dtype_name


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...


Tensor = Union[npt.ArrayLike, SupportsDLPack]
Out = TypeVar("Out", bound=Tensor)

# The keys are the values of pskv_dtype.
DTYPE_NAMES = {1: "float32", 2: "float64", 3: "float16", 4: "bfloat16", 5: "int32", 6: "int64"}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}


class Layout(NamedTuple):
    """A key's name, dtype and shape. The extension reads these fields by position.

    The extension takes an array that fits as it is, and calls `source` or `target` for others.
    """

    name: str
    dtype_code: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None  # None for bfloat16 without ml_dtypes
    is_table: bool  # if so, the shape is that of one row, or of one call's rows

    @staticmethod
    def of_key(name: str, dtype_code: int, shape: tuple[int, ...], table: bool = False) -> Layout:
        return Layout(name, dtype_code, shape, _numpy_dtype(DTYPE_NAMES[dtype_code]), table)

    @staticmethod
    def of_array(name: str, array: Array) -> Layout:
        dtype_code = DTYPE_CODES.get(dtype_name(array.dtype))
        if dtype_code is None:
            raise ArgumentError(
                f'key "{name}" cannot have dtype {array.dtype}: use one of {", ".join(DTYPE_CODES)}'
            )
        if array.ndim > _core.MAX_DIMS:
            raise ArgumentError(
                f'key "{name}" cannot have {array.ndim} dimensions: the most is {_core.MAX_DIMS}'
            )
        return Layout.of_key(name, dtype_code, array.shape)

    @property
    def title(self) -> str:
        return f'{"table" if self.is_table else "key"} "{self.name}"'

    def repeated(self, shape: tuple[int, ...]) -> Layout:
        """Turns the layout of a table's row into that of the rows for ids of this shape."""
        name, code, row, dtype, _ = self
        return tuple.__new__(Layout, (name, code, shape + row, dtype, True))  # twice as fast

    def empty(self) -> Array:
        if self.dtype is None:
            raise ArgumentError(
                f"{self.title} holds bfloat16, which NumPy lacks: pass out=, or install ml_dtypes"
            )
        return np.empty(self.shape, self.dtype)

    def source(self, value: object) -> Array:
        """The bytes to push for `value`: its own if possible, or else a copy's."""
        array = _tensors.to_read(value, f"{self.title}: the value")
        if is_plain_numbers(value):
            array = self._cast(array)
            if array.shape == (0,) and 0 in self.shape:
                array = array.reshape(self.shape)
        self._check(array, "the value")
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        return _as_bytes(array)

    def target(self, out: object) -> Array:
        """The bytes of `out`. A copy would lose the result, so what does not fit is refused."""
        array = _tensors.to_write(out, f"{self.title}: out")
        self._check(array, "out")
        for holds, need in (
            (array.flags.writeable, "writable"),
            (array.flags.c_contiguous, "contiguous and row-major"),
            (array.flags.aligned, "aligned"),
            (array.dtype.isnative, "in native byte order"),
        ):
            if not holds:
                raise ArgumentError(f"{self.title}: out must be {need}")
        return _as_bytes(array)

    def _cast(self, array: Array) -> Array:
        """Python's numbers have no dtype, so they take the key's if it can stand for them."""
        if self.dtype is None or array.dtype.kind not in "iuf":
            return array
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype)
        return cast if self.dtype.kind != "i" or np.array_equal(cast, array) else array

    def _check(self, array: Array, what: str) -> None:
        # A dtype's name is slow to get.
        if self.dtype is None or array.dtype != self.dtype:
            ours, theirs = DTYPE_NAMES[self.dtype_code], dtype_name(array.dtype)
            if ours != theirs:
                raise MismatchError(f"{self.title} has dtype {ours}, but {what} has dtype {theirs}")
        if array.shape != self.shape:
            need = "needs, for these ids," if self.is_table else "has"
            raise MismatchError(
                f"{self.title} {need} shape {self.shape}, but {what} has shape {array.shape}"
            )


def is_plain_numbers(value: object) -> bool:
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
