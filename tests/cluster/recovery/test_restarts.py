"""Workers and schedulers that die, and come back."""

import os
import signal

import numpy as np
import pytest

import pskv
from harness import wait_until
from launching import last_line
from rig import rig_fixture, unbuilt_rig_fixture  # noqa: F401
from surviving import COUNT, ENV, Progress, await_event, push_ones, train

EPOCHS, STEPS = 4, 5


def own_place(kv):
    """Each worker counts its pushes in a digit of its own."""
    return np.full(COUNT, 100**kv.rank, np.int64)


def epochs(die, checkpoints):
    """Worker 1 calls `die` after two pushes of the second epoch."""

    def worker(kv):
        kv.init("w", np.zeros(COUNT, np.int64), optimizer=pskv.Add())
        assert bool(kv.restore(checkpoints, missing_ok=True)) == kv.restarted
        if kv.restarted:
            kv.barrier()
        first = kv.version("w") // STEPS
        for epoch in range(first, EPOCHS):
            for step in range(STEPS):
                if (kv.rank, epoch, step) == (1, 1, 2):
                    die()
                kv.pushpull("w", own_place(kv))
            kv.save(checkpoints)
            kv.barrier()
        return kv.restarted, first, np.unique(kv.pull("w")).tolist()

    return worker


@pytest.mark.parametrize(
    "die",
    [
        pytest.param(lambda: os.kill(os.getpid(), signal.SIGKILL), marks=pytest.mark.sanitize),
        lambda: os.kill(os.getpid(), signal.SIGSTOP),
        lambda: 1 / 0,
    ],
    ids=["killed", "frozen", "exception"],
)
def test_a_restarted_worker_joins_at_the_next_barrier(cluster, tmp_path, die):
    flags = ["--max-restarts", 1]
    job = cluster.launch(epochs(die, tmp_path / "ckpt"), 3, 2, env=ENV, flags=flags)
    total = [20_17_20]
    assert job.finish(quiet=False) == [(False, 0, total), (True, 2, total), (False, 0, total)]
    assert "restart 1 of 1" in job["launcher"].stderr


def test_the_job_goes_on_while_enough_workers_remain(cluster, tmp_path):
    worker = epochs(lambda: os._exit(3), tmp_path / "ckpt")
    job = cluster.launch(worker, 3, 2, env=ENV, flags=["--min-workers", 2])
    assert job.finish(quiet=False) == [(False, 0, [20_07_20]), None, (False, 0, [20_07_20])]
    assert "not restarted: worker 1" in job["launcher"].stderr


@pytest.mark.parametrize("flags", [["--min-workers", 2], ["--max-restarts", 2]])
def test_it_fails_with_too_few_workers_and_no_restart(cluster, flags):
    def worker(kv):
        if kv.rank > 0:
            os._exit(3)
        kv.barrier()

    launcher = cluster.launch(worker, 3, flags=flags)["launcher"]
    assert launcher.wait() != 0
    assert "and no restart" in last_line(launcher)
    wait_until(lambda: not cluster.running(), "the job's processes to end")


@pytest.mark.slow
def test_a_worker_that_is_never_restarted_is_named(cluster):
    def worker(kv):
        if kv.rank == 1:
            os._exit(3)
        kv.barrier()

    job = cluster.prepare(worker, env={"PSKV_MAX_RESTARTS": 1})
    for name in ["server 0", *job.workers]:
        job.start(name)
    job.start("scheduler", {"PSKV_JOIN_TIMEOUT": 8})
    job.wait()
    assert "worker 1 on" in job["worker 0"].stderr
    assert "died, and was not restarted within 8 s" in job["worker 0"].stderr


def test_an_old_incarnation_is_shut_out_and_a_push_waits_for_admission(cluster):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(1, np.int64), optimizer=pskv.Add(), mode="async")
        if kv.rank == 1 and not kv.restarted:
            flags.set("old")
            flags.wait("new")
            with pytest.raises(pskv.RefusedError, match="was declared dead"):
                kv.pushpull("w", np.array([1000]))
                kv.barrier()
            os._exit(0)
        if kv.restarted:
            ticket = kv.push_async("w", np.array([1]))
            kv.describe("w")
            flags.set("new")
            ticket.wait()
        else:
            flags.wait("shut out")
            assert kv.allgather(b"0") == [b"0", None]
            assert kv.pull("w")[0] == 0
            kv.barrier()
        kv.barrier()
        return kv.pull("w")[0]

    job = cluster.start(worker, env={"PSKV_MAX_RESTARTS": 1})
    flags.wait("old")
    old = job["worker 1"]
    os.kill(old.pid, signal.SIGSTOP)
    job.spawn("worker 1 again", job.worker_command, {"DMLC_WORKER_ID": 1})
    flags.wait("new")
    os.kill(old.pid, signal.SIGCONT)
    assert old.wait() == 0
    flags.set("shut out")
    assert job.finish(quiet=False) == [1, 1]


def test_a_worker_that_returns_is_taken_in_again(cluster):
    def worker(kv):
        kv.init("present", np.zeros(1))
        if kv.rank == 1 and not kv.restarted:
            os._exit(3)
        while kv.pushpull("present", np.ones(1))[0] < 2:
            cluster.flags.set("alone")
            kv.barrier()
        return kv.restarted

    job = cluster.start(worker, env={"PSKV_MIN_WORKERS": 1})
    cluster.flags.wait("alone")
    job.start("worker 1")
    assert job.finish(quiet=False) == [False, True]


def test_workers_die_in_a_barrier_and_while_saving(cluster, tmp_path):
    flags, count = cluster.flags, 16 << 20

    def worker(kv):
        kv.init("w", np.zeros(count, np.float32), optimizer=pskv.Add())
        kv.push("w", np.ones(count, np.float32))
        flags.set(f"pushed {kv.rank}")
        if kv.rank != 2:
            flags.wait("one dead")
        kv.barrier()
        kv.save(tmp_path / "ckpt", state=b"%d" % kv.rank)
        return np.unique(kv.pull("w")).tolist(), kv.restore(tmp_path / "ckpt")[1:]

    job = cluster.start(worker, workers=3, servers=2, env={"PSKV_MIN_WORKERS": 1})
    flags.wait("pushed 0", "pushed 1", "pushed 2")
    job.signal("worker 2", signal.SIGKILL)
    await_event(job, "died", 1)
    flags.set("one dead")
    wait_until(lambda: list(tmp_path.glob("ckpt/**/*.safetensors")), "the save to begin")
    job.signal("worker 0", signal.SIGKILL)
    job.wait()
    assert job["scheduler"].status == 0
    assert job.results[1] == ([3], [b"1", None])


def recovering(tmp_path):
    return {**ENV, "PSKV_TIMEOUT": 10, "PSKV_STATE_FILE": tmp_path / "state"}


def kill_scheduler(job):
    job.signal("scheduler", signal.SIGKILL)
    job["scheduler"].wait()


@pytest.mark.sanitize
def test_training_goes_on_without_the_scheduler_and_failover_waits_for_it(cluster, tmp_path):
    progress = Progress(tmp_path)
    env = {**recovering(tmp_path), "PSKV_REPLICAS": 2}
    job = cluster.start(train(cluster.flags, progress), workers=3, servers=2, env=env)
    progress.await_steps()
    kill_scheduler(job)
    progress.await_steps()
    job.signal("server 0", signal.SIGKILL)
    job["server 0"].wait()
    job.start("server 0")
    job.start("scheduler")
    # The next scheduler dies in this recovery, before the new server need have been filled.
    await_event(job, "died", 1)
    kill_scheduler(job)
    job.start("scheduler")
    progress.await_steps()
    cluster.flags.set("stop")
    results = job.finish(quiet=False)
    assert "recovered the job" in job["scheduler"].stderr
    assert not list(tmp_path.glob("state*"))
    assert cluster.run(train(cluster.flags, progress, results[0][0]), workers=3) == results


@pytest.mark.slow
def test_the_scheduler_dies_during_an_init_a_barrier_and_a_save(cluster, tmp_path):
    flags, count = cluster.flags, 8 << 20

    def worker(kv):
        for name, call in [
            ("init", lambda: kv.init("w", np.full(count, kv.rank + 1, np.float32))),
            ("barrier", kv.barrier),
        ]:
            flags.set(f"{name} {kv.rank}")
            if kv.rank == 0:
                flags.wait(f"{name} may go on")
            call()
        kv.save(tmp_path / "ckpt", state=bytes([kv.rank]) * 1_000_000)
        states = kv.restore(tmp_path / "ckpt")
        return np.unique(kv.pull("w")).tolist(), [set(state) for state in states]

    job = cluster.start(worker, env=recovering(tmp_path))
    for name in "init", "barrier":
        flags.wait(f"{name} 0", f"{name} 1")
        kill_scheduler(job)
        flags.set(f"{name} may go on")
        job.start("scheduler")
    wait_until(lambda: list(tmp_path.glob("ckpt/**/*.safetensors")), "the save to begin")
    kill_scheduler(job)
    job.start("scheduler")
    assert job.finish(quiet=False) == [([1], [{0}, {1}])] * 2


def test_a_state_file_that_is_damaged_or_in_use_or_of_another_job_is_refused(cluster, tmp_path):
    def worker(kv):
        for _ in range(5):
            kv.barrier()
        cluster.flags.set("running")
        cluster.flags.wait("end")
        kv.barrier()

    def refusal(**env):
        scheduler = job.start("scheduler", {"DMLC_PS_ROOT_PORT": 0, **env})
        assert scheduler.wait() == 1
        return scheduler.stderr

    state = tmp_path / "state"
    job = cluster.start(worker, env={"PSKV_STATE_FILE": state})
    cluster.flags.wait("running")
    other = job.spawn("other", ["pskv-scheduler", "--scheduler-port", 0])
    assert other.wait() == 1
    assert f"another scheduler is using {state}" in other.stderr
    del job.processes["other"]
    kill_scheduler(job)
    sound = state.read_bytes()
    assert "with 2 workers, 1 servers" in refusal(DMLC_NUM_WORKER=3)
    # The heading is a name, a version from byte 16, and from byte 64 where the records end.
    changed = [
        sound[:at] + bytes([sound[at] ^ 0x40]) + sound[at + 1 :]
        for at in [
            0,
            *range(64, 104, 8),
            len(sound) // 3,
            int.from_bytes(sound[64:72], "little") - 1,
        ]
    ]
    first_end = 120 + int.from_bytes(sound[80:88], "little")
    for content in [*changed, b"", b"notes\n", sound[:40], sound[:first_end]]:
        state.write_bytes(content)
        assert f"cannot recover from {state}: it is damaged" in refusal()
        assert state.read_bytes() == content
    state.write_bytes(sound[:16] + b"99.0".ljust(48, b"\0") + sound[64:])
    assert f'it is of pskv "99.0", and this is "{pskv.__version__} ' in refusal()
    # A record that a crash cut short is no damage.
    state.write_bytes(sound + sound[80:140])
    job.start("scheduler")
    cluster.flags.set("end")
    job.finish(quiet=False)


@pytest.mark.slow
def test_with_no_scheduler_in_time_the_job_ends(cluster, tmp_path):
    progress = Progress(tmp_path)
    env = {**recovering(tmp_path), "PSKV_TIMEOUT": 2}
    job = cluster.start(push_ones(cluster.flags, progress), env=env)
    progress.await_steps()
    kill_scheduler(job)
    job.wait()
    for name in "server 0", "worker 0", "worker 1":
        assert job[name].status == 1
        assert "the scheduler on" in last_line(job[name])
        assert "was not back in 4 s" in last_line(job[name])


@pytest.mark.slow
def test_the_launcher_restarts_a_scheduler_that_is_killed_or_frozen(cluster, tmp_path):
    progress = Progress(tmp_path)
    (tmp_path / "tmp").mkdir()
    env = {**ENV, "TMPDIR": tmp_path / "tmp"}
    job = cluster.launch(push_ones(cluster.flags, progress), env=env, flags=["--max-restarts", 2])
    for count, number in enumerate([signal.SIGKILL, signal.SIGSTOP], start=1):
        progress.await_steps()
        job.signal("scheduler", number)
        wait_until(
            lambda count=count: job["launcher"].stderr.count("recovered the job") == count,
            "the new scheduler",
        )
    cluster.flags.set("stop")
    job.finish(quiet=False)
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.slow
def test_what_ran_on_a_host_that_is_cut_off_is_restarted_on_another(rig, tmp_path):
    flags = rig.cluster.flags

    def die():
        flags.set("cut")
        flags.wait("never")

    def worker(kv):
        return *epochs(die, tmp_path / "ckpt")(kv), os.environ["PSKV_HOST_NAME"]

    options = ["--replicas", 2, "--max-restarts", 2]
    job = rig.launch(worker, flags=options, env=ENV)
    flags.wait("cut")
    rig["switch"].shell("ip link set beta down")
    results = job.finish(quiet=False)
    assert results[1][:3] == (True, 2, [20_17_20])
    assert results[1][3] in ("alpha", "gamma")
    rig.assert_idle(names=["login", "alpha", "gamma"])
    # Its sshd has no way to know, but the job's own processes do.
    wait_until(lambda: all("sshd" in name for name in rig.processes(["beta"]).values()), "beta")


@pytest.mark.slow
def test_training_goes_on_while_the_scheduler_is_cut_off(rig, tmp_path):
    progress = Progress(tmp_path)
    job = rig.launch(push_ones(rig.cluster.flags, progress), flags=["--replicas", 2])
    progress.await_steps()
    rig["switch"].shell("ip link set login down")
    progress.await_steps(300)
    rig.cluster.flags.set("stop")
    rig["switch"].shell("ip link set login up")
    job.finish()
