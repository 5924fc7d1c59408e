"""Checkpoints of the PyTorch wrappers. The workers are scripts in torch_jobs."""

import re
import signal
from pathlib import Path

import pytest

from checkpoints import in_own_mounts, output, peak_bytes
from frameworks import ENV, torch_command
from harness import LONG_JOB_S, wait_until
from test_torch import JOBS, outputs

pytestmark = pytest.mark.slow


def test_restoring_into_another_model(cluster):
    worker = cluster.alone(torch_command(JOBS / "restoring.py"), ENV)["worker 0"]
    assert worker.wait(LONG_JOB_S) == 0
    names = re.findall(r"(?m)^def (check_\w+)", (JOBS / "restoring.py").read_text())
    assert re.findall(r"(?m)^passed (\w+)", worker.stdout) == names


def test_a_checkpoint_of_the_first_version_resumes(cluster):
    sample = Path(__file__).parents[1] / "stored/checkpoint-torch-1"
    outputs(cluster, JOBS / "first_version.py", sample, servers=1)


def test_a_released_checkpoint_of_separate_modules_resumes_in_a_collection(cluster):
    sample = Path(__file__).parents[1] / "stored/checkpoint-tables-1"
    outputs(cluster, JOBS / "released_tables.py", sample, servers=3)


def test_large_state_needs_neither_the_scheduler_nor_a_shared_disk(cluster, tmp_path):
    ckpt = tmp_path / "ckpt"
    job = cluster.prepare(torch_command(JOBS / "large.py", ckpt), 2, 1, ENV)
    pid = job.start("scheduler").pid
    job.spawn("server 0", in_own_mounts(ckpt, ["pskv-server"]), {"DMLC_ROLE": "server"})
    identity = {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": 1}
    job.spawn("worker 1", in_own_mounts(ckpt, job.worker_command), identity)
    job.start("worker 0")
    peaks = []
    wait_until(lambda: peaks.append(peak_bytes(pid)) or not peaks[-1], "the end", LONG_JOB_S)
    job.finish()
    assert 0 < max(peaks) < 64e6
    # LocalSGD saved last. Of 129 MiB each: both ranks' two moments, and the parameters of their
    # rounds. Those of rank 1, which went furthest, are the export's.
    assert b"private tensors of workers: 774" in output(cluster, "inspect", ckpt)
    assert len(output(cluster, "export", ckpt, "-")) < 140e6


def test_a_full_job_saves_and_that_checkpoint_restores(cluster, tmp_path):
    env = {**ENV, "PSKV_SERVER_MEMORY": "8M"}
    for phase in "fill", "restore":
        job = cluster.start(torch_command(JOBS / "full.py", phase, tmp_path), 2, 1, env)
        job.finish(quiet=False, timeout_s=LONG_JOB_S)


def test_the_leader_dies_in_a_save_and_then_everybody_before_the_restore(cluster, tmp_path):
    command = torch_command(JOBS / "dying.py", "save", tmp_path)
    job = cluster.start(command, 2, 1, {**ENV, "PSKV_MIN_WORKERS": 1}).wait(timeout_s=LONG_JOB_S)
    assert [job[name].status for name in job.workers] == [-signal.SIGKILL, 0]
    command = torch_command(JOBS / "dying.py", "restore", tmp_path)
    job = cluster.launch(command, 2, 1, ENV, flags=["--max-restarts", 2])
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    assert re.findall(r"took (\d+) steps", job["launcher"].stdout) == ["5", "5"]


@pytest.mark.parametrize("rank", [0, 1])
def test_the_job_outlives_a_death_in_a_background_save(cluster, tmp_path, rank):
    command = torch_command(JOBS / "dying.py", "background", tmp_path, rank)
    job = cluster.start(command, 2, 1, {**ENV, "PSKV_MIN_WORKERS": 1}).wait(timeout_s=LONG_JOB_S)
    assert job[f"worker {rank}"].status == -signal.SIGKILL
    assert job[f"worker {1 - rank}"].status == 0
    assert "Warning" not in job.stderr


def test_workers_that_all_died_before_the_first_checkpoint_start_afresh(cluster, tmp_path):
    command = torch_command(JOBS / "dying.py", "afresh", tmp_path / "ckpt")
    job = cluster.launch(command, 2, 1, ENV, flags=["--max-restarts", 2])
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    assert re.findall(r"took (\d+) steps", job["launcher"].stdout) == ["2"] * 6
