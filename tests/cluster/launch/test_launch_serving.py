"""pskv-launch --serve."""

import re
import secrets
import signal
import subprocess
from pathlib import Path

import pytest

import pskv
from harness import PATIENCE_S, Cluster, Job, python_command, wait_until
from launching import last_line
from rig import Rig, rig_fixture, unbuilt_rig_fixture  # noqa: F401
from serving import CHUNKS, attach, await_step, local_trainer, steady_reads, step_and_save

ADDRESS = re.compile(r"observers attach with DMLC_PS_ROOT_URI=(\S+) DMLC_PS_ROOT_PORT=(\d+)")


def launch(cluster: Cluster, directory: Path, *flags: object) -> Job:
    job = cluster.prepare([], 1, 2)
    env = {**dict.fromkeys(job.env), **CHUNKS, "PSKV_SECRET": job.env["PSKV_SECRET"]}
    port = ["--scheduler-port", job.env["DMLC_PS_ROOT_PORT"]]
    job.spawn("launcher", ["pskv-launch", "--serve", directory, "-s", 2, *port, *flags], env)
    return job


def await_note(job: Job, words: str, count: int = 1) -> None:
    wait_until(lambda: job["launcher"].stderr.count(words) >= count, f"the note {words!r}")


def test_it_says_that_a_directory_has_no_checkpoint(cluster: Cluster, tmp_path: Path) -> None:
    with local_trainer() as trainer:
        step_and_save(trainer, tmp_path / "runs" / "first")
    job = launch(cluster, tmp_path / "runs")
    await_note(job, f"waiting for a checkpoint in '{tmp_path}/runs', which has none yet\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_serves_until_it_gets_a_signal(
    cluster: Cluster, tmp_path: Path, number: signal.Signals
) -> None:
    directory = tmp_path / "two words\n"
    job = launch(cluster, directory)
    with attach(job) as kv, local_trainer() as trainer:
        await_note(job, f"note: waiting for {str(directory)!r}, which does not exist yet\n")
        for _ in range(2):
            await_step(kv, step_and_save(trainer, directory))
        await_note(job, f"note: serving {str(max(directory.glob('checkpoint-*')))!r}\n")
        job.signal("launcher", number)
        assert job["launcher"].wait() == 128 + number
        with pytest.raises(pskv.ClosedError):
            kv.pull("w")
    assert job.stderr == f"pskv-launch: stopped by {number.name}\n"
    assert cluster.running() == {}


def test_observers_need_only_the_printed_address_and_the_users_own_secret(cluster: Cluster) -> None:
    job = cluster.alone(["pskv-launch", "--serve=-saves"])
    host, port = wait_until(lambda: ADDRESS.search(job["worker 0"].stderr), "the address").groups()
    settings = {"DMLC_PS_ROOT_URI": host, "DMLC_PS_ROOT_PORT": port}
    with pskv.attach(settings=settings) as kv, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, job.folder / "-saves"))
        assert kv.num_servers == 1
    with pytest.raises(pskv.Error, match="secret"):
        pskv.attach(settings={**settings, "PSKV_SECRET": secrets.token_hex(16)})


def test_it_restarts_the_loader_the_scheduler_and_a_replicated_server(
    cluster: Cluster, tmp_path: Path
) -> None:
    directory = tmp_path / "saves"
    job = launch(cluster, directory, "--replicas", 2)
    with attach(job) as kv, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        with steady_reads(job):
            for count, victim in enumerate(["server 1", "worker 0", "scheduler"], 1):
                job.signal(victim, signal.SIGKILL)
                await_note(job, f"restart {count} of 100")
                await_step(kv, step_and_save(trainer, directory))


@pytest.mark.parametrize(
    ("victim", "flags"), [("server 1", []), ("worker 0", ["--max-restarts=0"])]
)
def test_a_death_that_it_cannot_survive_ends_it(
    cluster: Cluster, tmp_path: Path, victim: str, flags: list[str]
) -> None:
    directory = tmp_path / "saves"
    job = launch(cluster, directory, *flags)
    with attach(job) as kv, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
    job.signal(victim, signal.SIGKILL)
    assert job["launcher"].wait() == 128 + signal.SIGKILL
    assert re.match(f"pskv-launch: {victim} on .* was killed", last_line(job["launcher"]))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["python", "train.py"], '--serve runs no command, found "python"'),
        (["-n", "2"], "-n makes no sense with --serve"),
        (["--min-workers", "1"], "--min-workers makes no sense with --serve"),
        (["--no-torchrun-variables"], "--no-torchrun-variables makes no sense with --serve"),
        (["--launcher", "slurm"], "--serve needs --launcher local or ssh, not slurm"),
        (["--replicas", "2"], "--replicas 2 needs at least 2 servers"),
        (["--serve", ""], "--serve: expected a directory"),
        (["-H", "hosts", "--dry-run"], "needs a secret that observers know too"),
    ],
)
def test_what_makes_no_sense_is_refused(tmp_path: Path, words: list[str], complaint: str) -> None:
    (tmp_path / "hosts").write_text("alpha\n")
    command = ["pskv-launch", "--serve", "saves", *words]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S, check=False
    )
    assert done.returncode == 2
    assert complaint in done.stderr


@pytest.mark.slow
def test_it_serves_over_ssh(rig: Rig) -> None:
    job = rig.job([], hosts="alpha\nbeta\n")
    job.env["PSKV_SECRET"] = secrets.token_hex(16)
    flags = ["--serve", "saves", "-H", "hosts", "-s", 2, "--replicas", 2]
    launcher = rig.spawn(job, "login", "launcher", ["pskv-launch", *flags], CHUNKS)
    host, port = wait_until(lambda: ADDRESS.search(launcher.stderr), "the address").groups()
    with local_trainer() as trainer:
        step_and_save(trainer, job.folder / "saves")
    script = "import pskv; kv = pskv.attach(); kv.wait_version('w', 0); print(kv.pull('w').min())"
    env = {"DMLC_PS_ROOT_URI": host, "DMLC_PS_ROOT_PORT": port}
    observer = rig.spawn(job, "gamma", "observer", python_command("-c", script), env)
    assert (observer.wait(), observer.stdout) == (0, "1.0\n")
    assert any("pskv-worker\0serve" in line for line in rig.processes(["alpha"]).values())
    job.signal("launcher", signal.SIGTERM)
    assert launcher.wait() == 128 + signal.SIGTERM
    rig.assert_idle()
