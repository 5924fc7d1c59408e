"""`pskv-worker train` when a worker is killed."""

import os
import re
import signal

import numpy as np
import pytest
import safetensors.numpy

from harness import python_command, wait_until
from surviving import ENV, await_event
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
    if model == "logistic":
        flags += ["--min-count", 2, "--ttl", 50, "--output", tmp_path / "model"]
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
        assert safetensors.numpy.load_file(tmp_path / "model")["features.rows"].shape == (4, 1)
    else:
        assert b"fc2.weight" in result.read_bytes()
    if saves:
        assert train(cluster, *flags, workers=3).count(f"test accuracy {accuracy}") == 1


@pytest.mark.sanitize
@pytest.mark.parametrize("finishes", [True, False])
def test_a_worker_that_returns_to_an_empty_job_fails_only_if_work_is_left(
    cluster, tmp_path, finishes
):
    data, pipe = tmp_path / "data.csv", tmp_path / "model"
    data.write_text("0,1\n1,2\n" * 4)
    os.mkfifo(pipe)
    # The model is larger than a pipe holds, so worker 0 waits there after its last muster.
    flags = ["--data", data, "--epochs", 1, "--hidden", 100_000, "--output", pipe]
    env = {"PSKV_MIN_WORKERS": 1, "PSKV_MAX_RESTARTS": 1, "PSKV_GRACE": 0}
    job = cluster.prepare(["pskv-worker", "train", *flags], env=env)
    for name in ("scheduler", "server 0", "worker 0"):
        job.start(name)
    dies = python_command("-c", "import os, pskv; pskv.create(); os._exit(1)")
    job.spawn("worker 1", dies, {"DMLC_WORKER_ID": 1})
    with pipe.open("rb") as model:
        job.start("worker 1")
        await_event(job, "joined", 4)
        if finishes:
            assert b"fc2.weight" in model.read()
        else:
            job.signal("worker 0", signal.SIGKILL)
    job.wait()

    if finishes:
        assert set(job.statuses.values()) == {0}
        assert "has nothing to do" in job["worker 1"].stderr
        assert "training accuracy" in job["worker 0"].stdout
    else:
        assert job["scheduler"].status == job["worker 1"].status == 1
        assert "no other is left to tell it" in job["worker 1"].stderr


@pytest.mark.parametrize("model", ["softmax", "logistic"])
def test_workers_that_all_died_in_the_start_up_still_resume(cluster, tmp_path, model):
    data = tmp_path / "data.csv"
    data.write_text("0,1.5\n1,2.5\n" * 8)
    flags = ["--model", model, "--data", data, "--schedule", "constant"]
    expected = train(cluster, *flags, "--epochs", 4, workers=2)
    flags += ["--checkpoint", tmp_path / "ckpt", "--resume"]
    train(cluster, *flags, "--epochs", 2, workers=2)

    env = {"PSKV_MAX_RESTARTS": 2}
    job = cluster.prepare(["pskv-worker", "train", *flags, "--epochs", 4], env=env)
    for name in ("scheduler", "server 0"):
        job.start(name)
    dies = python_command("-c", "import os, pskv; pskv.create().barrier(); os._exit(1)")
    for rank in range(2):
        job.spawn(f"worker {rank}", dies, {"DMLC_WORKER_ID": rank})
    for rank in range(2):
        job[f"worker {rank}"].wait()
    for rank in range(2):
        job.start(f"worker {rank}")
    assert set(job.wait().statuses.values()) == {0}
    output = job["worker 0"].stdout + job["worker 1"].stdout
    assert output.count("resumed after step 2, before epoch 3") == 1
    assert output.partition("training ")[2] == expected.partition("training ")[2]
