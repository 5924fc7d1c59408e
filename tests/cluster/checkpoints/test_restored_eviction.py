"""A table that evicts keeps its hot rows across a checkpoint."""

import re

import numpy as np
import pytest

import pskv
from checkpoints import output
from saved_tables import read_tables, rewrite_in_format_1
from table_story import scanned

ROW_BYTES = 4 * 4 + 32
ROOM = 20_000
# Hot ids first come among the others, so that neither order nor size gives them away.
HOT = np.arange(2000) * 9 + 3
COLD = np.setdiff1d(np.arange(ROOM * 9 // 10), HOT)


def init(kv, rows=ROOM, **options):
    """A row's value is the number of updates that have named it since it was created."""
    max_bytes = rows and rows * ROW_BYTES
    kv.init_table("t", 4, init="zeros", optimizer=pskv.Add(), max_bytes=max_bytes, **options)


def name(kv, ids):
    kv.push_rows("t", ids, np.ones((len(ids), 4), np.float32))


def values(kv, ids):
    return kv.pull_rows("t", ids, create=False)[:, 0]


def strangers(step, count):
    """Ids that come only in this step."""
    return (step + 1 << 32) + np.arange(count)


def warm_up(kv):
    name(kv, np.union1d(COLD, HOT))
    for _ in range(7):
        name(kv, HOT)


def train(kv, steps, pulls=True):
    """Each hot id comes in every fourth step, among many that never come again."""
    for _ in range(steps):
        step = kv.version("t")
        ids = np.concatenate([strangers(step, ROOM // 10), HOT[step % 4 :: 4]])
        if pulls:
            kv.pull_rows("t", ids)
        name(kv, ids)


def test_a_restored_table_loses_no_hot_row_that_an_uninterrupted_one_keeps(cluster, tmp_path):
    with pskv.create("local") as kv:
        init(kv)
        warm_up(kv)
        train(kv, 24)
        kv.save(tmp_path / "ckpt")
        saved = kv.table_stats("t")
        train(kv, 16)
        assert saved.rows > 0.99 * ROOM and saved.evicted > ROOM
        assert (values(kv, HOT) == 18).all()
    counts = f"{saved.rows} rows, 0 candidates, 0 expired, {saved.evicted} evicted, 0 deleted"
    assert counts in output(cluster, "inspect", tmp_path / "ckpt").decode()

    def worker(kv):
        kv.restore(tmp_path / "ckpt")
        stats = kv.table_stats("t")
        assert stats.rows + stats.evicted == saved.rows + saved.evicted
        train(kv, 16)
        assert (values(kv, HOT) == 18).all()
        return stats

    assert cluster.alone(worker, type="local").finish() == [saved]
    # Other chunks get their rows unevenly, so some may have too many.
    cluster.start(worker, workers=1, servers=3).finish(quiet=False)


@pytest.mark.parametrize("pulls", [True, False])
@pytest.mark.parametrize("new_a_day", [ROOM // 50, ROOM // 7])
def test_a_job_that_resumes_every_day_evicts_the_oldest_rows(tmp_path, new_a_day, pulls):
    days = 5 * ROOM // 2 // new_a_day
    for day in range(days):
        with pskv.create("local") as kv:
            init(kv)
            kv.restore(tmp_path, missing_ok=True)
            # Two saves, so that the newest rows are in a layer of changes.
            for ids in np.array_split(strangers(day, new_a_day), 2):
                if pulls:
                    kv.pull_rows("t", ids)
                name(kv, ids)
                kv.save(tmp_path, keep=1)
            kept = np.bincount((scanned(kv, "t")[0] >> 32).astype(int) - 1) / new_a_day
        ages = (day - np.arange(day + 1)) * new_a_day / ROOM
        assert (kept[ages < 0.7] == 1).all() and (kept[ages > 1.2] == 0).all(), (day, kept)


def test_a_full_table_on_fewer_servers_evicts_evenly_from_its_former_chunks(cluster, tmp_path):
    def worker(kv, steps):
        init(kv)
        kv.restore(tmp_path, missing_ok=True)
        for _ in range(steps):
            name(kv, strangers(kv.version("t"), ROOM // 8))
        kv.save(tmp_path)
        return kv.table_stats("t").rows

    for servers, steps in (2, 20), (1, 2), (2, 0):
        job = cluster.start(lambda kv, n=steps: worker(kv, n), workers=1, servers=servers)
        assert job.finish(quiet=False)[0] > 0.96 * ROOM


@pytest.mark.sanitize
@pytest.mark.parametrize(("saved_room", "servers"), [(ROOM, 1), (ROOM, 3), (None, 2)])
def test_a_restore_into_less_room_keeps_the_hottest_and_says_how_many_went(
    cluster, tmp_path, saved_room, servers
):
    room = 2 * len(HOT)
    with pskv.create("local") as kv:
        init(kv, saved_room)
        warm_up(kv)
        kv.save(tmp_path / "ckpt")

    def worker(kv):
        init(kv, room)
        kv.restore(tmp_path / "ckpt")
        assert (values(kv, HOT) == 8).all()
        stats = kv.table_stats("t")
        kv.barrier()
        name(kv, strangers(0, room // 2))
        assert (values(kv, HOT) == 8).all()
        return stats

    job = cluster.start(worker, servers=servers)
    stats, _ = job.finish(quiet=False)
    total = len(HOT) + len(COLD)
    assert 0.99 * room < stats.rows <= room
    assert stats.rows + stats.evicted == total
    [warning] = job.stderr.splitlines()
    assert re.search(f'"t".*max_bytes.* {total} rows.* {stats.evicted} least used', warning)


def test_a_table_without_max_bytes_saves_how_often_each_row_was_updated(tmp_path):
    """So a restore into little room can tell warm rows from hot ones."""
    ids = np.arange(300)
    with pskv.create("local") as kv:
        init(kv, None)
        for first in ids:
            name(kv, ids[first:])
        kv.save(tmp_path)
    saved = read_tables(tmp_path)["t"]
    uses = saved["uses"][np.argsort(saved["ids"])].astype(int)
    # Each of the first 16 updates counts, but for the one that creates a row; then one in 16.
    assert uses[:16].tolist() == ids[:16].tolist()
    assert set(np.diff(uses)) == {0, 1} and 284 / 32 < uses[-1] - uses[15] < 284 / 8
    with pskv.create("local") as kv:
        init(kv, 100)
        kv.restore(tmp_path)
        assert uses[scanned(kv, "t")[0]].tolist() == uses[200:].tolist()


@pytest.mark.sanitize
def test_candidates_count_against_max_bytes_and_go_first(cluster, tmp_path):
    def worker(kv, restores):
        init(kv, 2 * len(HOT) if restores else ROOM, min_count=3)
        if restores:
            kv.restore(tmp_path / "ckpt")
        else:
            warm_up(kv)
        for step in range(10):
            name(kv, strangers(10 * restores + step, ROOM // 2))
        kv.save(tmp_path / "ckpt")
        assert (values(kv, HOT) == 6).all()
        return kv.table_stats("t")

    for restores, room in (False, ROOM), (True, 2 * len(HOT)):
        [stats] = cluster.run(lambda kv, r=restores: worker(kv, r), workers=1, servers=2)
        assert (stats.rows, stats.evicted) == (len(HOT), 0)
        assert stats.bytes == stats.rows * ROW_BYTES + 16 * stats.candidates
        assert 0.99 * room * ROW_BYTES < stats.bytes <= room * ROW_BYTES


@pytest.mark.parametrize("filler", ["rows", "candidates"])
def test_a_full_table_still_admits_ids_that_become_hot(tmp_path, filler):
    newly_hot = -1 - np.arange(200)
    with pskv.create("local") as kv:
        init(kv, min_count=3)
        for step in range(30):
            name(kv, strangers(step // 3 if filler == "rows" else step, ROOM // 6))
        assert kv.table_stats("t").bytes > 0.9 * ROOM * ROW_BYTES
        kv.save(tmp_path)
    with pskv.create("local") as kv:
        kv.restore(tmp_path)
        for step in range(100, 110):
            name(kv, np.concatenate([strangers(step, 500), newly_hot]))
            assert kv.table_stats("t").bytes <= ROOM * ROW_BYTES
        assert (values(kv, newly_hot) >= 4).all(), np.unique(values(kv, newly_hot))


ORDERS = {
    "first": lambda ids: np.argsort(~np.isin(ids, HOT.astype(np.uint64)), kind="stable"),
    "last": lambda ids: np.argsort(np.isin(ids, HOT.astype(np.uint64)), kind="stable"),
    "midway": lambda ids: np.roll(ORDERS["first"](ids), len(ids) // 2),
    "anywhere": lambda ids: np.random.default_rng(0).permutation(len(ids)),
}


@pytest.mark.parametrize("pulls", [True, False])
@pytest.mark.parametrize("hot_rows_lie", ORDERS)
def test_after_format_1_rows_in_use_are_not_the_first_to_go(tmp_path, hot_rows_lie, pulls):
    """That format has no uses. The hot ids first come behind many new ones, in the same call."""
    with pskv.create("local") as kv:
        init(kv)
        warm_up(kv)
        train(kv, 24)
        kv.save(tmp_path)
    rewrite_in_format_1(tmp_path, ORDERS[hot_rows_lie])
    with pskv.create("local") as kv:
        kv.restore(tmp_path)
        before = values(kv, HOT)
        assert before.all() and kv.table_stats("t").rows > 0.99 * ROOM
        ids = np.concatenate([strangers(1000, ROOM // 4), HOT])
        if pulls:
            kv.pull_rows("t", ids)
        name(kv, ids)
        train(kv, 16, pulls)
        assert kv.table_stats("t").evicted > ROOM
        assert np.count_nonzero(values(kv, HOT) != before + 5) == 0


@pytest.mark.parametrize("pulls", [True, False])
def test_after_format_1_most_rows_have_time_to_be_used(tmp_path, pulls):
    """The file's order tells nothing, and 40% of the table is new before some hot ids come."""
    with pskv.create("local") as kv:
        init(kv)
        warm_up(kv)
        train(kv, 24)
        kv.save(tmp_path)
    rewrite_in_format_1(tmp_path, ORDERS["anywhere"])
    with pskv.create("local") as kv:
        kv.restore(tmp_path)
        before = values(kv, HOT)
        train(kv, 60, pulls)
        assert np.count_nonzero(values(kv, HOT) != before + 15) <= len(HOT) / 16
        assert np.count_nonzero(values(kv, COLD)) == 0
