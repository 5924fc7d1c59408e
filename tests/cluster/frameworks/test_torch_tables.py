"""Embedding and EmbeddingBag do what PyTorch's do, or raise."""

import pytest

from harness import LONG_JOB_S
from test_torch import ENV, JOBS, assert_all_checks_pass, torch_command

pytestmark = pytest.mark.slow


def test_pytorchs_meaning_or_an_error(cluster):
    assert_all_checks_pass(cluster, "table_meaning.py", workers=2)


def test_a_new_optimizer(cluster):
    assert_all_checks_pass(cluster, "new_optimizers.py", workers=2)


def test_a_restarted_worker_repeats_first_rows_and_loads(cluster):
    command = torch_command(JOBS / "table_restart.py")
    job = cluster.launch(command, 2, 1, ENV, flags=["--max-restarts", 1])
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    assert job["launcher"].stdout.count("still has a state: ['anchor']") == 2
