"""A position in files that were copied or edited after it was saved."""

import gzip
import json
import os
import random
import re
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import pskv
from data_files import idx_bytes, recordio_bytes, write

pytestmark = pytest.mark.sanitize

STORED = Path(__file__).parents[1] / "stored/trainer-format-1"
COUNT, PARTS = 2400, 3
FORMATS = {
    "a.txt": b"\n".join,
    "a.csv": lambda records: b"\n".join([b"label", *records]),
    "a.txt.gz": lambda records: gzip.compress(b"\n".join(records), 0, mtime=0),
    "a.rec": lambda records: b"".join(map(recordio_bytes, records)),
    "a-ubyte": lambda records: idx_bytes(np.frombuffer(b"".join(records), "u1").reshape(-1, 500)),
}


def record(number):
    """The files are over 1 MiB, so that a position has only a sample of their bytes."""
    return b"%0250d" % number + b"0" * 250


def overwrite(path, content):
    """Keeps the size and the time of modification, as `cp -p` may."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        assert path.write_bytes(content) == before.st_size
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit(records, rng, given, name):
    """Changes few records, mostly at the border of a shard or where a reader has stopped."""
    edited = list(records)
    near = [COUNT // 3, 2 * COUNT // 3, rng.randrange(COUNT), *(int(g[-1][:250]) for g in given)]
    at = min(max(rng.choice(near) + rng.randrange(-2, 2), 0), COUNT - 4)
    kind = rng.randrange(3 if name == "a-ubyte" else 4)
    if kind == 0:
        edited[at] = record(COUNT)
    elif kind == 1:
        edited.insert(at + 2, edited.pop(at))
    elif kind == 2:
        other = rng.randrange(COUNT)
        edited[at], edited[other] = edited[other], edited[at]
    else:
        edited[at], edited[at + 2] = edited[at][:-200], edited[at + 2] + b"0" * 200
    return edited


@pytest.mark.parametrize("name", FORMATS)
def test_no_edit_makes_restored_readers_repeat_skip_or_split_a_record(tmp_path, name):
    path, records, accepted = tmp_path / name, [record(i) for i in range(COUNT)], 0

    def readers(seed):
        options = {"seed": seed if seed % 2 else None, "shuffle_bytes": 100_000}
        options |= {"header": True} if name == "a.csv" else {}
        return [pskv.Reader(path, num_parts=PARTS, part_index=i, **options) for i in range(PARTS)]

    for seed in range(16):
        rng = random.Random(seed)
        path.write_bytes(FORMATS[name](records))
        saved = readers(seed)
        given = [list(islice(reader, rng.randrange(1, 700))) for reader in saved]
        positions = [reader.save() for reader in saved]
        edited = edit(records, rng, given, name) if seed > 1 else records
        overwrite(path, FORMATS[name](edited))
        found = []
        for reader, position, before in zip(readers(seed), positions, given):
            try:
                reader.restore(position)
            except pskv.MismatchError:
                assert edited != records, f"seed {seed}"
                found += reader  # a refusal leaves it at the start
            else:
                accepted += edited != records
                found += [*before, *reader]
        assert sorted(found) == sorted(edited), f"seed {seed}"
    assert accepted or name.endswith(".gz")  # whose own checksum is in the sample


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def test_only_files_that_were_touched_are_read_again(tmp_path):
    records = [record(i) for i in range(COUNT)]
    path = write(tmp_path / "a.txt", b"\n".join(records))
    reader = pskv.Reader(path)
    assert len(list(islice(reader, 2000))) == 2000
    copy = shutil.copy(path, tmp_path / "b.txt")
    os.utime(copy, (1, 1))
    for at, (name, reads_again) in enumerate([(path, False), (copy, True), (copy, False)], 2000):
        position, reader, before = reader.save(), pskv.Reader(name), bytes_read()
        reader.restore(position)
        assert (bytes_read() - before > 1_000_000) == reads_again
        assert next(iter(reader)) == records[at]


def test_a_refusal_leaves_the_reader_where_it_was(tmp_path):
    records = [record(i) for i in range(COUNT)]
    path = write(tmp_path / "a.txt", b"\n".join(records))
    reader = pskv.Reader(path, seed=1)
    list(reader)
    position = reader.save()
    records[40] = record(COUNT)
    overwrite(path, b"\n".join(records))
    reader, twin = (pskv.Reader(path, seed=1, epoch=3) for _ in range(2))
    assert list(islice(reader, 9)) == list(islice(twin, 9))
    with pytest.raises(pskv.MismatchError, match="the files have changed"):
        reader.restore(position)
    assert reader.save() == twin.save()
    assert list(reader) == list(twin)


def test_a_reader_that_went_on_from_a_stored_position_saves_one_for_a_copy(tmp_path):
    shutil.copytree(STORED / "parts", tmp_path / "parts")
    for saved in json.loads((STORED / "positions.json").read_text()).values():
        position, rest = bytes.fromhex(saved["position"]), []
        for folder, count in [(STORED, 2), (tmp_path, None)]:
            reader = pskv.Reader(folder / "parts", num_parts=2, part_index=1, seed=saved["seed"])
            reader.restore(position)
            rest += islice(reader, count)
            position = reader.save()
        assert [each.decode() for each in rest] == saved["rest"]
