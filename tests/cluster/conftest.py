"""The `cluster` fixture, which support/harness.py describes, and what all tests share."""

import os
import signal

import pytest

pytest.register_assert_rewrite("checkpoints", "harness", "serving", "surviving", "training")

import gpu  # noqa: E402
from harness import Cluster  # noqa: E402


def pytest_configure():
    """Under nohup or `&` some signals are ignored, and children would inherit that. A handler
    ignores them just as well, and ends at exec."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Only tests/cuda fails for an idle GPU: tests/run installs a PyTorch for the CPU."""
    if item.get_closest_marker("cuda") and (reason := gpu.why_unusable()):
        if os.environ.get("TEST_GPU_MUST_WORK") == "true" and gpu.is_present():
            pytest.fail(f"this machine has a GPU, but PyTorch cannot use it: {reason}", False)
        pytest.skip(f"needs a GPU, and a PyTorch that can use it: {reason}")


@pytest.fixture(autouse=True)
def no_job_variables(monkeypatch, tmp_path_factory):
    """Keeps the tests away from the settings and the home of whoever runs them."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    for name in list(os.environ):
        if name.startswith(("DMLC_", "PSKV_")):
            monkeypatch.delenv(name)


@pytest.fixture
def cluster(tmp_path, no_job_variables):
    """Starts jobs, and ends whatever is left of them after the test."""
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.clean_up()
