"""`pskv-worker checkpoint` on checkpoints that have layers of changes."""

import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import pskv
from checkpoints import output, refusal

pytestmark = pytest.mark.sanitize

TTL, DIM, LAYERS = 6, 24, 8


class Model:
    """A table under SGD with a rate of 1, whose rows expire."""

    def __init__(self):
        self.rows, self.used, self.version = {}, {}, 0

    def push(self, ids, gradients):
        self.version += 1
        for each, gradient in zip(ids.tolist(), gradients):
            self.rows[each] = self.rows.get(each, 0) - gradient
            self.used[each] = self.version
        self.delete([each for each in self.rows if self.version - self.used[each] >= TTL])

    def delete(self, ids):
        for each in ids:
            self.rows.pop(each, None)

    def tensors(self, name):
        ids = sorted(self.rows)
        rows = np.array([self.rows[each] for each in ids], np.float32)
        return {f"{name}.ids": np.array(ids, np.uint64), f"{name}.rows": rows}


def save_layers(kv, directory):
    """Returns what the export of each checkpoint should have."""
    rng, model, expected = np.random.default_rng(0), Model(), []
    kv.init("ballast", np.zeros(1_000_000, np.float32))
    kv.init("w", np.zeros(3, np.float32), optimizer=pskv.Add())
    kv.init_table("t", DIM, init="zeros", optimizer=pskv.SGD(1), ttl=TTL)
    known = rng.integers(0, 2**64, 3000, np.uint64)
    for layer in range(LAYERS + 1):
        ids = rng.choice(known, 400 if layer else 2500, replace=False)
        gradients = rng.integers(-9, 9, (len(ids), DIM)).astype(np.float32)
        # Some of the deleted come back in the same layer, and some of the pushed go in it.
        before, after = (known[:200], ids[:20]) if layer % 2 else (known[:0], ids[:0])
        kv.delete_rows("t", before)
        kv.push_rows("t", ids, gradients)
        kv.delete_rows("t", after)
        model.delete(before.tolist())
        model.push(ids, gradients)
        model.delete(after.tolist())
        if layer % 3 == 1:
            kv.push("w", np.ones(3, np.float32))
        kv.save(directory, keep=LAYERS + 1)
        expected.append({**model.tensors("t"), "w": np.full(3, (layer + 2) // 3, np.float32)})
    kv.save(directory.with_name("full"))
    return expected


def test_an_export_follows_deletions_and_expiry_through_the_layers(cluster, tmp_path):
    ckpt = tmp_path / "ckpt"
    [expected] = cluster.run(lambda kv: save_layers(kv, ckpt), workers=1, servers=2)
    assert len(expected[-1]["t.ids"]) < len(expected[0]["t.ids"]) - 500, "rows have expired"
    for layers, (checkpoint, tensors) in enumerate(zip(sorted(ckpt.glob("checkp*")), expected)):
        found = safetensors.numpy.load(output(cluster, "export", checkpoint, "-", "t", "w"))
        assert sorted(found) == sorted(tensors)
        for name, tensor in tensors.items():
            assert_array_equal(found[name], tensor, strict=True)
        text = output(cluster, "inspect", checkpoint).decode()
        assert f"\n  {len(tensors['t.ids'])} rows, " in text
        changes = ", ".join([r"[\d.]+ KiB"] * layers)
        chain = rf"\nlayers: [\d.]+ MiB in full, then changes of {changes}\n"
        assert re.search(chain, text) if layers else "layers" not in text.partition("\n")[2]
    file = tmp_path / "model"
    output(cluster, "export", ckpt, file)
    assert file.read_bytes() == output(cluster, "export", tmp_path / "full", "-")
    output(cluster, "verify", file)


def test_a_file_of_any_layer_that_is_missing_damaged_or_misplaced_is_named(cluster, tmp_path):
    def save(directory, value):
        with pskv.create("local") as kv:
            kv.init_table("t", 8, init="zeros", optimizer=pskv.SGD(1))
            for ids in np.arange(20_000), np.arange(10), np.arange(10):
                kv.push_rows("t", ids, np.full((len(ids), 8), value, np.float32))
                kv.save(directory)
        return directory / "checkpoint-00000003"

    own, other = save(tmp_path / "ckpt", 1), save(tmp_path / "other", 2)
    file, names = tmp_path / "model", ["part-0", "changes-1-0", "changes-2-0"]
    file.write_text("before")
    for number, name in enumerate(names):
        path = own / f"{name}.safetensors"
        whole = path.read_bytes()
        for data in (
            None,
            whole[:-1],
            whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:],
            (other / path.name).read_bytes(),
            (own / f"{names[number - 2]}.safetensors").read_bytes(),
            (own / f"{names[number - 1]}.safetensors").read_bytes(),
        ):
            path.unlink(missing_ok=True)
            if data:
                path.write_bytes(data)
            for words in ["verify", own], ["export", own, "-"], ["export", own, file]:
                message = refusal(cluster, *words)
                assert f"{path} is {'damaged' if data else 'missing'}" in message
                assert "To go back to the one before" in message
            if not data or len(data) != len(whole):
                assert str(path) in refusal(cluster, "inspect", own)
        path.write_bytes(whole)
    assert [each.read_text() for each in tmp_path.glob("model*")] == ["before"]
    shutil.copytree(own, tmp_path / "copy")
    shutil.rmtree(tmp_path / "ckpt")
    assert b"is whole" in output(cluster, "verify", tmp_path / "copy")


def spread_ids(kind, count):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 2**64, count, np.uint64)
    if kind == "of every size":
        ids >>= rng.integers(0, 64, count, np.uint64)
    if kind == "two clusters":
        ids = (ids >> np.uint64(63) << np.uint64(63)) + np.arange(count, dtype=np.uint64)
    if kind == "rising":
        ids = np.arange(count, dtype=np.uint64)
    ids = np.unique(np.append(ids, np.array([0, 2**64 - 1], np.uint64)))
    return ids if kind == "rising" else rng.permutation(ids)


@pytest.mark.parametrize(
    ("kind", "count", "dim"),
    [
        ("random", 100_000, 33),
        ("of every size", 100_000, 1),
        ("two clusters", 50_000, 3),
        ("rising", 40_000, 64),
        ("random", 2000, 2500),
        ("random", 3, 2**18),
    ],
)
def test_rows_are_sorted_whatever_their_ids_and_width(cluster, tmp_path, kind, count, dim):
    ids = spread_ids(kind, count)
    rows = np.random.default_rng(1).random((len(ids), dim), np.float32)
    with pskv.create("local") as kv:
        kv.init_table("t", dim, init="zeros", optimizer=pskv.SGD(1))
        kv.init_table("u", 1, init="zeros", optimizer=pskv.SGD(1))
        kv.push_rows("t", ids, -rows)
        kv.push_rows("u", [5], np.float32([[-2]]))
        kv.save(tmp_path / "ckpt")
    output(cluster, "export", tmp_path / "ckpt", tmp_path / "model")
    found = safetensors.numpy.load_file(tmp_path / "model")
    assert_array_equal(found["t.ids"], np.sort(ids))
    assert_array_equal(found["t.rows"], rows[np.argsort(ids)])
    assert (found["u.ids"].tolist(), found["u.rows"].tolist()) == ([5], [[2]])
    output(cluster, "verify", tmp_path / "model")
