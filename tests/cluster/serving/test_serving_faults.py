"""What a serving job does with checkpoints that it cannot load, and when its nodes die."""

from __future__ import annotations

import shutil
import signal
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

import pskv
from harness import Cluster, python_command, wait_until
from launching import wait_for_lines
from monitoring import Endpoint
from serving import (
    COUNT,
    IDS,
    attach,
    await_report,
    await_step,
    damage,
    local_trainer,
    read_step,
    start_serving,
    steady_reads,
    step_and_save,
)
from surviving import await_event, kill_and_restart


def newest(directory: Path) -> Path:
    return max(directory.glob("checkpoint-*"))


def deliver(checkpoint: Path, directory: Path) -> Path:
    """Copies it as a careful user would: under another name first."""
    shutil.copytree(checkpoint, directory / "arriving")
    return (directory / "arriving").rename(directory / checkpoint.name)


def remove_a_part(checkpoint: Path) -> None:
    max(checkpoint.glob("*part*"), key=lambda part: part.stat().st_mtime_ns).unlink()


def cut_the_manifest(checkpoint: Path) -> None:
    manifest = checkpoint / "manifest.json"
    manifest.write_bytes(manifest.read_bytes()[:100])


@pytest.mark.sanitize
@pytest.mark.parametrize("harm", [damage, remove_a_part, cut_the_manifest])
def test_a_damaged_checkpoint_is_reported_and_the_last_good_one_stays(
    cluster: Cluster, tmp_path: Path, harm: Callable[[Path], None]
) -> None:
    saves, directory = tmp_path / "saves", tmp_path / "served"
    job = start_serving(cluster, directory)
    with attach(job) as kv, local_trainer() as trainer:
        step_and_save(trainer, saves)
        good = deliver(newest(saves), directory)
        await_step(kv, 1)
        with steady_reads(job):
            step_and_save(trainer, saves)
            harm(newest(saves))
            bad = deliver(newest(saves), directory)
            await_report(job, f"; still serving {good}\n")
            assert str(bad) in job.stderr
            assert read_step(kv) == 1

            late = start_serving(cluster, directory)
            with attach(late) as other:
                await_step(other, 1)
            await_report(late, str(bad))

            step_and_save(trainer, saves, full=True)
            deliver(newest(saves), directory)
            await_step(kv, 3)


def test_a_checkpoint_that_is_copied_in_file_by_file_is_served_once_it_is_whole(
    cluster: Cluster, tmp_path: Path
) -> None:
    saves, directory = tmp_path / "saves", tmp_path / "served"
    job = start_serving(cluster, directory)
    with attach(job) as kv, local_trainer() as trainer:
        step_and_save(trainer, saves)
        copy = directory / newest(saves).name
        shutil.copytree(newest(saves), copy, ignore=shutil.ignore_patterns("*part*"))
        await_report(job, "nothing is served yet")
        shutil.copytree(newest(saves), copy, dirs_exist_ok=True)
        await_step(kv, 1)


def test_removing_the_newest_checkpoint_goes_back_to_the_one_before(
    cluster: Cluster, tmp_path: Path
) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory)
    with attach(job) as kv, local_trainer() as trainer:
        for _ in range(2):
            await_step(kv, step_and_save(trainer, directory))
        newest(directory).rename(tmp_path / "withdrawn")
        assert kv.wait_version("w", 2, timeout=60) == 1
        assert read_step(kv) == 1


@pytest.mark.parametrize("name", ["w", "another"])
def test_changed_or_removed_keys_need_a_new_job(
    cluster: Cluster, tmp_path: Path, name: str
) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory)
    with attach(job) as kv:
        with local_trainer() as trainer:
            await_step(kv, step_and_save(trainer, directory))
        with pskv.create("local") as trainer:
            trainer.init(name, np.zeros(COUNT, np.float64))
            trainer.init_table("items", 4, init="zeros", optimizer=pskv.Add())
            trainer.save(directory)
        await_report(job, "still serving")
        assert '"w"' in job.stderr
        assert "new serving job" in job.stderr
        assert read_step(kv) == 1


def rows_and_trouble(endpoint: Endpoint) -> tuple[int, str | None]:
    status = endpoint.status()
    return status["totals"]["rows"], status["serving"]["trouble"]


@pytest.mark.sanitize
def test_a_checkpoint_that_does_not_fit_is_taken_back(cluster: Cluster, tmp_path: Path) -> None:
    directory, address = tmp_path / "saves", f"127.0.0.1:{cluster.reserve_port()}"
    settings = {"PSKV_REPLICAS": 2, "PSKV_MAX_RESTARTS": 9, "PSKV_HTTP": address}
    job = start_serving(cluster, directory, PSKV_SERVER_MEMORY="32M", **settings)
    many, endpoint = np.arange(1, 2_000_000), Endpoint(f"http://{address}")
    with attach(job) as kv, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        await_event(job, "replicated", 1)
        with steady_reads(job):
            trainer.set_rows("items", many, np.ones((len(many), 4), np.float32))
            trainer.init("later", np.ones(COUNT, np.float32))
            step_and_save(trainer, directory)
            await_report(job, "still serving")
            newest(directory).rename(tmp_path / "withdrawn")
            wait_until(lambda: rows_and_trouble(endpoint) == (len(IDS), None), "the rows to go")
            # The second death leaves only what new backups were given.
            for server in job.servers:
                kill_and_restart(job, server)
            assert read_step(kv) == 1
            assert kv.table_stats("items").rows == len(IDS)
            with pytest.raises(pskv.NoKeyError, match="not in the checkpoint"):
                kv.pull("later")
            trainer.delete_rows("items", many)
            await_step(kv, step_and_save(trainer, directory, full=True))
            assert not kv.pull_rows("items", many[:1000]).any()
            assert kv.pull("later").all()
        assert "backup" not in endpoint.status()["diagnosis"]
        job.signal("server 0", signal.SIGKILL)
        words = "without a whole backup: 16"
        wait_until(lambda: words in endpoint.status()["diagnosis"], "the diagnosis to say so")


def test_a_smaller_checkpoint_loads_after_one_whose_changes_did_not_fit(
    cluster: Cluster, tmp_path: Path
) -> None:
    directory, ids = tmp_path / "saves", np.arange(10_000)
    job = start_serving(cluster, directory, 1, PSKV_SERVER_MEMORY="16M")
    with attach(job) as kv, local_trainer() as trainer:
        trainer.init_table("wide", 256, init="zeros", optimizer=pskv.Add())
        ones = np.ones((len(ids), 256), np.float32)
        trainer.push_rows("wide", ids, ones)
        await_step(kv, step_and_save(trainer, directory))
        trainer.push_rows("wide", ids, ones)
        step_and_save(trainer, directory)
        await_report(job, "beside the one in service: start a new serving job")
        assert (kv.pull_rows("wide", ids) == 1).all()
        trainer.push_rows("wide", ids[100:], -ones[100:])
        await_step(kv, step_and_save(trainer, directory))
        assert (kv.pull_rows("wide", ids) == 1 + (ids[:, None] < 100)).all()


def test_reads_say_so_when_no_checkpoint_has_fitted(cluster: Cluster, tmp_path: Path) -> None:
    directory, many = tmp_path / "saves", np.arange(2_000_000)
    with local_trainer() as trainer:
        trainer.set_rows("items", many, np.ones((len(many), 4), np.float32))
        step_and_save(trainer, directory)
    job = start_serving(cluster, directory, PSKV_SERVER_MEMORY="16M")
    await_report(job, "nothing is served yet")
    with attach(job) as kv:
        with pytest.raises(pskv.NoKeyError, match="serves no checkpoint yet"):
            kv.pull("w")
        with pytest.raises(pskv.PendingError, match='serves no checkpoint with key "w"'):
            kv.wait_version("w", 0, timeout=0)


@pytest.mark.parametrize("ending", ["ends", "dies"])
def test_a_load_that_lacks_room_beside_an_old_snapshot_succeeds_once_that_is_gone(
    cluster: Cluster, tmp_path: Path, ending: str
) -> None:
    directory, ids = tmp_path / "saves", np.arange(10_000)
    job = start_serving(cluster, directory, 1, PSKV_SERVER_MEMORY="28M")
    script = """import pskv, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with pskv.attach() as kv:
    with kv.snapshot():
        print("open", flush=True)
        signal.sigwait([signal.SIGUSR1])
        assert (kv.pull_rows("wide", range(10_000)) == 1).all()
    signal.pause()"""
    with attach(job) as kv, local_trainer() as trainer:
        trainer.init_table("wide", 256, init="zeros", optimizer=pskv.Add())

        def change_all_rows() -> int:
            trainer.push_rows("wide", ids, np.ones((len(ids), 256), np.float32))
            return step_and_save(trainer, directory)

        await_step(kv, change_all_rows())
        holder = job.spawn("holder", python_command("-c", script))
        wait_for_lines(holder, "open", 1)
        await_step(kv, change_all_rows())
        change_all_rows()
        await_report(job, "end old snapshots")
        assert (kv.pull_rows("wide", ids) == 2).all()
        job.signal("holder", signal.SIGUSR1 if ending == "ends" else signal.SIGKILL)
        await_step(kv, 3)
        assert (kv.pull_rows("wide", ids) == 3).all()
        assert holder.stderr == ""


@pytest.mark.sanitize
def test_with_replicas_no_read_fails_when_servers_die_in_turn(
    cluster: Cluster, tmp_path: Path
) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory, PSKV_REPLICAS=2, PSKV_MAX_RESTARTS=9)
    with attach(job) as kv, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        await_event(job, "replicated", 1)
        with steady_reads(job) as outlast_reads:
            for turn in range(4):
                # Odd turns kill during a load; even ones find a backup that has loaded nothing.
                if turn % 2:
                    step_and_save(trainer, directory)
                kill_and_restart(job, f"server {turn % 2}")
                await_step(kv, trainer.version("w"))
                outlast_reads()  # a new backup has no checkpoint that is older than itself
        await_step(kv, step_and_save(trainer, directory))


@pytest.mark.sanitize
@pytest.mark.parametrize("victim", ["worker 0", "scheduler"])
def test_no_read_fails_when_the_loader_or_the_scheduler_is_restarted(
    cluster: Cluster, tmp_path: Path, victim: str
) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory, PSKV_MAX_RESTARTS=9, PSKV_STATE_FILE=tmp_path / "state")
    with attach(job) as kv, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        with steady_reads(job):
            for _ in range(3):
                step_and_save(trainer, directory)
                job.signal(victim, signal.SIGKILL)
                job[victim].wait()
                step = step_and_save(trainer, directory)
                assert read_step(kv) < step
                job.start(victim)
                with attach(job) as newcomer:
                    assert read_step(newcomer) >= step - 2
                await_step(kv, step)


def test_a_snapshot_that_is_older_than_every_living_server_fails_and_the_next_does_not(
    cluster: Cluster, tmp_path: Path
) -> None:
    directory = tmp_path / "saves"
    job = start_serving(cluster, directory, PSKV_REPLICAS=2, PSKV_MAX_RESTARTS=9)
    with attach(job) as kv, attach(job) as other, local_trainer() as trainer:
        await_step(kv, step_and_save(trainer, directory))
        with kv.snapshot():
            await_step(other, step_and_save(trainer, directory))
            kill_and_restart(job, "server 0")
            assert read_step(kv) == 1
            kill_and_restart(job, "server 1")
            with pytest.raises(pskv.SkippedError, match="take another snapshot"):
                read_step(kv)
        await_step(kv, 2)
