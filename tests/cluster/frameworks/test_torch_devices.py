"""The wrappers on a GPU. The same checks run on the CPU, which keeps them working without one."""

import pytest

from harness import Cluster
from test_torch import assert_all_checks_pass

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_dense_models(cluster: Cluster, device: str) -> None:
    assert_all_checks_pass(cluster, "on_device.py", device, workers=2)
