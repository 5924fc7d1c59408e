"""Any framework's CPU tensor, as a NumPy array over the same memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core
from ._errors import ArgumentError

Array = npt.NDArray[Any]

# NumPy has no bfloat16. This stands for it, and nothing converts to or from it by accident.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)], align=True)

# By DLPack's type code, bits and lanes.
_DTYPES: dict[tuple[int, int, int], np.dtype[Any]] = {
    **{(0, bits, 1): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(1, bits, 1): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(2, bits, 1): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    (4, 16, 1): BFLOAT16,
    **{(5, bits, 1): np.dtype(f"complex{bits}") for bits in (64, 128)},
    (6, 8, 1): np.dtype(bool),
}
_HOST_DEVICES = (1, 3, 11)  # DLPack's CPU, and the pinned memory of CUDA and of ROCm
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")  # their DLPack capsules claim to be writable


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def to_read(value: Any, what: str) -> Array:
    """`value`'s own memory if it has any, or else what NumPy makes of it."""
    if type(value) is np.ndarray:
        return value
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if _is_lazily_negated(value):
        value = value.resolve_neg()
    array = _view(value, what, writes=False)
    if array is None:
        try:
            array = np.asanyarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ArgumentError(f"{what} is not an array: {error}") from error
    return _plain(array, what)


def to_write(out: Any, what: str) -> Array:
    """`out`'s own memory, which may still prove to be read-only."""
    if type(out) is np.ndarray:
        return out
    if getattr(out, "requires_grad", False):
        raise ArgumentError(f"{what} requires grad: pass out.detach(), which shares its memory")
    if _is_lazily_negated(out) or type(out).__module__.partition(".")[0] in _IMMUTABLE:
        raise ArgumentError(f"{what} must be writable")
    array = _view(out, what, writes=True)
    if array is None:
        raise ArgumentError(f"{what} must be an array, not {type(out).__name__}")
    return _plain(array, what)


def _is_lazily_negated(tensor: Any) -> bool:
    """PyTorch can keep a sign beside a tensor's memory, and DLPack drops it."""
    return hasattr(tensor, "resolve_neg") and tensor.is_neg()


def _plain(array: Array, what: str) -> Array:
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise ArgumentError(f"{what} has masked elements: fill them first")
    return np.asarray(array)


def _view(tensor: Any, what: str, writes: bool) -> Array | None:
    if isinstance(tensor, np.ndarray):
        return tensor
    if hasattr(tensor, "__dlpack__") or hasattr(tensor, "to_dlpack_for_read"):
        return _from_dlpack(tensor, what, writes)
    if not writes:
        return None  # NumPy knows the buffer protocol, and more
    try:
        return np.asarray(memoryview(tensor))
    except TypeError:
        return None


def _from_dlpack(tensor: Any, what: str, writes: bool) -> Array:
    try:
        # Asked first, as exporting from a GPU can wait for it.
        on_host = not hasattr(tensor, "__dlpack_device__") or (
            tensor.__dlpack_device__()[0] in _HOST_DEVICES
        )
        owner = _core.Tensor(_capsule(tensor, writes)) if on_host else None
    except Exception as error:  # each framework has its own
        raise ArgumentError(f"{what} is not a dense tensor in CPU memory: {error}") from error
    if owner is None:
        raise _not_on_host(tensor, what)
    address, read_only, device, kind, shape, strides = owner.describe()
    if device not in _HOST_DEVICES:
        raise _not_on_host(tensor, what)
    dtype = _DTYPES.get(kind)
    if dtype is None:
        shown = getattr(tensor, "dtype", kind)
        raise ArgumentError(f"{what} has dtype {shown}, which no key can hold")
    if 0 in shape:
        return np.empty(shape, dtype)
    if address == 0:
        raise ArgumentError(f"{what} has no memory of its own: pass a plain tensor")
    interface = {
        "version": 3,
        "data": (address, read_only),
        "typestr": "u2" if dtype is BFLOAT16 else dtype.str,
        "shape": shape,
        "strides": None if strides is None else tuple([each * dtype.itemsize for each in strides]),
    }
    array = np.asarray(_Memory(owner, interface))
    return array.view(dtype) if dtype is BFLOAT16 else array


def _capsule(tensor: Any, writes: bool) -> object:
    if hasattr(tensor, "to_dlpack_for_read"):
        # These two methods of MXNet's wait for the operations that it has queued.
        return tensor.to_dlpack_for_write() if writes else tensor.to_dlpack_for_read()
    try:
        return tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        return tensor.__dlpack__()


def _not_on_host(tensor: object, what: str) -> ArgumentError:
    device = getattr(tensor, "device", None) or getattr(tensor, "context", "another device")
    return ArgumentError(f"{what} is on {device}: copy it to the CPU first")


class _Memory:
    """What an array keeps alive as its base."""

    __slots__ = ("__array_interface__", "_owner")

    def __init__(self, owner: _core.Tensor, interface: dict[str, object]) -> None:
        self._owner = owner
        self.__array_interface__ = interface
