"""How the launcher gets a secret to the nodes, when it is in a file or is not given."""

import os
import re
import secrets
import shlex
import stat
from pathlib import Path

import pytest

from launching import AS_ROOT, TEMPLATES, add_ranks, start_tasks
from rig import require, rig_fixture, unbuilt_rig_fixture  # noqa: F401

SECRET = secrets.token_hex(32)
NO_SECRET = {"PSKV_SECRET": None}


def inspect(kv):
    """The secret's file, what it holds and its permissions, after a round with the others."""
    assert add_ranks(kv) == 3
    assert SECRET not in str(os.environ) and "PSKV_SECRET" not in os.environ
    path = Path(os.environ["PSKV_SECRET_FILE"])
    return path, path.read_text().strip(), stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def secret_file(cluster):
    path = cluster.folder / "private" / "secret"
    path.parent.mkdir()
    path.touch(0o600)
    path.write_text(SECRET + "\n")
    return path


def test_a_secret_in_a_file_stays_out_of_the_environment(cluster, secret_file):
    relative = cluster.launch(inspect, env={"PSKV_SECRET_FILE": "../private/secret"})
    tasks = start_tasks(cluster, inspect, [0, 1], {**NO_SECRET, "PSKV_SECRET_FILE": secret_file})
    for job in (relative, tasks):
        for path, text, _ in job.finish():
            assert path.is_absolute() and path.samefile(secret_file) and text == SECRET


def assert_private_copies(results):
    for path, text, mode in results:
        assert (text, mode) == (SECRET, 0o600)
        assert not path.parent.exists()


@pytest.mark.parametrize("source", ["<(cat {})", "/dev/fd/7 7<{}"])
def test_a_secret_that_only_the_launcher_can_read_is_copied(cluster, secret_file, source):
    job = cluster.prepare(inspect)
    job.env = {}
    source = source.format(shlex.quote(str(secret_file)))
    script = f'exec env PSKV_SECRET_FILE={source} pskv-launch -n 2 "$@"'
    job.spawn("launcher", ["bash", "-c", script, "bash", *job.worker_command])
    assert_private_copies(job.finish())


@pytest.mark.slow
def test_ssh_hosts_that_lack_the_file_get_a_private_copy(rig, secret_file):
    rig["gamma"].shell(f"mount -t tmpfs tmpfs {secret_file.parent}")
    rig["beta"].shell(f"mount -t tmpfs tmpfs {secret_file.parent}; echo {'x' * 64} > {secret_file}")
    assert_private_copies(rig.launch(inspect, 2, 1, env={"PSKV_SECRET_FILE": secret_file}).finish())


@pytest.mark.slow
def test_an_engine_is_given_only_the_name_of_the_file(rig, secret_file):
    require("mpirun")
    job = rig.job(inspect, 2, 1)
    flags = ["--launcher=mpi", "--engine-option=--oversubscribe", "-n", 2]
    command = ["pskv-launch", *flags, *job.worker_command]
    rig.spawn(job, "login", "launcher", command, {"PSKV_SECRET_FILE": secret_file, **AS_ROOT})
    assert job.finish(quiet=False) == [(secret_file, SECRET, 0o600)] * 2


def test_tasks_that_are_given_no_secret_use_the_users_own(cluster):
    env = {**NO_SECRET, "HOME": cluster.folder}
    assert start_tasks(cluster, add_ranks, [0, 1], env).finish() == [3, 3]
    assert re.fullmatch("[0-9a-f]{64}\n", (cluster.folder / ".pskv/secret").read_text())


@pytest.mark.parametrize("name", ["PSKV_SECRET", "PSKV_SECRET_FILE"])
def test_the_sbatch_script_keeps_the_users_secret(cluster, name):
    srun = cluster.folder / "srun"
    srun.write_text("#!/bin/sh\nenv | grep ^PSKV_SECRET\n")
    srun.chmod(0o755)
    env = {name: "mine", "SLURM_JOB_NUM_NODES": 1, "PATH": f"{cluster.folder}:{os.defpath}"}
    job = cluster.alone(["sh", TEMPLATES / "job.sbatch", "true"], env)
    job.finish()
    assert job["worker 0"].stdout == f"{name}=mine\n"
