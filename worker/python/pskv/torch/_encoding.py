"""Tensors and plain data as bytes, for other workers and for checkpoints. Decoding runs no code."""

from __future__ import annotations

import io
import pickle
import re
from typing import Any

import numpy as np
import torch

from .._errors import ArgumentError, DataError

# In earlier versions, crafted bytes could run code despite weights_only (CVE-2026-24747).
_LOWEST_TORCH = "2.10"
if torch.__version__ < _LOWEST_TORCH:
    raise ImportError(
        f"pskv.torch needs PyTorch {_LOWEST_TORCH} or later, but this is {torch.__version__}, in "
        f"which loading data can run code: pip install 'torch>={_LOWEST_TORCH}'"
    )

# Schedules and metrics often hold NumPy's numbers, which PyTorch does not load by default.
_NUMPY: list[Any] = [
    np.float64().__reduce__()[0],
    np.zeros(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLefd"},
]


def encode(value: object, refusal: str) -> bytes:
    """What `decode` would not accept is an ArgumentError, whose text starts with `refusal`."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        _load(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ArgumentError(f"{refusal}: {_reason(error)}") from error
    return stream.getvalue()


def decode(data: bytes, what: str) -> Any:
    """The value, with its tensors on the CPU. `what` names the bytes in a DataError."""
    try:
        return _load(data)
    except pickle.UnpicklingError as error:
        raise DataError(f"cannot load {what}: {_reason(error)}") from error


def _load(data: bytes) -> Any:
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in _NUMPY if each not in allowed]):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _reason(error: Exception) -> str:
    if found := re.search(r"GLOBAL (\S+)", str(error)):
        return (
            f"it has a {found[1]}, which is neither a tensor nor plain data. If that is safe to "
            "load, pass it to torch.serialization.add_safe_globals"
        )
    return str(error)
