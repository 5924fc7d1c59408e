"""pskv.mxnet and the RecordIO reader, against MXNet itself. The workers are in mxnet_workers.py."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest

import pskv

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
MAGIC = struct.pack("<I", 0xCED7230A)


@pytest.fixture
def in_mxnet(cluster, tmp_path):
    """Runs a script in MXNet, alone or as a job. Returns its stdout, or stderr if it `fails`."""
    python = Path(os.environ.get("TEST_MXNET_PREFIX", "/nonexistent")) / "bin/python"
    if not python.exists():
        pytest.skip("needs MXNet in TEST_MXNET_PREFIX, which tests/run --all installs")
    # Only the package is lent: our NumPy is too new for MXNet.
    (tmp_path / "lent").mkdir()
    (tmp_path / "lent/pskv").symlink_to(Path(pskv.__file__).parent)
    env = {"PYTHONPATH": tmp_path / "lent", "OMP_NUM_THREADS": 1, "MXNET_SUBGRAPH_VERBOSE": 0}

    def run(*arguments, workers=None, flags=(), fails=False):
        if workers is None:
            job = cluster.alone([python, *arguments], env=env)
        else:
            job = cluster.launch([python, *arguments], workers, 2, env, flags)
        if fails:
            assert job["launcher"].wait() == 1
            return job.stderr
        job.finish()
        return job["launcher" if workers else "worker 0"].stdout

    return run


def test_training_and_calls_give_what_mxnet_gives(in_mxnet):
    printed = in_mxnet(HERE / "mxnet_workers.py", "job", workers=3)
    assert printed.count("every check passed") == 3


@pytest.mark.parametrize("flags", [[], ["--min-workers", 1]], ids=["plain", "outlives deaths"])
def test_a_worker_that_ends_early_fails_the_job(in_mxnet, flags):
    errors = in_mxnet(HERE / "mxnet_workers.py", "uneven", workers=2, flags=flags, fails=True)
    assert 'kvstore "dist_sync" ends in worker 0 with a model that lacks' in errors
    assert "AssertionError" not in errors


def test_the_gluon_example(in_mxnet):
    printed = in_mxnet(HERE.parents[2] / "docs/examples/gluon_mlp.py", workers=2)
    assert float(printed.split()[-1]) > 0.95


def test_recordio_written_by_mxnet_reads_back(in_mxnet, tmp_path):
    rng = np.random.default_rng(0)
    # MXNet cuts a record into parts wherever the magic number lies at a multiple of 4.
    payloads = [MAGIC, MAGIC * 3, MAGIC + b"tail", b"head" + MAGIC, b"x" + MAGIC, b"", b"odd"]
    payloads += [MAGIC.join(rng.bytes(4 * n) for n in rng.integers(50, size=3)) for _ in range(40)]
    payloads += [rng.bytes(size) for size in rng.integers(3000, size=40)] + [rng.bytes(1 << 20)]
    (tmp_path / "payloads.json").write_text(json.dumps([each.hex() for each in payloads]))
    in_mxnet(HERE / "mxnet_workers.py", "records", tmp_path)

    written = (tmp_path / "plain.rec").read_bytes()
    words = np.frombuffer(written, "<u4")
    flags = words[1:][words[:-1] == 0xCED7230A] >> 29
    assert set(flags) == {0, 1, 2, 3}, "whole records, and first, middle and last parts"

    for name in ("plain.rec", "indexed.rec"):
        for parts in (1, 5):
            shards = [
                pskv.Reader(tmp_path / name, num_parts=parts, part_index=part)
                for part in range(parts)
            ]
            assert sorted(record for shard in shards for record in shard) == sorted(payloads)
        assert list(pskv.Reader(tmp_path / name)) == payloads
    keyed = {record.key: record.data for record in pskv.Reader(tmp_path / "indexed.rec").records()}
    assert keyed == {1000 - i: payload for i, payload in enumerate(payloads)}

    numbers = np.arange(len(payloads))
    for name, labels in (("label.rec", numbers), ("labels.rec", np.c_[numbers, -numbers])):
        [batch] = pskv.Reader(tmp_path / name).batches(1000)
        assert batch.data == payloads
        assert np.array_equal(batch.labels, labels)
        assert np.array_equal(batch.ids, 7 * numbers)
