"""On the PYTHONPATH of the tests' jobs, this has Python wait at its exit until Gloo is idle.

A thread of Gloo's frees a collective some time after the caller's wait has returned, and takes the
GIL for that. If Python has begun to exit by then, PyTorch 2.13 aborts with "terminate called
without an active exception", with or without pskv, and even after destroy_process_group().
"""

import atexit
import contextlib
import sys
import time
from pathlib import Path


def _gloo_is_busy():
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):
            name, _, fields = path.read_text().rpartition(") ")
            if name.endswith("(pt_gloo_runloop") and fields[0] != "S":
                return True
    return False


@atexit.register
def _wait_for_gloo():
    while "torch" in sys.modules:
        time.sleep(0.001)  # wakes a thread that waits for the GIL
        if not _gloo_is_busy():
            return
