"""The readers give what a file holds, or refuse it: ids, options, directories and dialects."""

import json
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from data_files import idx_bytes, write

pytestmark = pytest.mark.sanitize

STORED = Path(__file__).parents[1] / "stored/trainer-format-1"


def whole(path, **options):
    [batch] = pskv.Reader(path, **options).batches(10_000)
    return batch


def shard(*words):
    command = ["pskv-worker", "shard", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_whole_number_is_refused_exactly_when_float32_would_change_it(tmp_path):
    near = [2**power + step for power in (24, 25, 53, 63) for step in (-1, 0, 1, 2, 4)]
    for number in [*near, -(2**24) - 1, 2**64 - 1, 10**25 + 1]:
        for text in (f"{number}", f"{number}.0"):
            path = write(tmp_path / "a.csv", f"label,user\n1,{text}\n")
            assert whole(path, allow_rounding=True).values[0, 0] == np.float32(float(number))
            if int(np.float32(float(number))) == number:
                assert int(whole(path).values[0, 0]) == number
                continue
            complaint = r'a.csv:2: column "user": float32.*id_columns=.*allow_rounding=True'
            with pytest.raises(pskv.DataError, match=complaint):
                whole(path)
    for text in ("16777217.5", "3e10", "1.23457E+17"):
        assert whole(write(tmp_path / "a.csv", f"label,x\n1,{text}\n")).values == np.float32(text)


def test_no_format_rounds_in_silence(tmp_path):
    write(tmp_path / "b-labels-idx1-ubyte", idx_bytes(np.int32([2**24 + 1])))
    for name, content, options in [
        ("a.csv", f"label,x\n1,{2**24 + 1:.18e}\n", {}),
        ("a.csv", "label,x\n16777217,1\n", {}),
        ("a.csv", "label,x,w\n1,1,16777217\n", {"weight_column": "w"}),
        ("a.csv", "label,x\n1,0.5\n1,16777217\n", {"hash_columns": True}),
        ("a.svm", "1 3:16777217\n", {}),
        ("a.svm", "16777217 3:1\n", {}),
        ("a.svm", "1:16777217 3:1\n", {}),
        ("a-ubyte", idx_bytes(np.int32([[1, 2**24 + 1]])), {}),
        ("b-images-idx3-ubyte", idx_bytes(np.uint8([[1]])), {}),
    ]:
        path = write(tmp_path / name, content)
        with pytest.raises(pskv.DataError, match="float32 would change"):
            whole(path, **options)
        batch = whole(path, **options, allow_rounding=True)
        assert any(2**24 in each for each in vars(batch).values() if isinstance(each, np.ndarray))
        assert list(pskv.Reader(path, **options))
    named = whole(write(tmp_path / "a.csv", "label,x\n16777217,1\n7,1\n"), labels="names")
    assert named.label_names == ["16777217", "7"]
    assert_array_equal(named.labels, [np.nan, 7])


def test_id_columns_are_exact(tmp_path):
    rows = f"16777217,1,0.5,{2**64 - 1}\n16777216.0,0,2,{-(2**63)}\n"
    path = write(tmp_path / "a.csv", "user,label,price,item\n" + rows)
    expected = [[2**64 - 1, 16777217], [2**63, 16777216]]
    reader = pskv.Reader(path, id_columns=["item", "user"])
    assert reader.info.columns == ("price",)
    for each in pickle.loads(pickle.dumps(reader)), pskv.Reader(path, like=reader), reader:
        batches = list(each.batches(1))
        assert [batch.ids.tolist() for batch in batches] == [[row] for row in expected]
        assert [batch.values.item() for batch in batches] == [0.5, 2]
    assert whole(path, id_columns=["item", "user"], hash_columns=True).ids.tolist() == expected

    assert "(--id-columns), or accept rounding (--allow" in shard(path, "--print=check").stderr
    assert shard(path, "--print=check", "--allow-rounding").stdout == "2\n"
    parsed = shard(path, "--print=parsed", "--id-columns=user,item").stdout
    assert parsed.startswith(f"1 id:16777217 id:{2**64 - 1} 0.5\n")
    for text in ("", "true", "1.5", "1.23457E+17", "x", 2**64, -(2**63) - 1):
        path = write(tmp_path / "b.csv", f"label,user\n1,7\n0,{text}\n")
        with pytest.raises(pskv.DataError, match=r'b.csv:3: column "user": expected an id'):
            whole(path, id_columns="user")


@pytest.mark.filterwarnings("ignore:pskv. an earlier reader")
@pytest.mark.parametrize("top", ["", "3"])
def test_a_late_fraction_is_not_hashed_as_a_category(tmp_path, top):
    path = write(tmp_path / "a.csv", "label,price\n" + f"0,{top}\n" * 250 + "1,2.5\n")
    with pytest.raises(pskv.DataError, match=r'csv:252: column "price".*\(numeric_columns=\)'):
        whole(path, hash_columns=True)
    assert whole(path, hash_columns=True, numeric_columns="price").values[-1] == 2.5
    assert whole(path, hash_columns=True, numeric_columns=[]).values[-1] == 1


def test_a_second_reader_that_hashes_the_same_columns_otherwise_warns(tmp_path, recwarn):
    first = pskv.Reader(
        write(tmp_path / "a.csv", "label,inn,fee\n1,a,2.5\n0,b,3\n"), hash_columns=True
    )
    [expected] = first.batches(9)
    for text in ("label,fee,inn\n1,2.5,a\n0,3,b\n", "label,inn,fee\n1,a,2\n0,b,3\n"):
        path = write(tmp_path / "b.csv", text)
        with pytest.warns(UserWarning, match="get other indices.*like="):
            whole(path, hash_columns=True)
        for options in ({"like": first}, {"columns": ["inn", "fee"], "numeric_columns": "fee"}):
            assert_array_equal(whole(path, hash_columns=True, **options).indices, expected.indices)
    whole(tmp_path / "a.csv", hash_columns=True)
    assert not recwarn


def test_a_last_column_that_is_empty_at_the_top_of_a_file_without_a_header(tmp_path):
    path = write(tmp_path / "a.csv", "0,7,\n" * 250 + "1,8,2.5\n")
    assert_array_equal(whole(path).values[-2:], [[7, np.nan], [8, 2.5]])
    other = write(tmp_path / "b.csv", "1,9,\n")
    batch = whole(other, like=pskv.Reader(path))
    assert_array_equal(np.c_[batch.labels, batch.values], [[1, 9, np.nan]])


def test_each_part_of_a_csv_file_has_its_header(tmp_path):
    rows = [f"{i},{i % 2}\n" for i in range(20)]
    path = write(tmp_path / "a.csv", "x,label\n" + "".join(rows))
    parts = [shard(path, "--num-parts=2", f"--part-index={i}").stdout for i in range(2)]
    labels = [whole(write(tmp_path / "part.csv", part)).labels for part in parts]
    assert np.concatenate(labels).tolist() == [0, 1] * 10
    assert shard(path, "--with-header=no").stdout == "".join(rows)
    for text in ("label,x\n1,5\n", "x;label\n5;1\n"):
        done = shard(path, write(tmp_path / "b.csv", text))
        assert (done.returncode, done.stdout) == (1, "")
        assert "b.csv has another delimiter, decimal mark or order of columns" in done.stderr


def test_names_that_begin_with_an_underscore_are_not_data(tmp_path):
    for name in ("part-0.csv", "part-1.csv", "_temporary/0/part-1.csv", "_aside.csv"):
        write(tmp_path / name, "label,x\n1,0.5\n")
    write(tmp_path / "_SUCCESS", "")
    write(tmp_path / "_committed_1", '{"added":["part-0.csv"],"removed":[]}')
    for path in (tmp_path, tmp_path / "*"):
        with pytest.warns(UserWarning, match="left out, like every name that begins with _"):
            reader = pskv.Reader(path)
        assert len(list(reader)) == reader.info.num_files == 2
        named = [Path(note.partition(": ")[0]).name for note in reader.info.notes]
        assert sorted(set(named)) == ["_aside.csv", "_committed_1", "_temporary"]
    (tmp_path / "_committed_1").unlink()
    everything = pskv.Reader([tmp_path, tmp_path / "_temporary", tmp_path / "_*.csv"])
    assert (len(list(everything)), list(everything.info.notes)) == (4, [])
    for path in ("_temporary", "_aside.csv", "_*.csv", "_temporary/*/*"):
        assert len(whole(tmp_path / path)) == 1


def test_a_header_after_a_file_without_one_is_refused_unless_it_is_ignored(tmp_path):
    bare = write(tmp_path / "a.csv", "1,2,3\n0,9,4\n")
    named = write(tmp_path / "b.csv", "label,x,z\n0,5,7\n")
    for paths, like, values in [
        ([bare, named], None, [[2, 3], [9, 4], [5, 7]]),
        (named, pskv.Reader(bare), [[5, 7]]),
    ]:
        with pytest.raises(pskv.DataError, match=r"b.csv: its header cannot .*a.csv has none"):
            pskv.Reader(paths, like=like)
        assert whole(paths, like=like, header="ignore").values.tolist() == values
    assert shard(bare, named, "--header=ignore").stdout == "1,2,3\n0,9,4\n0,5,7\n"


def test_stored_positions_in_a_directory_with_a_success_file_go_on():
    for saved in json.loads((STORED / "positions.json").read_text()).values():
        reader = pskv.Reader(STORED / "parts", num_parts=2, part_index=1, seed=saved["seed"])
        reader.restore(bytes.fromhex(saved["position"]))
        assert [record.decode() for record in reader] == saved["rest"]


def test_options_for_csv_are_never_ignored(tmp_path):
    path = write(tmp_path / "day_0", "1\t2\t3\n0\t5\t7\n")
    svm = write(tmp_path / "a.svm", "1 1:1\n")
    for options, values in [
        ({"label_column": 2}, [[1, 2], [0, 5]]),
        ({"columns": [2]}, [[3], [7]]),
        ({"ignore_columns": [2]}, [[2], [5]]),
        ({"weight_column": 1}, [[3], [7]]),
        ({"comments": False}, [[2, 3], [5, 7]]),
        ({"hash_columns": True}, [[1, 1], [1, 1]]),
    ]:
        assert whole(path, **options).values.tolist() == values
        with pytest.raises(pskv.ArgumentError, match="day_0 is plain text, which has no columns"):
            pskv.Reader(path, format="lines", **options)
    assert whole(path, like=pskv.Reader(path, format="csv")).labels.tolist() == [1, 0]
    with pytest.raises(pskv.ArgumentError, match=r"is libsvm.*\(label_column=\)"):
        pskv.Reader(svm, label_column=1)
    damaged = write(tmp_path / "day_1", "1\t2\tab\n" * 100 + "oops\t3\n")
    assert "day_1:101: expected 3" in shard(damaged, "--hash-columns", "--print=check").stderr
    assert "nothing to check" in shard(damaged, "--print=check").stderr


def test_nan_in_libsvm_is_missing(tmp_path):
    batch = whole(write(tmp_path / "a", "1 1:nan 2:1\n0 1:0.5 2:NaN\n"))
    assert_array_equal(batch.values, [np.nan, 1, 0.5, np.nan])
    for row in ("nan 1:1", "1 1:inf", "1 1:nano"):
        with pytest.raises(pskv.DataError, match="expected"):
            whole(write(tmp_path / "a.svm", row))


def test_a_delimiter_of_several_characters(tmp_path):
    text = '1::Alien: 3::0.5\n0::"a::\nb"::\n1::Alien: 3::2\n'
    plain = write(tmp_path / "a.csv", text.replace("::", ",").replace("a,", "a::"))
    expected = whole(plain, hash_columns=True)
    for delimiter in ("::", "¦"):
        path = write(tmp_path / "a.dat", text.replace("::", delimiter).replace("a¦", "a::"))
        batch = whole(path, delimiter=delimiter, hash_columns=True)
        assert_array_equal(batch.indices, expected.indices)
        assert_array_equal(batch.values, [[1, 0.5], [1, np.nan], [1, 2]])
    ratings = write(tmp_path / "ratings.dat", "1::1193::5\n2::661::3\n")
    assert shard(ratings, "--delimiter=::", "--print=parsed").stdout == "1 1193 5\n2 661 3\n"
    assert "(--delimiter)" in shard(ratings, "--format=csv", "--print=parsed").stderr


def test_libffm_is_refused_by_name(tmp_path):
    for name, blank in [("a.svm", " "), ("a.txt", " "), ("b.txt", "\t")]:
        path = write(tmp_path / name, "1 0:7:1 1:50:0.5\n0 0:8:1 1:51:1\n".replace(" ", blank))
        with pytest.raises(pskv.DataError, match=rf"{name}:1: .* is libffm"):
            whole(path, hash_columns=True)


def test_text_that_is_not_utf8_is_named_as_the_cause(tmp_path):
    for text, options in [
        ("label,price\n1,£9.50\n0,£3.25\n", {"hash_columns": True}),
        ("label;price\n1;9,50 €\n0;3,25 €\n", {"hash_columns": True}),
        ("label,price\n1,2\n0,3\n1,1\xa0000\n", {}),
        ("label,größe\n1,2\n", {"columns": ["größe"]}),
    ]:
        with pytest.raises(pskv.DataError, match="is not UTF-8"):
            whole(write(tmp_path / "a.csv", text.encode("cp1252")), **options)
    towns = write(tmp_path / "a.csv", "label,town\n1,Ås\n0,Øs\n1,Ås\n".encode("cp1252"))
    first, second, third = whole(towns, hash_columns=True).indices.ravel()
    assert first == third != second
