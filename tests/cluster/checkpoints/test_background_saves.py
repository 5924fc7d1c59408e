"""Saves that go on beside training."""

import contextlib
import itertools
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import pskv
from checkpoints import build_file_faults, in_own_mounts
from harness import wait_until
from saved_tables import contents, dense_contents, newest
from surviving import ENV, await_event, await_new_backups

ROWS, DIM = 30_000, 16


def declare(kv):
    kv.init("w", np.zeros(200_000, np.float32), optimizer=pskv.Adam())
    kv.init_table("plain", DIM, optimizer=pskv.Adam())
    kv.init_table("brief", DIM, optimizer=pskv.Adagrad(), ttl=4, min_count=2, dtype="float16")


def step(kv, rows=ROWS):
    random = np.random.default_rng([kv.version("w"), kv.rank])
    kv.push("w", random.normal(size=200_000).astype(np.float32))
    for table, dtype in ("plain", np.float32), ("brief", np.float16):
        ids = random.choice(2 * ROWS, rows)
        kv.push_rows(table, ids, random.normal(size=(rows, DIM)).astype(dtype))
    kv.pull("w")


def saved(directory):
    return contents(directory), dense_contents(directory)


def faults(tmp_path, kind, at, name=".pskv-draft-"):
    """The settings under which a fault strikes at calls on the files of `ckpt`."""
    env = {"FAULT": kind, "FAULT_AT": at, "FAULT_NAME": name, "FAULT_FOLDER": tmp_path / "ckpt"}
    return {**env, "FAULT_LOG": tmp_path / "calls", "LD_PRELOAD": build_file_faults(tmp_path)}


def holding(tmp_path, name=".pskv-draft-"):
    """Those under which a save writes nothing while the file `hold` exists."""
    return faults(tmp_path, "hold", tmp_path / "hold", name)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("changes", [False, True])
def test_it_equals_a_blocking_save_of_its_instant(cluster, tmp_path, shared, changes):
    def worker(kv):
        declare(kv)
        for _ in range(3):
            step(kv)
        if changes:
            kv.save(tmp_path / "ckpt")
            step(kv, 300)
        kv.save(tmp_path / "blocking", state=b"%d" % kv.rank)
        (tmp_path / "hold").touch()
        ticket = kv.save_async(tmp_path / "ckpt", state=b"%d" % kv.rank)
        for turn in range(6):
            step(kv)
            kv.delete_rows("plain", np.arange(turn, ROWS, 7))
            kv.set_optimizer(pskv.SGD(momentum=0.5), ["w", "plain"])
        assert not ticket.done()
        kv.barrier()
        (tmp_path / "hold").unlink(missing_ok=True)
        ticket.wait()
        return kv.restore(tmp_path / "ckpt")

    job = cluster.prepare(worker, servers=2)
    for name in "scheduler", *job.workers:
        job.start(name, holding(tmp_path) if name == "worker 0" else None)
    for rank, name in enumerate(job.servers):
        words = ["pskv-server"] if shared else in_own_mounts(tmp_path / "ckpt", ["pskv-server"])
        job.spawn(name, words, {"DMLC_ROLE": "server", "DMLC_SERVER_ID": rank})
    assert job.finish() == [[b"0", b"1"]] * 2
    assert saved(tmp_path / "ckpt") == saved(tmp_path / "blocking")


@pytest.mark.sanitize
@pytest.mark.parametrize("replicas", [1, 2])
def test_saves_that_race_with_training(cluster, tmp_path, replicas):
    def worker(kv):
        declare(kv)
        for turn in range(6):
            step(kv, ROWS if turn % 3 == 0 else 200)
            kv.save(tmp_path / f"blocking-{turn}")
            ticket = kv.save_async(tmp_path / "ckpt", keep=6)
            for _ in range(3):
                step(kv, 200)
                kv.delete_rows("plain", np.arange(turn, ROWS, 500))
        ticket.wait()

    cluster.run(worker, servers=2, env={"PSKV_REPLICAS": replicas, "PSKV_CHUNK_BYTES": "16K"})
    for turn in reversed(range(6)):
        assert saved(tmp_path / "ckpt") == saved(tmp_path / f"blocking-{turn}")
        shutil.rmtree(newest(tmp_path / "ckpt"))


def count(kv):
    kv.init("count", np.zeros(100_000), optimizer=pskv.Add())
    kv.init_table("t", 64, init="zeros", optimizer=pskv.Add())


def add_one(kv):
    kv.push("count", np.full(100_000, 1 / kv.num_workers))
    kv.push_rows("t", np.arange(5000), np.full((5000, 64), 1 / kv.num_workers, np.float32))


def counted(directory):
    with pskv.attach(checkpoint=directory) as kv:
        [value] = {
            *np.unique(kv.pull("count")),
            *np.unique(kv.pull_rows("t", np.arange(5000), create=False)),
        }
    return value


@pytest.mark.sanitize
@pytest.mark.parametrize("then", ["save", "save_async", "restore", "close"])
def test_what_comes_next_waits_for_it(cluster, tmp_path, then):
    ckpt = tmp_path / "ckpt"

    def worker(kv):
        count(kv)
        add_one(kv)
        kv.save_async(ckpt)
        add_one(kv)
        getattr(kv, then)(*[ckpt] * (then != "close"))
        assert (ckpt / "checkpoint-00000001").exists()

    cluster.run(worker)
    assert counted(ckpt / "checkpoint-00000001") == 1
    assert counted(ckpt) == (2 if "save" in then else 1)


@pytest.mark.parametrize("where", ["wait", "barrier", "save", "close"])
def test_a_failure_is_raised_once_in_every_worker(cluster, tmp_path, where):
    def worker(kv):
        count(kv)
        add_one(kv)
        ticket = kv.save_async(tmp_path / "ckpt")
        if where == "barrier":
            wait_until(ticket.done, "the save to fail")
        with pytest.raises(pskv.SystemCallError, match="No space left on device"):
            {"wait": ticket.wait, "save": lambda: kv.save(tmp_path / "other")}.get(
                where, lambda: getattr(kv, where)()
            )()
        if where != "close":
            kv.barrier()
            kv.save_async(tmp_path / "ckpt").wait()

    cluster.start(worker, env=faults(tmp_path, "full", 2, "part-3")).finish(quiet=False)
    if where != "close":
        assert counted(tmp_path / "ckpt") == 1


def test_training_waits_where_the_budget_has_no_room_for_the_instant(cluster, tmp_path):
    rows, hold = 200_000, tmp_path / "hold"

    def worker(kv):
        kv.init_table("t", 64, init="zeros", optimizer=pskv.Add())
        for turn in range(2):
            for done, ids in enumerate(np.split(np.arange(rows), 100)):
                kv.push_rows("t", ids, np.ones((len(ids), 64), np.float32))
                kv.pull_rows("t", [0])
                (tmp_path / f"done-{turn}-{done}").touch()
            if turn == 0:
                hold.touch()
                ticket = kv.save_async(tmp_path / "ckpt")
        ticket.wait()
        kv.restore(tmp_path / "ckpt")
        return np.unique(kv.pull_rows("t", np.arange(0, rows, 7))).tolist()

    job = cluster.start(worker, workers=1, env={**holding(tmp_path), "PSKV_SERVER_MEMORY": "96M"})
    wait_until((tmp_path / "done-1-10").exists, "training to go on")
    with pytest.raises(AssertionError):
        wait_until((tmp_path / "done-1-99").exists, "it to outrun its memory", timeout_s=1)
    hold.unlink()
    assert job.finish() == [[1]]


@pytest.mark.parametrize("victim", ["scheduler", "server 1", "worker 0", "worker 1"])
@pytest.mark.parametrize("name", [".pskv-draft-", "part-9", "manifest.json"])
def test_a_job_that_survives_a_death_in_a_save(cluster, tmp_path, victim, name):
    """The save may be lost, but then nobody is told that it was made."""
    flags, ckpt, hold = cluster.flags, tmp_path / "ckpt", tmp_path / "hold"

    def worker(kv):
        count(kv)
        add_one(kv)
        kv.save(ckpt, keep=1)
        add_one(kv)
        hold.touch()
        ticket = kv.save_async(ckpt, keep=1)
        add_one(kv)
        kv.barrier()
        flags.set(f"saving {kv.rank}")
        try:
            ticket.wait()
            assert counted(ckpt) == 2
        except pskv.SkippedError:
            assert counted(ckpt) in (1, 2)
        with contextlib.suppress(pskv.SetbackError):
            kv.barrier()
        kv.save_async(ckpt, keep=1).wait()

    env = {**ENV, **holding(tmp_path, name), "PSKV_REPLICAS": 2, "PSKV_MIN_WORKERS": 1}
    job = cluster.start(worker, servers=2, env={**env, "PSKV_STATE_FILE": tmp_path / "state"})
    flags.wait("saving 0", "saving 1")
    job.signal(victim, signal.SIGKILL)
    job[victim].wait()
    if victim == "scheduler":
        job.start(victim)
    hold.unlink()
    job.wait()
    assert {job[each].status for each in job.workers if each != victim} == {0}
    assert counted(ckpt) == 3
    assert [path.name for path in ckpt.iterdir()] == [newest(ckpt).name]


def test_a_part_is_fetched_anew_when_its_server_dies(cluster, tmp_path):
    """Server 1's new backups do not know what has changed, so their parts have other bytes."""
    flags, ckpt, ids = cluster.flags, tmp_path / "ckpt", np.arange(64_000)

    def worker(kv):
        kv.init_table("t", 256, init="normal", optimizer=pskv.Add())
        ones = np.ones((len(ids), 256), np.float32)
        kv.push_rows("t", ids, ones)
        kv.save(ckpt)
        flags.set("saved")
        flags.wait("refilled")
        kv.push_rows("t", ids[::3], ones[::3])
        expected = kv.pull_rows("t", ids)
        kv.save_async(ckpt).wait()
        return expected

    def start_server(rank):
        words = in_own_mounts(ckpt, ["pskv-server"])
        job.spawn(f"server {rank}", words, {"DMLC_ROLE": "server", "DMLC_SERVER_ID": rank})

    def kill_server(rank):
        job.signal(f"server {rank}", signal.SIGKILL)
        job[f"server {rank}"].wait()

    job = cluster.prepare(worker, workers=1, servers=2, env={"PSKV_REPLICAS": 2})
    job.start("scheduler")
    # The second call on that file writes its first block.
    job.start("worker 0", faults(tmp_path, "stop", 2, "changes-1-0."))
    start_server(0)
    start_server(1)
    flags.wait("saved")
    await_event(job, "replicated", 1)
    kill_server(1)
    start_server(1)
    await_new_backups(job, 1)
    flags.set("refilled")
    stat = Path(f"/proc/{job.pid('worker 0')}/stat")
    wait_until(lambda: ") T " in stat.read_text(), "the worker to stop")
    kill_server(0)
    job.signal("worker 0", signal.SIGCONT)
    assert job["worker 0"].wait() == 0
    with pskv.create("local") as kv:
        kv.restore(ckpt)
        assert np.array_equal(kv.pull_rows("t", ids, create=False), job.results[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kill", "full"])
def test_a_fault_at_any_call_of_a_save_of_changes(cluster, tmp_path, kind):
    ckpt, acknowledged = tmp_path / "ckpt", tmp_path / "acknowledged"

    def worker(kv):
        kv.init_table("t", 64, init="zeros", optimizer=pskv.Add())
        kv.pull_rows("t", np.arange(5000))
        for turn in 1, 2, 3:
            kv.push_rows("t", np.arange(20), np.ones((20, 64), np.float32))
            if turn == 2:
                os.environ["FAULT_FOLDER"] = str(ckpt)
            ticket = kv.save_async(ckpt, keep=1)
            kv.pull_rows("t", [5000 + turn])
            with contextlib.suppress(pskv.SystemCallError):
                ticket.wait()
                acknowledged.write_text(str(turn))
            os.environ["FAULT_FOLDER"] = "/nowhere"

    env = {**faults(tmp_path, kind, 0, "/"), "FAULT_FOLDER": "/nowhere", "PSKV_LOG": "error"}
    for at in itertools.count(1):
        cluster.alone(worker, env={**env, "FAULT_AT": at}).wait()
        with pskv.create("local") as kv:
            kv.restore(ckpt)
            [value] = np.unique(kv.pull_rows("t", np.arange(20)))
            assert kv.table_stats("t").rows == 4999 + value
        assert value >= int(acknowledged.read_text())
        assert kind == "kill" or value == 3
        calls = (tmp_path / "calls").read_text().split()
        if len(calls) < 2 * at:
            break
        shutil.rmtree(ckpt)
        (tmp_path / "calls").unlink()
    assert "link" in calls


@pytest.mark.sanitize
@pytest.mark.parametrize("collective", ["allgather", "restore"])
def test_a_collective_that_raises_a_saves_failure_has_its_result(cluster, tmp_path, collective):
    def worker(kv):
        own = b"%d" % kv.rank
        kv.init("w", 1.0)
        kv.save(tmp_path / "ckpt", state=own)
        wait_until(kv.save_async(f"{__file__}/below a file").done, "the save to fail")
        with pytest.raises(pskv.SystemCallError, match="save_async") as raised:
            kv.allgather(own) if collective == "allgather" else kv.restore(tmp_path / "ckpt")
        assert raised.value.result == [b"0", b"1"]
        with pytest.raises(pskv.DataError) as raised:
            kv.restore(tmp_path / "none")
        assert raised.value.result is None

    cluster.run(worker, workers=2)


def test_a_failure_that_a_collective_raised_is_no_warning_later(cluster, tmp_path):
    def worker(kv):
        kv.init("w", 1.0)
        ticket = kv.save_async(f"{__file__}/below a file")
        wait_until(ticket.done, "the save to fail")
        del ticket
        with pytest.raises(pskv.SystemCallError):
            kv.barrier()
        kv.save_async(tmp_path / "ckpt").wait()
        kv.pull_async("w").wait()

    cluster.run(worker, workers=1)
