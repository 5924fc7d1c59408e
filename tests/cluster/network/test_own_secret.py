"""A job that is given no secret has its user's own, and so is closed to other users."""

import os
import re
import secrets
import signal
import stat
from pathlib import Path

import numpy as np
import pytest

import pskv
from harness import wait_until
from launching import add_ranks
from preloading import preload_fixture  # noqa: F401
from strangers import OTHER_STRANGER, STRANGER, as_user, public_fixture  # noqa: F401

UNSET = {"PSKV_SECRET": None}


@pytest.fixture
def home(cluster, monkeypatch):
    (cluster.folder / "home").mkdir()
    monkeypatch.setenv("HOME", str(cluster.folder / "home"))
    return cluster.folder / "home"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def read_private(folder):
    assert [path.name for path in folder.iterdir()] == ["secret"]
    assert (mode(folder), mode(folder / "secret")) == (0o700, 0o600)
    text = (folder / "secret").read_text()
    assert re.fullmatch("[0-9a-f]{64}\n", text)
    return text


def wait_for_join(job, name):
    wait_until(lambda: job.events("joined") or job[name].status is not None, f"{name} to join")
    assert job[name].status is None, job[name].stderr


@pytest.mark.sanitize
def test_nodes_and_observers_share_a_secret_that_is_made_once(cluster, home):
    def worker(kv):
        kv.init("w", np.full(3, 7.0))
        cluster.flags.set("ready")
        cluster.flags.wait("seen")

    job = cluster.start(worker, env=UNSET)
    cluster.flags.wait("ready")
    secret = read_private(home / ".pskv")
    address = {name: job.env[name] for name in ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT")}
    for given in ({}, {"PSKV_SECRET": secret}):
        with pskv.attach(settings=address | given) as kv:
            assert kv.pull("w").tolist() == [7, 7, 7]
    cluster.flags.set("seen")
    job.finish()
    assert cluster.run(add_ranks, env=UNSET) == [3, 3]
    assert read_private(home / ".pskv") == secret


def test_nodes_that_all_find_no_secret_agree_on_one(cluster, home, preload):
    """Each stops before it publishes its own, until all have got that far."""
    job = cluster.prepare(add_ranks, workers=1, servers=4, env=UNSET)
    library = preload("""
        #include <signal.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int fsync(int file) { raise(SIGSTOP); return syscall(SYS_fsync, file); }
    """)
    nodes = [job.start(name, library) for name in ("scheduler", *job.servers)]
    wait_until(lambda: all(map(is_stopped, nodes)), "the nodes to write their drafts", 20)
    for node in nodes:
        os.kill(node.pid, signal.SIGCONT)
    job.start("worker 0")
    assert job.finish() == [1]
    read_private(home / ".pskv")


def is_stopped(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T"


def test_only_a_job_without_a_secret_makes_one(cluster, home):
    cluster.run(add_ranks, workers=1)
    cluster.launch(add_ranks, workers=1).finish()
    pskv.create("local").close()
    assert not list(home.iterdir())


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "name, permissions, owner, words",
    [
        (".pskv/secret", 0o640, -1, "is open to other users (mode 640): remove it"),
        (".pskv/secret", 0o602, -1, "is open to other users (mode 602): remove it"),
        (".pskv", 0o770, -1, "is open to other users (mode 770): remove it"),
        (".pskv/secret", 0o600, STRANGER, f"belongs to another user (uid {STRANGER}): remove it"),
        (".pskv", 0o700, STRANGER, f"belongs to another user (uid {STRANGER}): remove it"),
    ],
)
def test_a_secret_that_others_could_know_is_refused(cluster, home, name, permissions, owner, words):
    if owner == STRANGER and os.geteuid() != 0:
        pytest.skip("needs root, to give a file away")
    (home / ".pskv").mkdir(0o700)
    (home / ".pskv/secret").touch(0o600)
    (home / ".pskv/secret").write_text(secrets.token_hex(32))
    (home / name).chmod(permissions)
    os.chown(home / name, owner, -1)
    job = cluster.prepare("", env=UNSET | {"PSKV_JOIN_TIMEOUT": 1})
    assert job.start("scheduler").wait() == 2
    assert f"{home / name} {words}" in job.stderr
    address = {name: job.env[name] for name in ("DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT")}
    with pytest.raises(pskv.ConfigError, match=re.escape(words)):
        pskv.attach(settings=address)


def test_another_user_cannot_join(cluster, home, public):
    job = cluster.prepare(add_ranks, env=UNSET)
    job.start("scheduler")
    other = cluster.prepare("")
    other.env = job.env | {"TMPDIR": public, "PSKV_JOIN_TIMEOUT": 10}
    for name, words in (("auto", "its secret is not the same"), ("none", "needs the job's secret")):
        server = other.spawn(name, as_user(STRANGER, public / "pskv-server", "--security", name))
        wait_until(lambda s=server: s.status is not None or job.events("joined"), "an answer")
        assert not job.events("joined")
        assert server.status == 1 and words in server.stderr
    for name in (*job.servers, *job.workers):
        job.start(name)
    assert job.finish(quiet=False) == [3, 3]


@pytest.mark.parametrize("kind", ["unset", "absent", "read-only", "another's"])
def test_a_user_with_no_home_gets_a_private_folder_elsewhere(cluster, public, kind):
    home = public / "home"
    if kind in ("read-only", "another's"):
        home.mkdir()
        home.chmod(0o555 if kind == "read-only" else 0o777)
        os.chown(home, STRANGER if kind == "read-only" else OTHER_STRANGER, -1)
    env = UNSET | {"HOME": None if kind == "unset" else home, "TMPDIR": public}
    job = cluster.prepare("", env=env)
    job.spawn("scheduler", as_user(STRANGER, public / "pskv-scheduler", "--events"))
    job.spawn("server 0", as_user(STRANGER, public / "pskv-server"))
    wait_for_join(job, "server 0")
    read_private(public / f"pskv-{STRANGER}")
    assert not (home / ".pskv").exists()
