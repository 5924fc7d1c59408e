"""Replacing a function of the C library in a test's own processes."""

import subprocess
import textwrap

import pytest


@pytest.fixture(name="preload")
def preload_fixture(tmp_path):
    """Compiles C source, and returns the variables that have a process load it first."""

    def preload(source):
        library = tmp_path / "preloaded.so"
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=textwrap.dedent(source), text=True, check=True)
        return {"LD_PRELOAD": library}

    return preload
