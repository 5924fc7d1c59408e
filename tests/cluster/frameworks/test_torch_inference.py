"""A model on an observer gives what it gave in training. The workers are in torch_jobs."""

import json

import pytest

from test_torch import assert_all_checks_pass

pytestmark = pytest.mark.slow


def test_predictors_on_checkpoints_a_serving_job_and_the_training_job(cluster, tmp_path):
    folder = tmp_path / "ckpt"
    serving = cluster.start(["pskv-worker", "serve", folder], 1, 2, {"PSKV_SERVE": 1})
    names = "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "PSKV_SECRET"
    settings = json.dumps({name: serving.env[name] for name in names})
    assert_all_checks_pass(cluster, "inference.py", folder, settings, workers=2)
    assert "warning" not in serving.stderr
