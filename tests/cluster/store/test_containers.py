"""What a server takes of its container, and of a host that it shares with other servers.

A container here is a mount namespace, in which plain files stand for those of control groups.
"""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import pskv
from harness import wait_until

MIB = 1 << 20
DIM, ROW_BYTES = 248, 1024
UNSHARE = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
ENTER = """
mount --bind "$1/groups" /sys/fs/cgroup && mount --bind "$1/cgroup" /proc/$$/cgroup &&
mount --bind "$1/boot_id" /proc/sys/kernel/random/boot_id && shift && exec "$@"
"""


@pytest.fixture(autouse=True)
def need_namespaces():
    if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("mount namespaces are not allowed here")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def start_server(job, rank, groups, membership="0::/", host="a"):
    """`groups` is the folder that it sees as /sys/fs/cgroup."""
    view = job.folder / f"view-{rank}-{time.monotonic_ns()}"
    write(view, {"cgroup": membership, "boot_id": host})
    (view / "groups").symlink_to(groups)
    command = [*UNSHARE, "sh", "-c", ENTER, "sh", view, "pskv-server"]
    return job.spawn(f"server {rank}", command, {"DMLC_SERVER_ID": rank})


def start(cluster, worker, places, env=None):
    """Each place holds the arguments of `start_server` for one server."""
    job = cluster.prepare(worker, workers=1, servers=len(places), env=env)
    job.start("scheduler")
    for rank, place in enumerate(places):
        start_server(job, rank, *place)
    job.start("worker 0")
    return job


def fill(kv, most_mib=48):
    """Offers a table that many MiB of rows, and returns how many it keeps."""
    kv.init_table("t", DIM, init="zeros", optimizer=pskv.Add())
    batches = np.arange(most_mib * MIB // ROW_BYTES).reshape(-1, 4096)
    refusals = 0
    for ids in batches:
        try:
            kv.push_rows_async("t", ids, np.ones((len(ids), DIM), "f4")).wait()
        except pskv.FullError:
            refusals += 1
    kept = count_mib(kv, most_mib)
    assert bool(refusals) == (kept < most_mib)
    return kept


def count_mib(kv, most_mib=48):
    ids = np.arange(most_mib * MIB // ROW_BYTES)
    return np.count_nonzero(kv.pull_rows("t", ids, create=False)[:, 0]) * ROW_BYTES / MIB


POD = {"pod/memory.max": 32 * MIB, "pod/0/memory.max": 24 * MIB, "pod/1/memory.max": "max"}
OWN = {"0/memory.max": 16 * MIB, "1/memory.max": 16 * MIB}
# The files; each server's folder among them, its groups and its host; settings; MiB of rows.
LAYOUTS = {
    "alone": ({"memory.max": 32 * MIB}, [(".",)], {}, 24),
    "one container": ({"memory.max": 32 * MIB}, [(".",)] * 3, {}, 24),
    "version 1": (
        {"memory/memory.limit_in_bytes": 32 * MIB},
        [(".", "4:memory:/docker/1\n0::/")] * 2,
        {},
        24,
    ),
    "a container each": (OWN, [("0",), ("1",)], {}, 24),
    "a container each, in one pod": (POD, [(".", "0::/pod/0"), (".", "0::/pod/1")], {}, 24),
    "a host each": ({"memory.max": 16 * MIB}, [(".", "0::/", "a"), (".", "0::/", "b")], {}, 24),
    "replicas": ({"memory.max": 32 * MIB}, [(".",)] * 2, {"PSKV_REPLICAS": 2}, 12),
    "a smaller backup": (
        {"0/memory.max": 16 * MIB, "1/memory.max": 64 * MIB},
        [("0",), ("1",)],
        {"PSKV_REPLICAS": 2},
        12,
    ),
    "a setting": ({"memory.max": 16 * MIB}, [(".",)] * 2, {"PSKV_SERVER_MEMORY": "16M"}, 32),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_servers_fill_three_quarters_of_what_they_share(cluster, tmp_path, layout):
    files, places, env, expected_mib = LAYOUTS[layout]
    write(tmp_path / "groups", files)
    places = [(tmp_path / "groups" / folder, *rest) for folder, *rest in places]
    [kept_mib] = start(cluster, lambda kv: fill(kv), places, env).finish()
    assert 0.97 * expected_mib < kept_mib <= expected_mib


def test_a_dense_key_is_held_to_the_share_too(cluster, tmp_path):
    def worker(kv):
        with pytest.raises(pskv.OutOfMemoryError, match=r"no room .* of its 12(.0)? MiB"):
            kv.init("w", np.zeros(26 * MIB // 8))
        kv.init("w", np.zeros(20 * MIB // 8))

    write(tmp_path / "groups", {"memory.max": 32 * MIB})
    start(cluster, worker, [(tmp_path / "groups",)] * 2).finish()


def test_shares_hold_after_a_server_and_the_scheduler_are_restarted(cluster, tmp_path):
    flags, groups = cluster.flags, tmp_path / "groups"

    def worker(kv):
        flags.set("started")
        flags.wait("restarted")
        kv.barrier()
        with pytest.raises(pskv.OutOfMemoryError, match=r"of its 12(.0)? MiB"):
            kv.init("w", np.zeros(14 * MIB // 8))
        return fill(kv)

    write(groups, {"memory.max": 32 * MIB})
    env = {"PSKV_REPLICAS": 2, "PSKV_MAX_RESTARTS": 2, "PSKV_STATE_FILE": tmp_path / "state"}
    job = start(cluster, worker, [(groups,)] * 2, env)
    flags.wait("started")
    job.signal("server 1", signal.SIGKILL)
    wait_until(lambda: job.events("died"), "the death")
    before = len(job.events("replicated"))
    start_server(job, 1, groups)
    wait_until(lambda: len(job.events("replicated")) > before, "new backups")
    job.signal("scheduler", signal.SIGKILL)
    job["scheduler"].wait()
    job.start("scheduler")
    flags.set("restarted")
    [kept_mib] = job.finish(quiet=False)
    assert 0.97 * 12 < kept_mib <= 12


def test_rows_stop_while_others_have_taken_the_memory(cluster, tmp_path):
    groups = tmp_path / "groups"

    def worker(kv):
        def has_room():
            return fill(kv, 8) == 8

        assert fill(kv, 8) == 0
        # The same use, but as files in the cache, which the kernel would drop.
        write(groups, {"memory.stat": f"anon 1\ninactive_file {64 * MIB}"})
        wait_until(has_room, "room for the rows")

    write(groups, {"memory.max": 128 * MIB, "memory.current": 120 * MIB})
    start(cluster, worker, [(groups,)]).finish()


def test_a_full_job_saves_and_restores_on_the_same_servers(cluster, tmp_path):
    def first(kv):
        kv.init("w", np.zeros(MIB // 8), optimizer=pskv.Adam(lr=1))
        kept_mib = fill(kv)
        kv.pushpull("w", np.ones(MIB // 8))
        kv.save(tmp_path / "saved")
        kv.restore(tmp_path / "saved")
        return kept_mib

    def second(kv):
        kv.restore(tmp_path / "saved")
        return count_mib(kv), kv.pull("w")[-1]

    write(tmp_path / "groups", {"memory.max": 32 * MIB})
    places = [(tmp_path / "groups",)] * 2
    [kept_mib] = start(cluster, first, places).finish()
    assert 20 < kept_mib < 24
    assert start(cluster, second, places).finish() == [(kept_mib, pytest.approx(-1))]


QUOTAS = {
    "version 2": ({"cpu.max": "50000 100000"}, "0::/"),
    "of a group above": ({"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, "0::/a/b"),
    "version 1": (
        {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000},
        "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
    ),
}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a quota of one core changes nothing")
@pytest.mark.parametrize("quota", QUOTAS)
def test_a_server_with_a_quota_of_one_core_has_no_threads_for_arithmetic(cluster, tmp_path, quota):
    files, membership = QUOTAS[quota]
    flags = cluster.flags
    write(tmp_path / "limited", files)
    write(tmp_path / "free", {"cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": -1})
    places = [(tmp_path / name, membership) for name in ("limited", "free")]
    job = start(cluster, lambda kv: (flags.set("started"), flags.wait("counted")), places)
    flags.wait("started")
    limited, free = (
        len(list(Path(f"/proc/{job.pid(name)}/task").iterdir())) for name in job.servers
    )
    flags.set("counted")
    job.finish()
    assert limited <= free - 2
