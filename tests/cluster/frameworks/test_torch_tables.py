"""Embedding, EmbeddingBag and EmbeddingCollection do what PyTorch's do, or raise."""

import re

import pytest

from frameworks import ENV, torch_command
from harness import LONG_JOB_S
from test_torch import JOBS, assert_all_checks_pass

pytestmark = pytest.mark.slow


def test_pytorchs_meaning_or_an_error(cluster):
    assert_all_checks_pass(cluster, "table_meaning.py", workers=2)


def test_rows_that_are_given_set_deleted_and_copied(cluster):
    assert_all_checks_pass(cluster, "table_life.py", workers=2)


def test_a_collection_equals_one_process_with_the_same_bits_on_any_servers(cluster):
    output = assert_all_checks_pass(cluster, "collection.py", "cpu", workers=3)
    digests = set(re.findall(r"^digest \w+", output, re.MULTILINE))
    for servers, transport in (1, "auto"), (3, "tcp"):
        env = {**ENV, "TEST_TORCH_CHECK": "training_matches", "PSKV_TRANSPORT": transport}
        job = cluster.start(torch_command(JOBS / "collection.py", "cpu"), 3, servers, env)
        job.finish(timeout_s=LONG_JOB_S)
        assert set(re.findall(r"^digest \w+", job["worker 2"].stdout, re.MULTILINE)) == digests
    assert len(digests) == 1


@pytest.mark.parametrize("where", ["as-cuda", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_collection_that_pools_on_its_device(cluster, where):
    assert_all_checks_pass(cluster, "collection.py", where, workers=2)


def test_a_new_optimizer(cluster):
    assert_all_checks_pass(cluster, "new_optimizers.py", workers=2)


def test_a_restarted_worker_repeats_first_rows_and_loads(cluster):
    command = torch_command(JOBS / "table_restart.py")
    job = cluster.launch(command, 2, 1, ENV, flags=["--max-restarts", 1])
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    assert job["launcher"].stdout.count("still has a state: ['anchor']") == 2
