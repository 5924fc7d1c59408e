"""Jobs that share hosts with other jobs, with strangers and with a damaged link."""

import os
import re
import secrets
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import pskv
from harness import wait_until
from launching import add_ranks, wait_for_lines
from rig import require, rig_fixture, unbuilt_rig_fixture  # noqa: F401

pytestmark = pytest.mark.slow

RELAY = [sys.executable, Path(__file__).with_name("relay.py")]
HTTP_GET = """
import contextlib, socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=60) as peer:
    peer.sendall(b"GET /status HTTP/1.1\\r\\nHost: pskv\\r\\nAccept: */*\\r\\n\\r\\n")
    with contextlib.suppress(ConnectionResetError):
        while peer.recv(4096):
            pass
"""


def refusals(launcher, name):
    """The count that a node logs as it exits."""
    match = re.search(rf"\[{name}\] .*refused (\d+) connections? or frames?", launcher.stderr)
    return int(match[1]) if match else 0


def test_eight_jobs_at_once_keep_apart(rig):
    def worker(kv):
        number = int(os.environ["JOB_NUMBER"])
        kv.init("w", np.zeros(1000, np.int64))
        flags.set(f"job-{number}")
        flags.wait(*(f"job-{other}" for other in range(1, 9)))
        return {int(kv.pushpull("w", np.full(1000, number, np.int64))[-1]) for _ in range(20)}

    flags = rig.cluster.flags
    jobs = {
        number: rig.launch(worker, 2, 1, ["--env", f"JOB_NUMBER={number}"])
        for number in range(1, 9)
    }
    for number, job in jobs.items():
        assert job.finish() == [{2 * number}] * 2
    rig.assert_idle()


def test_strangers_are_refused_and_counted_and_change_nothing(rig):
    flags = rig.cluster.flags
    job = rig.job(add_ranks, 2, 1, hosts="alpha\nbeta\n")
    # The real workers come late, so that the strangers ask for ranks that are free.
    late = f'echo waiting; until [ -e {flags.folder}/flag-go ]; do sleep 0.1; done; exec "$@"'
    worker_command = job.worker_command
    job.worker_command = ["sh", "-c", late, "sh", *worker_command]
    rig.start(job, ["--scheduler-port", 9091, "--server-ports", 9100], {"PSKV_JOB": "known"})
    wait_for_lines(job["launcher"], "waiting", 2)
    wait_until(lambda: rig["alpha"].listens(9100), "the server")

    strangers = rig.job(add_ranks)
    strangers.env = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1, "PSKV_JOB": "known"}
    strangers.env |= {"DMLC_PS_ROOT_URI": "login", "DMLC_PS_ROOT_PORT": 9091}
    credentials = {
        "wrong": ({"PSKV_SECRET": secrets.token_hex(16)}, "its secret is not the same"),
        "none": ({"PSKV_SECURITY": "none"}, "it needs the job's secret"),
    }
    for kind, (env, message) in credentials.items():
        for role, command in (("worker", strangers.worker_command), ("server", ["pskv-server"])):
            stranger = rig.spawn(strangers, "gamma", f"{kind} {role}", command, env)
            assert stranger.wait() != 0
            assert message in stranger.stderr
    at_data_port = {"DMLC_PS_ROOT_URI": "alpha", "DMLC_PS_ROOT_PORT": 9100}
    at_data_port |= credentials["wrong"][0]
    assert rig.spawn(strangers, "gamma", "data", strangers.worker_command, at_data_port).wait() != 0
    http = [sys.executable, "-c", HTTP_GET, "alpha", 9100]
    assert rig.spawn(strangers, "gamma", "http", http).wait() == 0

    flags.set("go")
    assert job.finish(quiet=False) == [3, 3]
    assert refusals(job["launcher"], "scheduler") >= 4
    assert refusals(job["launcher"], "server 0") >= 2
    said = re.findall(r"\[server 0\] .*refused a connection from (.*): (.*)", job.stderr)
    sources = {reason: source for source, reason in said}
    assert sources.pop("its secret is not this job's") == rig["gamma"].address
    # ZeroMQ may have hung up on that one before its address could be read.
    source = sources.pop("it does not speak pskv's protocol")
    assert source in (f"{rig['gamma'].address} at port 9100", "a stranger at port 9100")
    assert not sources


@pytest.mark.parametrize("fault", ["change", "replay"])
def test_a_damaged_frame_is_refused_and_counted_and_changes_nothing(rig, fault):
    def worker(kv):
        values = np.arange(100000, dtype=np.int64)
        kv.init("w", np.zeros(100000, np.int64), optimizer=pskv.Add())
        for _ in range(3):
            kv.push("w", values)
        kv.barrier()
        return np.array_equal(kv.pull("w"), 6 * values)

    rig["alpha"].serve(*RELAY, fault, 9200, 9100, port=9200)
    flags = ["--server-ports", 9100, "--env-server", "PSKV_ADVERTISE_PORT=9200"]
    job = rig.launch(worker, 2, 1, flags)
    assert job.finish(quiet=False) == [True, True]
    assert refusals(job["launcher"], "server 0") == 1


@pytest.mark.parametrize(("security", "readable"), [(None, False), ("auth", True)])
def test_a_capture_holds_tensor_bytes_only_where_encryption_is_off(rig, security, readable):
    marker = secrets.token_bytes(16)

    def worker(kv):
        value = np.frombuffer(marker * 8192, np.int64)
        kv.init("w", value)
        return np.array_equal(kv.pull("w"), value)

    path = rig.folder / "capture"
    options = ["-i", "eth0", "-Z", "root", "--immediate-mode", "-B", 32768, "-U", "-w", path]
    tcpdump = rig["alpha"].serve(require("tcpdump"), *options, "tcp port 9100")
    wait_until(lambda: "listening on" in tcpdump.log.read_text(), "tcpdump")
    job = rig.launch(worker, 1, 1, ["--server-ports", 9100], {"PSKV_SECURITY": security})
    assert job.finish() == [True]
    wait_until(lambda: path.stat().st_size > 2 * len(marker) * 8192, "both directions")
    tcpdump.send_signal(signal.SIGINT)
    tcpdump.wait()
    assert (marker in path.read_bytes()) == readable
