"""The wire format is what the docs say: plain_worker.py takes part in a job beside pskv."""

import numpy as np
import pytest
import zmq

import plain_worker
import pskv

RAMP = np.arange(700 * 1001, dtype=np.float32).reshape(700, 1001)
ROWS = np.arange(42 * 3, dtype=np.float32).reshape(-1, 3)


def train(kv, ids, **table_options):
    kv.init("w", RAMP + kv.rank)
    kv.init_table("emb", dim=3, **table_options)
    assert np.array_equal(kv.pull("w"), RAMP)
    # Rank 0 sits these rounds out in the barrier, and rank 1 the last by closing.
    if kv.rank == 1:
        assert np.array_equal(kv.pushpull("w", RAMP + 1), RAMP + 1)
        kv.push_rows("emb", ids, ROWS)
        kv.push_rows("emb", ids, -ROWS)
    kv.barrier()
    for step in range(2):
        assert np.array_equal(kv.pushpull("w", RAMP * kv.rank + step), RAMP + 2 * step)
        kv.push_rows("emb", ids, ROWS * (kv.rank + 1))
        assert np.array_equal(kv.pull_rows("emb", ids), ROWS * 3 * (step + 1))
    if kv.rank == 0:
        assert np.array_equal(kv.pushpull("w", -RAMP), -RAMP)


@pytest.mark.parametrize(
    ("rank", "apart", "holds", "rows"),
    [(0, True, True, None), (1, False, False, 2**32), (1, True, True, 2**32 + 1)],
)
def test_a_worker_written_from_the_docs(cluster, rank, apart, holds, rows):
    end = rows or 2**64
    ids = [*range(40), end // 2 + 5, end - 1]

    def worker(kv):
        train(kv, np.array(ids, np.uint64), rows=rows, init="zeros", optimizer=pskv.Add())

    env = {"PSKV_SECRET": None, "PSKV_SECURITY": "none", "PSKV_HOST_NAME": "near"}
    if not holds:
        env["PSKV_HOLD_BYTES"] = "0"
    job = cluster.prepare(worker, servers=2, env=env)
    for name in ("scheduler", "server 0", f"worker {1 - rank}"):
        job.start(name)
    # The workers' own host then gets nearly all, so dense keys have only some partitions.
    job.start("server 1", {"PSKV_HOST_NAME": "far"} if apart else {})
    context = zmq.Context()
    try:
        port = job.env["DMLC_PS_ROOT_PORT"]
        kv = plain_worker.Worker(
            context, "127.0.0.1", port, rank, workers=2, servers=2, host="near"
        )
        kv.announces = not holds
        train(kv, ids, rows=rows)
        kv.close()
        job.finish()
    finally:
        context.destroy(linger=0)
    assert all(key.num_chunks > 2 for key in kv.keys.values())
    assert holds or kv.invitations > 0
