"""A deleted id is gone from everywhere, and nothing else is."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from checkpoints import output
from saved_tables import newest
from surviving import await_event, kill_and_restart, settings_of
from table_story import scanned

pytestmark = pytest.mark.sanitize


@pytest.mark.parametrize("erase", ["delete_rows", "set_rows"])
def test_erasing_a_row_restarts_its_state_and_no_other(erase):
    ones = np.ones((3, 1), np.float32)
    with pskv.create("local") as kv:
        kv.init_table("t", 1, init="zeros", optimizer=pskv.Adagrad(lr=1))
        for _ in range(99):
            kv.push_rows("t", [1, 2, 3], ones)
        getattr(kv, erase)("t", [1], *([[[0]]] if erase == "set_rows" else []))
        before = kv.pull_rows("t", [1, 2, 3])
        kv.push_rows("t", [1, 2, 3], ones)
        assert before[0] == 0
        assert (before - kv.pull_rows("t", [1, 2, 3])).ravel() == pytest.approx([1, 0.1, 0.1], 1e-4)


def test_a_deleted_id_is_in_no_later_read_checkpoint_export_or_backup(cluster, tmp_path):
    flags, random = cluster.flags, np.random.default_rng(0)
    # Random bits, so that a search of the files finds them only where they were put.
    ids = random.integers(-(2**63), 2**63, (2, 200))
    gradients = random.standard_normal((2, 200, 4), np.float32)
    (rows, candidates), is_erased = ids, np.arange(200) % 2 == 0
    erased, kept = ids[:, is_erased], np.sort(rows[~is_erased])

    def check_reads(kv):
        assert not kv.pull_rows("t", erased).any()
        assert kv.pull_rows("t", kept).all()
        assert_array_equal(scanned(kv, "t")[0], kept)
        stats = kv.table_stats("t")
        assert (stats.rows, stats.candidates, stats.deleted) == (100, 100, 100)

    def worker(kv):
        kv.init_table("t", 4, optimizer=pskv.SGD(lr=1, momentum=0.5), min_count=2, ttl=100)
        kv.push_rows("t", ids, gradients)
        kv.push_rows("t", rows, gradients[0])
        values = kv.pull_rows("t", erased[0])
        kv.save(tmp_path / "before")
        kv.save(tmp_path / "after 0")
        kv.delete_rows("t", erased)
        for deaths in range(3):
            check_reads(kv)
            kv.save(tmp_path / f"after {deaths}")
            flags.set(f"saved {deaths}")
            flags.wait(f"seen {deaths}")
        # The deleted candidates have lost their counts too.
        kv.push_rows("t", ids, gradients)
        assert_array_equal(kv.pull_rows("t", ids).any(axis=2), [~is_erased] * 2)
        return values

    job = cluster.start(worker, workers=1, servers=2, env={"PSKV_REPLICAS": 2})
    flags.wait("saved 0")
    with pskv.attach(settings=settings_of(job)) as observer:
        for deaths in range(3):
            flags.wait(f"saved {deaths}")
            check_reads(observer)
            if deaths < 2:
                kill_and_restart(job, f"server {deaths}")
            flags.set(f"seen {deaths}")
    [values] = job.finish(quiet=False)

    def traces_in(name):
        """How many of the ids, candidates, values and momenta are in its files, and its export."""
        files = b"".join(path.read_bytes() for path in newest(tmp_path / name).iterdir())
        kinds = [erased[0], candidates[is_erased], values, gradients[0, is_erased]]
        return [
            [sum(each.tobytes() in data for each in kind) for kind in kinds]
            for data in (files, output(cluster, "export", tmp_path / name, "-"))
        ]

    assert traces_in("before") == [[100, 100, 100, 100], [100, 0, 100, 0]]
    for deaths in range(3):
        assert traces_in(f"after {deaths}") == [[0, 0, 0, 0]] * 2


def test_first_rows_neither_overtake_a_deletion_nor_come_back_with_another_init(cluster):
    """Rank 0 sends them in many parts, while rank 1 is eager."""
    ids = np.arange(20_000)

    def worker(kv):
        for _ in range(2):
            kv.init_table("t", values=np.ones((len(ids), 4), np.float32))
            if kv.rank == 1 and kv.table_stats("t").deleted == 0:
                kv.delete_rows("t", ids[:0:-1])
            kv.barrier()
            assert scanned(kv, "t")[0].tolist() == [0]

    cluster.run(worker, servers=2, env={"PSKV_CHUNK_BYTES": 1024})


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_restarted_worker_brings_back_no_row_and_can_delete_others(cluster, mode):
    flags, ids = cluster.flags, np.arange(100)

    def worker(kv):
        kv.init_table("t", values=np.ones((100, 1), np.float32), optimizer=pskv.Add(), mode=mode)
        if kv.rank == 0 and not kv.restarted:
            for id in range(50):
                kv.delete_rows("t", [id])
            flags.set("deleted")
            flags.wait("never")
        kv.barrier()
        if kv.rank == 0:
            assert_array_equal(scanned(kv, "t")[0], ids[50:])
            kv.delete_rows("t", ids[50:90])
            kv.set_rows("t", [7], [[7]])
        kv.barrier()
        return scanned(kv, "t")[0].tolist()

    job = cluster.start(worker, servers=2, env={"PSKV_MAX_RESTARTS": 1})
    flags.wait("deleted")
    job.signal("worker 0", signal.SIGKILL)
    job["worker 0"].wait()
    await_event(job, "died", 1)
    job.start("worker 0")
    assert job.finish(quiet=False) == [[7, *range(90, 100)]] * 2
