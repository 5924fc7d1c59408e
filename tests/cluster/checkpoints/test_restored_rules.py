"""Which optimizer a key has after a restore, and in a restarted worker."""

import os

import numpy as np
import pytest

import pskv


def declare(kv, optimizer):
    kv.init("w", np.full(2, 10.0), optimizer=optimizer)
    kv.init_table("t", values=np.full((1, 2), 10.0), optimizer=optimizer)


def save(directory, *optimizers):
    """After a step with each, which leaves the values at 10."""
    with pskv.create("local") as kv:
        declare(kv, optimizers[0])
        for optimizer in optimizers:
            if optimizer:
                kv.set_optimizer(optimizer, ["w", "t"])
            step(kv, 10.0 if optimizer in (None, pskv.Assign()) else 0.0)
        kv.save(directory)


def resume(kv, directory, optimizer, order):
    if order != "restore, init":
        declare(kv, optimizer if order == "init, restore" else None)
    if order == "set, restore":
        kv.set_optimizer(optimizer, ["w", "t"])
    kv.restore(directory)
    if order == "restore, init":
        declare(kv, optimizer)


def step(kv, value=4.0):
    kv.push_rows("t", [0], np.full((1, 2), value))
    return {*kv.pushpull("w", np.full(2, value)), *kv.pull_rows("t", [0]).flat}


ORDERS = ["init, restore", "set, restore", "restore, init"]


@pytest.mark.parametrize("order", ORDERS)
def test_weights_that_were_saved_with_no_rule_are_trained_by_the_jobs(tmp_path, order):
    save(tmp_path / "weights", None)
    with pskv.create("local") as kv:
        resume(kv, tmp_path / "weights", pskv.SGD(lr=0.5), order)
        kv.save(tmp_path / "tuned")
        assert step(kv) == {10 - 0.5 * 4}
    with pskv.create("local") as kv:
        kv.restore(tmp_path / "tuned")
        assert step(kv) == {10 - 0.5 * 4}


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", ["dist_sync", "dist_async"])
def test_they_are_by_a_worker_that_skips_init_too(cluster, tmp_path, mode):
    save(tmp_path / "weights", None)

    def worker(kv):
        if kv.rank == 0:
            declare(kv, pskv.SGD(lr=0.5))
        kv.restore(tmp_path / "weights")
        step(kv)
        kv.barrier()
        return {*kv.pull("w"), *kv.pull_rows("t", [0]).flat}

    assert cluster.run(worker, type=mode) == [{10 - 0.5 * 4 * 2}] * 2


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "saved",
    [
        [pskv.Assign()],
        [pskv.Adam()],
        [pskv.SGD(lr=0.5, rescale=0.25)],
        [pskv.Adagrad(), pskv.Adam()],
        [pskv.SGD(lr=0.5), pskv.Assign()],
    ],
)
def test_a_program_with_another_optimizer_must_say_which_applies(tmp_path, order, saved):
    save(tmp_path, *saved)
    with pskv.create("local") as kv:
        resume(kv, tmp_path, pskv.SGD(lr=0.5), order)
        if saved[-1] != pskv.Assign():
            kv.set_lr(0.1)
        rule = type(saved[-1]).__name__
        refusal = rf"was given SGD\(lr=0.5\), but its checkpoint has {rule}.*: call set_optimizer"
        with pytest.raises(pskv.MismatchError, match=refusal):
            kv.push("w", np.ones(2))
        with pytest.raises(pskv.MismatchError, match=refusal):
            kv.push_rows("t", [0], np.ones((1, 2)))
        kv.set_optimizer(pskv.SGD(lr=0.5), ["w", "t"])
        assert step(kv) == {10 - 0.5 * 4}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "first", [pskv.Assign(), pskv.Adam(), pskv.SGD(lr=9), pskv.SGD(lr=0.5, clip=1)]
)
def test_a_program_that_changed_its_optimizer_goes_on_with_the_saved_one(tmp_path, order, first):
    save(tmp_path, first, pskv.SGD(lr=0.5))
    for resumes in 1, 2:
        with pskv.create("local") as kv:
            resume(kv, tmp_path, first, order)
            assert step(kv) == {10 - 0.5 * 4 * resumes}
            kv.save(tmp_path)


def test_every_worker_that_pushes_is_refused(cluster, tmp_path):
    save(tmp_path / "ckpt", pskv.Adam())

    def worker(kv):
        resume(kv, tmp_path / "ckpt", pskv.SGD(), "init, restore")
        with pytest.raises(pskv.MismatchError, match="its checkpoint has Adam"):
            step(kv)

    cluster.run(worker)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.sanitize)])
@pytest.mark.parametrize("given_to", ["init", "set_optimizer"])
def test_a_restarted_worker_goes_on_with_the_jobs_optimizer(cluster, workers, given_to):
    def worker(kv):
        adam = pskv.Adam(lr=1)
        kv.init("w", np.zeros(1), reduce="mean", optimizer=adam if given_to == "init" else None)
        if given_to == "set_optimizer":
            kv.set_optimizer(adam, "w")
        if kv.restarted:
            kv.barrier()
        steps = []
        while (epoch := kv.version("w")) < 5:
            if (kv.rank, epoch, kv.restarted) == (0, 2, False):
                os._exit(3)
            if epoch == 1:
                kv.set_optimizer(pskv.SGD(lr=0.5), "w")
            if epoch == 4:
                kv.set_lr(0.25)
            steps.append(round((kv.pull("w") - kv.pushpull("w", np.full(1, 4.0))).item(), 6))
            kv.barrier()
        return steps[-2:]

    job = cluster.launch(worker, workers, flags=["--max-restarts", 1])
    assert job.finish(quiet=False) == [[0.5 * 4, 0.25 * 4]] * workers
