"""A serving job gives what the newest checkpoint holds, and follows its directory."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import checkpoints
import pskv
from harness import PATIENCE_S, Cluster
from serving import (
    BUSY,
    CHUNKS,
    IDS,
    attach,
    await_step,
    local_trainer,
    read_step,
    start_serving,
    steady_reads,
    step_and_save,
)


def contents(kv: pskv.Store, table: str) -> dict[int, list[float]]:
    batches = kv.scan_rows(table)
    return {int(each): row.tolist() for ids, rows in batches for each, row in zip(ids, rows)}


@pytest.mark.sanitize
@pytest.mark.parametrize(("trained_on", "served_on"), [(2, 2), (3, 1), (1, 3), (2, 3)])
def test_it_gives_what_an_observer_of_the_trainer_reads(
    cluster: Cluster, tmp_path: Path, trained_on: int, served_on: int
) -> None:
    flags, directory = cluster.flags, tmp_path / "saves"

    def worker(kv: pskv.Store) -> None:
        checkpoints.declare(kv)
        kv.init_table("zeros", 2, missing="zeros", dtype="bfloat16")
        kv.pull_rows("zeros", checkpoints.IDS[::2])
        for turn in range(3):
            checkpoints.train(kv, 2)
            kv.save(directory)
            flags.set(f"saved {turn}")
            flags.wait(f"read {turn}")

    def read(kv: pskv.Store) -> list[object]:
        tables = [contents(kv, table) for table in ("adam", "rowwise", "zeros")]
        return [*checkpoints.everything(kv), kv.pull_rows("zeros", checkpoints.IDS), *tables]

    training = cluster.start(worker, 2, trained_on, {"PSKV_CHUNK_BYTES": "4K"})
    flags.wait("saved 0")
    job = start_serving(cluster, directory, served_on)
    with attach(training) as live, attach(job) as served:
        for turn in range(3):
            flags.wait(f"saved {turn}")
            served.wait_version("w", 2 * turn, timeout=PATIENCE_S)
            np.testing.assert_equal(read(served), read(live))
            flags.set(f"read {turn}")
    training.finish()
    job.signal("worker 0", signal.SIGTERM)
    job.finish()


@pytest.mark.sanitize
@pytest.mark.parametrize("served_on", [1, 2, 5])
def test_it_follows_deletions_expiry_and_full_saves(
    cluster: Cluster, tmp_path: Path, served_on: int
) -> None:
    flags, directory, turns = cluster.flags, tmp_path / "saves", 12

    def worker(kv: pskv.Store) -> int:
        random = np.random.default_rng(0)
        kv.init_table("t", 3, optimizer=pskv.Adam(), ttl=6, min_count=2)
        for turn in range(turns):
            ids = np.arange(2000) if turn == 0 else random.integers(2500, size=150)
            for _ in range(2):
                kv.push_rows("t", ids, random.normal(size=(len(ids), 3)).astype(np.float32))
            kv.delete_rows("t", random.integers(2500, size=100))
            kv.save(directory, full=turn in (2, 8))
            flags.set(f"saved {turn}")
            flags.wait(f"read {turn}")
        return kv.table_stats("t").expired

    job = start_serving(cluster, directory, served_on)
    training = cluster.start(worker, 1, 2, CHUNKS)
    with attach(training) as live, attach(job) as served:
        for turn in range(turns):
            flags.wait(f"saved {turn}")
            served.wait_version("t", 2 * turn, timeout=PATIENCE_S)
            ids = np.arange(2600)
            np.testing.assert_equal(served.pull_rows("t", ids), live.pull_rows("t", ids))
            assert contents(served, "t") == contents(live, "t")
            assert served.table_stats("t").rows == live.table_stats("t").rows
            flags.set(f"read {turn}")
    assert training.finish()[0] > 1000
    assert job.stderr == ""


def test_it_may_start_before_the_directory_exists(cluster: Cluster, tmp_path: Path) -> None:
    directory = tmp_path / "not" / "yet"
    job = start_serving(cluster, directory)
    with attach(job) as kv, local_trainer() as trainer:
        with pytest.raises(pskv.NoKeyError, match="serves no checkpoint yet"), kv.snapshot():
            pass
        with pytest.raises(pskv.NoKeyError, match="in no checkpoint that has been served"):
            kv.pull("w")
        with pytest.raises(pskv.PendingError, match='serves no checkpoint with key "w" yet'):
            kv.wait_version("w", 0, timeout=0.1)
        await_step(kv, step_and_save(trainer, directory))
    assert job.stderr == ""


@pytest.mark.sanitize
def test_a_snapshot_stays_while_later_checkpoints_come_and_the_directory_is_pruned(
    cluster: Cluster, tmp_path: Path
) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory)
    with attach(job) as kv, attach(job) as other, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        with kv.snapshot() as first:
            for turn in range(4):
                await_step(other, step_and_save(trainer, directory, keep=1, full=turn == 2))
                assert read_step(kv) == 1
            trainer.delete_rows("items", BUSY[:1])
            trainer.push("w", np.zeros_like(trainer.pull("w")))
            trainer.save(directory, keep=1)
            other.wait_version("w", 5, timeout=PATIENCE_S)
            assert not other.pull_rows("items", BUSY[:1]).any()
            assert read_step(kv) == 1
            assert len(contents(kv, "items")) == len(IDS)
        kv.wait_version("w", 5, timeout=PATIENCE_S)
        with kv.snapshot() as last:
            assert last > first
            assert len(contents(kv, "items")) == len(IDS) - 1
    assert job.stderr == ""


def test_it_catches_up_on_saves_that_it_missed(cluster: Cluster, tmp_path: Path) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory)
    with attach(job) as kv, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        for full in False, True:
            job.signal("worker 0", signal.SIGSTOP)
            steps = [step_and_save(trainer, directory, 1, full and turn == 1) for turn in range(3)]
            job.signal("worker 0", signal.SIGCONT)
            await_step(kv, steps[-1])
    assert job.stderr == ""


def test_it_outlives_its_directory_and_follows_a_new_run_there(
    cluster: Cluster, tmp_path: Path
) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory)
    with attach(job) as kv:
        with local_trainer() as trainer:
            await_step(kv, step_and_save(trainer, directory))
        shutil.rmtree(directory)
        assert read_step(kv) == 1
        with local_trainer() as trainer:
            step_and_save(trainer, tmp_path / "elsewhere")
            await_step(kv, step_and_save(trainer, directory))


def test_new_keys_come_with_their_checkpoint(cluster: Cluster, tmp_path: Path) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory)
    with attach(job) as kv, attach(job) as other, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        with kv.snapshot():
            trainer.init("bias", np.arange(5.0))
            trainer.init_table("users", 2, seed=5)
            users = trainer.pull_rows("users", IDS)
            await_step(other, step_and_save(trainer, directory))
            with pytest.raises(pskv.NoKeyError, match='"bias"'):
                kv.pull("bias")
            with pytest.raises(pskv.NoKeyError, match='"users"'):
                kv.pull_rows("users", IDS)
        await_step(kv, 2)
        assert kv.pull("bias").tolist() == [0, 1, 2, 3, 4]
        np.testing.assert_equal(kv.pull_rows("users", IDS), users)
    assert job.stderr == ""


@pytest.mark.sanitize
@pytest.mark.parametrize("replicas", [1, 2])
def test_no_snapshot_mixes_checkpoints_or_fails_during_reloads(
    cluster: Cluster, tmp_path: Path, replicas: int
) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory, 3, PSKV_REPLICAS=replicas)
    with attach(job) as kv, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        with steady_reads(job):
            for turn in range(40):
                step = step_and_save(trainer, directory, keep=1, full=turn % 7 == 6)
                if turn % 3 == 0:
                    await_step(kv, step)
    assert job.stderr == ""


def test_only_a_serving_job_has_snapshots_and_a_loader(cluster: Cluster, tmp_path: Path) -> None:
    flags = cluster.flags
    training = cluster.start(lambda _: flags.wait("done"), 1)
    with attach(training) as kv, pytest.raises(pskv.ArgumentError, match="--serve"), kv.snapshot():
        pass
    job = cluster.start(["pskv-worker", "serve", tmp_path], 1)
    assert job["worker 0"].wait() != 0
    assert "PSKV_SERVE=1" in job["worker 0"].stderr
