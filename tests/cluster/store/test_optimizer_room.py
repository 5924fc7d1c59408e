"""A change to an optimizer with more state is checked against the servers' memory."""

import signal

import numpy as np
import pytest

import pskv

MIB = 1 << 20
ENV = {"PSKV_SERVER_MEMORY": 8 * MIB}
NO_ROOM = r'no room for the optimizer\'s state of key "[ab]".* server \d.* PSKV_SERVER_MEMORY'


def zeros(mib):
    return np.zeros(int(mib * MIB) // 4, np.float32)


def step(kv, key, mib):
    return set(kv.pushpull(key, zeros(mib) + 1 / kv.num_workers))


@pytest.mark.parametrize("workers, servers", [(1, 1), (2, 2)])
def test_a_rule_that_does_not_fit_changes_no_key(cluster, workers, servers):
    mib = 1.5 * servers

    def worker(kv):
        kv.init(["a", "b"], [zeros(mib)] * 2, optimizer=pskv.SGD(lr=1))
        with pytest.raises(pskv.OutOfMemoryError, match=NO_ROOM):
            kv.set_optimizer(pskv.Adam(), ["a", "b"])
        assert step(kv, "a", mib) == step(kv, "b", mib) == {-1}
        # The refusal took no room, and neither a second worker nor a repeated name counts twice.
        kv.set_optimizer(pskv.SGD(lr=2, momentum=0.5), ["a", "b", "a"])
        assert step(kv, "a", mib) == {-3}
        with pytest.raises(pskv.OutOfMemoryError, match='no room for key "c"'):
            kv.init("c", zeros(2 * mib))

    cluster.run(worker, workers=workers, servers=servers, env=ENV)


def test_tables_leave_the_room_of_a_rule_that_is_yet_to_be_used(cluster):
    ids = np.arange(8 * 1024)

    def worker(kv):
        kv.init("a", zeros(2))
        kv.set_optimizer(pskv.Adam(), "a")
        kv.init("b", zeros(1))
        kv.init_table("t", 256, init="zeros", optimizer=pskv.Add())
        with pytest.raises(pskv.FullError):
            kv.push_rows("t", ids, np.ones((len(ids), 256), np.float32))
            kv.pull_rows("t", ids)
        kv.save("ckpt")

    job = cluster.start(worker, workers=1, env=ENV)
    job.finish()
    part_bytes = sum(part.stat().st_size for part in job.folder.glob("ckpt/*/part-*"))
    assert MIB / 2 < part_bytes - 3 * MIB <= MIB + 64 * 1024


@pytest.mark.parametrize("call", ["init", "set_optimizer"])
def test_rows_count_from_the_moment_that_they_are_made(cluster, call):
    ids = np.arange(5 * 1024)

    def worker(kv):
        kv.init("a", zeros(2), optimizer=pskv.SGD(lr=1))
        kv.init_table("t", 256, init="zeros", optimizer=pskv.Add())
        kv.push_rows("t", ids, np.ones((len(ids), 256), np.float32))
        assert kv.pull_rows("t", ids).all()
        if call == "init":
            with pytest.raises(pskv.OutOfMemoryError, match='no room for key "b"'):
                kv.init("b", zeros(2))
        else:
            with pytest.raises(pskv.OutOfMemoryError, match=NO_ROOM):
                kv.set_optimizer(pskv.Adam(), "a")
        assert step(kv, "a", 2) == {-1}
        kv.save("ckpt")
        kv.restore("ckpt")

    cluster.run(worker, workers=1, env={**ENV, "PSKV_TIMEOUT": 300})


@pytest.mark.parametrize("first", [None, pskv.SGD(lr=1)])
def test_a_restore_that_brings_too_much_state_changes_nothing(tmp_path, monkeypatch, first):
    with pskv.create("local") as kv:
        kv.init("a", zeros(3) + 5, optimizer=first)
        kv.save(tmp_path / "light")
        kv.set_optimizer(pskv.Adam(), "a")
        kv.save(tmp_path / "heavy")
    monkeypatch.setenv("PSKV_SERVER_MEMORY", str(8 * MIB))
    with pskv.create("local") as kv:
        kv.init("a", zeros(3), optimizer=pskv.SGD(lr=1))
        with pytest.raises(pskv.OutOfMemoryError, match=NO_ROOM):
            kv.restore(tmp_path / "heavy")
        assert step(kv, "a", 3) == {-1}
    with pskv.create("local") as kv:
        kv.restore(tmp_path / "light")
        with pytest.raises(pskv.OutOfMemoryError, match=NO_ROOM):
            if first:
                kv.set_optimizer(pskv.Adam(), "a")
            else:
                kv.init("a", zeros(3), optimizer=pskv.Adam())


def test_a_restarted_scheduler_knows_what_it_has_reserved(cluster, tmp_path):
    flags = cluster.flags

    def worker(kv):
        kv.init(["a", "b"], [zeros(1.5)] * 2)
        kv.set_optimizer(pskv.Adam(), "a")
        flags.set("reserved")
        flags.wait("restarted")
        with pytest.raises(pskv.OutOfMemoryError, match=NO_ROOM):
            kv.set_optimizer(pskv.Adam(), "b")
        kv.set_optimizer(pskv.SGD(lr=1, momentum=0.5), "b")

    env = {**ENV, "PSKV_STATE_FILE": tmp_path / "state", "PSKV_LOG": "error"}
    job = cluster.start(worker, workers=1, env=env)
    flags.wait("reserved")
    job.signal("scheduler", signal.SIGKILL)
    job["scheduler"].wait()
    job.start("scheduler")
    flags.set("restarted")
    job.finish()
