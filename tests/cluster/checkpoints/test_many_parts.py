"""A checkpoint may have more parts than a process may open files."""

import os
import resource

import numpy as np


def test_saving_and_restoring_under_a_low_limit_on_open_files(cluster, tmp_path):
    ids = np.arange(5000)
    rows = np.random.default_rng(0).normal(size=(len(ids), 4)).astype(np.float32)

    def worker(kv):
        kv.init_table("t", values=rows)
        most = max(map(int, os.listdir("/proc/self/fd"))) + 24
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        kv.save(tmp_path / "ckpt")
        kv.push_rows("t", ids, rows + 1)
        kv.restore(tmp_path / "ckpt")
        assert (kv.pull_rows("t", ids) == rows).all()

    cluster.run(worker, workers=1, servers=4)
    assert len([*tmp_path.glob("ckpt/*/part-*")]) == 32
