"""Scans of tables that change meanwhile, by workers and by observers."""

import itertools
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from checkpoints import peak_bytes
from surviving import Progress, kill_and_restart, settings_of
from table_story import scanned

LASTING = np.arange(-1500, 1500) * (2**40 + 1)


def rows_of(ids):
    """A row that tells its id, so that no scan can pair them wrongly unnoticed."""
    return (np.asarray(ids)[:, None] % [1009, 65521, 7] + 1).astype(np.float32)


def churn(kv, step):
    """Names the lasting ids and some new ones, which it deletes or lets expire. The number of
    those rises and falls, so that the servers' indexes grow and their rows move."""
    fresh = 1 + step * 10_000 + np.arange([20, 300, 6000, 0, 0, 0, 0][step % 7])
    named = np.concatenate([LASTING, fresh[0::2]])
    kv.push_rows("t", named, rows_of(named))
    kv.set_rows("t", fresh[1::2], rows_of(fresh[1::2]))
    kv.delete_rows("t", fresh[::3])


def check_scan(batches):
    ids, rows = map(np.concatenate, zip(*batches))
    assert_array_equal(rows, rows_of(ids))
    assert len(np.unique(ids)) == len(ids) > len(LASTING)
    assert np.isin(LASTING, ids).all()


def churner(flags, progress):
    def worker(kv):
        kv.init_table("t", 3, optimizer=pskv.Assign(), mode="async", ttl=2)
        for step in itertools.count():
            churn(kv, step)
            progress.step()
            if flags.is_set("stop"):
                return

    return worker


def slowly(batches, progress):
    for batch in batches:
        yield batch
        progress.await_steps(1)


@pytest.mark.sanitize
def test_a_scan_gives_each_lasting_row_once_while_another_worker_changes_the_rest(cluster):
    flags, progress = cluster.flags, Progress(cluster.folder)

    def worker(kv):
        if kv.rank == 0:
            return churner(flags, progress)(kv)
        progress.await_steps(1)
        for batch_size in 100, 37:
            check_scan(slowly(kv.scan_rows("t", batch_size=batch_size), progress))
        flags.set("stop")

    cluster.run(worker, servers=2)


@pytest.mark.sanitize
def test_a_scan_between_the_callers_own_changes():
    with pskv.create("local") as kv:
        kv.init_table("t", 3, optimizer=pskv.Assign(), ttl=2)
        churn(kv, 0)
        batches = []
        for step, batch in enumerate(kv.scan_rows("t", batch_size=50), 1):
            batches.append(batch)
            churn(kv, step)
        check_scan(batches)

        # Deleting each batch as it comes empties the table.
        rows = kv.table_stats("t").rows
        for ids, _ in kv.scan_rows("t", batch_size=50):
            kv.delete_rows("t", ids)
            rows -= len(ids)
        assert (rows, kv.table_stats("t").rows, list(kv.scan_rows("t"))) == (0, 0, [])


@pytest.mark.slow
@pytest.mark.parametrize("scanner", ["worker", "observer"])
def test_a_scan_goes_on_through_two_failovers(cluster, scanner):
    """The second is onto a backup that was filled during the scan."""
    flags, progress = cluster.flags, Progress(cluster.folder)

    def scan(kv, strike):
        progress.await_steps(1)
        batches = []
        for batch in slowly(kv.scan_rows("t", batch_size=100), progress):
            batches.append(batch)
            if len(batches) in (8, 16):
                strike(len(batches) // 8 - 1)
        check_scan(batches)
        flags.set("stop")

    def ask_for_death(rank):
        flags.set(f"kill {rank}")
        flags.wait(f"killed {rank}")

    def worker(kv):
        return scan(kv, ask_for_death) if kv.rank == 1 else churner(flags, progress)(kv)

    job = cluster.start(worker, 1 + (scanner == "worker"), servers=2, env={"PSKV_REPLICAS": 2})
    if scanner == "observer":
        progress.await_steps(1)
        with pskv.attach(settings=settings_of(job)) as observer:
            scan(observer, lambda rank: kill_and_restart(job, f"server {rank}"))
    else:
        for rank in 0, 1:
            flags.wait(f"kill {rank}")
            kill_and_restart(job, f"server {rank}")
            flags.set(f"killed {rank}")
    job.finish(quiet=False)


@pytest.mark.sanitize
def test_an_observer_scans_and_counts_but_changes_nothing(cluster, tmp_path):
    flags, ids = cluster.flags, np.sort(LASTING[::10])

    def worker(kv):
        kv.init_table("t", ids=ids, values=rows_of(ids), missing="zeros")
        kv.save(tmp_path / "ckpt")
        flags.set("saved")
        flags.wait("scanning")
        kv.restore(tmp_path / "ckpt")
        flags.set("restored")
        flags.wait("stop")

    job = cluster.start(worker, workers=1, servers=3)
    flags.wait("saved")
    with pskv.attach(settings=settings_of(job)) as kv:
        with pytest.raises(pskv.ArgumentError, match="observer"):
            kv.set_rows("t", [5], [[1, 2, 3]])
        with pytest.raises(pskv.ArgumentError, match="observer"):
            kv.delete_rows("t", ids)
        assert not kv.pull_rows("t", [5]).any()
        assert kv.table_stats("t") == pskv.TableStats(len(ids), 0, 44 * len(ids), 0, 0, 0)

        scan = kv.scan_rows("t", batch_size=10)
        next(scan)
        flags.set("scanning")
        flags.wait("restored")
        with pytest.raises(pskv.MismatchError, match=r'restored .* table "t".* scan it again'):
            next(scan)
        for batch_size in 1, 7, None:
            assert_array_equal(np.column_stack(scanned(kv, "t", batch_size))[:, 1:], rows_of(ids))
    flags.set("stop")
    job.finish()


@pytest.mark.sanitize
@pytest.mark.parametrize("servers", [0, 2])
def test_a_restore_during_a_scan_raises_but_a_save_or_barrier_does_not(cluster, tmp_path, servers):
    ids = np.arange(100)

    def worker(kv):
        kv.init_table("t", values=rows_of(ids))
        for _ in range(2):  # the second begins after a restore
            whole, broken = (kv.scan_rows("t", batch_size=1) for _ in range(2))
            seen = [next(whole)]
            next(broken)
            kv.barrier()
            kv.save(tmp_path / "ckpt")
            assert sorted(each.item() for each, _ in [*seen, *whole]) == ids.tolist()
            kv.restore(tmp_path / "ckpt")
            with pytest.raises(pskv.MismatchError, match="scan it again"):
                next(broken)

    job = cluster.start(worker, servers=servers) if servers else cluster.alone(worker, type="local")
    job.finish()


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan keeps freed memory")
def test_a_scan_needs_little_memory_in_the_worker_and_the_server(cluster):
    flags, rows, dim, batch = cluster.flags, 400_000, 64, 1000

    def worker(kv):
        kv.init_table("t", dim, init="zeros")
        for first in range(0, rows, batch):
            kv.pull_rows("t", np.arange(first, first + batch))
        flags.set("filled")
        flags.wait("measured")
        total = sum(int(ids.sum()) for ids, _ in kv.scan_rows("t"))
        flags.set("scanned")
        flags.wait("measured again")
        return total

    job = cluster.start(worker, workers=1, env={"PSKV_TRANSPORT": "tcp"})
    pids = [job.pid("worker 0"), job.pid("server 0")]
    flags.wait("filled")
    before = [peak_bytes(pid, reset=True) for pid in pids]
    flags.set("measured")
    flags.wait("scanned")
    grown = [peak_bytes(pid) - each for pid, each in zip(pids, before)]
    flags.set("measured again")
    assert job.finish() == [sum(range(rows))]
    assert max(grown) < rows * dim * 4 / 4
