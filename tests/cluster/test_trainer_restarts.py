"""`pskv-worker train` when a worker is killed."""

import re
import signal

import numpy as np
import pytest

from harness import wait_until
from surviving import ENV
from training import train

EPOCHS, ROWS = 12, 1500


@pytest.mark.parametrize(
    ("model", "victim", "tolerance", "saves"),
    [
        ("mlp", 0, ["--max-restarts", 1], True),
        ("mlp", 0, ["--min-workers", 2], False),
        ("logistic", 1, ["--max-restarts", 1], False),
        ("logistic", 0, ["--min-workers", 2], True),
    ],
)
def test_training_survives_a_killed_worker(cluster, tmp_path, model, victim, tolerance, saves):
    data, result = tmp_path / "data.csv", tmp_path / "result"
    x = np.random.default_rng(0).normal(size=(ROWS, 4))
    labels = x[:, 0] + x[:, 1] > 0
    np.savetxt(data, np.c_[labels, 50 + 10 * x], "%.4f", ",")
    flags = ["--model", model, "--data", data, "--test", data, "--epochs", EPOCHS]
    flags += ["--batch-size", 2, "--schedule", "cosine"]
    flags += ["--hidden", 8, "--output", result] if model == "mlp" else ["--predictions", result]
    if saves:
        flags += ["--checkpoint", tmp_path / "ckpt", "--checkpoint-every", 400, "--resume"]
    job = cluster.launch(["pskv-worker", "train", *flags], 3, 1, env=ENV, flags=tolerance)
    launcher = job["launcher"]
    wait_until(lambda: "examples/s" in launcher.stdout, "an epoch")
    job.signal(f"worker {victim}", signal.SIGKILL)
    assert launcher.wait() == 0, launcher.stderr

    restarts = "--max-restarts" in tolerance
    assert ("restart 1 of 1" if restarts else "not restarted") in launcher.stderr
    leaders = re.findall(rf"\[worker (\d)\] epoch {EPOCHS}/", launcher.stdout)
    assert leaders == ["0" if restarts else "1"]
    assert launcher.stdout.count("epoch 1/") == 1
    [accuracy] = re.findall(r"test accuracy (\S+)", launcher.stdout)
    assert float(accuracy) > 0.95
    if model == "logistic":
        assert ((np.loadtxt(result) > 0.5) == labels).mean() > 0.95
    else:
        assert b"fc2.weight" in result.read_bytes()
    if saves:
        assert train(cluster, *flags, workers=3).count(f"test accuracy {accuracy}") == 1
