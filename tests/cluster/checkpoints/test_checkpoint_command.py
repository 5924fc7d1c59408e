"""`pskv-worker checkpoint`, with the safetensors package as the reader of its exports."""

import json
import re
import resource

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_array_equal

import pskv
from checkpoints import IDS, declare, output, refusal, train

pytestmark = pytest.mark.sanitize

ODD_KEYS = {
    'größe "#1"\n': np.arange(3, dtype=np.float16),
    "w#0#value": np.arange(5, dtype=np.int32),
    "scalar": np.array(2.5),
}


def save_model(kv, directory):
    declare(kv)
    kv.init(list(ODD_KEYS), list(ODD_KEYS.values()))
    kv.init_table("unused", 2, dtype=np.float64)
    train(kv, 3)
    kv.pull_rows("adam", IDS)
    kv.save(directory, state=b"x" * 10 * kv.rank)
    ids = np.unique(np.append(IDS, np.arange(1000, 1003, dtype=np.uint64)))
    dense = {key: kv.pull(key) for key in ("w", "half", "count", "empty")}
    return {**dense, **ODD_KEYS, "adam.ids": ids, "adam.rows": kv.pull_rows("adam", ids)}


def save_alone(directory, **values):
    with pskv.create("local") as kv:
        for key, value in values.items():
            if value is None:
                kv.init_table(key, 2)
            else:
                kv.init(key, value)
        kv.save(directory)


@pytest.mark.slow
def test_an_export_holds_the_values_however_the_job_was_cut(cluster, tmp_path):
    exports = []
    for servers in 1, 3:
        directory, file = tmp_path / f"ckpt{servers}", tmp_path / "model.safetensors"
        expected, _ = cluster.run(
            lambda kv, to=directory: save_model(kv, to),
            servers=servers,
            env={"PSKV_CHUNK_BYTES": 1024 * servers},
        )
        assert output(cluster, "export", directory, file) == b""
        exports.append(file.read_bytes())
    assert exports[0] == exports[1] == output(cluster, "export", directory, "-")

    loaded = safetensors.numpy.load_file(file)
    assert set(loaded) - set(expected) == {
        "rowwise.ids",
        "rowwise.rows",
        "unused.ids",
        "unused.rows",
    }
    for name, value in expected.items():
        assert_array_equal(loaded[name], value, strict=True)
    assert loaded["unused.rows"].shape == (0, 2)
    header = json.loads(exports[0][8 : 8 + int.from_bytes(exports[0][:8], "little")])
    assert all(header[name]["data_offsets"][0] % loaded[name].itemsize == 0 for name in loaded)

    some = safetensors.numpy.load(output(cluster, "export", directory, "-", "adam", "w", "w"))
    assert sorted(some) == ["adam.ids", "adam.rows", "w"]
    for part in directory.glob("*/*.safetensors"):
        assert safetensors.numpy.load_file(part)

    assert re.fullmatch(
        rf"{directory}/checkpoint-00000001 is whole: 10 keys, [\d.]+ KiB\n",
        output(cluster, "verify", f"{directory}/").decode(),
    )
    first, *lines = output(cluster, "inspect", directory / "checkpoint-00000001").splitlines()
    assert first.endswith(b"Z by 2 workers and 3 servers")
    assert {
        b'key "w": float32 (300, 7), version 3, Adam(lr=0.0025, amsgrad=true)',
        b'key "scalar": float64 (), version 0',
        b'table "adam": float32 (68, 5), version 3, Adam(lr=0.0025, amsgrad=true)',
        b"worker 1: 10 B of state",
    } <= set(lines)


def test_bfloat16_is_exported_as_it_is(cluster, tmp_path):
    value = np.array([1, -2.5, 3e30], ml_dtypes.bfloat16)
    save_alone(tmp_path / "ckpt", b=value)
    [(name, tensor)] = safetensors.deserialize(output(cluster, "export", tmp_path / "ckpt", "-"))
    assert (name, tensor) == ("b", {"dtype": "BF16", "shape": [3], "data": value.tobytes()})


def test_a_failed_export_leaves_the_file_that_was_there(cluster, tmp_path):
    ckpt, out = tmp_path / "ckpt", tmp_path / "out"
    save_alone(ckpt, **{"emb": None, "emb.ids": np.ones(5000), "__metadata__": np.ones(1)})
    out.mkdir()
    file = out / "model"
    file.write_text("before")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    assert 'key "emb" would be written as "emb.ids"' in refusal(cluster, "export", ckpt, file)
    assert "that name is taken" in refusal(cluster, "export", ckpt, file, "__metadata__")
    assert 'no key "emp" (did you mean "emb"?)' in refusal(cluster, "export", ckpt, file, "emp")
    assert f"cannot write {file}: File too large" in refusal(
        cluster, "export", ckpt, file, "emb.ids", preexec_fn=limit_files
    )
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("model", "before")]

    assert "No space left" in refusal(cluster, "export", ckpt, "/dev/full", "emb")
    assert "Is a directory" in refusal(cluster, "export", ckpt, out, "emb")
    part = ckpt / "checkpoint-00000001" / "part-0.safetensors"
    assert "inside the checkpoint" in refusal(cluster, "export", ckpt, part, "emb", status=2)
    output(cluster, "verify", ckpt)


def test_mistakes_on_the_command_line(cluster, tmp_path):
    assert b"checkpoint export DIR FILE" in output(cluster, "--help")
    for words in [], ["list", tmp_path]:
        assert "expected inspect, verify or export" in refusal(cluster, *words, status=2)
    for words in ["export", tmp_path], ["verify"], ["inspect", tmp_path, tmp_path]:
        assert f"expected: checkpoint {words[0]} DIR" in refusal(cluster, *words, status=2)
    assert f"there is no checkpoint in {tmp_path}\n" in refusal(cluster, "verify", tmp_path)
    assert "which does not exist" in refusal(cluster, "verify", tmp_path / "none")
