"""The end of a launched job: services that die or freeze after the work, and time to save."""

import re
import secrets
import signal
import time

import numpy as np
import pytest

import pskv
from harness import python_command, wait_until
from launching import add_ranks, last_line, start_tasks, wait_for_lines

# No timeout runs out within a test, so the launcher must not wait for one.
PATIENT = {"PSKV_TIMEOUT": 600}


def add_when_told(flags):
    def worker(kv):
        kv.init("sum", np.zeros(1), optimizer=pskv.Add())
        print("training")
        flags.wait("go")
        return kv.pushpull("sum", np.ones(1))[0]

    return worker


def test_a_spare_server_that_is_frozen_does_not_fail_a_finished_job(cluster):
    flags = ["--replicas", 2, "--max-restarts", 1]
    env = {**PATIENT, "PSKV_LOG": "info"}
    job = cluster.launch(add_when_told(cluster.flags), 1, 3, env, flags)
    launcher = job["launcher"]
    wait_for_lines(launcher, "training", 1)
    job.signal("server 0", signal.SIGKILL)
    wait_until(lambda: launcher.stderr.count("server 0 is at") == 2, "the new server to join")
    job.signal("server 0", signal.SIGSTOP)
    cluster.flags.set("go")
    assert job.finish(quiet=False) == [1]
    assert "not restarted" not in launcher.stderr
    assert cluster.running() == {}


@pytest.mark.parametrize("flags", [[], ["--max-restarts", 1]])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_scheduler_dies_or_freezes_after_the_last_close(cluster, flags, number):
    steps = cluster.flags

    def worker(kv):
        total = add_ranks(kv)
        steps.wait("close")
        kv.close()
        print("closed")
        steps.wait("exit")
        return total

    port = cluster.reserve_port()
    env = {**PATIENT, "PSKV_SECRET": secrets.token_hex(16)}
    job = cluster.launch(worker, 2, 1, env, ["--scheduler-port", port, *flags])
    # The scheduler of a finished job stays until this observer answers.
    script = "import pskv, time; kv = pskv.attach(); print('here', flush=True); time.sleep(600)"
    address = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": port}
    observer = job.spawn("observer", python_command("-c", script), env | address)
    wait_for_lines(observer, "here", 1)
    job.signal("observer", signal.SIGSTOP)
    steps.set("close")
    wait_for_lines(job["launcher"], "closed", 2)
    job.signal("scheduler", number)
    steps.set("exit")
    assert job["launcher"].wait() == 0
    assert job.results == [3, 3]
    assert list(cluster.running()) == [observer.pid]


@pytest.mark.slow
@pytest.mark.parametrize("thawed", [False, True])
def test_under_an_engine_a_task_outlives_its_frozen_server(cluster, thawed):
    env = {"PSKV_REPLICAS": 2, "PSKV_TIMEOUT": 4}
    job = start_tasks(cluster, add_when_told(cluster.flags), [0, 1], env)
    wait_for_lines(job["task 1"], "training", 1)
    job.signal("server 1", signal.SIGSTOP)
    wait_until(lambda: "the job goes on" in job["task 0"].stderr, "the failover")
    if thawed:
        job.signal("server 1", signal.SIGCONT)
        wait_until(lambda: "pskv-launch: " in job["task 1"].stderr, "the server's exit")
    cluster.flags.set("go")
    assert job.finish(quiet=False) == [2, 2]
    assert cluster.running() == {}


def test_a_worker_that_a_shell_script_runs_has_time_to_save(cluster):
    def worker(kv):
        signalled = []
        signal.signal(signal.SIGTERM, lambda *_: signalled.append(True))
        print("training")
        wait_until(lambda: signalled, "SIGTERM")
        time.sleep(0.5)  # the shell is long dead
        return add_ranks(kv)

    job = cluster.prepare(worker)
    script = ["sh", "-c", '"$@"; echo done', "sh", *job.worker_command]
    job.env = {}
    launcher = job.spawn("launcher", ["pskv-launch", "-n", 2, "--stop-timeout", 600, *script])
    wait_for_lines(launcher, "training", 2)
    launcher.popen.terminate()
    assert launcher.wait() == 128 + signal.SIGTERM
    assert job.results == [3, 3]
    assert cluster.running() == {}


@pytest.mark.parametrize("under_engine", [False, True])
def test_a_second_program_of_a_workers_command_is_refused_at_once(cluster, under_engine):
    program = python_command("-c", "import pskv; kv = pskv.create(); print('joined')")
    twice = ["sh", "-c", '"$@" && "$@"', "sh", *program]
    (cluster.folder / "tmp").mkdir()
    env = {"PSKV_JOIN_TIMEOUT": 600, "TMPDIR": cluster.folder / "tmp"}
    job = (
        start_tasks(cluster, twice, [0], env) if under_engine else cluster.launch(twice, 2, 1, env)
    )
    [launcher] = job.wait().processes.values()
    assert launcher.status == 1
    assert launcher.stdout.count("joined") == len(job.workers)
    assert re.search(r"an earlier process was worker \d .* already closed", last_line(launcher))
    assert not list((cluster.folder / "tmp").iterdir())
