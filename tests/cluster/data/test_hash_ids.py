"""pskv.hash_ids. Its values are a stored format. Arrow's arrays are in torch_jobs/parquet.py."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import pskv

pytestmark = pytest.mark.sanitize


def mix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def as_documented(data):
    value = mix(len(data) + 1)
    for start in range(0, len(data) + 1, 8):
        value = mix(value ^ int.from_bytes(data[start : start + 8], "little"))
    return value


def unsigned(strings):
    return pskv.hash_ids(strings).view(np.uint64).tolist()


def test_the_ids_never_change():
    pinned = {
        "": 0x7AB40E090F363A7D,
        "a": 0xE2A09A9804F63BFF,
        "12345678": 0xD9F6920F221A755B,
        "user-123456789": 0x19C22BF4011B8074,
        "naïve 東京": 0x42E49ABE80742EA0,
    }
    assert unsigned(list(pinned)) == list(pinned.values())
    assert [as_documented(text.encode()) for text in pinned] == list(pinned.values())
    rng = np.random.default_rng(0)
    strings = [rng.bytes(size) + end for size in range(40) for end in (b"", b"\0")]
    assert unsigned(strings) == list(map(as_documented, strings))


def test_only_a_missing_value_is_zero():
    hashes_to_zero = mix(9).to_bytes(8, "little")
    assert as_documented(hashes_to_zero) == 0
    assert unsigned([None, hashes_to_zero, float("nan"), ""]) == [0, 1, 0, as_documented(b"")]


def test_every_container_gives_the_same_ids_in_its_shape():
    words = [["a", "né"], ["", "a"]]
    expected = [[as_documented(word.encode()) for word in row] for row in words]
    for given in words, np.array(words), np.array(words, object), np.char.encode(words, "utf-8"):
        assert unsigned(given) == expected
    assert unsigned(np.array(words).T) == np.array(expected, np.uint64).T.tolist()
    assert unsigned("né") == unsigned("né".encode()) == expected[0][1]
    assert (pskv.hash_ids([]).shape, pskv.hash_ids([]).dtype) == ((0,), np.int64)


def test_they_name_the_rows_of_a_table():
    with pskv.create("local") as kv:
        kv.init_table("words", dim=1, init="zeros", optimizer=pskv.Add())
        kv.push_rows("words", pskv.hash_ids(["a", "b", "a"]), np.ones((3, 1), np.float32))
        ids = [as_documented(word) for word in (b"a", b"b", b"c")]
        assert kv.pull_rows("words", ids).ravel().tolist() == [2, 1, 0]


def test_a_hashed_csv_category_is_made_of_the_same_hash(tmp_path):
    (tmp_path / "t.csv").write_text("label,city,shop\n1,Oslo,Oslo\n")
    [batch] = pskv.Reader(tmp_path / "t.csv", hash_columns=True).batches(1)
    assert batch.indices.ravel().tolist() == [mix(mix(n + 1) + unsigned("Oslo")) for n in (0, 1)]


@pytest.mark.parametrize("given", [7, [1.5], ["a", 7], [["a"], ["b", "c"]], {"a"}, "\ud800"])
def test_what_is_no_string_is_refused(given):
    with pytest.raises(pskv.ArgumentError, match="hash_ids"):
        pskv.hash_ids(given)


def test_c_refuses_bad_offsets_and_writes_nothing():
    call = ctypes.CDLL(Path(pskv.__file__).with_name("libpskv.so")).pskv_hash_ids
    ids, count = (ctypes.c_uint64 * 2)(), ctypes.c_uint64(2)
    assert call(b"abc", (ctypes.c_uint64 * 3)(0, 2, 1), count, ids, None) == 1
    assert call(b"abc", None, count, ids, None) == 1
    assert list(ids) == [0, 0]
    assert call(b"abc", (ctypes.c_uint64 * 3)(1, 2, 3), count, ids, None) == 0
    assert list(ids) == [as_documented(b"b"), as_documented(b"c")]
