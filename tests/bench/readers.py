"""The dataset readers' MB/s: one process, files in the page cache, bytes after decompression.

Each file is about a megabyte of seeded random records, repeated.
"""

import functools
import gzip
import random
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from figures import spread, table


class Sample(NamedTuple):
    path: Path
    records: int
    content_bytes: int
    flags: tuple = ()


def _write(path, size, make_record, header=lambda count: b"", pack=bytes):
    rng = random.Random(0)
    block, records = bytearray(), 0
    while len(block) < 1_000_000:
        block += make_record(rng)
        records += 1
    copies = max(1, size // len(block))
    packed = pack(block)
    with path.open("wb") as file:
        file.write(header(records * copies))
        for _ in range(copies):
            file.write(packed)
    return Sample(path, records * copies, len(block) * copies)


def _line(rng):
    return rng.randbytes(rng.randrange(20, 80)).hex().encode() + b"\n"


def _libsvm_row(rng):
    indices = sorted(rng.sample(range(1_000_000), 30))
    features = " ".join(f"{index}:{rng.random():.4f}" for index in indices)
    return f"{rng.randrange(2)} {features}\n".encode()


def _csv_row(rng):
    values = ",".join(f"{rng.gauss(0, 1):.5f}" for _ in range(30))
    return f"{rng.randrange(2)},{values}\n".encode()


def _click_row(rng):
    categories = ",".join(rng.randbytes(4).hex() for _ in range(26))
    return f"{rng.randrange(2)},{rng.random():.4f},{categories}\n".encode()


def _clicks(folder, size):
    flags = ("--hash-columns", "--header", "no")
    return _write(folder / "a.csv", size, _click_row)._replace(flags=flags)


def _recordio(rng):
    payload = struct.pack("<IfQQ", 0, 1, 0, 0) + rng.randbytes(4 * rng.randrange(500, 1500))
    return struct.pack("<II", 0xCED7230A, len(payload)) + payload


def _idx(folder, size):
    def header(count):
        return struct.pack(">4I", 0x803, count, 28, 28)

    return _write(folder / "images-idx3-ubyte", size, lambda rng: rng.randbytes(784), header)


WRITERS = {
    "lines": lambda folder, size: _write(folder / "a.txt", size, _line),
    "libsvm": lambda folder, size: _write(folder / "a.svm", size, _libsvm_row),
    "libsvm, gzip": lambda folder, size: _write(
        folder / "a.svm.gz", size, _libsvm_row, pack=gzip.compress
    ),
    "CSV": lambda folder, size: _write(folder / "a.csv", size, _csv_row),
    "CSV, hashed": _clicks,
    "RecordIO": lambda folder, size: _write(folder / "a.rec", size, _recordio),
    "IDX": _idx,
}
WAYS = {
    "records": ["--print", "count"],
    "parsed": ["--print", "check"],
    "parsed, shuffled": ["--print", "check", "--seed", "1"],
}


def _mb_per_s(sample, flags):
    command = ["pskv-worker", "shard", sample.path, *sample.flags, *flags]
    start = time.perf_counter()
    count = int(subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=900))
    seconds = time.perf_counter() - start
    if count != sample.records:
        sys.exit(f"{sample.path}: read {count} records of {sample.records}")
    return sample.content_bytes / 1e6 / seconds


def install(options):
    pass


def _samples(options):
    """Yields each format's name and its file, which lasts until the next is asked for."""
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory(prefix="pskv-bench-") as folder:
            yield name, write(Path(folder), options.reader_mb * 1_000_000)


def measure(options):
    """For each format and each way of reading it, the rate of every run."""
    return {
        name: {
            way: [{"mb_per_s": _mb_per_s(sample, flags)} for _ in range(options.repeats or 3)]
            for way, flags in WAYS.items()
        }
        for name, sample in _samples(options)
    }


def cases(options):
    def run(sample, flags):
        return {"ms per MB": 1000 / _mb_per_s(sample, flags)}

    for name, sample in _samples(options):
        for way, flags in WAYS.items():
            yield f"reading {name}, {way}", functools.partial(run, sample, flags)


def present(rates):
    rows = [[name, *(spread(r, "mb_per_s") for r in ways.values())] for name, ways in rates.items()]
    return {"readers": table(["MB/s", *WAYS], rows)}, {}
