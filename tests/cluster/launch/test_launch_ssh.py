"""The ssh launcher, against real sshds: what arrives, what is checked first, and what is left."""

import os
import re
import shutil
import signal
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
from rig import CLUSTER, require, rig_fixture, unbuilt_rig_fixture  # noqa: F401

pytestmark = pytest.mark.slow

BANNER = "echo 'Welcome!'\necho -n 'no newline {'\n"
WHERE = ["sh", "-c", "echo $(hostname) $PSKV_LOCAL_RANK/$PSKV_LOCAL_SIZE"]


def refusal(job):
    """The launcher's complaint, where it has started no worker."""
    assert job["launcher"].wait() != 0
    assert job["launcher"].stdout == ""
    return job["launcher"].stderr


def test_everything_arrives_byte_for_byte_through_bash_and_tcsh_with_banners(rig):
    require("tcsh")
    (rig.home / ".bashrc").write_text(BANNER)
    (rig.home / ".cshrc").write_text(BANNER)
    job = rig.job([*REPORTER, *AWKWARD], 2, 2, hosts="alpha\ncshuser@beta\n")
    folder = job.folder / "".join(AWKWARD)
    folder.mkdir()
    job.folder = (job.folder / "hosts").rename(folder / "hosts").parent
    variables = {f"V{index}": text for index, text in enumerate(AWKWARD)}
    flags = [word for name in variables for word in ("--env", name)]
    rig.start(job, flags, {**variables, "PRIVATE": "1", "PSKV_GRACE": "2", "LC_ALL": "C"}).finish()
    found = reports(job["launcher"])
    assert [found[rank][2]["SHELL"] for rank in (0, 1)] == ["/bin/bash", "/bin/tcsh"]
    for directory, arguments, env in found.values():
        assert (directory, arguments) == (str(folder), AWKWARD)
        assert {name: env[name] for name in variables} == variables
        assert env["PSKV_GRACE"] == "2"
        assert "PRIVATE" not in env
    assert "Welcome" not in job["launcher"].stdout


def test_aliases_ports_slots_and_a_file_for_servers(rig):
    rig.start_sshd("beta", 2222)
    rig["beta"].drop("tcp dport 22")
    rig.ssh_config(f"Host big\n HostName {rig['alpha'].address}")

    def worker(kv):
        place = os.uname().nodename, os.environ["PSKV_LOCAL_RANK"], os.environ["PSKV_LOCAL_SIZE"]
        return *place, add_ranks(kv)

    job = rig.job(worker, 3, 1, hosts="big slots=2\r\nbeta:2222 slots=2\r\n")
    (job.folder / "servers").write_text(rig["gamma"].ipv6)
    flags = ["--server-hostfile", "servers", "--env-server", "PSKV_LOG:info"]
    results = rig.start(job, flags).finish(quiet=False)
    assert results == [("alpha", "0", "2", 6), ("alpha", "1", "2", 6), ("beta", "0", "1", 6)]
    assert {line.split("]")[0] for line in job.stderr.splitlines()} == {"[server 0"}
    assert f"server 0 is at {rig['gamma'].address} " in job.stderr


def test_sync_dst_dir_copies_the_directory_past_a_banner(rig):
    require("rsync")
    (rig.home / ".bashrc").write_text(BANNER)
    job = rig.job(["./train it"])
    (job.folder / "train it").write_text("#!/bin/sh\necho $(hostname) $PWD\n")
    (job.folder / "train it").chmod(0o755)
    # Each host has a /run of its own.
    rig.start(job, ["--sync-dst-dir", "/run/new 'dir'/$x"]).finish()
    expected = [f"[worker {rank}] {name} /run/new 'dir'/$x" for rank, name in enumerate(CLUSTER)]
    assert sorted(job["launcher"].stdout.splitlines()) == expected


def test_a_failed_copy_is_named(rig):
    require("rsync")
    rig["beta"].shell("mkdir /run/small; mount -t tmpfs -o size=4k tmpfs /run/small")
    job = rig.job(WHERE)
    (job.folder / "data").write_bytes(os.urandom(100000))
    rig.start(job, ["--sync-dst-dir", "/run/small"])
    assert "No space left" in refusal(job)
    assert "rsync to beta exited with status" in last_line(job["launcher"])


def test_hosts_start_in_parallel(rig):
    # Each login waits until all three have begun.
    everyone = " -a ".join(f"-e {rig.home}/{name}" for name in CLUSTER)
    (rig.home / ".bashrc").write_text(
        f"touch ~/$(hostname); until [ {everyone} ]; do sleep .1; done"
    )
    rig.launch(WHERE).finish()


def test_every_host_that_cannot_be_used_is_named_with_no_prompt(rig):
    rig.ssh_config("Host beta\n UserKnownHostsFile /dev/null")
    rig.ssh_config("Host gamma\n PubkeyAuthentication no")
    lines = refusal(rig.launch(WHERE, 5, 5, hosts="alpha\nbeta\ngamma\nalpha:2222\ndelta\n"))
    expected = {
        "beta": "Host key verification failed",
        "gamma": "Permission denied",
        "alpha:2222": "Connection refused",
        "delta": "Could not resolve hostname",
    }
    assert len(lines.splitlines()) == len(expected)
    for line, (host, reason) in zip(lines.splitlines(), expected.items()):
        assert line.startswith(f"pskv-launch: cannot start on {host}: ")
        assert reason in line
    rig.assert_idle()


def start_jump_host(rig, setting):
    """Makes ssh reach "node0", "node1" and so on, which are all beta, by way of alpha."""
    config = rig.folder / "jump_config"
    usual = re.sub(r"(MaxStartups|LogLevel) .*\n", "", (rig.folder / "sshd_config").read_text())
    config.write_text(f"{setting}\n{usual}")
    rig.ssh_config("Host node*\n HostName beta\n ProxyJump alpha:2222")
    return rig["alpha"].serve(require("sshd"), "-D", "-e", "-f", config, "-p", 2222, port=2222)


def test_more_hosts_than_a_jump_host_lets_in_at_once(rig):
    require("rsync")
    jump = start_jump_host(rig, "MaxStartups 2")
    job = rig.job(WHERE, 6, 1, hosts="node[0-5]\n")
    rig.start(job, ["--sync-dst-dir", "/run/copy"]).finish(quiet=False)
    assert job["launcher"].stdout.count("beta") == 6
    assert "MaxStartups" in jump.log.read_text()
    rig.assert_idle()


def test_a_jump_host_that_refuses_the_user_is_asked_once(rig):
    jump = start_jump_host(rig, "PubkeyAuthentication no")
    assert "cannot start on node0" in refusal(rig.launch(WHERE, 1, 1, hosts="node0\n"))
    rig.assert_idle()
    assert jump.log.read_text().count("authenticating user") == 1


def test_ssh_options_reach_ssh(rig):
    rig.ssh_config("PubkeyAuthentication no")
    rig.launch(WHERE, flags=["--ssh-option", "PubkeyAuthentication=yes"]).finish()


def test_a_host_without_the_directory_the_program_or_the_version(rig):
    job = rig.job(WHERE)
    rig["beta"].shell(f"mount -t tmpfs tmpfs {job.folder}")
    (job.folder / "inner").mkdir()
    job.folder = (job.folder / "hosts").rename(job.folder / "inner/hosts").parent
    assert f"beta cannot use the directory {job.folder}: No such file" in refusal(rig.start(job))

    for name in ("alpha", "beta"):
        rig[name].shell("mkdir /run/bin; ln -s /bin/true /run/bin/train")
    assert refusal(rig.launch(["/run/bin/train"])) == (
        "pskv-launch: /run/bin/train: command not found on gamma\n"
    )

    old = rig.folder / "old-server"
    old.write_text("#!/bin/sh\necho 'pskv-server 0.0.1 (protocol 0)'\n")
    old.chmod(0o755)
    rig["gamma"].shell(f"mount --bind {old} {shutil.which('pskv-server')}")
    message = refusal(rig.launch(WHERE))
    assert message.startswith('pskv-launch: gamma has another version: "pskv-server 0.0.1 (prot')


def test_the_secret_is_on_no_command_line(rig):
    def worker(kv):
        print("secret", os.environ["PSKV_SECRET"])
        train_for_ever(kv)

    launcher = rig.launch(worker)["launcher"]
    wait_for_lines(launcher, "training", 3)
    secret = launcher.stdout.split("secret ")[1].split()[0]
    lines = rig.processes().values()
    assert sum("pskv-server" in line for line in lines) == 3
    assert not any(secret in line for line in lines)


@pytest.mark.parametrize("end", ["success", "failure", "SIGINT", "SIGHUP", "SIGKILL"])
def test_nothing_is_left_and_another_job_is_untouched(rig, end):
    flags = rig.cluster.flags

    def bystander(kv):
        print("training")
        flags.wait("bystander")
        return add_ranks(kv)

    other = rig.launch(bystander, 2, 1)
    wait_for_lines(other["launcher"], "training", 2)
    before = set(rig.processes())

    status = "$((DMLC_WORKER_ID == 1))" if end == "failure" else "0"
    wait = f"trap '' INT TERM; until [ -e {flags.folder}/flag-go ]; do sleep 0.1; done"
    launcher = rig.launch(["sh", "-c", f"{STUBBORN}{wait}; exit {status}"])["launcher"]
    wait_for_lines(launcher, "ready", 3)
    deadline = time.monotonic() + 10
    if end.startswith("SIG"):
        os.killpg(launcher.pid, getattr(signal, end))
    else:
        flags.set("go")
    while set(rig.processes()) != before and time.monotonic() < deadline:
        time.sleep(0.1)
    assert set(rig.processes()) == before
    assert (launcher.wait() == 0) == (end == "success")

    flags.set("bystander")
    assert other.finish() == [3, 3]
    rig.assert_idle()


def test_silence_in_either_direction_is_named_and_hosts_clear_up_by_themselves(rig):
    def launch(host, script):
        env = {"PSKV_TIMEOUT": 3, "PSKV_JOIN_TIMEOUT": 600}
        # With the whole job on one host, only the launcher and its agent can notice.
        flags = ["--scheduler-host", host]
        return rig.launch(["sh", "-c", script], 1, 1, flags, env, hosts=host)["launcher"]

    sleeper = STUBBORN + "exec sleep 600"
    cut, frozen = launch("beta", sleeper), launch("gamma", sleeper)
    paused = launch("alpha", f"echo ready; until [ -e {rig.home}/go ]; do sleep 0.2; done")
    for launcher in (cut, frozen, paused):
        wait_for_lines(launcher, "ready", 1)
    # Ctrl-Z makes a launcher silent too, but it says so first, and keeps its job.
    paused.popen.send_signal(signal.SIGTSTP)
    frozen.popen.send_signal(signal.SIGSTOP)
    rig["beta"].drop("tcp dport 22")
    rig["login"].drop(f"ip saddr {rig['beta'].address}")
    unreachable = launch("beta", "true")

    assert cut.wait() == unreachable.wait() == 1
    assert unreachable.stderr == "pskv-launch: cannot start on beta: no answer in 10 s\n"
    assert last_line(cut) == "pskv-launch: lost the connection to beta: no answer in 10 s"

    def cleared():
        lines = rig.processes(["beta", "gamma"]).values()
        return all("sshd" in line for line in lines)

    wait_until(cleared, "the hosts to clear up", timeout_s=10)
    (rig.home / "go").touch()
    for launcher in (frozen, paused):
        launcher.popen.send_signal(signal.SIGCONT)
    assert (frozen.wait(), paused.wait()) == (1, 0)
    assert "gamma ended the job: it no longer heard from the launcher" in last_line(frozen)
