"""pskv.torch. The workers are the scripts in torch_jobs, run by the Python that has PyTorch."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import checkpoints
from data_files import FASHION_MNIST
from frameworks import DOCS, ENV, torch_command
from harness import LONG_JOB_S

pytestmark = pytest.mark.slow

JOBS = Path(__file__).with_name("torch_jobs")


def outputs(cluster, *arguments, workers=2, servers=2):
    """Each worker's stdout, from a job that must succeed with no stderr."""
    job = cluster.start(torch_command(*arguments), workers, servers, ENV)
    job.finish(timeout_s=LONG_JOB_S)
    return [job[name].stdout for name in job.workers]


def assert_all_checks_pass(cluster, script, *arguments, workers):
    names = re.findall(r"^def (check_\w+)", (JOBS / script).read_text(), re.MULTILINE)
    wanted = [name for name in names if os.environ.get("TEST_TORCH_CHECK", "") in name]
    for output in outputs(cluster, JOBS / script, *arguments, workers=workers):
        assert re.findall(r"^passed (\w+)", output, re.MULTILINE) == wanted
    return output


def last(metric, output):
    return float(re.findall(rf"test {metric} ([\d.]+)", output)[-1])


@pytest.mark.parametrize(
    ("script", "workers"),
    [
        ("references", 2),
        ("models", 3),
        ("tables", 3),
        ("mistakes", 2),
        ("local_sgd", 3),
        ("on_arrival", 2),
        ("loaders", 2),
        ("saving", 2),
        ("background", 2),
        ("tensors", 2),
        ("compressed", 2),
    ],
)
def test_checks(cluster, script, workers):
    assert_all_checks_pass(cluster, f"{script}.py", workers=workers)


def test_bounded_staleness(cluster):
    assert_all_checks_pass(cluster, "on_arrival.py", 2, workers=2)


def test_evaluation_is_the_same_on_one_to_four_workers(cluster, tmp_path):
    rng = np.random.default_rng(0)
    # Eighths add up exactly, in any order.
    values, labels = rng.integers(-40, 40, (1001, 3)) / 8, rng.integers(2, size=1001)
    np.savetxt(tmp_path / "test.csv", np.column_stack([labels, values]), "%g", ",")
    scores = values.sum(axis=1)
    expected = [1001, ((scores > 0) == labels).mean(), ((scores - labels) ** 2).mean()]
    for workers in (1, 2, 3, 4):
        results = outputs(cluster, JOBS / "evaluation.py", tmp_path / "test.csv", workers=workers)
        assert list(map(json.loads, results)) == [[expected, expected]] * workers


def test_local_sgd_is_as_accurate_for_far_fewer_bytes(cluster):
    sync, local = json.loads(outputs(cluster, JOBS / "slow_link.py", FASHION_MNIST)[0]).values()
    print(f"every step: {sync}\nLocalSGD: {local}")
    assert sync["accuracy"] > 0.85
    assert local["accuracy"] > sync["accuracy"] - 0.01
    assert 0 < local["bytes_sent"] < sync["bytes_sent"] / 30


def test_the_cnn_example_alone_and_launched(cluster):
    command = torch_command(DOCS / "examples/fashion_cnn.py", "--limit", 4097, "--epochs", 2)
    alone = cluster.alone(command, ENV)["worker 0"]
    assert alone.wait() == 0
    assert last("accuracy", alone.stdout) > 0.78
    job = cluster.launch([*command, "--on-servers"], 2, 2, ENV)
    job.finish()
    assert last("accuracy", job["launcher"].stdout) > 0.78


def test_the_recommender_example_resumes_and_its_export_predicts_the_same(cluster, tmp_path):
    example, directory = DOCS / "examples/recommender.py", tmp_path / "checkpoints"
    outputs(cluster, example, "--checkpoint", directory, "--epochs", 2)
    output = outputs(cluster, example, "--checkpoint", directory, workers=3, servers=1)[0]
    assert re.findall(r"epoch (\d)", output) == ["3", "4"]
    assert last("accuracy", output) > 0.9

    export = tmp_path / "model.safetensors"
    checkpoints.output(cluster, "export", directory, export)
    command = torch_command(JOBS / "exported.py", example.parent, directory, export)
    plain = cluster.alone(command, ENV)["worker 0"]
    assert plain.wait() == 0
    assert last("loss", plain.stdout) == pytest.approx(last("loss", output), abs=1e-6)


def test_a_killed_job_resumes_exactly(cluster, tmp_path):
    def run(phase, **sizes):
        for output in outputs(cluster, JOBS / "resume.py", phase, tmp_path, **sizes):
            assert output.count(phase) == 4

    run("whole", workers=3, servers=2)
    killed = cluster.start(torch_command(JOBS / "resume.py", "killed", tmp_path), 3, 2, ENV)
    assert killed.wait(timeout_s=LONG_JOB_S)["worker 1"].status == -signal.SIGKILL
    run("resumed", workers=3, servers=3)
    run("resized", workers=2, servers=1)


def test_the_examples_in_the_manual(cluster, tmp_path):
    pages = ("pytorch.md", "pytorch-saving.md", "pytorch-tables.md", "pytorch-inference.md")
    text = "".join((DOCS / page).read_text() for page in pages)
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    (tmp_path / "manual.py").write_text("".join(blocks))
    outputs(cluster, tmp_path / "manual.py")


def test_restarted_workers_take_their_state_from_a_peer(cluster, tmp_path):
    command = torch_command(JOBS / "restarts.py", tmp_path)
    job = cluster.launch(command, 3, 2, ENV, flags=["--max-restarts", 2])
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    assert "Warning" not in job.stderr
    output = job["launcher"].stdout
    for rank in range(3):
        assert re.findall(rf"rank {rank} ended epoch (\d)", output) == list("0123456")
        # Rank 1 takes six steps an epoch, but its last dies with it in epoch 3.
        ends = re.findall(rf"rank {rank} took (\d+) steps, restarted: (\w+)", output)
        assert ends == [("41", str(rank < 2))] * 3
