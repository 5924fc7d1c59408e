"""Barriers, allgather and workers that leave early."""

import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv


@pytest.mark.sanitize
def test_barrier_and_allgather(cluster):
    flags = cluster.flags

    def worker(kv):
        time.sleep(0.1 * kv.rank)
        flags.set(kv.rank)
        kv.barrier()
        assert all(flags.is_set(rank) for rank in range(3))

        payloads = [b"", b"a\0b", bytes(range(256)) * 20_000]
        assert kv.allgather(payloads[kv.rank]) == payloads
        gathered = kv.allgather(np.array([kv.rank, 5], np.int16))
        assert [np.frombuffer(data, np.int16)[0] for data in gathered] == [0, 1, 2]

        # Pushes still in flight are applied first, and an early arrival sits out the rest.
        kv.init("w", np.zeros(500_000), optimizer=pskv.Add())
        for generation, collective in enumerate([kv.barrier, lambda: kv.allgather(b"")], 1):
            for _ in range(2 * kv.rank):
                kv.push_async("w", np.ones(500_000))
            collective()
            assert kv.version("w") == 4 * generation
            assert (kv.pull("w") == 6 * generation).all()

    cluster.run(worker, workers=3, servers=2)


def test_workers_that_meet_in_different_collectives_all_get_an_error(cluster):
    def worker(kv):
        with pytest.raises(pskv.MismatchError, match=r"(?=.*barrier)(?=.*allgather)"):
            kv.allgather(b"x") if kv.rank == 1 else kv.barrier()
        kv.init("w", 0.0)
        assert kv.pushpull("w", 1.0) == 3
        assert kv.allgather(b"y") == [b"y"] * 3

    cluster.run(worker, workers=3)


@pytest.mark.sanitize
def test_a_closed_worker_sits_out_all_later_rounds_and_barriers(cluster):
    def worker(kv):
        kv.init("w", np.zeros(300_000), reduce="mean")
        mine = np.full(300_000, 3.0 * kv.rank)
        if kv.rank == 0:
            ticket = kv.pushpull_async("w", mine)
            kv.close()
            kv.close()
            assert_array_equal(ticket.wait(), 3)
            for call in (kv.barrier, lambda: kv.pull("w"), lambda: kv.init("v", 0.0)):
                with pytest.raises(pskv.ClosedError):
                    call()
            return
        time.sleep(0.2)
        assert_array_equal(kv.pushpull("w", mine), 3)
        assert_array_equal(kv.pushpull("w", mine), 4.5)
        kv.barrier()
        assert kv.allgather(b"here") == [None, b"here", b"here"]
        kv.init("later", float(kv.rank))
        assert kv.pull("later") == 1
        assert kv.pushpull("later", 1.0) == 2

    cluster.run(worker, workers=3, servers=2)


@pytest.mark.parametrize(
    ("call", "ends_in_barrier"), [("save", True), ("save", False), ("restore", False)]
)
def test_a_worker_that_saved_alone_does_not_train_on(cluster, tmp_path, call, ends_in_barrier):
    def worker(kv):
        kv.init("w", np.zeros(1), optimizer=pskv.Add())
        kv.save(tmp_path / "ckpt")
        for _ in range(4 if kv.rank else 3):
            kv.pushpull("w", np.ones(1))
        if kv.rank == 0:
            getattr(kv, call)(tmp_path / "ckpt")
            with pytest.raises(pskv.MismatchError, match="every worker must call it"):
                kv.push("w", np.ones(1))
        if ends_in_barrier:
            kv.barrier()

    cluster.run(worker)


@pytest.mark.parametrize("steps", [(2, 5), (5, 2)])
def test_one_worker_may_save_at_the_end_of_its_share_of_an_epoch(cluster, tmp_path, steps):
    def worker(kv):
        kv.init("w", np.zeros(1), optimizer=pskv.Add())
        for _ in range(2):
            for _ in range(steps[kv.rank]):
                kv.pushpull("w", np.ones(1))
            if kv.rank == 0:
                kv.save(tmp_path / "ckpt")
            kv.barrier()
        kv.restore(tmp_path / "ckpt")
        return kv.pull("w").item()

    assert cluster.run(worker) == [14, 14]
