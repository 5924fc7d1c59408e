"""A state file on a disk that stalls delays what depends on it, and nothing else."""

import os
import re
import signal

import numpy as np
import pytest

import pskv
from harness import wait_until
from monitoring import Endpoint
from preloading import preload_fixture  # noqa: F401

TIMEOUT_S = 2
# While the file STALL exists, a sync waits. After that it fails if the file BROKEN exists.
DISK = """
    #include <errno.h>
    #include <stdlib.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    int fdatasync(int file)
    {
        while (access(getenv("STALL"), F_OK) == 0)
            usleep(10000);
        if (access(getenv("BROKEN"), F_OK) != 0)
            return syscall(SYS_fdatasync, file);
        errno = EIO;
        return -1;
    }
"""


class Disk:
    def __init__(self, folder, library):
        self.state, self.stall, self.broken = folder / "state", folder / "stall", folder / "broken"
        self.env = {**library, "STALL": self.stall, "BROKEN": self.broken}

    def start(self, cluster, worker, workers=2, servers=1, **env):
        env.update(PSKV_TIMEOUT=TIMEOUT_S, PSKV_STATE_FILE=self.state, PSKV_STALL=2)
        job = cluster.prepare(worker, workers, servers, env=env)
        job.start("scheduler", self.env)
        for name in job.servers + job.workers:
            job.start(name)
        return job


@pytest.fixture(name="disk")
def disk_fixture(tmp_path, preload):
    return Disk(tmp_path, preload(DISK))


def await_stall(job, seconds):
    """Asks the scheduler until it has waited so long for its disk. No node may fail meanwhile."""
    endpoint = Endpoint.of(job)

    def has_lasted(status):
        assert set(job.statuses.values()) <= {None, -signal.SIGKILL}
        waited = re.search(r"waited (\d+) s for the disk", status["diagnosis"])
        return waited and status["finding"] == "stalled" and int(waited[1]) >= seconds

    endpoint.wait(has_lasted)


def meet(flags):
    def worker(kv):
        flags.set(f"running {kv.rank}")
        flags.wait("go")
        gathered = kv.allgather(bytes([kv.rank]))
        flags.set("met")
        return gathered

    return worker


@pytest.mark.slow
def test_a_failover_a_close_and_a_join_wait_for_the_disk(cluster, disk):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(30_000), optimizer=pskv.Add(), mode="async")
        flags.set(f"running {kv.rank}")
        flags.wait("go")
        if kv.rank == 1:
            return None
        flags.wait("killed")
        return np.unique(kv.pushpull("w", np.ones(30_000))).tolist()

    job = disk.start(cluster, worker, servers=2, PSKV_REPLICAS=2, PSKV_CHUNK_BYTES="16K")
    flags.wait("running 0", "running 1")
    disk.stall.touch()
    flags.set("go")
    wait_until(lambda: job.events("closed"), "worker 1 to close")
    job.signal("server 0", signal.SIGKILL)
    job["server 0"].wait()
    flags.set("killed")
    job.start("server 0")
    await_stall(job, 4 * TIMEOUT_S)
    disk.stall.unlink()
    assert job.finish(quiet=False) == [[1], None]
    assert len(job.events("died")) == 1
    assert "stall: the scheduler has waited" in job["scheduler"].stderr


@pytest.mark.slow
def test_a_crash_in_a_stall_loses_nothing_that_nodes_were_told(cluster, disk):
    job = disk.start(cluster, meet(cluster.flags))
    cluster.flags.wait("running 0", "running 1")
    disk.stall.touch()
    cluster.flags.set("go")
    await_stall(job, 2)
    job.signal("scheduler", signal.SIGKILL)
    job["scheduler"].wait()
    # As after a power cut, only what was synced is left. The heading says where that ends.
    synced = int.from_bytes(disk.state.read_bytes()[64:72], "little")
    assert synced < disk.state.stat().st_size
    os.truncate(disk.state, synced)
    job.start("scheduler", disk.env)
    await_stall(job, 3 * TIMEOUT_S)
    assert not cluster.flags.is_set("met")
    disk.stall.unlink()
    assert job.finish(quiet=False) == [[b"\0", b"\1"]] * 2


def test_a_write_that_fails_ends_the_job_on_every_node(cluster, disk):
    job = disk.start(cluster, meet(cluster.flags))
    cluster.flags.wait("running 0", "running 1")
    disk.broken.touch()
    cluster.flags.set("go")
    for process in job.wait().processes.values():
        assert process.status == 1
        assert f"cannot write {disk.state}: Input/output error" in process.stderr
    assert not disk.state.exists()
