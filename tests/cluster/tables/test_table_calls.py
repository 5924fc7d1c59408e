"""Tables on a one-process store: ids, first values, and misuse."""

import array
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv

pytestmark = pytest.mark.sanitize


@pytest.fixture
def kv():
    with pskv.create("local") as kv:
        kv.init_table("t", 2, optimizer=pskv.Add())
        yield kv


def new_rows(key, ids, dim=4, **options):
    with pskv.create("local") as kv:
        kv.init_table(key, dim, **options)
        return kv.pull_rows(key, ids)


def test_an_id_is_the_same_in_every_integer_type(kv):
    ids = [5, 0, 127, 5]
    expected = kv.pull_rows("t", ids)
    forms = [np.array(ids, code) for code in [*np.typecodes["AllInteger"], ">i4", ">u8", "O"]]
    forms += [tuple(ids), list(map(np.uint64, ids)), array.array("H", ids)]
    forms += [np.repeat(ids, 2)[::2], np.frombuffer(b"\0" + bytes(np.array(ids)), int, offset=1)]
    for form in forms:
        assert_array_equal(kv.pull_rows("t", form), expected)


def test_large_ids_stay_apart_and_negative_ones_are_their_64_bits(kv):
    ids = [2**64 - 1, 2**64 - 2, 2**63, 2**53 + 1, 2**53, 2**24 + 1, 2**24]
    rows = kv.pull_rows("t", np.array(ids, np.uint64))
    assert len({row.tobytes() for row in rows}) == len(ids)
    # NumPy would make floats of the last two lists.
    assert_array_equal(kv.pull_rows("t", ids), rows)
    assert_array_equal(kv.pull_rows("t", [-1, *ids[1:]]), rows)
    assert_array_equal(kv.pull_rows("t", [*map(np.uint64, ids[:3]), *map(np.int64, ids[3:])]), rows)
    assert_array_equal(kv.pull_rows("t", np.array([-1, -2, -(2**63)])), rows[:3])
    assert_array_equal(kv.pull_rows("t", np.int8([-1, -2])), rows[:2])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (6,), (2, 3), (1, 2, 1, 3)])
def test_rows_have_the_shape_of_their_ids(kv, shape):
    ids = (np.arange(math.prod(shape)) % 4).reshape(shape[::-1]).T
    table = kv.pull_rows("t", range(4))
    grads = np.ones((*shape, 2), np.float32)
    kv.push_rows("t", ids, grads)
    table += np.bincount(ids.ravel(), minlength=4)[:, None].astype(np.float32)
    assert kv.pull_rows("t", ids, out=grads) is grads
    for rows in (grads, kv.pull_rows("t", ids), kv.pull_rows_async("t", ids).wait()):
        assert rows.shape == (*shape, 2)
        assert_array_equal(rows, table[ids])


def test_no_ids_in_any_form(kv):
    for ids in ([], (), range(0), np.array([]), np.array([], np.int32)):
        kv.push_rows("t", ids, [])
        assert kv.pull_rows("t", ids).shape == (0, 2)
    assert kv.pull_rows([], []) == []


def test_a_ticket_has_copied_ids_and_gradients(kv):
    ids, grads = np.array([1, 2]), np.ones((2, 2), np.float32)
    before = kv.pull_rows("t", ids)
    kv.push_rows_async("t", ids, grads)
    ticket = kv.pull_rows_async("t", ids)
    ids[:], grads[:] = 9, 9
    assert_array_equal(ticket.wait(), before + 1)


def test_without_a_rule_a_push_replaces_its_rows(kv):
    kv.init_table("plain", values=[[1, 1], [2, 2]])
    kv.push_rows("plain", [1, 1], [[3, 4], [5, 6]])
    assert kv.pull_rows("plain", [0, 1]).tolist() == [[1, 1], [8, 10]]


def test_new_rows_never_change_between_releases():
    assert new_rows("emb", [0, 2**64 - 1], 3, std=1, dtype="float64").tolist() == [
        [1.6729053026678993, 2.0594723668389223, 2.0826048916226716],
        [-0.6179410527480217, -0.46699535017518073, 0.07096483472115585],
    ]
    assert new_rows("7", [2**53 + 1], 2, seed=2**64 - 1).tolist() == [
        [0.011797740124166012, -0.011582517996430397]
    ]


def test_a_new_row_depends_on_seed_key_and_id_alone(kv):
    ids = np.arange(1000)
    rows = new_rows("a", ids)
    kv.init_table("a", 4, optimizer=pskv.Adam(), rows=1000, max_bytes=10_000, mode="async")
    assert_array_equal(kv.pull_rows("a", ids[::-1], create=False), rows[::-1])
    assert_array_equal(kv.pull_rows("a", ids[::-1]), rows[::-1])
    assert_array_equal(new_rows("a", ids, dtype=np.float64).astype(np.float32), rows)
    for other in (new_rows("b", ids), new_rows("a", ids, seed=1), new_rows("a", ids + 1)):
        assert abs(np.corrcoef(rows.ravel(), other.ravel())[0, 1]) < 0.06
    assert not new_rows("a", ids, init="zeros").any()


@pytest.mark.parametrize("stride", [1, 2**32])
def test_new_rows_are_independent_normal_deviates(stride):
    rows = new_rows("t", np.arange(20_000) * stride, 5, std=3, dtype=np.float64) / 3
    cdf = (1 + np.vectorize(math.erf)(np.sort(rows, axis=None) / math.sqrt(2))) / 2
    # Kolmogorov's bound at 0.1%, and four standard errors.
    assert np.abs(cdf - np.arange(rows.size) / rows.size).max() < 1.95 / math.sqrt(rows.size)
    assert abs(np.mean(rows**4) - 3) < 4 * math.sqrt(96 / rows.size)
    neighbours = np.corrcoef(np.hstack([rows[:-1], rows[1:]]).T)
    assert np.abs(neighbours - np.eye(10)).max() < 4 / math.sqrt(len(rows))


def test_given_rows_and_a_fixed_count(kv):
    values = np.arange(6.0).reshape(3, 2)
    kv.init_table("f", values=values, rows=5, init="zeros", optimizer=pskv.Add())
    assert kv.describe("f") == pskv.KeyInfo("float64", (2,), "sum", "sync", None, True, 5)
    kv.init_table("f", values=values, rows=5, init="zeros", optimizer=pskv.Add())
    for past in (5, -1):
        with pytest.raises(pskv.ArgumentError, match=f"5 rows, but id {past % 2**64} "):
            kv.pull_rows("f", [0, past])
        with pytest.raises(pskv.ArgumentError, match="5 rows"):
            kv.push_rows(["t", "f"], [[0], [0, past]], [[[1, 1]], np.ones((2, 2))])
    assert kv.version(["t", "f"]) == [0, 0]
    assert kv.pull_rows("f", [4, 2, 0]).tolist() == [[0, 0], [4, 5], [0, 1]]

    kv.init_table("g", values=np.asfortranarray(values), ids=[2**64 - 1, 8, 3])
    assert_array_equal(kv.pull_rows("g", [3, -1]), values[[2, 0]])
    assert_array_equal(kv.pull_rows("g", [0]), new_rows("g", [0], 2, dtype="float64"))


def test_other_first_rows_for_a_table_that_exists_are_refused(kv, tmp_path):
    ones = np.ones((2, 3), np.float32)
    kv.init_table("drawn", 3)
    kv.init_table("given", values=ones)
    for key, values, ids in ("drawn", ones, None), ("given", -ones, None), ("given", ones, [1, 2]):
        with pytest.raises(pskv.MismatchError, match=f'"{key}" exists.* where it is first created'):
            kv.init_table(key, values=values, ids=ids)
    kv.init_table("given", 3)
    kv.init_table("given", values=ones, ids=[0, 1])
    assert_array_equal(kv.pull_rows("given", [0, 1]), ones)

    kv.save(tmp_path / "saved")
    with pskv.create("local") as resumed:
        resumed.restore(tmp_path / "saved")
        resumed.init_table("given", values=-ones)
        assert_array_equal(resumed.pull_rows("given", [0, 1]), ones)


@pytest.mark.parametrize(
    ("ids", "complaint"),
    [
        (np.array([1.0]), "integers, not float64"),
        ([1, 2.0], "integers, not float"),
        (1.0, "integers, not float64"),
        (np.array([True]), "integers, not bool"),
        ([2, True], "integers, not bool"),
        ([np.True_], "integers, not bool"),
        (True, "integers, not bool"),
        (["1"], "integers, not str"),
        ([None], "integers, not NoneType"),
        ("12", "not str"),
        (b"12345678", "not bytes"),
        ({1, 2}, "not set"),
        (iter([1]), "not list_iterator"),
        ([2**64], "fit in 64 bits"),
        ([-(2**63) - 1], "fit in 64 bits"),
        ([[1], [2, 3]], "different lengths"),
        ([[1], [[2], 3]], "different lengths"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
        (np.zeros([1] * 16, int), "at most 15 dimensions"),
    ],
)
def test_what_is_not_an_id_is_refused(kv, ids, complaint):
    with pytest.raises(pskv.ArgumentError, match=f'table "t": ids .*{complaint}'):
        kv.pull_rows("t", ids)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "needs dim"),
        ({"dim": 0}, "dim must be from 1"),
        ({"dim": 2**30}, "dim must be from 1 to 262144"),
        ({"dim": 2, "init": "uniform"}, "unknown init"),
        ({"dim": 2, "std": -1}, "std must be"),
        ({"dim": 2, "std": math.nan}, "std must be"),
        ({"dim": 2, "seed": -1}, "seed must be"),
        ({"dim": 2, "rows": 0}, "rows must be"),
        ({"dim": 2, "max_bytes": 0}, "max_bytes must be"),
        ({"dim": 2, "max_bytes": 39}, "less than the 40 bytes"),
        ({"dim": 2, "dtype": np.int32}, "use one of float32, float64, float16, bfloat16"),
        ({"dim": 2, "dtype": "floot"}, "use one of float32, float64, float16, bfloat16"),
        ({"dim": 2, "dtype": "float16", "std": 1e4}, "std must be from 0 to 1e3"),
        ({"values": [[1e5]], "dtype": "float16"}, "id 0 reach 100000, which float16 cannot hold"),
        ({"values": np.ones((1, 1)), "dtype": "float16"}, "takes float16 or float32"),
        ({"dim": 2, "min_count": 0}, "min_count must be"),
        ({"dim": 2, "min_count": 1001}, "min_count must be"),
        ({"dim": 2, "min_count": 2.5}, "min_count must be"),
        ({"dim": 2, "ttl": 0}, "ttl must be"),
        ({"dim": 2, "ttl": -1}, "ttl must be"),
        ({"dim": 2, "ttl": 10**9 + 1}, "ttl must be"),
        ({"dim": 2, "ttl": 10**8 + 1, "min_count": 10}, "ttl must be at most 100000000 updates"),
        ({"dim": 2, "missing": "zero"}, 'missing .*did you mean "zeros"'),
        ({"dim": 2, "ids": [1]}, "without their values"),
        ({"values": np.ones(3)}, r"shape \(rows, dim\)"),
        ({"values": np.ones((2, 2), int)}, "dtype int64"),
        ({"values": np.ones((2, 2)), "ids": [4, 4]}, "id 4 is given two"),
        ({"values": np.ones((2, 2)), "ids": [4]}, r"shape \(1, 2\)"),
        ({"values": np.ones((2, 2)), "dim": 3}, r"shape \(2, 3\)"),
        ({"values": np.ones((2, 2)), "dtype": "float32"}, "has dtype float64"),
        ({"values": np.ones((2, 2)), "rows": 1}, "past them"),
    ],
)
def test_a_senseless_table_is_refused_and_not_made(kv, options, complaint):
    with pytest.raises((pskv.ArgumentError, pskv.MismatchError), match=complaint):
        kv.init_table("new", **options)
    with pytest.raises(pskv.NoKeyError):
        kv.pull_rows("new", [0])


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda kv: kv.pull("t"), "is a table"),
        (lambda kv: kv.push("t", np.ones((3, 2), np.float32)), "is a table"),
        (lambda kv: kv.pull_rows("w", [0]), "is not a table"),
        (lambda kv: kv.set_optimizer(pskv.RowwiseAdagrad(), "w"), "is for tables"),
        (lambda kv: kv.push_rows("t", [1, 2], np.ones(4, np.float32)), r"shape \(2, 2\)"),
        (lambda kv: kv.push_rows("t", [1], np.ones((1, 2))), "has dtype float64"),
        (lambda kv: kv.push_rows("t", [1], []), r"shape \(1, 2\)"),
        (lambda kv: kv.push_rows("t", [1], [[1, 1]], weight=2), "weight"),
        (lambda kv: kv.pull_rows("t", [1, 2], np.ones((1, 2), np.float32)), r"shape \(2, 2\)"),
        (lambda kv: kv.pull_rows("t", [1, 2], np.ones((2, 2), np.float32).T), "row-major"),
        (lambda kv: kv.pull_rows(["t", "t"], [[1]]), "2 keys but 1 ids"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(kv, misuse, complaint):
    kv.init("w", np.zeros(2))
    with pytest.raises((pskv.ArgumentError, pskv.MismatchError), match=complaint):
        misuse(kv)
    assert kv.version("t") == 0
