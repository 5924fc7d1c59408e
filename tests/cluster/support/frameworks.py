"""Commands for the Pythons that have PyTorch, and the frameworks of tests/frameworks.txt too."""

import os
from pathlib import Path

import pskv

DOCS = Path(__file__).parents[3] / "docs"
GLOO_EXIT = Path(__file__).parent / "gloo_exit"
ENV = {
    "PYTHONPATH": f"{Path(pskv.__file__).parents[1]}:{GLOO_EXIT}",
    "OMP_NUM_THREADS": 1,
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": 1,
}


def _command(variable, arguments):
    prefix = os.environ.get(variable)
    assert prefix, f"{variable} must name an environment: use tests/run --all"
    return [Path(prefix) / "bin/python", *arguments]


def torch_command(*arguments):
    return _command("TEST_TORCH_PREFIX", arguments)


def frameworks_command(*arguments):
    return _command("TEST_FRAMEWORKS_PREFIX", arguments)
