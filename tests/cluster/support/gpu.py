"""Whether this machine has an NVIDIA GPU, and whether the tests' PyTorch can use it."""

import functools
import shutil
import subprocess
from pathlib import Path

from frameworks import torch_command
from harness import LONG_JOB_S, PATIENCE_S

NVIDIA, DISPLAY_CONTROLLER = "0x10de", "0x03"


def is_present() -> bool:
    """Also if it has no driver that works."""
    for device in Path("/sys/bus/pci/devices").glob("*"):
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        if vendor.startswith(NVIDIA) and kind.startswith(DISPLAY_CONTROLLER):
            return True
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=PATIENCE_S)
    return listing.stdout.startswith(b"GPU ")


@functools.cache
def why_unusable() -> str:
    """PyTorch's reason, or "" if it can start CUDA."""
    command = torch_command("-c", "import torch; torch.cuda.init()")
    result = subprocess.run(command, capture_output=True, text=True, timeout=LONG_JOB_S)
    if result.returncode == 0:
        return ""
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
