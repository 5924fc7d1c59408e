"""Keeps torch.compile out of code that talks to the servers, which no graph can hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Makes torch.compile end its graph before the call, and begin another after it."""
    reason = "pskv talks to its servers here: use fullgraph=False, or take only the other layers"
    disabled: _Function = torch.compiler.disable(function, reason=reason)  # type: ignore[no-untyped-call,unused-ignore]
    return disabled
