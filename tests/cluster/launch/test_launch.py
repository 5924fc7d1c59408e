"""pskv-launch on one machine: what workers are given, how a job ends, and what is left."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from harness import wait_until
from launching import (
    AWKWARD,
    REPORTER,
    STUBBORN,
    add_ranks,
    last_line,
    reports,
    train_for_ever,
    wait_for_lines,
)

HOST = socket.gethostname()


def run(cluster, *words, env=None):
    launcher = cluster.alone(["pskv-launch", *words], env)["worker 0"]
    launcher.wait()
    return launcher


def test_a_job_runs_quietly_and_leaves_nothing(cluster):
    assert cluster.launch(add_ranks, workers=3, servers=2).finish() == [6, 6, 6]
    assert cluster.running() == {}


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ([], "7"),
        (["--env", "PSKV_STOP_TIMEOUT=8"], "8"),
        (["--env", "PSKV_STOP_TIMEOUT=8", "--stop-timeout", 9], "9"),
    ],
)
def test_the_stop_timeout_is_the_nearest_one_given(cluster, flags, seconds):
    words = ["-n", 1, "--no-prefix", *flags, "printenv", "PSKV_STOP_TIMEOUT"]
    assert run(cluster, *words, env={"PSKV_STOP_TIMEOUT": 7}).stdout == f"{seconds}\n"


def test_what_workers_are_given(cluster):
    flags = [f"--env=V{index}={text}" for index, text in enumerate(AWKWARD)]
    flags += ["--env-worker", "MXNET:a=b:c", "--env-server", "SERVERS_ONLY=1"]
    stale = {"DMLC_PS_ROOT_PORT": 1, "DMLC_SERVER_ID": 5, "OMP_NUM_THREADS": None}
    stale |= {"LC_ALL": None, "LC_CTYPE": None, "LANG": "C"}
    jobs = [cluster.launch([*REPORTER, *AWKWARD], 2, 1, stale, flags) for _ in range(2)]
    for job in jobs:
        job.finish()
        found = reports(job["launcher"])
        assert sorted(found) == [0, 1]
        for rank, (directory, arguments, env) in found.items():
            assert (directory, arguments) == (str(job.folder), AWKWARD)
            assert [env[f"V{index}"] for index in range(len(AWKWARD))] == AWKWARD
            assert env["MXNET"] == "a=b:c"
            assert env["DMLC_WORKER_ID"] == env["PSKV_LOCAL_RANK"] == str(rank)
            assert env["DMLC_NUM_WORKER"] == env["PSKV_LOCAL_SIZE"] == "2"
            assert env["DMLC_PS_ROOT_PORT"] != "1"
            assert 1 <= int(env["OMP_NUM_THREADS"]) <= max(len(os.sched_getaffinity(0)) // 2, 1)
            assert not {"SERVERS_ONLY", "DMLC_SERVER_ID", "LC_CTYPE"} & set(env)
    secrets = [{env["PSKV_SECRET"] for *_, env in reports(j["launcher"]).values()} for j in jobs]
    assert [len(each) for each in secrets] == [1, 1]
    assert secrets[0] != secrets[1]


def test_the_users_own_secret_and_thread_count_stand(cluster):
    env = {"PSKV_SECRET": "s" * 40, "OMP_NUM_THREADS": 7}
    _, _, given = reports(run(cluster, "-n", 1, *REPORTER, env=env))[0]
    assert (given["PSKV_SECRET"], given["OMP_NUM_THREADS"]) == ("s" * 40, "7")


@pytest.mark.parametrize(
    "command", [["A=1 && echo $A"], ["A=1", "printenv", "A"], ["A=1", "echo $A"]]
)
def test_commands_written_for_mxnets_shell(cluster, command):
    assert run(cluster, "-n", 1, *command).stdout == "[worker 0] 1\n"


def test_programs_are_found_beside_the_launcher(cluster):
    command = [shutil.which("pskv-launch"), "-n", 1, "pskv-worker", "--version"]
    job = cluster.alone(command, {"PATH": "/usr/bin:/bin"})
    job.finish()
    version = run(cluster, "--version").stdout.split()[1]
    assert job["worker 0"].stdout.startswith(f"[worker 0] pskv-worker {version}")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("true", 2, "-n, the number of workers, is required"),
        ("-n 2", 2, "no command is given"),
        ("-n 0 true", 2, 'expected a number from 1 to 16384, found "0"'),
        ("-n 2 --luncher ssh true", 2, "unrecognized arguments: --luncher"),
        ("-n 2 --launcher ssh true", 2, "--launcher ssh needs -H"),
        ("-n 2 --sync-dst-dir /x true", 2, "--sync-dst-dir needs --launcher ssh"),
        ("-n 2 --env NOT_SET_HERE true", 2, "--env NOT_SET_HERE: that variable is not set"),
        ("-n 2 --server-ports 9-1 true", 2, 'the range "9-1" is backwards'),
        ("-n 2 --env PSKV_SECRET=short true", 2, "32 characters or more"),
        ("-n 2 --interface 10.0.0.0/33 true", 2, 'a subnet such as 10.1.0.0/16, found "10.0.0'),
        ("-n 2 --interface 127.1.0.0/16 true", 1, "no address in 127.1.0.0/16: it has 127.0.0.1"),
        ("-n 2 no-such-command", 127, f"no-such-command: command not found on {HOST}"),
        ("-n 2 /etc/passwd", 127, f"/etc/passwd on {HOST} is not an executable file"),
        ("-n 2 --log-dir /dev/null/logs true", 1, "cannot write /dev/null/logs"),
        ("-n 2 --env PSKV_TIMEOUT=soon true", 2, "PSKV_TIMEOUT: expected a number"),
    ],
)
def test_mistakes_are_named(cluster, words, status, message):
    launcher = run(cluster, *words.split())
    assert launcher.status == status
    assert last_line(launcher).startswith("pskv-launch: ")
    assert message in last_line(launcher)


def test_dry_run_shows_the_placement_and_starts_nothing(cluster):
    (cluster.folder / "hosts").write_text("ann@a:2222 slots=2\nb slots=2\n")
    flags = ["-n", 3, "-s", 2, "-H", cluster.folder / "hosts", "--dry-run"]
    launcher = run(
        cluster, *flags, "python", "a b.py", env={"PATH": os.path.dirname(sys.executable)}
    )
    assert launcher.stdout.splitlines() == [
        f"scheduler on {HOST} or a:2222: pskv-scheduler",
        "server 0 on a:2222: pskv-server",
        "server 1 on b: pskv-server",
        "worker 0 on a:2222 (local rank 0 of 2): python 'a b.py'",
        "worker 1 on a:2222 (local rank 1 of 2): python 'a b.py'",
        "worker 2 on b (local rank 0 of 1): python 'a b.py'",
    ]


def test_the_first_cause_is_last_even_if_its_victims_exit_first(cluster):
    script = """
        import atexit, time, pskv
        with pskv.create("dist_sync") as kv:
            kv.barrier()
            if kv.rank == 1:
                atexit.register(time.sleep, 0.5)
                raise SystemExit(7)
            kv.barrier()
    """
    launcher = cluster.launch(script, workers=3).wait()["launcher"]
    assert launcher.status == 7
    assert last_line(launcher).startswith(f"pskv-launch: worker 1 on {HOST} exited with status 7")
    for rank in (0, 2):
        assert re.search(rf"\[worker {rank}\] .*worker 1 on {HOST}", launcher.stderr)


@pytest.mark.parametrize("name", ["worker 1", "server 0", "scheduler"])
@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_a_killed_or_frozen_process_is_the_first_cause(cluster, name, number):
    env = {"PSKV_TIMEOUT": 2, "PSKV_JOIN_TIMEOUT": 60} if number == signal.SIGSTOP else {}
    job = cluster.launch(train_for_ever, env=env)
    wait_for_lines(job["launcher"], "training", 2)
    job.signal(name, number)
    status, how = (137, "was killed by SIGKILL") if number == signal.SIGKILL else (1, "is frozen")
    assert job["launcher"].wait() == status
    assert last_line(job["launcher"]).startswith(f"pskv-launch: {name} on {HOST} {how}")
    assert cluster.running() == {}


def test_a_worker_that_closes_and_then_fails(cluster):
    script = """
        import sys, pskv
        kv = pskv.create("dist_sync")
        rank = kv.rank
        kv.close()
        if rank == 1:
            print("cannot save the model", file=sys.stderr)
            sys.exit(5)
    """
    launcher = cluster.launch(script).wait()["launcher"]
    assert launcher.status == 5
    assert last_line(launcher).endswith(f"1 on {HOST} exited with status 5: cannot save the model")


@pytest.mark.parametrize(("status", "reason"), [(0, "it never joined the job"), (3, "no data")])
def test_a_worker_that_leaves_without_joining_fails_the_job_at_once(cluster, status, reason):
    script = f"""
        import os, sys
        if os.environ["DMLC_WORKER_ID"] == "1":
            print("no data", file=sys.stderr)
            sys.exit({status})
        import pskv
        pskv.create("dist_sync")
    """
    launcher = cluster.launch(script, env={"PSKV_JOIN_TIMEOUT": 3600}).wait()["launcher"]
    assert launcher.status == (status or 1)
    assert f"worker 1 on {HOST} exited with status {status}: {reason}" in last_line(launcher)


def test_success_leaves_no_stubborn_grandchild(cluster):
    cluster.launch(["sh", "-c", STUBBORN]).finish()
    assert cluster.running() == {}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_launchers_group_leaves_nothing(cluster, number):
    job = cluster.launch(["sh", "-c", STUBBORN + "exec sleep 600"])
    launcher = job["launcher"]
    wait_for_lines(launcher, "ready", 2)
    os.killpg(launcher.pid, number)
    wait_until(lambda: not cluster.running(), "the job to vanish", timeout_s=10)
    if number != signal.SIGKILL:
        assert launcher.wait() == 128 + number
        assert job.stderr == f"pskv-launch: stopped by {number.name}\n"


def test_a_killed_agent_leaves_nothing(cluster):
    launcher = cluster.launch(["sh", "-c", STUBBORN + "echo $PPID; exec sleep 600"], 1)["launcher"]
    wait_for_lines(launcher, "\n", 2)
    os.kill(int(launcher.stdout.split()[-1]), signal.SIGKILL)
    assert launcher.wait() == 1
    assert f"lost the connection to {HOST}" in last_line(launcher)
    assert cluster.running() == {}


def test_after_sigterm_workers_can_still_use_the_store(cluster):
    def worker(kv):
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
        print("training")
        while not stop:
            time.sleep(0.01)
        return add_ranks(kv)

    job = cluster.launch(worker, flags=["--stop-timeout", 60])
    wait_for_lines(job["launcher"], "training", 2)
    job.signal("launcher", signal.SIGTERM)
    assert job["launcher"].wait() == 128 + signal.SIGTERM
    assert job.results == [3, 3]


def test_nohup_keeps_the_job_through_a_hangup(cluster):
    script = f"echo ready; until [ -e {cluster.folder}/flag-go ]; do sleep 0.05; done"
    launcher = cluster.alone(["nohup", "pskv-launch", "-n", 1, "sh", "-c", script])["worker 0"]
    wait_for_lines(launcher, "ready", 1)
    launcher.popen.send_signal(signal.SIGHUP)
    cluster.flags.set("go")
    assert launcher.wait() == 0


def test_workers_start_with_no_signal_ignored_or_blocked(cluster):
    command = ["pskv-launch", "-n", "1", "grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"]
    output = subprocess.check_output(command, env=cluster.environment({}), text=True)
    # The C library keeps two signals above 31 for itself.
    assert [int(line.split()[-1], 16) & 0x7FFFFFFF for line in output.splitlines()] == [0, 0]
