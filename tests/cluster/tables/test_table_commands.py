"""set_rows, delete_rows, scan_rows and table_stats: what they refuse, their order, and from C."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from pskv import ArgumentError, MismatchError, NoKeyError
from table_story import comparable, scanned

ONES = np.ones((2, 3), np.float32)
# A call's first id or row is sound, so that a refusal which came late would show.
BAD_CALLS = [
    ("set_rows", ("t", [1, 1], ONES), ArgumentError, '"t": id 1 is given two'),
    ("set_rows", ("half", [-1, 2**64 - 1], ONES), ArgumentError, '"half": id .* is given two'),
    ("set_rows", ("t", [1, 10], ONES), ArgumentError, '"t".* 10'),
    ("set_rows", ("t", [1, 2**32 + 2], ONES), ArgumentError, '"t".* 4294967298'),
    ("set_rows", ("t", [1, -1], ONES), ArgumentError, '"t".* 10'),
    ("set_rows", ("t", [1.0, 2.0], ONES), ArgumentError, '"t".*integers'),
    ("set_rows", ("t", [1, 2], ONES[:1]), MismatchError, '"t".*shape'),
    ("set_rows", ("t", [1, 2], ONES[:, :2]), MismatchError, '"t".*shape'),
    ("set_rows", ("t", [1, 2], ONES.astype(np.float64)), MismatchError, '"t".*float64'),
    ("set_rows", ("t", [1, 2], ONES.astype(np.float16)), MismatchError, '"t".*float16'),
    ("set_rows", ("t", [1, 2], None), MismatchError, '"t".*dtype'),
    ("set_rows", ("t", [1, 2], [[0, 0, 0], [0, np.nan, 0]]), ArgumentError, '"t".* id 2 .*NaN'),
    ("set_rows", ("t", [1, 2], [[0, 0, 0], [0, 0, -np.inf]]), ArgumentError, '"t".* id 2 .*inf'),
    ("set_rows", ("half", [1, 2], ONES * [[1], [7e4]]), MismatchError, '"half".*float64'),
    ("set_rows", ("half", [1, 2], [[0] * 3, [7e4] * 3]), ArgumentError, '"half".* id 2 .*float16'),
    ("set_rows", ("dense", [1, 2], ONES), MismatchError, '"dense" is not a table'),
    ("set_rows", ("tt", [1, 2], ONES), NoKeyError, '"tt"'),
    ("set_rows", (["t"], [[1, 2]], [ONES]), ArgumentError, "key"),
    ("delete_rows", ("t", [1, 10]), ArgumentError, '"t".* 10'),
    ("delete_rows", ("t", [1, 2**32 + 2]), ArgumentError, '"t".* 4294967298'),
    ("delete_rows", ("t", [1, 2.0]), ArgumentError, '"t".*integers'),
    ("delete_rows", ("t", np.array([True, False])), ArgumentError, '"t".*integers'),
    ("delete_rows", ("t", ["1"]), ArgumentError, '"t"'),
    ("delete_rows", ("t", None), ArgumentError, '"t"'),
    ("delete_rows", ("half", [1, 2**64]), ArgumentError, '"half"'),
    ("delete_rows", ("dense", [1]), MismatchError, '"dense" is not a table'),
    ("delete_rows", ("tt", [1]), NoKeyError, '"tt"'),
    ("delete_rows", ("t", ["ann"]), ArgumentError, "not str: pskv.hash_ids"),
    ("scan_rows", ("dense",), MismatchError, '"dense" is not a table'),
    ("scan_rows", ("tt",), NoKeyError, '"tt"'),
    ("scan_rows", (["t"],), ArgumentError, "key"),
    ("table_stats", ("dense",), MismatchError, '"dense" is not a table'),
    ("table_stats", ("tt",), NoKeyError, '"tt"'),
    ("table_stats", (None,), ArgumentError, "key"),
]
BAD_OPTIONS = [
    *({"min_count": bad} for bad in (0, -1, 1001, 1.5, "2", None)),
    *({"ttl": bad} for bad in (0, -1, 10**9 + 1, 1.5, "2", True)),
    *({"missing": bad} for bad in ("zero", None, 1)),
    {"ttl": 10**9, "min_count": 2},
    {"dtype": "int16"},
    {"std": 1e5, "dtype": "float16"},
]


def contents(kv):
    return [(comparable(scanned(kv, k)), kv.table_stats(k), kv.version(k)) for k in ("t", "half")]


@pytest.fixture
def kv():
    with pskv.create("local") as kv:
        kv.init("dense", ONES)
        kv.init_table("t", values=5 * ONES, rows=10, optimizer=pskv.Adagrad())
        kv.init_table("half", values=5 * ONES, dtype="float16")
        yield kv


@pytest.mark.sanitize
@pytest.mark.parametrize(("call", "arguments", "error", "words"), BAD_CALLS)
def test_a_bad_call_is_refused_by_name_and_changes_nothing(kv, call, arguments, error, words):
    before = contents(kv)
    with pytest.raises(error, match=words):
        getattr(kv, call)(*arguments)
    assert contents(kv) == before


def test_bad_options_are_refused_by_name(kv):
    for batch_size in 0, -1, 1.5, "3", 2**31:
        with pytest.raises(ArgumentError, match="batch_size"):
            kv.scan_rows("t", batch_size=batch_size)
    for options in BAD_OPTIONS:
        with pytest.raises(ArgumentError, match=next(iter(options))):
            kv.init_table("new", 3, **options)
    kv.init_table("new", 3, min_count=1000, ttl=10**6)
    for name, value in {"min_count": 2, "ttl": 5, "missing": "zeros"}.items():
        with pytest.raises(MismatchError, match=f'"half".*{name}'):
            kv.init_table("half", 3, dtype="float16", **{name: value})


def test_set_rows_refuses_nan_once_the_table_has_been_given_an_optimizer(kv):
    kv.set_rows("half", [1], [[np.nan, np.inf, 0]])
    assert_array_equal(kv.pull_rows("half", 1), [np.nan, np.inf, 0])
    kv.set_optimizer(pskv.Adagrad(), "half")
    with pytest.raises(ArgumentError, match="NaN"):
        kv.set_rows("half", [2], [[np.nan, 0, 0]])


@pytest.mark.sanitize
def test_a_skipped_round_neither_counts_nor_ages_an_id(cluster):
    def worker(kv):
        kv.init_table("t", 1, init="zeros", optimizer=pskv.SGD(lr=1), min_count=2, ttl=1)
        ids, ones = np.arange(50), np.ones((50, 1), np.float32)
        kv.push_rows("t", ids, ones)
        for _ in range(3):
            with pytest.raises(pskv.NonFiniteError):
                kv.push_rows_async("t", *(([3], [[np.nan]]) if kv.rank else (ids, ones))).wait()
        assert kv.table_stats("t") == pskv.TableStats(0, 50, 50 * 16, 0, 0, 0)
        kv.push_rows("t", ids, ones)
        assert (kv.pull_rows("t", ids) == -2).all()

    cluster.run(worker, servers=2)


@pytest.mark.sanitize
def test_set_rows_on_a_full_server_raises_and_deleting_makes_room(cluster):
    dim, limit_bytes = 56, 4 << 20
    room = limit_bytes // (4 * dim + 32)
    old, new = np.arange(room // 2), np.arange(room // 2, 2 * room)

    def worker(kv):
        def set_to(number, ids):
            kv.set_rows("t", ids, np.full((len(ids), dim), number, np.float32))

        kv.init_table("t", dim, missing="zeros")
        set_to(1, old)
        with pytest.raises(pskv.FullError, match=r'is full, so table "t" .* PSKV_SERVER_MEMORY'):
            set_to(2, np.concatenate([new, old]))
        assert (kv.pull_rows("t", old, create=False) == 2).all()
        assert 0.95 * room < kv.table_stats("t").rows <= room
        set_to(3, old)
        kv.delete_rows("t", new)
        set_to(4, new[-room // 3 :])
        ids, rows = scanned(kv, "t")
        assert_array_equal(ids, np.concatenate([old, new[-room // 3 :]]))
        assert_array_equal(rows[:, -1], np.where(ids < len(old), 3, 4))

    cluster.run(worker, workers=1, env={"PSKV_SERVER_MEMORY": limit_bytes})


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", [{"mode": "async"}, {"staleness": 2}, {"mode": "sync"}])
def test_the_calls_run_after_the_callers_earlier_requests(cluster, mode):
    """No ticket is waited for until the end, and requests go in several parts."""

    def worker(kv):
        kv.init_table("t", 2, init="zeros", optimizer=pskv.Add(), min_count=2, **mode)
        own, ones = np.arange(200) * 3 + kv.rank, np.ones((200, 2), np.float32)
        expected = []
        for step in range(5):
            for _ in range(3):
                kv.push_rows_async("t", own, ones, priority=-1)
            expected.append((kv.pull_rows_async("t", own), 2))
            kv.set_rows("t", own, step * ones)
            kv.push_rows_async("t", own, ones)
            ids, rows = scanned(kv, "t")
            assert_array_equal(rows[ids % 3 == kv.rank], ones + step)
            kv.push_rows_async("t", own, ones)
            expected.append((kv.pull_rows_async("t", own), step + 2))
            kv.delete_rows("t", own)
            expected.append((kv.pull_rows_async("t", own), 0))
        for ticket, value in expected:
            assert_array_equal(ticket.wait(), value * ones)
        kv.push_rows_async("t", own, ones)
        assert kv.table_stats("t").candidates >= 200
        kv.barrier()
        return kv.table_stats("t")

    results = cluster.run(worker, workers=3, servers=2, env={"PSKV_CHUNK_BYTES": 256})
    assert results == [pskv.TableStats(0, 600, 600 * 16, 0, 0, 3000)] * 3


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", [{"mode": "async"}, {"staleness": 1}])
def test_where_pushes_are_applied_on_arrival_each_is_an_update(cluster, mode):
    def worker(kv):
        kv.init_table("t", 1, init="zeros", optimizer=pskv.Add(), min_count=2, ttl=4, **mode)
        seen = []
        for ids in [7], [], [], []:
            kv.push_rows("t", ids, np.ones((len(ids), 1), np.float32))
            kv.barrier()
            seen.append((kv.version("t"), kv.pull_rows("t", 7).item(), kv.table_stats("t").expired))
            kv.barrier()
        return seen

    assert cluster.run(worker, servers=2) == [[(2, 1, 0), (4, 1, 0), (6, 0, 1), (8, 0, 1)]] * 2


@pytest.mark.sanitize
def test_several_threads_make_the_calls_on_one_table(cluster):
    def worker(kv):
        def work_on(own):
            ones = np.ones((len(own), 2), np.float32)
            for step in range(10):
                kv.set_rows("t", own, step * ones)
                kv.push_rows("t", own, ones)
                ids, rows = scanned(kv, "t", batch_size=64)
                assert_array_equal(rows[np.isin(ids, own)], step + ones)
                kv.delete_rows("t", own)
                assert not kv.pull_rows("t", own, create=False).any()

        kv.init_table("t", 2, optimizer=pskv.Add(), mode="async", missing="zeros")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work_on, np.arange(400).reshape(4, -1)))
        return kv.table_stats("t")

    results = cluster.run(worker, workers=1, servers=2, env={"PSKV_CHUNK_BYTES": 128})
    assert results == [pskv.TableStats(0, 0, 0, 0, 0, 4000)]


def test_the_calls_from_c(cluster, tmp_path):
    here, package = Path(__file__).parent, Path(pskv.__file__).parent
    [library, *_] = package.glob("libpskv.so*")
    flags = ["-std=c99", "-Wall", "-Werror", "-I", here.parents[2] / "worker/include"]
    files = [here / "row_life.c", library, f"-Wl,-rpath,{package}", "-o", tmp_path / "row_life"]
    subprocess.run(["cc", *flags, *files], check=True)
    cluster.alone([tmp_path / "row_life"], {"PSKV_LOG": "error"}).finish()
    cluster.run([tmp_path / "row_life"], workers=1, servers=2)
