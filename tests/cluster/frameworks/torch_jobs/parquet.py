"""ShardDataset on Parquet. The reference is what pyarrow reads, as Python's objects.

A spawned loader process imports this file again.
"""

import datetime
import itertools
import math
import shutil
import sys
import tracemalloc
import warnings
from decimal import Decimal
from pathlib import Path
from unittest import mock

# This imports torch first. pyarrow would load the system's libstdc++, too old for conda's PyTorch.
import checks
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet as pq
from torch.utils.data import DataLoader

import pskv
from pskv.torch import Embedding, EmbeddingBag, EmbeddingCollection, ShardDataset

warnings.simplefilter("error")
warnings.filterwarnings("ignore", "This DataLoader will create")
WHOLE = {"num_parts": 1, "part_index": 0}
BIG = 2**62 + 1  # a float64 would change it
NAN = "nan"  # it stands for NaN, which equals nothing
_names = itertools.count()


def write(columns, path=None, **options):
    path = Path(path or f"file-{next(_names)}.parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def clicks(count):
    return {
        "id": [BIG + n for n in range(count)],
        "price": [None if n % 7 == 0 else n / 3 for n in range(count)],
        "city": [None if n % 5 == 0 else f"city {n % 11}" for n in range(count)],
        "seen": [
            None if n % 9 == 0 else [-BIG - n - k for k in range(n % 4)] for n in range(count)
        ],
        "tags": [[f"tag {n + k}" for k in range(n % 3)] for n in range(count)],
        "day": [n % 3 for n in range(count)],
    }


def id_of(text):
    return int(pskv.hash_ids(text))


def expected_rows(path):
    def made(name, value):
        if isinstance(value, list):
            return [made(name, each) for each in value]
        if value is None:
            return {"price": NAN, "city": 0, "seen": []}[name]
        return id_of(value) if isinstance(value, str) else value

    rows = pq.read_table(path).to_pylist()
    return [{k: made(k, v) for k, v in row.items() if k != "__index_level_0__"} for row in rows]


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    return NAN if isinstance(value, float) and math.isnan(value) else value


def listed(feature):
    if isinstance(feature, tuple):
        values, starts = feature[0].tolist(), feature[1].tolist()
        return plain([values[a:b] for a, b in zip(starts, [*starts[1:], None])])
    return feature if isinstance(feature, list) else plain(feature.tolist())


def rows_of(batches):
    columns = ({name: listed(feature) for name, feature in batch.items()} for batch in batches)
    return [dict(zip(each, row)) for each in columns for row in zip(*each.values(), strict=True)]


def read(paths, **options):
    """Each column's values."""
    rows = rows_of(ShardDataset(paths, **WHOLE, batch_size=3, **options))
    return {name: [row[name] for row in rows] for name in rows[0]}


def refused(paths, complaint, kind=pskv.DataError, **options):
    with pytest.raises(kind, match=complaint):
        read(paths, **options)


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def check_the_rows_that_pyarrow_reads_in_1_to_17_parts(kv):
    table = pa.table(clicks(101))
    frame = table.to_pandas().assign(seen=table["seen"].to_pylist()).sample(frac=1, random_state=0)
    frame.astype({"city": "category"}).to_parquet("pandas.parquet", row_group_size=40)
    frame.to_parquet("pandas-hive", partition_cols=["day"], index=False)
    pq.write_to_dataset(table, "hive", ["day"], max_rows_per_group=9, min_rows_per_group=1)
    for path in write(table), write(clicks(5)), "pandas.parquet", "pandas-hive", "hive":
        expected = expected_rows(path)
        for parts, seed in itertools.product(range(1, 18), (None, 3)):
            rows, counts = [], []
            for index in range(parts):
                options = {"seed": seed, "batch_size": 4, "shuffle_bytes": 1000}
                data = ShardDataset(path, num_parts=parts, part_index=index, **options)
                batches = list(data)
                assert len(batches) == len(data)
                sizes = [len(batch["id"]) for batch in batches]
                assert {*sizes[:-2]} <= {4} and (sizes[-2:-1] in ([], [4]) or sizes[-2:] == [2, 2])
                assert len(batches) == min(sum(sizes), -(-len(expected) // (4 * parts)))
                counts.append(len(mine := rows_of(batches)))
                rows += mine
            assert max(counts) - min(counts) <= 1
            assert rows == expected if seed is None else by_id(rows) == by_id(expected)


def check_a_part_that_would_have_a_batch_too_few_halves_its_last(kv):
    data = ShardDataset(write(clicks(25)), num_parts=2, part_index=1, batch_size=3)
    for loaders in (0, 2, 3):
        batches = [batch["id"].tolist() for batch in DataLoader(data, None, num_workers=loaders)]
        assert list(map(len, batches)) == [3, 3, 3, 2, 1]
        assert sorted(itertools.chain(*batches)) == sorted(row["id"] for row in rows_of(data))


def check_loader_processes(kv):
    path = write(clicks(203), row_group_size=30)
    options = {"num_parts": 2, "part_index": 1, "seed": 5, "batch_size": 8}
    for context, loaders, stay in [("fork", 3, False), ("fork", 4, True), ("spawn", 2, True)]:
        data = ShardDataset(path, **options)
        loader = DataLoader(
            data,
            None,
            num_workers=loaders,
            multiprocessing_context=context,
            persistent_workers=stay,
        )
        orders = []
        for epoch in 0, 1, 0:
            data.set_epoch(epoch)
            batches = [batch["id"].tolist() for batch in loader]
            assert list(map(len, batches)) == [8] * 12 + [5]
            assert len(loader) == 13
            orders.append(list(itertools.chain(*batches)))
            assert sorted(orders[-1]) == sorted(row["id"] for row in rows_of(data))
        assert orders[0] == orders[2]
        assert set(orders[0]) != set(orders[1])


def check_shuffling_mixes_a_sorted_file(kv):
    def first_batch(path, **options):
        options = {"num_parts": 4, "part_index": 0, "seed": 1, "batch_size": 100, **options}
        return next(iter(ShardDataset(path, **options)))["n"]

    for group_size in 10_000, 100:
        path = write({"n": range(10_000)}, row_group_size=group_size)
        batch = first_batch(path)
        assert len(set((batch // 100).tolist())) > 15
        assert 25 < (batch.diff() > 0).sum() < 75
        assert torch.equal(batch, first_batch(path))
        for change in {"seed": 2}, {"epoch": 1}:
            assert not torch.equal(batch, first_batch(path, **change))


def check_a_part_reads_only_its_groups_and_holds_few(kv):
    path = write({"n": np.arange(2_000_000), "other": np.zeros(2_000_000)}, row_group_size=20_000)
    real = pq.ParquetFile.read_row_group
    for seed in None, 1:
        options = {"seed": seed, "batch_size": 3000, "columns": "n", "shuffle_bytes": 300_000}
        data = ShardDataset(path, num_parts=3, part_index=1, **options)
        tracemalloc.start()
        with mock.patch.object(pq.ParquetFile, "read_row_group", autospec=True) as spy:
            spy.side_effect = real
            assert max(pa.total_allocated_bytes() for _ in data) < 1e6
        assert 160_000 < tracemalloc.get_traced_memory()[1] < 2.5e6  # the part has 5.3 MB
        tracemalloc.stop()
        assert [call.args[2] for call in spy.call_args_list] == [["n"]] * 34


def check_a_collection_takes_a_batch(kv):
    modules = {name: Embedding(None, 2, kv, name) for name in ("id", "city")}
    modules |= {name: EmbeddingBag(None, 2, kv, name, mode="sum") for name in ("seen", "tags")}
    path = write(clicks(10))
    [batch] = DataLoader(ShardDataset(path, **WHOLE, batch_size=10), None)
    for name, result in EmbeddingCollection(modules)(batch).items():
        ids = [np.array(row[name], np.int64).ravel() for row in expected_rows(path)]
        sums = [kv.pull_rows(name, each).sum(axis=0) for each in ids]
        np.testing.assert_allclose(result.detach(), sums, atol=1e-6)


def check_single_rows(kv):
    path = write(clicks(600), row_group_size=250)
    data = ShardDataset(path, **WHOLE)
    assert [{k: plain(v.tolist()) for k, v in row.items()} for row in data] == expected_rows(path)
    data = ShardDataset(path, **WHOLE, columns="id", raw_columns="tags", transform=repr)
    assert list(data)[1] == f"{{'id': tensor({BIG + 1}), 'tags': ['tag 1']}}"
    loader = DataLoader(ShardDataset(path, **WHOLE, columns=["id", "city"]), 32, num_workers=2)
    assert by_id(rows_of(loader)) == [
        {k: r[k] for k in ("id", "city")} for r in expected_rows(path)
    ]


def check_what_trainers_ask(kv):
    Path("text.csv").write_text("PAR1,label\n1,2\n")
    for path, size in ("text.csv", 4), ("text.csv", None), (write(clicks(9)), None):
        data = ShardDataset(path, num_parts=3, part_index=2, batch_size=size)
        assert (data.num_parts, data.part_index, data.batch_size, bool(data)) == (3, 2, size, True)
        with pytest.raises(TypeError, match="only for Parquet, with a batch_size"):
            len(DataLoader(data))


def check_every_type(kv):
    a, b, day = id_of("a"), id_of("b"), 86_400 * 10**9
    second, words, bags = (
        datetime.datetime(1970, 1, 2),
        ["a", None, "", "b"],
        [[1], None, [], [2, 3]],
    )
    hashed, bagged = [a, 0, id_of(""), b], [[1], [], [], [2, 3]]
    texts = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()
    lists = pa.list_, pa.large_list, pa.list_view
    cases = [
        *((pa.array(words, kind), hashed) for kind in texts),
        *((pa.array(bags, kind(pa.int16())), bagged) for kind in lists),
        (pa.array(words).dictionary_encode(), hashed),
        (pa.array([b"a", None], pa.binary(1)), [a, 0]),
        (pa.array([b"a" * 16], pa.uuid()), [id_of("a" * 16)]),
        (pa.array([BIG, -BIG]).dictionary_encode(), [BIG, -BIG]),
        (pa.array([2**64 - 1, BIG], pa.uint64()), [-1, BIG]),
        (pa.array([2**32 - 1], pa.uint32()), [2**32 - 1]),
        (pa.array([True, False]), [True, False]),
        (pa.array(np.array([0.5, np.nan], np.float16)), [0.5, NAN]),
        (pa.array([0.1, None, math.inf]), [0.1, NAN, math.inf]),
        (pa.array([BIG, -1], pa.decimal128(38, 0)), [BIG, -1]),
        (pa.array([Decimal("19.99"), None, Decimal("0.07")]), [19.99, NAN, 0.07]),
        *((pa.array([second], pa.timestamp(unit)), [day]) for unit in ("s", "ms", "us")),
        (pa.array([day + 1], pa.timestamp("ns", "Asia/Tokyo")), [day + 1]),
        (pa.array([second.date()]), [day]),
        (pa.array([datetime.timedelta(1)]), [day]),
        (pa.array([datetime.time(12)], pa.time32("s")), [day // 2]),
        (pa.array([["a", None], None, ["b"]]), [[a, 0], [], [b]]),
        (pa.array([[0.5, None], None]), [[0.5, NAN], []]),
        (pa.array([[1, 2], [3, BIG]], pa.list_(pa.int64(), 2)), [[1, 2], [3, BIG]]),
        (pa.array([None, [1, 2]], pa.list_(pa.float32(), 2)), [[NAN, NAN], [1.0, 2.0]]),
        (pa.array([[[1, 2]], []], pa.list_(pa.list_(pa.int8(), 2))), [[[1, 2]], []]),
        (pa.array([None, None]), [0, 0]),
        (pa.array([[], None]), [[], []]),
    ]
    for array, expected in cases:
        assert repr(read(write({"x": array}))["x"]) == repr(expected), array.type
    columns = {"a": pa.array([1], pa.int8()), "b": pa.array([1], pa.float32()), "c": [1.0]}
    [batch] = ShardDataset(write(columns), **WHOLE, batch_size=1)
    assert [each.dtype for each in batch.values()] == [torch.int64, torch.float32, torch.float64]


def check_structs_and_raw_columns(kv):
    users = [{"name": "a", "home": {"x": 0.5}}, None]
    items = [[{"id": BIG, "weight": 2.0}, {"id": 2, "weight": None}], None]
    pairs = pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8()))
    path = write({"user": users, "items": items, "pairs": pairs, "deep": [[[1]], []]})
    assert read(path, columns=["items", "user/home", "user/name"]) == {
        "items/id": [[BIG, 2], []],
        "items/weight": [[2.0, NAN], []],
        "user/home/x": [0.5, NAN],
        "user/name": [id_of("a"), 0],
    }
    raw = {
        "user/name": ["a", None],
        "items": items,
        "pairs": [[("k", 1)], None],
        "deep": [[[1]], []],
    }
    assert read(path, raw_columns=list(raw), ignore_columns="user/home") == raw
    refused(path, rf'{path}: column "pairs" holds map.*raw_columns="pairs"')
    refused(path, 'column "deep" holds lists of list', ignore_columns="pairs")
    refused(write({"x": pa.array([10**20], pa.decimal128(38, 0))}), '"x" does not fit in 64 bits')
    for as_spark in False, True:
        path = write(
            {"x": [datetime.datetime(9999, 1, 1)]}, use_deprecated_int96_timestamps=as_spark
        )
        refused(path, '"x" does not fit in 64 bits')


def check_nulls(kv):
    columns = {"id": [BIG, None], "bag": [[None, BIG], None], "yes": [None, False]}
    path = write({**columns, "city": ["a", None], "x": [None, 0.5]})
    for name in columns:
        refused(path, rf'{path}: column "{name}" has a null.*fill_nulls={{"{name}"', columns=name)
    fills = {"id": 2**64 - 1, "bag": 0, "yes": True, "city": "nowhere", "x": 2}
    assert read(path, fill_nulls=fills) == {
        "id": [BIG, -1],
        "bag": [[0, BIG], []],
        "yes": [True, False],
        "city": [id_of("a"), id_of("nowhere")],
        "x": [2, 0.5],
    }
    for name, fill in ("id", 0.5), ("id", 2**64), ("id", "a"), ("yes", -1), ("x", "a"):
        complaint = f'"{name}".*cannot hold {fill!r}'
        refused(path, complaint, pskv.ArgumentError, fill_nulls={name: fill})
    # The real value may be in another row group than the null.
    for values in [7, None], ["a", None]:
        with pytest.warns(UserWarning, match='"id" really has the value that fill_nulls'):
            read(write({"id": values}, row_group_size=1), fill_nulls={"id": values[0]})


def check_ids_that_pandas_saved_as_floats(kv):
    Path("gaps").mkdir()
    pd.DataFrame({"id": [BIG]}).to_parquet("gaps/0.parquet")
    pd.DataFrame({"id": [2**53 - 1, None]}).to_parquet("gaps/1.parquet")
    pd.DataFrame({"id": pd.array([BIG + 2, None], "Int64")}).to_parquet("gaps/2.parquet")
    refused("gaps", r'"id" holds int64 in gaps/0.parquet, but double in gaps/1.*id_columns=')
    refused("gaps", 'gaps/1.parquet: column "id" has a null', id_columns="id")
    ids = read("gaps", id_columns="id", fill_nulls={"id": -1})
    assert ids == {"id": [BIG, 2**53 - 1, -1, BIG + 2, -1]}
    for wrong in [float(2**53 + 1)], [0.5], [math.inf], np.array([2**24], np.float32):
        refused(write({"id": wrong}), '"id" has .* exact id only if.*"Int64"', id_columns="id")


def check_pandas_indexes(kv):
    frame = pd.DataFrame({"x": [1, 2, 3]}, index=[5, 3, 9])
    frame.to_parquet("unnamed.parquet")
    frame.rename_axis("user").to_parquet("named.parquet")
    assert read("unnamed.parquet") == {"x": [1, 2, 3]}
    assert read("unnamed.parquet", columns="__index_level_0__") == {"__index_level_0__": [5, 3, 9]}
    assert read("named.parquet") == {"x": [1, 2, 3], "user": [5, 3, 9]}


def check_a_directory_of_spark(kv):
    null = "__HIVE_DEFAULT_PARTITION__"
    folders = [f"shop={BIG}/city=a%2Fb", f"shop={null}/city={null}", "shop=07/city=7"]
    files = [write({"n": [n]}, f"spark/{each}/000000_0") for n, each in enumerate(folders)]
    for name in "_SUCCESS", "._SUCCESS.crc", "_metadata", "_common_metadata", "_committed_12":
        Path("spark", name).write_text("" if name == "_SUCCESS" else "no data")
    fills = {"fill_nulls": {"shop": -1}}
    expected = {"n": [0, 1, 2], "shop": [BIG, -1, 7], "city": [id_of("a/b"), 0, id_of("7")]}
    assert read(files, **fills) == expected
    in_order = {name: [values[n] for n in (2, 0, 1)] for name, values in expected.items()}
    for paths in "spark", Path("spark"), b"spark/", "spark/*", "spark/shop=*/*/0*":
        assert read(paths, **fills) == in_order
    assert read("spark", columns=[], raw_columns="city") == {"city": ["7", "a/b", None]}
    refused("spark", f'{null}/000000_0: column "shop" has a null')
    write({"n": [9]}, "spark/_temporary/shop=1/city=x/part.parquet")
    for paths in "spark", "spark/*":
        with pytest.warns(UserWarning, match="spark/_temporary: left out"):
            assert read(paths, **fills) == in_order
    assert read(["spark", "spark/_temporary"], columns="n") == {"n": [2, 0, 1, 9]}
    Path("spark/_delta_log").mkdir()
    refused("spark", "spark is a Delta table")


def check_files_that_differ(kv):
    old = write({"n": pa.array([1], pa.int32()), "x": pa.array([0.5], pa.float32()), "s": [None]})
    new = write({"s": [["a"]], "x": [0.1], "n": [BIG], "added": [5]})
    pd.DataFrame({"n": [], "other": []}).to_parquet(empty := "empty.parquet")
    refused([old, new], f'{old} lacks column "added", which {new} has.*ignore_columns=')
    expected = {"n": [1, BIG], "x": [0.5, 0.1], "s": [[], [id_of("a")]]}
    assert read([empty, old, new], ignore_columns="added") == expected
    assert read([old, new, empty], fill_nulls={"added": -1}) == {**expected, "added": [-1, 5]}
    assert list(ShardDataset(empty, **WHOLE, batch_size=2)) == []
    for other in ["1"], [[1]], [True]:
        refused([old, write({"n": other})], f'"n" holds int32 in {old}, but', columns="n")
    twice = pa.table([[1], [2], [3]], names=["a", "a", "b"])
    refused(path := write(twice), 'two columns named "a"')
    assert read(path, columns="b") == {"b": [3]}


def check_damage_names_the_file(kv):
    good = write({"n": range(1000)}, "damage/a.parquet", write_page_checksum=True, compression=None)
    content, bad = good.read_bytes(), Path("damage/b.parquet")
    for damaged in content[:-1], content[:4], content[:500] + b"?" + content[501:], b"n\n1\n":
        bad.write_bytes(damaged)
        refused("damage", f"{bad} is damaged, cut short or not Parquet")
    bad.write_bytes(b"")
    with pytest.warns(UserWarning, match=f"{bad}: left out, as it has no bytes"):
        assert read("damage") == {"n": list(range(1000))}
    refused(bad, "has no bytes")
    data = ShardDataset(shutil.copy(good, bad), **WHOLE)
    write({"n": range(999)}, bad)
    with pytest.raises(pskv.DataError, match=f"{bad} has changed"):
        list(data)
    bad.unlink()
    with pytest.raises(pskv.SystemCallError, match=f"{bad}: No such file"):
        list(data)
    for options in {}, {"format": "parquet"}, {"fill_nulls": {}}:
        refused(bad, f"{bad}: No such file", OSError, **options)
        refused("damage/c*", "no file matches", **options)


def check_misuse(kv):
    path = write(clicks(3))
    for options, complaint in [
        ({"label_column": "day"}, "takes no label_column=.*fill_nulls"),
        ({"columns": ["ID"]}, f'{path} has no column "ID": did you mean "id"'),
        ({"ignore_columns": "zzz"}, "use one of id, price"),
        ({"id_columns": "prize"}, 'did you mean "price"'),
        ({"fill_nulls": {"cty": 0}}, 'did you mean "city"'),
        ({"fill_nulls": 0}, "is a dict"),
        ({"columns": [0]}, "go by name"),
        ({"columns": []}, "no column"),
        ({"seed": 0.5}, "seed must be"),
        ({"shuffle_bytes": 0}, "shuffle_bytes must be"),
    ]:
        refused(path, complaint, pskv.ArgumentError, **options)
    with pytest.raises(pskv.ArgumentError, match="must be below num_parts"):
        ShardDataset(path, num_parts=2, part_index=2)
    with pytest.raises(pskv.DataError, match=r"read it with pskv\.torch\.ShardDataset"):
        pskv.Reader(path)
    with mock.patch.dict(sys.modules, pyarrow=None):
        for name in "part", "files":
            del sys.modules[f"pskv._parquet.{name}"]
        refused(path, r"needs pyarrow: pip install 'pskv\[parquet\]'", ImportError)


def check_the_ids_of_arrows_and_pandas_strings(kv):
    words = ["skipped", "a", None, "", "longer than a view's twelve bytes", "né"]
    ids = pskv.hash_ids(words).tolist()
    arrays = [pa.array(words, kind) for kind in (pa.string(), pa.string_view(), pa.large_binary())]
    arrays += [arrays[0].dictionary_encode(null_encoding=how) for how in ("mask", "encode")]
    arrays += [pa.chunked_array([words[:2], [], words[2:]])]
    arrays += [pd.Series(words, dtype=kind) for kind in (object, "string", "category", None)]
    for array in arrays:
        for start in 0, 1, 6:
            assert torch.from_numpy(pskv.hash_ids(array[start:])).tolist() == ids[start:]
    assert pskv.hash_ids(pa.array(["", ""])).tolist() == [id_of("")] * 2
    for wrong in pa.array([1]), pa.array([["a"]]), pd.Series([1], dtype="Int64"):
        with pytest.raises(pskv.ArgumentError, match="takes strings"):
            pskv.hash_ids(wrong)


if __name__ == "__main__":
    checks.run(globals())
