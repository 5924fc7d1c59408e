"""One job saves to a directory at a time, and removes only the checkpoints that it continues."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import pskv
from checkpoints import build_file_faults, output, start_and_stop_saver

TAKEN = r"another job saves to \S+ckpt \(begun by \"process \d+ on "


def store(value):
    kv = pskv.create("local")
    kv.init("w", np.full(1000, value))
    return kv


def saved_values(directory):
    """Of each checkpoint, oldest first. All must be whole."""
    values = []
    for checkpoint in sorted(directory.glob("checkpoint-*")):
        with pskv.create("local") as kv:
            kv.restore(checkpoint)
            [value] = set(kv.pull("w"))
        values.append(value)
    return values


def assert_taken(directory):
    with store(-1) as kv, pytest.raises(pskv.SystemCallError, match=TAKEN):
        kv.save(directory, keep=1)


def test_of_two_jobs_that_save_at_once_one_is_refused(cluster, tmp_path):
    flags, ckpt = cluster.flags, tmp_path / "ckpt"

    def worker(kv, job):
        kv.init("w", np.full(100_000, job))
        flags.set(f"up{job}")
        flags.wait("up1", "up2")
        saves = 0
        for _ in range(4):
            try:
                kv.save(ckpt, keep=9)
                saves += 1
            except pskv.SystemCallError as error:
                assert "another job saves to" in str(error)
        flags.set(f"done{job}")
        flags.wait("done1", "done2")
        return saves

    jobs = [cluster.start(lambda kv, n=n: worker(kv, n), workers=1, servers=2) for n in (1, 2)]
    saves = [job.finish()[0] for job in jobs]
    assert sorted(saves) == [0, 4]
    assert saved_values(ckpt) == [1 + saves.index(4)] * 4
    assert len(os.listdir(ckpt)) == 4


@pytest.mark.sanitize
def test_a_job_keeps_its_directory_between_saves_until_it_closes(tmp_path):
    ckpt = tmp_path / "ckpt"
    (tmp_path / "link").symlink_to(tmp_path)
    with store(1) as first, store(2) as second:
        first.save(ckpt)
        assert_taken(tmp_path / "link/ckpt")
        second.restore(ckpt)
        first.save(ckpt)
        assert saved_values(ckpt) == [1, 1]
        first.close()
        second.restore(ckpt)
        second.save(ckpt, keep=1)
        descriptors = len(os.listdir("/proc/self/fd"))
        for number in range(40):
            second.save(tmp_path / f"epoch{number}")
        assert len(os.listdir("/proc/self/fd")) < descriptors + 20
    assert os.listdir(ckpt) == ["checkpoint-00000003"]


def test_the_claim_outlasts_the_saver_but_not_the_job(cluster, tmp_path):
    flags, ckpt = cluster.flags, tmp_path / "ckpt"

    def worker(kv):
        kv.init("w", np.ones(1000))
        kv.save(ckpt)
        if os.fork() == 0:  # such as a data loader's, which outlives the worker
            signal.pause()
        flags.set(f"saved{kv.rank}")
        flags.wait(f"go{kv.rank}")
        kv.save(ckpt)
        flags.set("again")
        signal.pause()

    job = cluster.start(worker, env={"PSKV_MIN_WORKERS": 1})
    flags.wait("saved0", "saved1")
    job.signal("worker 0", signal.SIGKILL)
    job["worker 0"].wait()
    assert_taken(ckpt)
    flags.set("go1")
    flags.wait("again")
    job.signal("worker 1", signal.SIGKILL)
    job.wait()
    with store(2) as later:
        later.save(ckpt)
    assert saved_values(ckpt) == [1, 1, 2]
    assert len(os.listdir(ckpt)) == 3


@pytest.mark.slow
def test_a_saver_that_froze_neither_hinders_its_successor_nor_commits_later(cluster, tmp_path):
    flags, ckpt = cluster.flags, tmp_path / "ckpt"

    def worker(kv):
        kv.init("w", np.zeros(1000), optimizer=pskv.Add())
        for _ in range(2):
            kv.push("w", np.ones(1000))
            kv.save(ckpt)
        flags.set("saved")
        flags.wait("end")

    job = cluster.prepare(worker, env={"PSKV_MIN_WORKERS": 1, "PSKV_TIMEOUT": 4})
    start_and_stop_saver(job, ckpt, "manifest.json.sha256", call=3)
    flags.wait("saved")
    job.signal("worker 0", signal.SIGCONT)
    assert job["worker 0"].wait() != 0
    assert_taken(ckpt)
    flags.set("end")
    assert job["worker 1"].wait() == 0
    assert saved_values(ckpt) == [2, 3]


@pytest.mark.parametrize("fault", ["no-locks", "lone-locks"])
def test_without_locks_the_first_job_is_refused_and_keeps_its_checkpoints(cluster, tmp_path, fault):
    ckpt = tmp_path / "ckpt"

    def two_jobs(_):
        with store(1) as first, store(2) as second:
            first.save(ckpt)
            first.save(ckpt)
            for _ in range(3):
                second.save(ckpt, keep=1)
                with pytest.raises(pskv.SystemCallError, match="another job has saved"):
                    first.save(ckpt, keep=1)
            second.close()
            with pytest.raises(pskv.SystemCallError, match="since this one last restored or saved"):
                first.save(ckpt, keep=1)

    env = {"LD_PRELOAD": build_file_faults(tmp_path), "FAULT": fault, "PSKV_LOG": "error"}
    cluster.alone(two_jobs, env=env).finish()
    assert saved_values(ckpt) == [1, 1, 2]
    assert len(os.listdir(ckpt)) == 3


def test_the_trainer_refuses_a_taken_directory_before_it_trains(cluster, tmp_path):
    (tmp_path / "data.libsvm").write_text("0 1:1\n1 2:1\n")
    draft = tmp_path / "ckpt/.pskv-draft-0"
    with store(1) as kv:
        kv.save(tmp_path / "ckpt")
        draft.mkdir()
        flags = ["--data", tmp_path / "data.libsvm", "--checkpoint", tmp_path / "ckpt", "--resume"]
        trainer = cluster.alone(["pskv-worker", "train", "--model", "logistic", *flags])["worker 0"]
        assert trainer.wait() != 0
    assert "another job saves to" in trainer.stderr
    assert draft.exists()


def test_a_listing_that_fails_is_not_an_empty_directory(cluster, tmp_path):
    ckpt = tmp_path / "ckpt"

    def worker(kv):
        kv.init("w", np.ones(1000))
        kv.save(ckpt)
        os.environ["FAULT"] = "stale"
        for call in lambda: kv.restore(ckpt, missing_ok=True), lambda: kv.save(ckpt):
            with pytest.raises(pskv.SystemCallError, match=r"cannot list \S+: Stale file handle"):
                call()
        del os.environ["FAULT"]

    cluster.alone(
        worker, env={"LD_PRELOAD": build_file_faults(tmp_path), "PSKV_LOG": "error"}
    ).finish()
    assert b"checkpoint-00000001 is whole" in output(cluster, "verify", ckpt)


@pytest.mark.parametrize("earlier", [[], [0]])
def test_a_job_does_not_bury_what_another_has_saved_since_it_restored(tmp_path, earlier):
    ckpt = tmp_path / "ckpt"
    for value in earlier:
        with store(value) as kv:
            kv.save(ckpt)
    with store(1) as slow:
        slow.restore(ckpt, missing_ok=True)
        with store(2) as fast:
            fast.save(ckpt)
        for _ in range(2):
            with pytest.raises(pskv.SystemCallError, match="since this one last restored"):
                slow.save(ckpt, keep=1)
        assert saved_values(ckpt) == [*earlier, 2]
        slow.restore(ckpt)
        for _ in range(2):
            slow.save(ckpt, keep=2)
    assert saved_values(ckpt) == [*earlier, 2, 2]


def run_job(value, directory, restores=(), saves=3):
    with store(value) as kv:
        for source in restores:
            kv.restore(source)
        kv.pushpull("w", np.full(1000, value))
        for _ in range(saves):
            kv.save(directory, keep=2)


@pytest.mark.sanitize
def test_a_save_removes_only_checkpoints_that_its_job_continues(tmp_path, capfd):
    ckpt = tmp_path / "ckpt"
    run_job(1, ckpt)
    run_job(2, ckpt, [ckpt], saves=1)
    assert saved_values(ckpt) == [1, 2]
    assert capfd.readouterr().err == ""
    run_job(3, ckpt)
    assert saved_values(ckpt) == [1, 2, 3, 3]
    assert capfd.readouterr().err.count("has checkpoints that this job does not continue") == 1
    run_job(4, ckpt, [ckpt])
    assert saved_values(ckpt) == [1, 2, 4, 4]
    moved = ckpt.rename(tmp_path / "moved")
    run_job(5, moved, [moved])
    assert saved_values(moved) == [1, 2, 5, 5]
    run_job(6, moved, [sorted(moved.iterdir())[-2]])
    assert saved_values(moved) == [1, 2, 5, 5, 6, 6]
    run_job(7, moved, [shutil.copytree(moved, tmp_path / "copy")], saves=1)
    assert saved_values(moved) == [1, 2, 5, 5, 6, 6, 7]


def test_two_jobs_that_start_from_one_checkpoint_keep_their_results(tmp_path):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    run_job(1, base)
    run_job(2, tuned, [base])
    run_job(3, tuned, [base])
    run_job(4, tuned, [tuned, base])
    assert saved_values(tuned) == [2, 2, 4, 4]


def test_a_restore_that_was_refused_continues_nothing(tmp_path):
    run_job(1, tmp_path)
    with store(2) as kv:
        kv.init("new", np.zeros(1))
        with pytest.raises(pskv.MismatchError):
            kv.restore(tmp_path)
        kv.save(tmp_path, keep=1)
    assert saved_values(tmp_path) == [1, 1, 2]


@pytest.mark.parametrize(("source", "left"), [("ckpt", [3]), ("other", [1, 2, 3])])
def test_released_checkpoints_are_removed_only_by_a_job_that_resumes_them(tmp_path, source, left):
    released = Path(__file__).parents[1] / "stored/checkpoint-format-1"
    for copy in "ckpt/checkpoint-00000001", "ckpt/checkpoint-00000002", "other/checkpoint-00000001":
        shutil.copytree(released, tmp_path / copy)
    with pskv.create("local") as kv:
        kv.restore(tmp_path / source)
        kv.save(tmp_path / "ckpt", keep=1)
    assert sorted(os.listdir(tmp_path / "ckpt")) == [f"checkpoint-{n:08}" for n in left]


def test_a_lineage_outlasts_the_worker_that_restored_it(cluster, tmp_path):
    ckpt = tmp_path / "ckpt"
    run_job(1, ckpt)

    def worker(kv):
        kv.restore(ckpt)
        for value in 2, 3, 4:
            kv.pushpull("w", np.full(1000, value * kv.rank))
            kv.save(ckpt, keep=2)
            if kv.rank == 0:
                return

    cluster.run(worker)
    assert saved_values(ckpt) == [3, 4]
