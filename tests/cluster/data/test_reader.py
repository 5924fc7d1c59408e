"""`pskv.shard` and `pskv.Reader`. The readers' own logic is in test_shard_command.py and the unit
tests; this is what Python makes of it."""

import multiprocessing
import pickle
import random
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from data_files import MAGIC, idx_bytes, recordio_bytes, write

pytestmark = pytest.mark.sanitize


@pytest.fixture
def numbers(tmp_path):
    return write(tmp_path / "numbers", "".join(f"{n}\n" for n in range(1000)))


def whole(path, **options):
    [batch] = pskv.Reader(path, **options).batches(1000)
    return batch


def test_shard_deals_every_index_once():
    assert pskv.shard(10, num_parts=4, part_index=1).tolist() == [1, 5, 9]
    assert pskv.shard(2, num_parts=4, part_index=3).shape == (0,)
    epochs = [
        np.concatenate(
            [pskv.shard(100, num_parts=7, part_index=i, seed=0, epoch=epoch) for i in range(7)]
        ).tolist()
        for epoch in (0, 1, 0)
    ]
    assert epochs[0] == epochs[2] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(100))
    part = {"num_parts": 3, "part_index": 2, "seed": 4}
    halves = [pskv.shard(100, **part, num_loaders=2, loader_index=i) for i in range(2)]
    assert sorted(np.concatenate(halves)) == sorted(pskv.shard(100, **part))


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.rec"])
def test_each_record_is_in_exactly_one_of_1_to_17_parts(tmp_path, name):
    pack = recordio_bytes if name == "a.rec" else lambda record: record + b"\n"
    for seed, counts in enumerate([(0, 3, 0), (40, 0, 1, 25)]):
        rng, records = random.Random(seed), []
        for number, count in enumerate(counts):
            sizes = [rng.choice([1, 30, 3000]) for _ in range(count)]
            own = [b"%d.%d" % (number, i) + b"x" * size for i, size in enumerate(sizes)]
            write(tmp_path / str(seed) / f"{number}{name}", b"".join(map(pack, own)))
            records += own
        for parts in range(1, 18):
            for shuffle in (None, parts):
                options = {"num_parts": parts, "seed": shuffle}
                shards = [
                    pskv.Reader(tmp_path / str(seed), part_index=i, **options) for i in range(parts)
                ]
                assert sorted(each for shard in shards for each in shard) == sorted(records)


def test_a_loop_goes_on_where_the_last_one_stopped_and_then_starts_again(numbers):
    reader = pskv.Reader(numbers, seed=1)
    order = list(reader)
    assert next(iter(reader)) == order[0]
    assert next(reader.batches(2)).data == order[1:3]
    assert [record.data for record in reader.records()] == order[3:]
    reader.restart(1)
    assert order != list(reader) == list(pskv.Reader(numbers, seed=1, epoch=1))


@pytest.mark.parametrize("seed", [None, 3])
def test_a_position_or_a_pickle_goes_on_exactly(numbers, seed):
    part = {"num_parts": 3, "part_index": 1, "seed": seed}
    reader = pskv.Reader(numbers, **part, epoch=5)
    next(reader.batches(77))
    position, copy = reader.save(), pickle.loads(pickle.dumps(reader))
    rest = list(reader)
    fresh = pskv.Reader(numbers, **part)
    fresh.restore(position)
    assert len(rest) > 200
    assert list(fresh) == list(copy) == rest
    assert fresh.epoch == copy.epoch == 5
    with pytest.raises(pskv.MismatchError):
        pskv.Reader(numbers, **{**part, "part_index": 0}).restore(position)
    for junk in (position[:-1], "text"):
        with pytest.raises(pskv.ArgumentError, match="a position is"):
            fresh.restore(junk)


def test_forked_loaders_share_their_workers_shard(numbers):
    reader = pskv.Reader(numbers, num_parts=2, part_index=1, seed=9)
    expected = sorted(reader)
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def load(index):
        reader.restart(num_loaders=3, loader_index=index)
        results.put(list(reader))

    loaders = [context.Process(target=load, args=(index,), daemon=True) for index in range(3)]
    for loader in loaders:
        loader.start()
    for loader in loaders:
        loader.join()
        assert loader.exitcode == 0
    shares = [results.get() for _ in loaders]
    assert all(shares)
    assert sorted(each for share in shares for each in share) == expected


def test_libsvm_batches(tmp_path):
    path = write(tmp_path / "a.svm", f"+1:2 qid:7 3:0.5 {2**64 - 1}:4\n-1\n1 9\n")
    batch = whole(path, labels="binary")
    assert batch.labels.tolist() == [1, 0, 1]
    assert batch.weights.tolist() == [2, 1, 1]
    assert batch.ids.tolist() == [7, 0, 0]
    assert batch.offsets.tolist() == [0, 2, 2, 3]
    assert batch.indices.tolist() == [3, 2**64 - 1, 9]
    assert batch.values.tolist() == [0.5, 4, 1]
    first, second, _ = pskv.Reader(path).batches(1)
    assert first.indices.tolist() == [3, 2**64 - 1]
    assert second.labels.tolist() == [-1]
    assert second.indices.shape == second.values.shape == (0,)


def test_csv_batches_and_every_option(tmp_path):
    path = write(tmp_path / "a.csv", "Trees\n\nb;class;a;w\n1,5;oak;;2\n3;7;4;0,5\n")
    with pytest.warns(UserWarning, match='left out 1 line above the table, from "Trees"'):
        reader = pskv.Reader(path, labels="names", columns=["A", 0], weight_column="w")
    assert (reader.info.columns, reader.info.label_column) == (("a", "b"), "class")
    [batch] = reader.batches(9)
    assert_array_equal(batch.values, [[np.nan, 1.5], [4, 3]])
    assert_array_equal(batch.labels, [np.nan, 7])
    assert (batch.label_names, batch.weights.tolist()) == (["oak", "7"], [2, 0.5])

    path = write(tmp_path / "b", 'junk\n# "1:2,000:1\n#:3:0\n')
    options = {"format": "csv", "skip_lines": 1, "header": False, "delimiter": ":", "decimal": ","}
    options |= {"quotes": False, "comments": False, "label_column": 2, "ignore_columns": 0}
    batch = whole(path, **options)
    assert (batch.values.tolist(), batch.labels.tolist()) == ([[2], [3]], [1, 0])


def test_hashed_columns_are_the_same_in_data_that_is_like_them(tmp_path):
    train = write(tmp_path / "a.csv", "label,town,price,age\n1,Ås,2.5,30\n0,Oslo,3,30\n")
    test = write(tmp_path / "b.csv", "age;price;label;town\n30;7;1;Oslo\n")
    reader = pskv.Reader(train, hash_columns=True)
    assert reader.info.numeric == (False, True, False)
    [batch] = reader.batches(9)
    assert batch.values.tolist() == [[1, 2.5, 1], [1, 3, 1]]
    assert (batch.indices[0] == batch.indices[1]).tolist() == [False, True, True]
    follower = pskv.Reader(test, like=reader)
    reader.close()
    for each in (follower, pickle.loads(pickle.dumps(follower)), pskv.Reader(test, like=reader)):
        [other] = each.batches(9)
        assert other.values.tolist() == [[1, 7, 1]]
        assert_array_equal(other.indices, batch.indices[1:])
    chosen = whole(train, hash_columns=True, numeric_columns="age")
    assert chosen.values.tolist() == [[1, 1, 30]] * 2


def test_idx_batches_and_records(tmp_path):
    images = np.arange(24, dtype="i2").reshape(4, 2, 3) - 5
    path = write(tmp_path / "a-images-idx3-ubyte.gz", idx_bytes(images))
    write(tmp_path / "a-labels-idx1-ubyte.gz", idx_bytes(np.uint8([9, 8, 7, 6])))
    reader = pskv.Reader(path, num_parts=2, part_index=1)
    [batch] = reader.batches(9)
    assert_array_equal(batch.values, images[2:])
    assert batch.labels.tolist() == [7, 6]
    record = next(reader.records())
    assert (record.path, record.offset, record.key) == (str(path), 16 + 2 * 12, 2)
    stored = np.frombuffer(record.data, reader.info.dtype).reshape(reader.info.shape)
    assert_array_equal(stored, images[2])


def test_recordio_batches_and_keys(tmp_path):
    contents = [b"abcd" + MAGIC + b"e", b""]
    stored = [
        recordio_bytes(struct.pack("<IfQQ2f", 2, 0, 2**63 + i, 0, i, 5) + content)
        for i, content in enumerate(contents)
    ]
    path = write(tmp_path / "a.rec", b"".join(stored))
    write(tmp_path / "a.idx", f"40\t{len(stored[0])}\n41\t0\n")
    batch = whole(path)
    assert (batch.data, batch.labels.tolist()) == (contents, [[0, 5], [1, 5]])
    assert batch.ids.tolist() == [2**63, 2**63 + 1]
    assert [record.key for record in pskv.Reader(path).records()] == [41, 40]
    assert [record.key for record in pskv.Reader(path, ignore_index=True).records()] == [None] * 2


def test_damage_is_not_passed_over(tmp_path):
    reader = pskv.Reader(write(tmp_path / "a.svm", "1 1:1\n0 2:x\n1 3:1\n"))
    assert next(reader.batches(1)).indices.tolist() == [1]
    for _ in range(2):
        with pytest.raises(pskv.DataError, match=r"a\.svm:2: expected index:value"):
            next(reader.batches(1))
    (tmp_path / "quote.csv").write_text("label,x\n" + "1,2\n" * 300 + '1,"2"3\n')
    with pytest.raises(pskv.DataError, match=r"as text \(quotes=False\)"):
        list(pskv.Reader(tmp_path / "quote.csv").batches(8))
    (tmp_path / "two.csv").write_text("class,target\n1,2\n")
    with pytest.raises(pskv.DataError, match=r"choose \(label_column=\)"):
        list(pskv.Reader(tmp_path / "two.csv").batches(8))
    with pytest.raises(OSError, match="absent: No such file"):
        pskv.Reader(tmp_path / "absent")


def test_misuse_is_refused(numbers):
    for options, complaint in [
        ({"num_parts": 4, "part_index": 4}, "must be below num_parts"),
        ({"num_parts": 4}, "go together"),
        ({"num_parts": 0, "part_index": 0}, "num_parts must be"),
        ({"num_loaders": 2, "loader_index": 2}, "must be below num_loaders"),
        ({"seed": 0.5}, "seed must be"),
        ({"format": "orc"}, "unknown format"),
        ({"format": "parquet"}, "use pskv.torch.ShardDataset"),
        ({"header": 0}, "header must be"),
        ({"delimiter": ", "}, "without blanks"),
        ({"delimiter": ""}, "one or more characters"),
        ({"numeric_columns": ["a"]}, "only among hashed ones"),
        ({"like": numbers}, "like must be a Reader"),
    ]:
        with pytest.raises(pskv.ArgumentError, match=complaint):
            pskv.Reader(numbers, **options)
    with pytest.raises(pskv.ArgumentError, match="must be below num_parts"):
        pskv.shard(10, num_parts=4, part_index=4)
    with pytest.raises(pskv.ArgumentError, match="pass a list"):
        pskv.Reader({numbers})
    with pskv.Reader(numbers) as reader, pytest.raises(pskv.ArgumentError, match="size"):
        reader.batches(0)
    with pytest.raises(pskv.ClosedError):
        list(reader)
