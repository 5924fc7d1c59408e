"""`pskv-worker bench` and the benchmark runner work. How fast is no business of a test."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import LONG_JOB_S

RUNNER = Path(__file__).parents[2] / "bench/run"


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
    expected = {"num_keys": keys, "bytes": size, "steps": 3, "num_workers": 3, "num_servers": 2}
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


def test_the_last_rank_can_sit_out(cluster):
    command = ["pskv-worker", "bench", "--workload", "tiny", "--steps", 2, "--sit-out"]
    job = cluster.start(command, workers=3)
    job.finish()
    [summary] = job.events("summary")
    assert re.findall(r"pushed (\d+)", summary["text"]) == ["24", "24", "0"]
    assert "--sit-out needs two workers" in cluster.alone(command).wait()["worker 0"].stderr


def test_help_and_version():
    def output(*words):
        return subprocess.check_output(["pskv-worker", *words], text=True)

    assert output("--version") == "pskv-worker 0.2.0 (protocol 4)\n"
    for command, flag in ("train", "--kv-store"), ("bench", "--workload"), ("shard", "--num-parts"):
        assert command in output("--help")
        assert flag in output(command, "--help")


def test_a_workload_takes_another_size(cluster):
    def result(*flags):
        job = cluster.alone(["pskv-worker", "bench", "--steps", 2, "--json", *flags])
        job.finish(quiet=False)
        return json.loads(job["worker 0"].stdout)

    resized = result(
        "--workload", "small", "--keys", 7, "--key-bytes", "3K", "--compression", "2bit"
    )
    assert (resized["num_keys"], resized["bytes"], len(resized["blocks_us"])) == (7, 21 << 10, 2)
    assert result("--workload", "sparse", "--rows", 100, "--row-floats", 3)["bytes"] == 4096 * 12
    refused = cluster.alone(["pskv-worker", "bench", "--workload", "resnet50", "--keys", 7]).wait()
    assert "--keys and --key-bytes are for big, small and tiny" in refused["worker 0"].stderr


@pytest.mark.slow
def test_the_runner_compares_and_judges(cluster, tmp_path):
    flags = ["--sections", "steps", "readers", "--workloads", "small", "--workers", 2]
    flags += ["--repeats", 2, "--steps", 5, "--reader-mb", 2, "--out", tmp_path]
    job = cluster.alone([RUNNER, *flags])
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    sections = json.loads((tmp_path / "results.json").read_text())["sections"]
    runs = sections["steps"]["small, 2 workers"]["runs"]
    assert {"floor", "tcp", "encrypted", "shared", "gloo", "mpi"} <= set(runs)
    ours, theirs = ([run["ms_per_step"] for run in runs[name]] for name in ("tcp", "gloo"))
    speed = 1 / np.divide(ours, theirs).mean()
    verdict = "met" if speed >= 1.2 else "missed"
    assert re.search(
        rf"1.2x the speed of gloo +\| {speed:.2f}x +\| \**{verdict}", job["worker 0"].stdout
    )
    assert sections["readers"]["CSV"]["parsed"][0]["mb_per_s"] > 0
    assert "pskv, encrypted" in (tmp_path / "steps.svg").read_text()


@pytest.mark.slow
def test_the_runner_judges_by_the_ratios_within_turns(cluster, tmp_path):
    def runs(*values, field="ms_per_step"):
        return [{"ms_per_step": 1, field: value} for value in values]

    def beside_old(*ours):
        theirs = runs(1, 2, 4, field="cost")
        return {"commit": "old", "theirs": theirs, "ours": runs(*ours, field="cost")}

    layouts = ["1 apart", "2 apart", "4 apart", "4 beside"]
    layouts += [f"4 beside, {count} apart, even" for count in (2, 4)]
    sections = {
        # By their medians alone, both rows would get the other verdict.
        "against": {"slower": beside_old(1.2, 2, 4.8), "level": beside_old(1, 3, 4)},
        "small-keys": {"TCP": {"plain": runs(2), "cheap": runs(3), "dear": runs(3.2)}},
        "threads": {"big": runs(29, 50, 31, field="busiest_percent")},
        "placement": dict.fromkeys(layouts, runs(10))
        | {"4 beside, 2 apart": runs(11), "4 beside, 4 apart": runs(9)},
    }
    (tmp_path / "given.json").write_text(json.dumps({"machine": "any", "sections": sections}))
    job = cluster.alone([RUNNER, "--replay", tmp_path / "given.json", "--out", tmp_path])
    job.finish(quiet=False, timeout_s=LONG_JOB_S)
    printed = re.sub(" +", " ", job["worker 0"].stdout)
    for row in (
        "slower | 2.00 | 2.00 | 1.20x (1.00-1.20) | 3 | **missed**",
        "level | 2.00 | 3.00 | 1.00x (1.00-1.50) | 3 | met",
        "cheap | 3.00 | 1.50x | met",
        "dear | 3.20 | 1.60x | **missed**",
        "31.0 (29.0-50.0) | **missed**",
        "11.0 | 1.10x | **missed**",
        "9.00 | 0.90x | met",
    ):
        assert row in printed
