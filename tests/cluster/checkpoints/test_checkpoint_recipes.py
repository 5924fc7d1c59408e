"""The programs of docs/checkpoints.md, as they stand there."""

import os
import signal
import sys

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from checkpoints import manuals_recipe, output

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def run_first_recipe(kv, folder, deaths):
    """`deaths` gives the epoch in which a rank's first process dies; -1 is before it restores."""
    epochs = []

    def die_if_due(epoch):
        if deaths.get(kv.rank) == epoch and not kv.restarted:
            os.kill(os.getpid(), signal.SIGKILL)

    def train_one_epoch(kv, epoch):
        die_if_due(epoch)
        epochs.append(epoch)
        kv.pushpull("w", np.ones(1))

    os.chdir(folder)
    kv.init("w", np.zeros(1), optimizer=pskv.Adam())
    die_if_due(-1)
    names = {"kv": kv, "np": np, "pskv": pskv, "w": np.zeros(1), "train_one_epoch": train_one_epoch}
    exec(manuals_recipe("train_one_epoch"), names)
    return epochs, kv.version("w")


def test_the_first_recipe_resumes_after_rank_0_died(cluster, tmp_path):
    env = {"PSKV_MIN_WORKERS": 1}
    cluster.start(lambda kv: run_first_recipe(kv, tmp_path, {0: 2, 1: 7}), env=env).wait()
    assert b"worker 0: was in a barrier, or" in output(cluster, "inspect", tmp_path / "ckpt")
    assert cluster.run(lambda kv: run_first_recipe(kv, tmp_path, {})) == [([7, 8, 9], 10)] * 2


@pytest.mark.parametrize(
    ("deaths", "firsts"), [({1: -1}, [0, 0]), ({0: 4}, [5, 0]), ({0: 4, 1: 4}, [4, 4])]
)
def test_the_first_recipe_repeats_no_epoch_after_a_restart(cluster, tmp_path, deaths, firsts):
    flags = ["--max-restarts", 2]
    job = cluster.launch(lambda kv: run_first_recipe(kv, tmp_path, deaths), flags=flags)
    assert job.finish(quiet=False) == [([*range(first, 10)], 10) for first in firsts]


def test_the_first_recipe_saves_the_end_after_a_death_in_the_last_save(cluster, tmp_path):
    def worker(kv):
        class Mortal:
            def __getattr__(self, name):
                if name == "save" and kv.version("epochs") == 10 and not kv.restarted:
                    os.kill(os.getpid(), signal.SIGKILL)
                return getattr(kv, name)

        run_first_recipe(Mortal(), tmp_path, {})

    cluster.launch(worker, 1, flags=["--max-restarts", 1]).finish(quiet=False)
    with pskv.create("local") as kv:
        kv.restore(tmp_path / "ckpt")
        assert kv.version("w") == 10


def test_the_recipe_for_sigterm_saves_in_one_round(cluster, tmp_path):
    def worker(kv):
        names = {"kv": kv, "np": np}

        def batches():
            for number in range(9):
                names["signalled"] = (kv.rank, number) == (1, 4)
                yield number

        os.chdir(tmp_path)
        recipe = manuals_recipe("signalled").replace("state=...", "state=bytes([batch])")
        names["batches"] = batches()
        exec(recipe, names)
        return kv.restore("ckpt")

    assert cluster.run(worker) == [[b"\4", b"\4"]] * 2


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_the_lookup_in_an_export_gives_each_ids_own_row(cluster, tmp_path, monkeypatch, dtype):
    hashes = np.random.default_rng(0).integers(-(2**63), 2**63, 500)
    used = np.concatenate([hashes, (7 << 56) + 2 * np.arange(500)]).astype(dtype)
    unused = np.array([0, (7 << 56) + 1, -1]).astype(dtype)
    with pskv.create("local") as kv:
        kv.init_table("emb", 4)
        expected = np.concatenate([kv.pull_rows("emb", used), np.zeros((3, 4))])
        kv.save(tmp_path / "ckpt")
    output(cluster, "export", tmp_path / "ckpt", tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "ids": np.concatenate([used, unused])}
    exec(manuals_recipe("load_file"), names)
    assert_array_equal(names["rows"], expected)
