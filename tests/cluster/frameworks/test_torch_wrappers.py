"""What the PyTorch wrappers send each other, and when they refuse to go on or to finish."""

import re

import pytest

from frameworks import ENV, torch_command
from harness import LONG_JOB_S
from test_torch import JOBS, assert_all_checks_pass

pytestmark = pytest.mark.slow


def test_sharing(cluster, monkeypatch):
    monkeypatch.setenv("PSKV_SERVER_MEMORY", "24M")
    assert_all_checks_pass(cluster, "sharing.py", workers=2)


@pytest.mark.parametrize(("script", "workers"), [("drifting", 3), ("devices", 1)])
def test_checks(cluster, script, workers):
    assert_all_checks_pass(cluster, f"{script}.py", workers=workers)


def test_a_restarted_worker_that_never_joins_saves_nothing_and_fails(cluster, tmp_path):
    command = torch_command(JOBS / "unjoined.py", tmp_path)
    job = cluster.launch(command, 2, 1, ENV, flags=["--max-restarts", 1])
    assert job["launcher"].wait(LONG_JOB_S) == 1
    cause = "worker 0 was restarted and has not joined the others"
    refused = re.findall(rf"refused (\w+): {cause}", job["launcher"].stdout)
    assert refused == ["model", "layer", "copy", "optimizer", "inner", "pickle"]
    assert re.search(rf"{cause}.* cannot finish as a success.*join\(\)", job.stderr)
