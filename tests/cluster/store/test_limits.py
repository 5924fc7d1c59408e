"""At each limit of docs/limits.md things work, and past it comes a refusal in little memory.

Messages are tested in tests/unit/net/test_frames.c, and the number of keys in test_placement.c.
"""

import gzip
import mmap
import os
import resource
import struct
import subprocess

import numpy as np
import pytest

import pskv
from harness import PATIENCE_S

MIB = 1 << 20


def untouched(size, dtype):
    """An array that takes no memory until it is read."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ), dtype)


def test_calls_at_the_limits(cluster, tmp_path):
    def worker(kv):
        # So many that their declarations fill several messages.
        names = [f"{i:05}" + "é" * 253 for i in range(2100)]
        ones = [np.ones((1,) * 16)] * len(names)
        kv.init(names, ones, optimizer=pskv.Adam(lr=0.5, amsgrad=True))
        kv.init_table("t", MIB // 4, init="zeros", optimizer=pskv.Adam(lr=0.5))
        kv.push(names, ones)
        kv.push_rows("t", [2**64 - 1], np.ones((1, MIB // 4), np.float32))
        kv.report(**{f"n{i:062}": i for i in range(32)})
        directory = os.path.join(tmp_path, *["d" * 99] * 40)[:3999] + "d"
        kv.save(directory)
        kv.push(names, ones)
        kv.restore(directory)
        return kv.pull(names[-1]).item(), kv.pull_rows("t", [2**64 - 1])[0, -1]

    assert cluster.run(worker, workers=1) == [pytest.approx((0.5, -0.5))]


def test_calls_past_the_limits(cluster, tmp_path):
    def worker(kv):
        kv.init_table("t", 1)
        too_much = bytes(256 * MIB + 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for call, message in [
            (lambda: kv.init("é" * 256, np.ones(1)), "longer than 511 bytes"),
            (lambda: kv.init("w", np.ones((1,) * 17)), "17 dimensions: the most is 16"),
            (lambda: kv.init("w", untouched(4 * (2**40 + 1), "f4")), r"more than 2\^40 elements"),
            (lambda: kv.init("w", untouched(4 * 2**40, "f4")), "PSKV_SERVER_MEMORY"),
            (lambda: kv.init_table("u", MIB // 4 + 1), "dim must be from 1 to 262144"),
            (lambda: kv.pull_rows("t", untouched(8 * (2**30 + 1), "u8")), r"at most 2\^30 ids"),
            (lambda: kv.allgather(too_much), "at most 256.0 MiB"),
            (lambda: kv.save(tmp_path, too_much), "at most 256.0 MiB"),
            (lambda: kv.restore("d" * 4001), "longer than 4000 bytes"),
            (lambda: kv.report(**{f"n{i}": i for i in range(33)}), "32"),
            (lambda: kv.report(**{"n" * 64: 1}), "63"),
        ]:
            with pytest.raises(pskv.Error, match=message):
                call()
        kv.init("w", np.ones(1))
        assert kv.pushpull("w", np.ones(1)) == 1
        return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)

    assert cluster.run(worker, workers=1)[0] < 32 * MIB


def run(*words, memory_bytes, env=None):
    """The status, and all output. It fails for want of memory past `memory_bytes`."""
    limit = ["prlimit", f"--data={memory_bytes}"]
    done = subprocess.run(
        [*limit, *map(str, words)],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **(env or {})},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )
    return done.returncode, done.stdout + done.stderr


def test_too_many_nodes(tmp_path):
    hosts = tmp_path / "hosts"
    ssh = ["pskv-launch", "-n", 1, "--launcher", "ssh", "-H", hosts, "--dry-run", "true"]
    for content, words, message in [
        ("", ["pskv-launch", "-n", 16385, "--dry-run", "true"], "from 1 to 16384"),
        ("", ["pskv-launch", "-n", 1, "-s", 1025, "--dry-run", "true"], "from 1 to 1024"),
        ("", ["pskv-scheduler", "--num-workers", 16385], "from 1 to 16384"),
        ("", ["pskv-server", "--num-servers", 1025], "from 1 to 1024"),
        ("n[1-9999]-[1-9999]", ssh, "over 65536 hosts"),
        ("a[1-60000]\nb[1-60000]", ssh, "over 65536 hosts"),
        ("#" * (16 * MIB + 1), ssh, "too large"),
    ]:
        hosts.write_text(content)
        status, text = run(*words, memory_bytes=200 * MIB)
        assert status == 2
        assert message in text
    status, text = run("pskv-launch", "-n", 16384, "--dry-run", "true", memory_bytes=200 * MIB)
    assert status == 0
    assert "server 1023" in text
    assert "server 1024" not in text


def repeated(start, unit, mebibytes):
    return gzip.compress(start) + gzip.compress(unit * (MIB // len(unit))) * mebibytes


SLOW = pytest.mark.slow
LONG = "a record is longer than 512.0 MiB"
RECORD_PART = struct.pack("<II", 0xCED7230A, 2 << 29 | MIB - 8) + bytes(MIB - 8)


@pytest.mark.parametrize(
    ("name", "content", "message", "mebibytes"),
    [
        ("lines.txt.gz", (b"", b"x", 8000), LONG, 1200),
        ("wide.csv.gz", (b"", b"1,", 9), "a row has more than 4194304 columns", 200),
        ("images.idx.gz", (struct.pack(">4I", 0x803, 1, 2**15, 2**15), b"\0", 1), "too large", 200),
        pytest.param("line.svm.gz", (b"1 ", b"1:1 ", 8000), LONG, 1200, marks=SLOW),
        pytest.param(
            "quote.csv.gz",
            (b"x,y\n" + b'1,"a\nb"\n' * 300 + b'1,"', b"x" * 1023 + b"\n", 8000),
            "512.0 MiB",
            1200,
            marks=SLOW,
        ),
        pytest.param(
            "parts.rec.gz",
            (struct.pack("<II", 0xCED7230A, 1 << 29), RECORD_PART, 8000),
            "longer than RecordIO allows",
            1200,
            marks=SLOW,
        ),
    ],
    ids=lambda value: value if str(value).endswith(".gz") else "",
)
def test_data_past_the_limits(tmp_path, name, content, message, mebibytes):
    (tmp_path / name).write_bytes(repeated(*content))
    words = ["pskv-worker", "shard", tmp_path / name, "--print", "count"]
    status, text = run(*words, memory_bytes=mebibytes * MIB)
    assert status == 1
    assert name in text
    assert message in text


@SLOW
def test_a_table_of_the_most_columns(tmp_path):
    header = ",".join(["label", *(f"c{i}" for i in range(2**22 - 1))])
    (tmp_path / "wide.csv").write_text(header + "\n" + (",".join("1" * 2**22) + "\n") * 2)
    with pskv.Reader(tmp_path / "wide.csv", num_parts=1, part_index=0) as reader:
        assert [batch.values.sum() for batch in reader.batches(1)] == [2**22 - 1] * 2
