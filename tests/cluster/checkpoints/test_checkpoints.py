"""Saving and restoring."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pskv
from checkpoints import (
    IDS,
    declare,
    everything,
    in_own_mounts,
    manuals_recipe,
    output,
    peak_bytes,
    train,
)


@pytest.mark.sanitize
def test_a_resumed_job_gives_the_bits_of_an_undisturbed_one(cluster, tmp_path):
    def whole(kv):
        declare(kv)
        train(kv, 50)
        kv.save(tmp_path / "ckpt", state=b"rank %d" % kv.rank)
        train(kv, 50)
        return everything(kv)

    def resumed(kv, init_first):
        if init_first:
            declare(kv)
        assert kv.restore(tmp_path / "ckpt") == [b"rank 0", b"rank 1", b"rank 2"]
        declare(kv)
        train(kv, 50)
        return everything(kv)

    expected = cluster.run(whole, workers=3, servers=2, env={"PSKV_CHUNK_BYTES": 1024})[0]
    assert expected[-1] == [100, 100, 100]
    for servers, init_first in (3, True), (1, False):
        results = cluster.run(
            lambda kv, first=init_first: resumed(kv, first),
            workers=3,
            servers=servers,
            env={"PSKV_CHUNK_BYTES": 768},
        )
        for got, wanted in zip(results[2], expected):
            assert_array_equal(got, wanted)


def test_a_worker_in_a_barrier_or_closed_counts_as_arrived(cluster, tmp_path):
    def worker(kv):
        kv.init("w", np.zeros(1), optimizer=pskv.Add())
        if kv.rank == 3:
            return None
        for step in range([1, 5, 3][kv.rank]):
            kv.push("w", np.ones(1))
            if step in (1, 3):
                kv.save(tmp_path, state=bytes([step]))
        kv.barrier()
        total = kv.pull("w")[0]
        return total, kv.restore(tmp_path), kv.pull("w")[0]

    assert cluster.run(worker, workers=4)[:3] == [(9, [None, b"\3", None, None], 8)] * 3


def test_an_unsaved_key_is_left_out_and_left_alone(cluster, tmp_path):
    def saver(kv):
        kv.init("w", np.ones(2))
        kv.init("gradient", np.ones(2), saved=False)
        kv.save(tmp_path)

    def restorer(kv):
        kv.init("scratch", np.full(2, 7.0), saved=False)
        kv.restore(tmp_path)
        with pytest.raises(pskv.Error, match="not initialised"):
            kv.pull("gradient")
        with pytest.raises(pskv.MismatchError, match="no place in checkpoints"):
            kv.init("w", np.ones(2), saved=False)
        return kv.pull("w")[0], kv.pull("scratch")[0]

    cluster.run(saver)
    assert cluster.run(restorer) == [(1, 7)] * 2


@pytest.mark.slow
def test_a_job_killed_in_an_epoch_of_uneven_shards_repeats_no_data(cluster, tmp_path):
    """The manual's loop, with smaller numbers. At step 50, rank 2 waits in the barrier."""
    data = tmp_path / "data.libsvm"
    lines = [f"1 {row}:1" + " " * (row // 2) for row in range(220)]
    data.write_text("\n".join(lines))

    def worker(kv, directory, kill_at=None):
        declare(kv)
        kv.init("seen", np.zeros(220, np.int32), optimizer=pskv.Add())

        def step(kv, batch):
            kv.set_lr(0.01 / (1 + kv.version("w")), keys=["w", "adam"])
            if kv.version("w") == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            kv.push("seen", np.bincount(batch.indices.astype(int), minlength=220).astype("i4"))
            train(kv, 1)

        recipe = manuals_recipe("pskv.Reader").replace("% 1000", "% 25").replace("(256)", "(1)")
        recipe = recipe.replace("first, 10", "first, 2").replace('"ckpt"', repr(str(directory)))
        exec(recipe.replace("clicks.libsvm", str(data)), {"kv": kv, "pskv": pskv, "step": step})
        return [kv.pull("seen"), *everything(kv)]

    expected = cluster.run(lambda kv: worker(kv, tmp_path / "whole"), workers=3)[0]
    assert list(expected[0]) == [2] * 220
    ckpt = tmp_path / "ckpt"
    cluster.start(lambda kv: worker(kv, ckpt, kill_at=53), workers=3, servers=2).wait()
    listing = output(cluster, "inspect", ckpt)
    assert b"version 50" in listing
    assert b"worker 2: was in a barrier" in listing

    job = cluster.start(lambda kv: worker(kv, ckpt), workers=2).wait()
    assert "the position was saved with num_parts 3, not 2" in job["worker 0"].stderr
    for got, wanted in zip(
        cluster.run(lambda kv: worker(kv, ckpt), workers=3, servers=3)[0], expected
    ):
        assert_array_equal(got, wanted)


@pytest.mark.sanitize
@pytest.mark.slow
def test_with_no_shared_filesystem_all_checkpoints_are_on_rank_0s_host(cluster, tmp_path):
    ckpt = tmp_path / "ckpt"

    def run(worker, servers):
        job = cluster.prepare(worker, servers=servers)
        for name in "scheduler", "worker 0", "server 0":
            job.start(name)
        for name in ["worker 1", *job.servers[1:]]:
            role, rank = name.split()
            words = job.worker_command if role == "worker" else ["pskv-server"]
            identity = {"DMLC_ROLE": role, f"DMLC_{role.upper()}_ID": rank}
            job.spawn(name, in_own_mounts(ckpt, words), identity)
        return job.finish()

    big = np.arange(3_000_000, dtype=np.float32)

    def saver(kv):
        declare(kv)
        kv.init("big", big)
        train(kv, 2)
        for _ in range(2 * kv.rank):
            train(kv, 1)
            kv.save(ckpt, state=b"second", keep=5)
        kv.barrier()
        assert len(list(ckpt.glob("checkpoint-*"))) == [2, 0][kv.rank]
        if kv.rank == 1:
            train(kv, 1)
        kv.barrier()
        return everything(kv)

    def resumer(kv):
        assert kv.restore(ckpt) == [None, b"second"]
        assert_array_equal(kv.pull("big"), big)
        if kv.rank == 1:
            train(kv, 1)
        kv.barrier()
        return everything(kv)

    for got, wanted in zip(run(saver, 3)[0], run(resumer, 2)[0]):
        assert_array_equal(got, wanted)


@pytest.mark.parametrize("mode", [{"type": "dist_async"}, {"staleness": 3}])
def test_a_checkpoint_is_of_one_instant_where_pushes_apply_on_arrival(cluster, tmp_path, mode):
    """Each worker's state is the number of its pushes, none of which it has waited for."""
    ones, row = np.ones(3000, np.int64), np.ones((len(IDS), 2), np.float32)

    def worker(kv):
        kv.init("w", 0 * ones, optimizer=pskv.Add())
        kv.init_table("t", 2, init="zeros", optimizer=pskv.Add())
        pushes = 0
        for _ in range(5):
            for _ in range(1 + 7 * kv.rank):
                kv.push_async("w", ones)
                kv.push_rows("t", IDS, row)
                pushes += 1
            kv.save(tmp_path / "ckpt", state=bytes([pushes]), keep=4)

    cluster.run(worker, workers=3, servers=2, env={"PSKV_CHUNK_BYTES": 1024}, **mode)
    for number, checkpoint in enumerate(sorted((tmp_path / "ckpt").iterdir()), start=2):
        with pskv.create("local") as kv:
            kv.init("w", 0 * ones, optimizer=pskv.Add())
            total = sum(state[0] for state in kv.restore(checkpoint, partial=True))
            assert total == 24 * number == kv.version("w") == kv.version("t")
            assert {*kv.pull("w"), *kv.pull_rows("t", IDS).flat} == {total}
    assert number == 5


def test_keys_that_are_missing_extra_or_different_are_named(tmp_path):
    with pskv.create("local") as kv:
        kv.init(["kept", *range(7)], [np.ones(2)] * 8, optimizer=pskv.SGD(lr=0.5))
        kv.save(tmp_path)
    with pskv.create("local") as kv:
        kv.init(["kept", "new"], [np.zeros(2)] * 2, optimizer=pskv.SGD(lr=9))
        listed = r'Missing from it: "new"\. Extra in it: "0", "1", "2", "3", "4" and 2 more'
        with pytest.raises(pskv.MismatchError, match=listed):
            kv.restore(tmp_path)
        assert kv.pull("kept")[0] == 0
        kv.restore(tmp_path, partial=True)
        stepped = kv.pushpull(["kept", "new", 6], [np.ones(2)] * 3)
        assert [value[0] for value in stepped] == [0.5, -9, 0.5]
    with pskv.create("local") as kv:
        kv.init("kept", np.zeros(3))
        with pytest.raises(pskv.MismatchError, match=r"shape \(3,\) in the job, but shape \(2,\)"):
            kv.restore(tmp_path, partial=True)


@pytest.mark.sanitize
def test_a_table_may_grow_past_32_bit_ids(cluster, tmp_path):
    ids, values = np.array([0, 2**32 - 1, 2**32]), np.array([[1], [2], [3]], np.float32)

    def grown(kv):
        kv.init_table("t", 1, rows=2**32 + 1, init="zeros", optimizer=pskv.Add())
        kv.restore(tmp_path, partial=True)
        kv.push_rows("t", ids, 10 * values)
        return kv.pull_rows("t", ids).ravel().tolist()

    with pskv.create("local") as kv:
        kv.init_table("t", 1, rows=2**32, init="zeros", optimizer=pskv.Add())
        with pytest.raises(pskv.ArgumentError, match=r"id 4294967296 .* lies past them"):
            kv.push_rows("t", ids, values)
        kv.push_rows("t", ids[:2], values[:2])
        kv.save(tmp_path)
    assert cluster.run(grown, workers=1, servers=2) == [[11, 22, 30]]


@pytest.mark.sanitize
def test_a_table_may_gain_rows_in_a_partial_restore(cluster, tmp_path):
    def declare_table(kv, rows, first):
        values = np.full((rows, 2), first, np.float32)
        rule = pskv.Adagrad(lr=1, initial_accumulator_value=9, eps=0)
        kv.init_table("t", 2, rows=rows, values=values, optimizer=rule)

    def step(kv, rows, gradient):
        kv.push_rows("t", np.arange(rows), np.full((rows, 2), gradient, np.float32))
        return kv.pull_rows("t", np.arange(rows))[:, 0]

    def grown(kv):
        declare_table(kv, 60, first=20)
        with pytest.raises(
            pskv.MismatchError, match=r"60 rows.*40 rows.*A partial restore accepts"
        ):
            kv.restore(tmp_path / "ckpt")
        assert {*kv.pull_rows("t", np.arange(60)).flat} == {20}
        kv.restore(tmp_path / "ckpt", partial=True)
        return step(kv, 60, 4)

    with pskv.create("local") as kv:
        declare_table(kv, 40, first=10)
        assert_allclose(step(kv, 40, 4), 10 - 4 / 5)
        kv.save(tmp_path / "ckpt")
    [rows] = cluster.run(grown, workers=1, servers=2)
    assert_allclose(rows, [10 - 4 / 5 - 4 / 41**0.5] * 40 + [20 - 4 / 5] * 20, rtol=1e-6)
    with pskv.create("local") as kv:
        declare_table(kv, 39, first=20)
        with pytest.raises(pskv.MismatchError, match=r"39 rows in the job, but 40 rows in \S+$"):
            kv.restore(tmp_path / "ckpt", partial=True)


def test_a_table_that_had_no_room_for_its_state_restores_in_the_same_room(tmp_path):
    ids, values = np.arange(20_000), np.random.default_rng(0).random((20_000, 64), np.float32)
    with pskv.create("local", settings={"PSKV_SERVER_MEMORY": "6M"}) as kv:
        kv.init_table("t", 64, values=values)
        kv.set_optimizer(pskv.Adam(), "t")
        with pytest.raises(pskv.FullError):
            kv.push_rows("t", ids, values)
            kv.barrier()
        kv.save(tmp_path)
    for memory in "6M", "60M":
        with pskv.create("local", settings={"PSKV_SERVER_MEMORY": memory}) as kv:
            kv.restore(tmp_path)
            assert_array_equal(kv.pull_rows("t", ids), values)


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("s3://bucket/ckpt", "is a URL"),
        (Path("gs://bucket/ckpt"), "is a URL"),
        ("volume", "volume is a link to something that is not there"),
        ("volume/run/ckpt", "volume is a link to something that is not there"),
    ],
)
def test_a_place_that_is_out_of_reach_is_not_taken_for_a_new_directory(
    tmp_path, monkeypatch, path, complaint
):
    monkeypatch.chdir(tmp_path)
    Path("volume").symlink_to("unmounted")
    with pskv.create("local") as kv:
        with pytest.raises(pskv.Error, match=complaint):
            kv.restore(path, missing_ok=True)
        with pytest.raises(pskv.Error, match=complaint):
            kv.save(path)
    assert os.listdir() == ["volume"]


def test_directories_that_cannot_be_used(tmp_path):
    with pskv.create("local") as kv:
        assert kv.restore(tmp_path / "none", missing_ok=True) == []
        with pytest.raises(pskv.DataError, match="there is no checkpoint in"):
            kv.restore(tmp_path)
        (tmp_path / "notes").write_text("mine")
        with pytest.raises(pskv.Error, match=r"^worker 0 on \S+ could not restore: .*is a file"):
            kv.restore(tmp_path / "notes", missing_ok=True)
        kv.save(tmp_path, keep=1)
        kv.save(tmp_path, keep=1)
        for directory, message in [
            (tmp_path / "checkpoint-00000002", "is itself a checkpoint"),
            (tmp_path / "notes", "is a file"),
            ("x/" * 2001, "longer than 4000 bytes"),
        ]:
            with pytest.raises(pskv.Error, match=message):
                kv.save(directory)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-00000002", "notes"]
    with pytest.raises(pskv.ClosedError):
        kv.save(tmp_path)


@pytest.mark.parametrize("shared", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_saving_and_exporting_take_little_memory(cluster, tmp_path, shared):
    ckpt, flags = tmp_path / "ckpt", cluster.flags

    def worker(kv):
        values = np.ones((250_000, 32), np.float32)
        kv.init("w", values, optimizer=pskv.Adam())
        kv.init_table("t", 32, optimizer=pskv.Adam())
        kv.push("w", values)
        for ids in np.arange(len(values)).reshape(25, -1):
            kv.push_rows("t", ids, values[ids])
        kv.barrier()
        flags.set("full")
        flags.wait("go")
        kv.save(ckpt)
        flags.set("saved")
        flags.wait("end")

    job = cluster.prepare(worker, workers=1, env={"PSKV_TRANSPORT": "tcp"})
    job.start("scheduler"), job.start("worker 0")
    server = ["pskv-server"] if shared else in_own_mounts(ckpt, ["pskv-server"])
    pid = job.spawn("server 0", server, {"DMLC_ROLE": "server"}).pid
    flags.wait("full")
    before = peak_bytes(pid, reset=True)
    flags.set("go")
    flags.wait("saved")
    growth = peak_bytes(pid) - before
    flags.set("end")
    job.finish()
    parts = [*ckpt.glob("*/part-*.safetensors")]
    assert sum(part.stat().st_size for part in parts) > 192e6
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
    )
    export = [sys.executable, "-S", "-c", script, "pskv-worker", "checkpoint", "export", ckpt, "-"]
    exporting = int(subprocess.check_output(export))
    for part in parts:
        part.unlink()
    print(f"exporting took {exporting / 1e6:.0f} MB")
    assert exporting < 30e6, "either key alone has 32 MB"
    print(f"the server grew by {growth / 1e6:.1f} MB from {before / 1e6:.0f} MB")
    assert growth < 16e6


def sample_steps(kv, steps):
    """After one of these, two workers on two servers with chunks of 256 bytes saved the sample."""
    kv.init("w", np.arange(80, dtype=np.float32).reshape(8, 10), optimizer=pskv.Adam(lr=0.5))
    kv.init("half", np.ones(3, np.float16), reduce="mean", optimizer=pskv.SGD(0.25, momentum=0.5))
    kv.init("count", np.array(2**60), optimizer=pskv.Add())
    kv.init_table("t", 2, init="normal", std=1, seed=2**63, optimizer=pskv.RowwiseAdagrad())
    for step in steps:
        kv.push(["w", "half"], [np.full((8, 10), step, np.float32), np.full(3, step, np.float16)])
        kv.push("count", np.array(1))
        kv.push_rows("t", IDS[2:5], np.full((3, 2), step, np.float32))
    return [*kv.pull(["w", "half", "count"]), kv.pull_rows("t", IDS[:5]), kv.version("t")]


@pytest.mark.sanitize
def test_the_first_format_still_loads(cluster):
    """The sample must never be written again."""
    sample = Path(__file__).parents[1] / "stored/checkpoint-format-1"
    assert json.loads((sample / "manifest.json").read_text())["format"] == 1

    def resumed(kv):
        assert kv.restore(sample) == [b"rank 0", b"rank 1"]
        assert_allclose(kv.pull("w").ravel(), np.arange(80) - 0.5, atol=1e-5)
        assert (kv.pull("half")[0], kv.pull("count")) == (0.75, 2**60 + 2)
        return sample_steps(kv, [2, 3])

    whole = cluster.run(lambda kv: sample_steps(kv, [1, 2, 3]))
    for got, wanted in zip(cluster.run(resumed)[0], whole[0]):
        assert_array_equal(got, wanted)
