"""A restore into a table with another ttl, min_count or missing.

tables/test_table_model.py holds every such change to a dictionary. These say what each one means.
"""

import numpy as np
import pytest

import pskv
from checkpoints import output
from table_story import scanned

pytestmark = pytest.mark.sanitize


def init(kv, **options):
    kv.init_table("t", 1, std=1, optimizer=pskv.Add(), **options)


def name(kv, *ids):
    kv.push_rows("t", list(ids), np.ones((len(ids), 1), np.float32))


def ids_of(kv):
    return scanned(kv, "t")[0].tolist()


def save(directory, updates, **options):
    with pskv.create("local") as kv:
        init(kv, **options)
        for ids in updates:
            name(kv, *ids)
        kv.save(directory)


def ids_after_each_update(directory, updates, **options):
    """From before the first of some updates that name nothing; and the rows that had expired."""
    with pskv.create("local") as kv:
        init(kv, **options)
        kv.restore(directory)
        seen, expired = [ids_of(kv)], kv.table_stats("t").expired
        for _ in range(updates):
            name(kv)
            seen.append(ids_of(kv))
        return seen, expired


ONE_BY_ONE = [[id] for id in range(1, 7)]


@pytest.mark.parametrize("ttl", [100, None])
def test_a_longer_ttl_keeps_rows_longer_but_revives_none(tmp_path, ttl):
    # With so long a ttl, a server has yet to notice most of the rows that have just expired.
    save(tmp_path, [range(1000), *[[]] * 79, [-1]], ttl=80)
    assert ids_after_each_update(tmp_path, 99, ttl=ttl) == ([[-1]] * 100, 1000)


def test_a_shorter_ttl_drops_rows_and_counts_them(tmp_path):
    save(tmp_path, ONE_BY_ONE, ttl=5)
    assert ids_after_each_update(tmp_path, 2, ttl=2) == ([[5, 6], [6], []], 4)


def test_a_first_ttl_starts_every_age_at_0(tmp_path):
    save(tmp_path, ONE_BY_ONE)
    assert ids_after_each_update(tmp_path, 3, ttl=2) == ([[1, 2, 3, 4, 5, 6]] * 3 + [[]], 0)


@pytest.mark.parametrize(
    ("min_count", "candidates", "admitted"),
    [(1, 0, [0, 1, 2, 3, 4]), (2, 3, [1, 2, 3, 4]), (4, 3, [3, 4]), (5, 3, [4])],
)
def test_counts_go_on_under_another_min_count(tmp_path, min_count, candidates, admitted):
    """Each id has been named as many times as it says."""
    save(tmp_path, [range(first, 5) for first in range(1, 5)], min_count=4)
    with pskv.create("local") as kv:
        init(kv, min_count=min_count)
        kv.restore(tmp_path)
        assert (ids_of(kv), kv.table_stats("t").candidates) == ([4], candidates)
        name(kv, *range(5))
        assert ids_of(kv) == admitted


@pytest.mark.parametrize(("saved", "given"), [("init", "zeros"), ("zeros", "init")])
def test_the_jobs_missing_applies(tmp_path, saved, given):
    save(tmp_path, [[1]], missing=saved)
    with pskv.create("local") as kv:
        init(kv, missing=given)
        kv.restore(tmp_path)
        assert kv.pull_rows("t", [1, 2], create=False).all() == (given == "init")


@pytest.mark.parametrize("change", [{"ttl": 9}, {"min_count": 2}, {"missing": "zeros"}])
def test_an_init_that_differs_after_the_restore_names_the_remedy(tmp_path, change):
    save(tmp_path, ONE_BY_ONE, ttl=5)
    with pskv.create("local") as kv:
        kv.restore(tmp_path)
        remedy = f'"t".*{next(iter(change))}.*init the key before the restore'
        with pytest.raises(pskv.MismatchError, match=remedy):
            init(kv, **{"ttl": 5, **change})
        with pytest.raises(pskv.MismatchError, match="seed") as caught:
            init(kv, ttl=5, seed=1)
        assert "before the restore" not in str(caught.value)
        init(kv, ttl=5)
        assert ids_of(kv) == [2, 3, 4, 5, 6]


def test_a_restore_in_the_same_job_takes_back_deletions_expiry_and_counts(cluster, tmp_path):
    def worker(kv):
        init(kv, min_count=2, ttl=3)
        name(kv, *range(100))
        name(kv, *range(50))
        kv.delete_rows("t", [0])
        kv.save(tmp_path / "ckpt")
        runs = []
        for _ in range(2):
            runs.append([kv.table_stats("t")])
            kv.delete_rows("t", range(40, 60))
            for _ in range(4):
                name(kv, *range(30, 70), -1)
                runs[-1] += [kv.table_stats("t"), scanned(kv, "t")[1].tolist()]
            kv.restore(tmp_path / "ckpt")
        return runs

    [(first, second)] = cluster.run(worker, workers=1, servers=2)
    assert first == second
    assert (first[0].deleted, first[-2].deleted, first[-2].expired) == (1, 11, 29)
    printed = output(cluster, "inspect", tmp_path / "ckpt").decode()
    assert "49 rows, 50 candidates, 0 expired, 0 evicted, 1 deleted; min_count 2; ttl 3" in printed


def test_rows_whose_state_is_new_count_the_same_after_a_restore(tmp_path):
    with pskv.create("local") as kv:
        kv.init_table("t", values=np.ones((10, 4), np.float32), optimizer=pskv.Adam())
        kv.push_rows("t", [], [])
        kv.save(tmp_path)
        saved = kv.table_stats("t")
        kv.restore(tmp_path)
        assert kv.table_stats("t") == saved == pskv.TableStats(10, 0, 10 * (48 + 32), 0, 0, 0)
