"""The tensors that workers give to a save, and read back. Only pskv.torch does that in Python."""

import json
import os
import signal

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import pskv
from checkpoints import output, start_and_stop_saver
from harness import wait_until
from pskv._arrays import Layout


def tensors_of(rank):
    """The last is private. Blocks end within tensors, and hold several."""
    random = np.random.default_rng(rank)
    return {
        f"large{rank}": random.random((1100, 1000)),
        f"empty{rank}": np.zeros((0, 3), np.int32),
        f"small{rank}": random.random(3).astype(np.float16),
        f"private{rank}": random.integers(2**62, size=300_001),
    }


def layouts_and_arrays(tensors):
    return tuple(map(Layout.of_array, tensors, tensors.values())), tuple(tensors.values())


def save(kv, directory, tensors, required=None):
    kv._core.save(
        os.fsencode(directory), b"own", 3, False, *layouts_and_arrays(tensors), 1, required
    )


def assert_reads(kv, directory, expected):
    entries, outs = [], {key: np.empty_like(each) for key, each in expected.items()}
    kv._core.inspect(os.fsencode(directory), False, entries)
    kv._core.read(entries[0], *layouts_and_arrays(outs))
    for key, each in expected.items():
        assert_array_equal(outs[key], each)
    return [each["name"] for each in json.loads(entries[1])], entries[2:]


@pytest.mark.sanitize
@pytest.mark.parametrize(("transport", "servers"), [("auto", 1), ("tcp", 3)])
def test_they_are_keys_of_the_checkpoint_that_take_no_room(cluster, tmp_path, transport, servers):
    ckpt = tmp_path / "ckpt"

    def worker(kv):
        kv.init("w", np.arange(5.0))
        if kv.rank > 0:
            save(kv, ckpt, tensors_of(kv.rank))
        kv.barrier()
        return assert_reads(kv, ckpt, {"w": np.arange(5.0), **tensors_of(2 - kv.rank // 2)})

    env = {"PSKV_TRANSPORT": transport, "PSKV_SERVER_MEMORY": "1M"}
    listed = ["w", *tensors_of(1), *tensors_of(2)], [None, b"own", b"own"]
    assert cluster.run(worker, workers=3, servers=servers, env=env) == [listed] * 3
    assert b"by 3 workers and %d server" % servers in output(cluster, "inspect", ckpt)
    exported = safetensors.numpy.load(output(cluster, "export", ckpt, "-"))
    assert exported.keys() == {key for key in listed[0] if "private" not in key}
    assert_array_equal(exported["large2"], tensors_of(2)["large2"])
    with pskv.create("local") as kv:
        kv.restore(ckpt)
        assert_array_equal(kv.pull("small1"), tensors_of(1)["small1"])
        with pytest.raises(pskv.NoKeyError):
            kv.pull("private1")


@pytest.mark.sanitize
def test_mistakes_and_damage_are_refused_in_every_worker(cluster, tmp_path):
    ckpt, one = tmp_path / "ckpt", np.ones(1)

    def worker(kv):
        with pytest.raises(pskv.MismatchError, match='"a" was given twice'):
            save(kv, ckpt, {"a": one})
        with pytest.raises(pskv.NoKeyError, match='no worker gave tensor "b"'):
            save(kv, ckpt, {str(kv.rank): one}, required="b")
        assert not ckpt.exists()
        kv.barrier()
        save(kv, ckpt, {str(kv.rank): one})
        with pytest.raises(pskv.MismatchError, match="2 elements of float64 that worker 1 wants"):
            assert_reads(kv, ckpt, {"0": np.ones(1 + kv.rank)})
        if kv.rank == 0:
            [part] = ckpt.glob("*/part-8.safetensors")
            part.write_bytes(part.read_bytes()[:-1] + b"!")
        with pytest.raises(pskv.DataError, match=r"part-8\.safetensors is damaged"):
            assert_reads(kv, ckpt, {"0": one})

    cluster.run(worker)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker 1", "server 0"])
def test_a_death_while_they_are_on_their_way(cluster, tmp_path, victim):
    ckpt = tmp_path / "ckpt"
    # More than the 18 MiB that the saver has asked for when it stops at its first block.
    tensors = {"longer": np.arange(3e6), **tensors_of(1)}

    def worker(kv):
        try:
            save(kv, ckpt, tensors if kv.rank else {"own": np.ones(0)})
        except pskv.NoKeyError as error:
            assert not list(ckpt.glob("checkpoint-*"))
            return str(error)
        return assert_reads(kv, ckpt, tensors)[1]

    env = {"PSKV_MIN_WORKERS": 1, "PSKV_REPLICAS": 2, "PSKV_TIMEOUT": 12}
    job = cluster.prepare(worker, servers=2, env=env)
    start_and_stop_saver(job, ckpt, "part-16", call=3)
    wait_until(lambda: job.events("replicated"), "the backups")
    job.signal(victim, signal.SIGKILL)
    job[victim].wait()
    job.signal("worker 0", signal.SIGCONT)
    assert job["worker 0"].wait() == 0
    if victim == "worker 1":
        assert "worker 1 died while its tensors were on their way" in job.results[0]
    else:
        assert job.wait().results == [[b"own", b"own"]] * 2
