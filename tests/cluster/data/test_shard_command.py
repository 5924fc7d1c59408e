"""`pskv-worker shard` on files as people have them: clean, messy, and damaged."""

import csv
import gzip
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

from data_files import MAGIC, idx_bytes, public_sample, recordio_bytes, write


def run(*words):
    command = ["pskv-worker", "shard", *map(str, words)]
    return subprocess.run(command, capture_output=True, timeout=60)


def shard(*words):
    done = run(*words)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def parts(count, *words):
    return [shard(*words, "--num-parts", count, "--part-index", i) for i in range(count)]


def parsed(*words):
    return b"".join(parts(2, *words, "--print", "parsed")).decode().splitlines()


def refusal(*words):
    done = run(*words)
    assert done.returncode in (1, 2)
    return done.stderr.decode()


TABLE = "label,a,b\n1,0.5,-20\n0,1.25,3\n1,7,4\n"
BARE = TABLE.partition("\n")[2]
ROWS = ["1 0.5 -20", "0 1.25 3", "1 7 4"]
SAME_TABLE = {
    "clean": TABLE,
    "no header": BARE,
    "BOM": "\ufeff" + TABLE,
    "BOM and no header": "\ufeff" + BARE,
    "UTF-16": TABLE.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + TABLE).encode("utf-16-be"),
    "CRLF": TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "no final newline": TABLE.rstrip(),
    "blank lines": "\n" + TABLE.replace("\n", "\n \n\n") + ",,\n",
    "comments": "# made, by, hand\n" + TABLE.replace("\n0", '\n#1,2,3\n#a "remark\n0'),
    "commented header": "#" + TABLE,
    "title": "Results\n" + TABLE,
    "title and no header": "Results\n\n" + BARE,
    "title with commas": "Results of May, June, July\n\n" + TABLE,
    "export details": "Results,,\nRows,3,\n,,\n" + TABLE,
    "tabs": TABLE.replace(",", "\t"),
    "bars": TABLE.replace(",", "|"),
    "aligned by spaces": TABLE.replace(",", "   "),
    "semicolons": TABLE.replace(",", ";"),
    "decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "decimal commas and no header": BARE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'label,a,b\n1,"0,5",-20\n0,"1,25",3\n1,7,4\n',
    "sep line": "sep=:\n" + TABLE.replace(",", ":"),
    "all quoted": '"' + TABLE.replace(",", '","').replace("\n", '"\n"')[:-1],
    "padded": TABLE.replace(",", " , "),
    "trailing delimiter": TABLE.replace("\n", ",\n"),
    "row numbers": ",label,a,b\n0,1,0.5,-20\n1,0,1.25,3\n2,1,7,4\n",
    "label last": "a,b,Target\n0.5,-20,1\n1.25,3,0\n7,4,1\n",
    "other spellings": "label,a,b\nTrue,.5,\u221220\nfalse,125e-2,+3.\n1.0,7,4\n",
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_an_ordinary_table_reads_as_the_clean_one(tmp_path, form):
    assert sorted(parsed(write(tmp_path / "t.csv", SAME_TABLE[form]))) == sorted(ROWS)


@pytest.mark.parametrize(
    ("text", "flags", "rows"),
    [
        ("label,a,b\n1,,NA\n0,inf,?\n", [], ["1 nan nan", "0 inf nan"]),
        ("5.1,3,red oak\n4.9,2,elm\n", [], ["red oak 5.1 3", "elm 4.9 2"]),
        ("label,0,1,2\n7,4,5,9\n", [], ["7 4 5 9"]),
        ("a,label\n1,0\n#N/A,1\n", [], ["0 1", "1 nan"]),
        ("label,a\n#ff0000,1\n#001122,2\n", [], ["#ff0000 1", "#001122 2"]),
        ("x,y,z\n1,2,3\n", [], ["1 2 3"]),
        ("id,a,b\nq,1,2\n", ["--label-column", "B", "--ignore-columns", "id"], ["2 1"]),
        ("1,2,3\n4,5,7\n", ["--label-column", 1, "--columns", "2,0"], ["2 3 1", "5 7 4"]),
        ("1;2.089\n0;512\n", ["--decimal", "point"], ["1 2.089", "0 512"]),
        ("a,b\nc,d\n1,2\n", ["--skip-lines", 1], ["1 2"]),
        ('"no\t1\nyes\t2\n', ["--no-quotes"], ['"no 1', "yes 2"]),
        ("# one,1\ntwo,2\n", ["--no-comments"], ["# one 1", "two 2"]),
        ("label,a\n", [], []),
    ],
)
def test_columns_and_values(tmp_path, text, flags, rows):
    assert parsed(write(tmp_path / "t.csv", text), *flags) == rows


def test_formatted_numbers_are_not_silently_hashed(tmp_path):
    def words(*cells):
        rows = "".join(f'{i % 2},"{cell}"\n' for i, cell in enumerate(cells * 3))
        return write(tmp_path / "t.csv", "label,p\n" + rows), "--hash-columns", "--print", "check"

    for cell in [
        "5,373.75",
        "5.373,75",
        "5\xa0373,75",
        "1'000.5",
        "$9.5",
        "9,50 €",
        "(0.7)",
        "1.5%",
    ]:
        assert 't.csv: column "p": cannot tell whether' in refusal(*words("$5", cell, "", "7"))
        assert shard(*words(cell), "--numeric-columns", "") == b"3\n"
    for cell in ["10.100.200.250", "12.03.2024", "1.2.3", "v1.2", "2.4GHz", "$5", "1,234,567"]:
        assert shard(*words(cell)) == b"3\n"
    assert shard(*words("$9.50", "free")) == b"6\n"


def test_what_is_left_out_is_mentioned(tmp_path):
    done = run(write(tmp_path / "t.csv", "Results\n" + SAME_TABLE["row numbers"]))
    assert 'left out 1 line above the table, from "Results"' in done.stderr.decode()
    assert "the first column has no name" in done.stderr.decode()
    assert run(write(tmp_path / "t.csv", TABLE)).stderr == b""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", TABLE + "1,2\n", 't.csv:5: expected 3 fields, found 2 in "1,2"'),
        ("t.csv", "1,2\n" + BARE, "t.csv:1: expected 3 fields, found 2"),
        ("t.csv", TABLE + "1,2,3,4\n", "t.csv:5: expected 3 fields, found 4"),
        ("t.csv", "a,b\n" + BARE, "t.csv:1: expected 3 fields, found 2"),
        ("t.csv.gz", TABLE + "1,x,2\r\n", 't.csv.gz:5: column "a": expected a number, found "x"'),
        ("t.csv", TABLE + ",1,2\n", 't.csv:5: column "label": expected a label'),
        ("t.csv", TABLE + "#DIV/0!,1,2\n", 'expected a label, found "#DIV/0!"'),
        ("t.csv", TABLE + "1,1e39,2\n", "within the range of float32"),
        ("t.csv", TABLE + '1,"2,3\n0,1,1\n', "t.csv:5: a quote is never closed"),
        ("t.csv", TABLE + '1,"2"x,3\n', "t.csv:5: text follows a closing quote"),
        ("t.csv", TABLE + TABLE, "t.csv:5: the header comes again"),
        ("t.csv", "1,x,3\n" + BARE, 't.csv:1: cannot tell whether "1,x,3" is a header or data'),
        ("t.csv", "0,1,2\n" + BARE, "t.csv:1: cannot tell whether"),
        ("t.csv", "p,q,r\n" + TABLE, "t.csv:2: cannot tell whether"),
        ("t.csv", "1;2.089\n0;512\n", 't.csv:1: cannot tell whether "2.089" has decimals'),
        ("t.csv", "1;0,5\n0;1,5\n1;2.089\n", "t.csv:3: column 1 (from 0): expected a number"),
        ("t.tsv", "1\t2,089\n0\t512\n", "whose comma may mark decimals or thousands"),
        ("t.csv", TABLE.encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("t.csv", TABLE.encode("utf-16") + b"x", "damaged UTF-16"),
        ("t", b"PAR1\x15...", "is a Parquet file: read it with pskv.torch.ShardDataset"),
        ("t.csv", b"PK\3\4...", "is a zip archive"),
        ("s", "1 1:1\r\n\r\n0 2:x\r\n", "s:3: expected index:value"),
        ("s", "1 1:1\n0 2:\n", 'found "2:"'),
        ("s", "1 1:1\n0 2:inf\n", "s:2: expected index:value"),
        ("s", "1 1:1\n0 18446744073709551616:1\n", "below 2^64"),
        ("s", "1 1:1\n0 2:1 3\n", "s:2: expected a value for every index"),
        ("s", "1 1:1\n1,2 2:1\n", "s:2: expected one label"),
        ("s", gzip.compress(b"line\n" * 99)[:-9], "damaged gzip data: the file is cut short"),
        ("s", gzip.compress(b"line\n")[:-8] + bytes(8), "damaged gzip data: incorrect data check"),
        ("s", gzip.compress(b"line\n") + b"junk", "damaged gzip data"),
        ("r.rec", b"text", "does not begin with RecordIO's magic number"),
        ("r.rec", recordio_bytes(bytes(40))[:-4], "offset 0: the record runs past the end"),
        ("r.rec", recordio_bytes(bytes(40)) + bytes(8), "offset 48: expected a record's magic"),
        ("r.rec", recordio_bytes(b"abc"), "does not begin with MXNet's header"),
        ("i", idx_bytes(np.ones((4, 3), "u1"))[:-1], "offset 23: the file is cut short"),
        ("i.gz", idx_bytes(np.ones((4, 3), "u1"))[:-1], "offset 23: the file is cut short"),
        ("i.gz", idx_bytes(np.ones((4, 3), "u1")) + b"x", "goes on past its data"),
        ("i", b"\0\0\x08\x03" + b"\xff" * 12, "damaged header"),
        ("i", b"\0\0\x08\x03\0\0", "cut short within its header"),
        ("i-ubyte", b"<html>", "is not an IDX file"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_damaged_or_unclear_is_refused(tmp_path, name, content, message):
    error = refusal(write(tmp_path / name, content), "--print", "check")
    assert message in error
    assert str(tmp_path / name) in error


def test_an_error_in_a_later_part_has_the_files_line_number(tmp_path):
    path = write(tmp_path / "s", "1 1:1\n" * 9000 + "1 oops\n" + "1 1:1\n" * 9)
    assert "s:9001: " in refusal(path, "--num-parts", 3, "--part-index", 2)
    assert "s:9001: " in refusal(path, "--seed", 1)


def test_a_late_line_break_within_quotes_is_an_error_until_allowed(tmp_path):
    rows = "label,text\n" + ("1," + "x" * 98 + "\n") * 45000 + '0,"a\n1,b"\n'
    path = write(tmp_path / "t.csv", rows)
    assert "t.csv:45002: a quote is still open" in refusal(path, "--num-parts=2", "--part-index=1")
    assert sum(map(int, parts(2, path, "--multiline", "--print", "count"))) == 45001
    assert shard(path, "--print", "count") == b"45001\n"


def test_quoted_fields_agree_with_the_csv_module(tmp_path):
    rng = np.random.default_rng(0)
    pieces = ["a", ",", '"', "\n", "\r\n", "#", " b", ";"]
    rows = [[str(i), "".join(rng.choice(pieces, 5)), "z"] for i in range(300)]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["n", "text", "end"], *rows])
    found = []
    for part in parts(5, tmp_path / "t.csv", "--seed", 3):
        header, *records = csv.reader(part.decode().splitlines(keepends=True))
        assert header == ["n", "text", "end"]
        found += records
    assert sorted(found) == sorted(rows)


def test_files_directories_and_globs(tmp_path):
    for name in ["d/b", "d/B.gz", "d/a/x", "d/.hidden", "d/c[1]"]:
        write(tmp_path / name, f"#{name}\n\n")
    write(tmp_path / "d/_SUCCESS", "")
    assert shard(tmp_path / "d") == b"#d/B.gz\n#d/a/x\n#d/b\n#d/c[1]\n"
    assert shard(tmp_path / "d/c[1]", tmp_path / "d/[bB]*") == b"#d/c[1]\n#d/B.gz\n#d/b\n"
    assert "no file matches" in refusal(tmp_path / "d/*.csv")
    assert "No such file" in refusal(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    mixed = write(tmp_path / "t.csv", TABLE), write(tmp_path / "s", "1 1:1\n")
    assert "t.csv is CSV, but" in refusal(*mixed)
    assert 'no column "b"' in refusal(mixed[0], write(tmp_path / "u.csv", "label,a,c\n1,2,3\n"))
    assert parsed(mixed[0], write(tmp_path / "u.csv", BARE)) == ROWS + ROWS


def test_gzip_members_are_joined(tmp_path):
    path = write(tmp_path / "a", gzip.compress(b"one\ntw") + gzip.compress(b"o\n") + bytes(5))
    assert shard(path) == b"one\ntwo\n"


def test_a_part_must_exist(tmp_path):
    path = write(tmp_path / "a", "x\n")
    assert "must be below num_parts" in refusal(path, "--num-parts", 4, "--part-index", 4)
    assert "needs --part-index" in refusal(path, "--num-parts", 4)


def test_recordio_is_written_back_as_it_was(tmp_path):
    payloads = [b"", MAGIC, b"x" + MAGIC, MAGIC * 2 + b"odd", b"four" + MAGIC + b"more" + MAGIC]
    content = b"".join(map(recordio_bytes, payloads))
    assert b"".join(parts(4, write(tmp_path / "r.rec", content))) == content


def test_recordio_labels_and_index(tmp_path):
    one = recordio_bytes(struct.pack("<IfQQ", 0, 2.5, 7, 0) + MAGIC + b"abc")
    many = recordio_bytes(struct.pack("<IfQQ2f", 2, 0, 2**40, 0, 1, 3))
    write(tmp_path / "r.rec", one + many)
    write(tmp_path / "r.idx", f"8\t{len(one)}\n9\t0\n")
    assert parsed(tmp_path) == ["2.5 id:7 bytes:7", f"1,3 id:{2**40} bytes:0"]
    write(tmp_path / "r.idx", "9\t0\n")
    assert "do not follow one another as" in refusal(tmp_path)
    assert shard(tmp_path, "--ignore-index") == one + many
    write(tmp_path / "r.idx", "9\t0\n8\t4000\n")
    assert "r.idx:2: expected a number and the offset" in refusal(tmp_path)


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "f4", "f8"])
def test_idx_of_every_type(tmp_path, dtype):
    images = (np.arange(42).reshape(7, 2, 3) * 6 - 125).astype(dtype)
    write(tmp_path / "a-images-idx3-ubyte.gz", idx_bytes(images))
    write(tmp_path / "a-labels-idx1-ubyte", idx_bytes(np.arange(7, dtype=dtype)))
    expected = np.column_stack([np.arange(7), images.reshape(7, 6)])
    assert np.array_equal(np.loadtxt(parsed(tmp_path)), expected)
    assert parts(2, tmp_path) == [idx_bytes(images[:3]), idx_bytes(images[3:])]


def cost(*words):
    """The bytes that the command reads, and its peak memory in bytes."""
    script = (
        "import resource, subprocess, sys;"
        "read = lambda: int(open('/proc/self/io').readline().split()[1]);"
        "before = read();"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(read() - before, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
    )
    command = [sys.executable, "-S", "-c", script, "pskv-worker", "shard", *map(str, words)]
    return [int(word) for word in subprocess.check_output(command, timeout=60).split()]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count reads")
def test_a_worker_reads_only_its_share_in_bounded_memory(tmp_path):
    content = (b"x" * 99 + b"\n") * 640_000
    _, idle_memory = cost(write(tmp_path / "small", "x\n"))
    path = write(tmp_path / "large", content)
    for shuffle in [], ["--seed", 1]:
        read, _ = cost(path, "--num-parts", 8, "--part-index", 3, *shuffle)
        assert len(content) / 9 < read < len(content) / 7
    for each in path, write(tmp_path / "large.gz", content):
        for shuffle in [], ["--seed", 1, "--shuffle-bytes", "2M"]:
            assert cost(each, *shuffle)[1] < idle_memory + len(content) / 4


def test_public_libsvm_samples():
    for name, rows in ("heart_scale", 270), ("agaricus.txt.train", 6513):
        path = public_sample(name)
        assert b"".join(parts(7, path)).splitlines() == path.read_bytes().splitlines()
        found = np.array(" ".join(parsed(path)).replace(":", " ").split(), np.float32)
        assert np.array_equal(found, np.array(path.read_text().replace(":", " ").split(), "f4"))
        assert sum(map(int, parts(3, path, "--seed", 1, "--print", "check"))) == rows


def test_public_csv_sample():
    path = public_sample("veterans_lung_cancer.csv")
    expected = np.loadtxt(path, delimiter=",", skiprows=1)
    assert expected.shape == (137, 13)
    assert np.array_equal(np.loadtxt(parsed(path)), expected)


def test_public_recordio_sample():
    path = public_sample("sample.rec")
    assert parsed(path) == [f"{i % 2} id:{i} bytes:{10 * len(f'{i} ')}" for i in range(1, 11)]
    assert b"".join(parts(4, path)) == path.read_bytes()
