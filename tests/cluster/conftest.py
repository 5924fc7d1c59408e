"""The `cluster` fixture: see harness.py."""

import os

import pytest

pytest.register_assert_rewrite("checkpoints", "harness", "training")

from harness import Cluster  # noqa: E402


@pytest.fixture(autouse=True)
def no_job_variables(monkeypatch):
    """Keeps the settings of whoever runs the tests away from them."""
    for name in list(os.environ):
        if name.startswith(("DMLC_", "PSKV_")):
            monkeypatch.delenv(name)


@pytest.fixture
def cluster(tmp_path, no_job_variables):
    """Starts jobs, and ends whatever is left of them after the test."""
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.clean_up()
