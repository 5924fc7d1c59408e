"""An export describes its keys, and an observer reads from it what it reads from the checkpoint."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_array_equal

import pskv
from checkpoints import output, refusal

pytestmark = pytest.mark.sanitize

TABLES = {
    "normal": {"dim": 7, "init": "normal", "std": 0.1, "seed": 2**63 + 1},
    "bounded": {"dim": 3, "dtype": np.float16, "init": "normal", "std": 2, "rows": 5000},
    "zeros if missing": {"dim": 2, "init": "normal", "std": 1, "missing": "zeros"},
    "brief": {"dim": 1, "dtype": np.float64, "init": "normal", "std": 1, "ttl": 1, "min_count": 2},
    "wide": {"dim": 300, "dtype": ml_dtypes.bfloat16},
}
DENSE = {
    "w": np.arange(100_003, dtype=np.float32),
    'größe "#1"\n': np.arange(3, dtype=np.float16),
    "normal.ids.rows": np.array(2**60),
    "empty": np.zeros((0, 2), np.int32),
}


def save_model(kv, directory):
    kv.init(list(DENSE), list(DENSE.values()))
    kv.init_table("unused", 2, init="normal", std=1)
    rng = np.random.default_rng(0)
    for name, options in TABLES.items():
        kv.init_table(name, optimizer=pskv.Adam(), **options)
        for _ in range(3):
            gradients = rng.normal(size=(1001, options["dim"]))
            ids = rng.permutation(3000)[:1001]
            kv.push_rows(name, ids, gradients.astype(options.get("dtype", np.float32)))
    kv.save(directory)


def all_reads(path):
    with pskv.attach(checkpoint=path) as kv:
        reads = {name: kv.pull_rows(name, np.arange(5000)) for name in [*TABLES, "unused"]}
        reads.update({name: kv.pull(name) for name in DENSE})
        return {name: (value, kv.version(name)) for name, value in reads.items()}


def metadata_of(file):
    with safetensors.safe_open(file, "numpy") as opened:
        return opened.metadata()


@pytest.fixture
def small(cluster, tmp_path):
    with pskv.create("local") as kv:
        kv.init("w", np.arange(3, dtype=np.float16))
        kv.init_table("t", 3, init="normal", std=0.5, seed=7)
        kv.pull_rows("t", [9, 2**40])
        kv.save(tmp_path / "ckpt")
    output(cluster, "export", tmp_path / "ckpt", tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def refused(path):
    with pytest.raises(pskv.DataError) as caught:
        pskv.attach(checkpoint=path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def test_an_observer_reads_the_same_from_an_export_as_from_its_checkpoint(cluster, tmp_path):
    ckpt, file = tmp_path / "ckpt", tmp_path / f"a name of any length{'!' * 60}"
    env = {"PSKV_CHUNK_BYTES": 10_000}
    cluster.run(lambda kv: save_model(kv, ckpt), workers=1, servers=2, env=env)
    output(cluster, "export", ckpt, file)
    expected, found = all_reads(ckpt), all_reads(file)
    for name, (value, version) in expected.items():
        assert_array_equal(found[name][0], value, strict=True)
        assert found[name][1] == version
    assert found["normal"][0][4000:].all() and not found["zeros if missing"][0][4000:].any()

    output(cluster, "export", ckpt, file, "bounded")
    with pskv.attach(checkpoint=file) as kv:
        assert_array_equal(kv.pull_rows("bounded", np.arange(5000)), expected["bounded"][0])
        with pytest.raises(ValueError, match="5000"):
            kv.pull_rows("bounded", [5000])
        with pytest.raises(pskv.NoKeyError):
            kv.pull("w")


def test_the_metadata_describes_each_key(cluster, small):
    metadata = metadata_of(small)
    assert json.loads(metadata.pop("pskv.key.w")) == {
        "kind": "dense",
        "dtype": "float16",
        "shape": [3],
        "version": 0,
    }
    assert json.loads(metadata.pop("pskv.key.t")) == {
        "kind": "table",
        "dtype": "float32",
        "shape": [3],
        "version": 0,
        "init": "normal",
        "std": 0.5,
        "seed": "7",
        "rows": "0",
        "missing": "init",
    }
    # Exports that have been handed out depend on how the checksum is worked out.
    assert metadata == {"format": "pt", "pskv.export": "1", "pskv.checksum": "7530605de87bc002"}
    assert output(cluster, "inspect", small).decode().splitlines()[1:] == [
        'table "t": float32 (2, 3), version 0',
        'key "w": float16 (3,), version 0',
    ]
    assert b"is whole: 2 keys" in output(cluster, "verify", small)
    assert "is an export already" in refusal(cluster, "export", small, "-", status=2)


def test_another_writer_may_lay_an_export_out_again_but_not_change_it(small):
    tensors, metadata = safetensors.numpy.load_file(small), metadata_of(small)

    def write(tensors, **changes):
        given = {name: text for name, text in {**metadata, **changes}.items() if text}
        safetensors.numpy.save_file(tensors, small, given)
        return small

    with pskv.attach(checkpoint=write({**tensors, "more": np.ones(3)}, licence="MIT")) as kv:
        assert_array_equal(kv.pull_rows("t", [9, 2**40]), tensors["t.rows"])
    rows = tensors["t.rows"]
    assert "checksum" in refused(write({**tensors, "t.rows": rows[::-1].copy()}))
    assert "checksum" in refused(write(tensors, **{"pskv.key.w": None}))
    assert "checksum" in refused(write(tensors, **{"pskv.checksum": None}))
    assert 'key "w" is wrong' in refused(write(tensors, **{"pskv.key.w": "[]"}))
    assert "use a later pskv" in refused(write(tensors, **{"pskv.export": "2"}))
    for other in rows[:1], rows.astype(np.float16), rows.view(np.int32):
        assert 'tensor "t.rows"' in refused(write({**tensors, "t.rows": other}))
    assert 'tensor "t.ids" is missing' in refused(write({"t.rows": rows, "w": tensors["w"]}))


def test_damage_to_an_export_is_refused_or_changes_no_read(small):
    def reads():
        with pskv.attach(checkpoint=small) as kv:
            return kv.pull("w").tobytes(), kv.pull_rows("t", [9, 2**40, 5]).tobytes()

    whole, expected = small.read_bytes(), reads()
    values_start = 8 + int.from_bytes(whole[:8], "little")
    for place in [*range(0, values_start, 3), *range(values_start, len(whole))]:
        small.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            assert reads() == expected and place < values_start
        except pskv.DataError as error:
            assert str(small) in str(error)
    for size in 20, values_start, len(whole) - 1:
        small.write_bytes(whole[:size])
        assert "ends too soon" in refused(small)
    small.write_bytes(whole + b"\n")
    assert f"its header says {len(whole)}" in refused(small)


def test_other_files_are_not_taken_for_exports(cluster, small, tmp_path):
    folder = tmp_path / "ckpt" / "checkpoint-00000001"
    assert "not a safetensors file" in refused(folder / "manifest.json")
    assert "does not describe any keys" in refused(folder / "part-0.safetensors")
    safetensors.numpy.save_file({"w": np.ones(3)}, small)
    assert "does not describe any keys" in refused(small)
    assert "checkpoint export` writes one" in refusal(cluster, "verify", small)
    small.write_bytes(b"")
    assert "it is empty" in refused(small)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refused(tmp_path / "pipe")
