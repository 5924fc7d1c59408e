"""Saving and restoring."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from checkpoints import declare, everything, train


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
