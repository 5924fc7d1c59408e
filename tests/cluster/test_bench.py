"""`pskv-worker bench` and the benchmark runner work. How fast is no business of a test."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("workload", "keys", "size"),
    [
        pytest.param("big", 1, 64 << 20, marks=pytest.mark.slow),
        pytest.param("resnet50", 161, 4 * 25_557_032, marks=pytest.mark.slow),
        pytest.param("small", 1000, 1000 << 10, marks=pytest.mark.sanitize),
        ("tiny", 1, 4),
        pytest.param("sparse", 1, 1 << 20, marks=pytest.mark.slow),
    ],
)
def test_rank_0_prints_one_object(cluster, workload, keys, size):
    command = ["pskv-worker", "bench", "--workload", workload, "--steps", 3, "--json"]
    job = cluster.start(command, workers=3, servers=2)
    job.finish()
    result = json.loads("".join(job[name].stdout for name in job.workers))
    assert 0 < result["min_ms_per_step"] <= result["ms_per_step"] <= result["max_ms_per_step"]
    expected = {"keys": keys, "bytes": size, "steps": 3, "workers": 3, "servers": 2}
    assert {name: result[name] for name in expected} == expected


def test_a_wrong_sum_fails_the_job(cluster):
    def sends_zeroes(kv):
        kv.init("tiny.0", np.zeros(1, np.float32))
        kv.barrier()
        kv.pushpull("tiny.0", np.zeros(1, np.float32))
        kv.allgather(bytes(8))
        kv.barrier()

    job = cluster.prepare(sends_zeroes)
    for name in "scheduler", "server 0", "worker 1":
        job.start(name)
    job.worker_command = ["pskv-worker", "bench", "--workload", "tiny", "--json"]
    assert job.start("worker 0").wait() == 1
    assert job["worker 0"].stdout == ""
    assert "wrong sum in step 0" in job.wait()["worker 1"].stderr


def test_help_and_version():
    def output(*words):
        return subprocess.check_output(["pskv-worker", *words], text=True)

    assert output("--version") == "pskv-worker 0.1.0 (protocol 1)\n"
    for command, flag in ("train", "--kv-store"), ("bench", "--workload"), ("shard", "--num-parts"):
        assert command in output("--help")
        assert flag in output(command, "--help")


@pytest.mark.slow
def test_the_runner_compares_with_the_floor(cluster, tmp_path):
    runner = Path(__file__).parents[1] / "bench/run"
    flags = ["--workloads", "small", "readers", "--repeats", 2, "--steps", 5, "--reader-mb", 2]
    job = cluster.alone([runner, *flags, "--json", tmp_path / "results"])
    job.finish(quiet=False, timeout_s=280)
    results = json.loads((tmp_path / "results").read_text())
    contenders = results["workloads"]["small"]["contenders"]
    assert list(contenders) == ["wire floor", "tcp", "encrypted", "shared memory"]
    ratios = np.divide(contenders["tcp"]["runs_ms"], contenders["wire floor"]["runs_ms"])
    assert contenders["tcp"]["ratio_to_floor"]["median"] == pytest.approx(ratios.mean())
    assert results["readers_mb_per_s"]["CSV"]["parsed"]["median"] > 0
    assert "time / floor's" in job["worker 0"].stdout

    flags = ["--workloads", "sparse", "--setups", "tcp", "--repeats", 1, "--steps", 5]
    job = cluster.alone([runner, *flags, "--json", "-"])
    job.finish(quiet=False)
    contenders = json.loads(job["worker 0"].stdout)["workloads"]["sparse"]["contenders"]
    assert contenders["tcp"]["ratio_to_floor"]["median"] > 0
