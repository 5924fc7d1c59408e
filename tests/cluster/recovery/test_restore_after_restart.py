"""A restarted worker's restore happens if, and only if, the job has not done it."""

import os

import numpy as np
import pytest

import pskv


def save(directory, **values):
    with pskv.create("local") as kv:
        for name, value in values.items():
            kv.init(name, np.full(1, float(value)), optimizer=pskv.Add())
        kv.save(directory, state=b"saved")
    return directory


def declare(kv):
    kv.init(["v", "w"], [np.zeros(1)] * 2, optimizer=pskv.Add())


def values(kv):
    return [each.item() for each in kv.pull(["v", "w"])]


def listed(states):
    try:
        return list(states)
    except pskv.SkippedError:
        return "skipped"


def run(cluster, worker, workers, *flags):
    job = cluster.launch(worker, workers, flags=["--max-restarts", workers, *flags])
    return job.finish(quiet=False)


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.sanitize)])
def test_it_happens_when_every_worker_died_before_it(cluster, tmp_path, workers):
    saved = save(tmp_path / "ckpt", v=10, w=20)

    def worker(kv):
        declare(kv)
        if not kv.restarted:
            raise OSError("the data is not there yet")
        states = kv.restore(saved, missing_ok=True)
        kv.barrier()
        kv.pushpull("w", np.ones(1))
        return states, values(kv)

    assert run(cluster, worker, workers) == [([b"saved"], [10, 20 + workers])] * workers


def test_it_waits_for_a_worker_that_dies_later(cluster, tmp_path):
    saved = save(tmp_path / "ckpt", v=10, w=20)

    def worker(kv):
        declare(kv)
        if not kv.restarted:
            if kv.rank == 0:
                cluster.flags.wait("restoring")
            os._exit(3)
        cluster.flags.set("restoring")
        return kv.restore(saved), values(kv)

    assert run(cluster, worker, 2) == [([b"saved"], [10, 20])] * 2


def test_it_is_left_to_a_worker_that_lives(cluster, tmp_path):
    saved = save(tmp_path / "ckpt", v=10, w=20)

    def worker(kv):
        declare(kv)
        if kv.rank == 1 and not kv.restarted:
            os._exit(3)
        cluster.flags.set(f"restoring {kv.rank}")
        cluster.flags.wait("restoring 1")
        states = kv.restore(saved)
        if not kv.restarted:
            kv.push("w", np.ones(1))
        kv.barrier()
        return listed(states), values(kv)

    assert run(cluster, worker, 2) == [([b"saved"], [10, 21]), ("skipped", [10, 21])]


def test_of_two_restores_only_the_one_that_is_due_happens(cluster, tmp_path):
    first, second = save(tmp_path / "first", v=10), save(tmp_path / "second", w=20)

    def worker(kv):
        declare(kv)
        states = [listed(kv.restore(first, partial=True))]
        if not kv.restarted:
            kv.pushpull("v", np.ones(1))
            os._exit(3)
        return [*states, kv.restore(second, partial=True)], values(kv)

    assert run(cluster, worker, 1) == [(["skipped", [b"saved"]], [11, 20])]


def test_a_restore_that_failed_is_still_due(cluster, tmp_path):
    saved = save(tmp_path / "not mounted", v=10, w=20)

    def worker(kv):
        declare(kv)
        if kv.restarted:
            saved.rename(tmp_path / "ckpt")
        return kv.restore(tmp_path / "ckpt"), values(kv)

    assert run(cluster, worker, 1) == [([b"saved"], [10, 20])]


def test_it_does_not_wait_for_a_job_that_went_on_without_one(cluster, tmp_path):
    saved = save(tmp_path / "ckpt", v=10, w=20)

    def worker(kv):
        declare(kv)
        if kv.rank == 1 and not kv.restarted:
            os._exit(3)
        states = listed(kv.restore(saved)) if kv.restarted else None
        kv.barrier()
        return states, values(kv)

    assert run(cluster, worker, 2) == [(None, [0, 0]), ("skipped", [0, 0])]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_program_that_takes_its_epoch_from_the_states_repeats_none(cluster, tmp_path, workers):
    ckpt = tmp_path / "ckpt"

    def worker(kv):
        declare(kv)
        states = kv.restore(ckpt, missing_ok=True)
        for epoch in range(int(states[0]) if states else 0, 5):
            if (kv.rank, epoch, kv.restarted) == (0, 2, False):
                os._exit(3)
            kv.pushpull("w", np.ones(1))
            kv.barrier()
            kv.save(ckpt, state=b"%d" % (epoch + 1))

    job = cluster.launch(worker, workers, flags=["--max-restarts", 1])
    job.wait()
    assert set(job.statuses.values()) == {1}
    assert "SkippedError: worker 0 on " in job.stderr
    assert "take the epoch from a key's version" in job.stderr
    with pskv.create("local") as kv:
        epochs = max(int(state) for state in kv.restore(ckpt) if state)
        assert kv.version("w") == epochs >= 2


@pytest.mark.parametrize("workers", [1, 2])
def test_one_that_found_nothing_still_leads_to_the_next(cluster, tmp_path, workers):
    saved = save(tmp_path / "not mounted", v=10, w=20)

    def worker(kv):
        declare(kv)
        if kv.restarted and kv.rank == 0:
            saved.rename(tmp_path / "pretrained")
        if not kv.restore(tmp_path / "own", missing_ok=True):
            kv.restore(tmp_path / "pretrained")
        kv.barrier()
        return values(kv)

    assert run(cluster, worker, workers) == [[10, 20]] * workers
