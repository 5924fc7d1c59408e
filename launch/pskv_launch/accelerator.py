"""Whether a worker's PyTorch will find a GPU or other accelerator on this machine.

Importing PyTorch to ask it would take seconds, so this compares the device files with what it was
built for.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

_PLUGIN = "plugin"
# By the kind of PyTorch that can use them: what the accelerators' drivers make.
_DEVICE_FILES = {
    "cuda": ("dev/dxg", "dev/nvgpu*", "dev/nvhost*", "dev/nvidia*", "proc/driver/nvidia"),
    "hip": ("dev/dxg", "dev/kfd"),
    "xpu": ("dev/dxg", "dev/dri/render*"),
    _PLUGIN: (
        "dev/accel[0-9]*",
        "dev/accel/accel_control*",
        "dev/cambricon*",
        "dev/davinci*",
        "dev/hl[0-9]*",
        "dev/mtgpu*",
        "dev/neuron*",
        "dev/tcaicard*",
        "dev/vfio/[0-9]*",
    ),
}
# Where PyTorch cannot be looked at. Every desktop has the file of "xpu", and few use it.
_LIKELY_KINDS = {"cuda", "hip", _PLUGIN}
_LIST_KINDS = f"""
import importlib.util, os, runpy
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
version = runpy.run_path(os.path.join(folder, "version.py"))
print(*filter(version.get, ["cuda", "hip", "xpu"]))
plugins = ["torch_" + name for name in ("mlu", "musa", "neuronx", "npu", "sdaa", "xla")]
if any(map(importlib.util.find_spec, [*plugins, "habana_frameworks"])):
    print("{_PLUGIN}")
"""
_LIST_LIMIT_S = 8.0


def _supported_kinds(program: str, variables: Mapping[str, str]) -> set[str]:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if os.path.basename(program).startswith("python"):
            argv = [program, "-c", _LIST_KINDS]
            result = subprocess.run(
                argv, env=variables, capture_output=True, timeout=_LIST_LIMIT_S, check=True
            )
            return set(os.fsdecode(result.stdout).split())
    return _LIKELY_KINDS


def is_usable(program: str, variables: Mapping[str, str], root: Path = Path("/")) -> bool:
    """For a worker that is this program, with these variables."""
    present = {
        kind
        for kind, patterns in _DEVICE_FILES.items()
        if any(any(root.glob(pattern)) for pattern in patterns)
    }
    if variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        present -= {"cuda", "hip"}
    return bool(present and present & _supported_kinds(program, variables))
