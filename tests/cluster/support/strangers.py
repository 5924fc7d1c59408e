"""Running a test's own processes as another local user."""

import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from rig import require

# Not nobody's, whose leftovers other programs may own. No account has these, so they have no home.
STRANGER, OTHER_STRANGER = 64001, 64002


def as_user(uid, *command):
    return [require("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *command]


def socket_of(uid, address):
    """A connection to (host, port) whose socket was made by that user."""
    own = os.geteuid()
    os.seteuid(uid)
    try:
        return socket.create_connection(address, timeout=60)
    finally:
        os.seteuid(own)


@pytest.fixture(name="public")
def public_fixture():
    """A folder like /tmp, with copies of the programs: other users may not reach the tests' own."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to run processes as another user")
    with tempfile.TemporaryDirectory(prefix="pskv-test-", dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o1777)
        for program in ("pskv-scheduler", "pskv-server"):
            shutil.copy(shutil.which(program), folder)
        yield folder
