"""Thread counts under a CPU quota. The control groups are stand-ins: no real one is touched."""

import os
import secrets
import subprocess

import pytest

from launching import REPORTER, reports
from pskv_launch import machine

V2 = "sys/fs/cgroup/{}/cpu.max"
V1_QUOTA = "sys/fs/cgroup/cpu/{}/cpu.cfs_quota_us"
V1_PERIOD = "sys/fs/cgroup/cpu/{}/cpu.cfs_period_us"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {V2.format(""): "250000 100000"}, 3),
        ("0::/", {V2.format(""): "max 100000"}, None),
        ("0::/a/b:c", {V2.format("a"): "400000 100000", V2.format("a/b:c"): "max 100000"}, 4),
        ("0::/a/b", {V2.format("a"): "400000 100000", V2.format("a/b"): "1000 50000"}, 1),
        ("0::/a", {V2.format("other"): "100000 100000"}, None),
        # Docker mounts the container's own group as the root, and lists it by its full path.
        ("4:cpu,cpuacct:/docker/1", {V1_QUOTA.format(""): 100000, V1_PERIOD.format(""): 50000}, 2),
        ("4:cpu:/", {V1_QUOTA.format(""): -1, V1_PERIOD.format(""): 100000}, None),
        ("3:cpuset:/a\n4:cpu:/", {V1_QUOTA.format("a"): 1000, V1_PERIOD.format("a"): 1000}, None),
    ],
)
def test_the_lowest_quota_that_applies(tmp_path, groups, files, cores):
    write(tmp_path, {"proc/self/cgroup": groups, **files})
    assert machine.cpu_quota(tmp_path) == cores


# A process is told that it may use 64 cores, whatever this machine has.
MANY_CORES = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>
int sched_getaffinity(pid_t pid, size_t size, void *mask)
{
    memset(memset(mask, 0, size), 0xff, 8);
    return 0;
}
long sysconf(int name)
{
    long (*real)(int) = dlsym(RTLD_NEXT, "sysconf");
    return name == _SC_NPROCESSORS_ONLN ? 64 : real(name);
}
"""


@pytest.mark.parametrize("as_task", [False, True])
def test_the_workers_of_a_container_share_its_quota(cluster, tmp_path, as_task):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the privilege to make a mount namespace")
    library = tmp_path / "many_cores.so"
    compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-o", library, "-x", "c", "-"]
    subprocess.run(compiler, input=MANY_CORES, text=True, check=True)
    quota = {V2: "600000 100000", V1_QUOTA: 600000, V1_PERIOD: 100000}
    write(tmp_path, {name.format(""): text for name, text in quota.items()})
    env = {"OMP_NUM_THREADS": None, "PSKV_SECRET": secrets.token_hex(16)}
    flags = ["-n", 2, "-s", 1]
    if as_task:
        env |= {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
        flags += ["--launcher", "env"]
    inside = f'mount --bind "$0" /sys/fs/cgroup && LD_PRELOAD={library} exec "$@"'
    container = ["unshare", "--mount", "sh", "-c", inside, tmp_path / "sys/fs/cgroup"]
    job = cluster.alone([*container, "pskv-launch", *flags, *REPORTER], env)
    job.finish()
    assert reports(job["worker 0"])[1][2]["OMP_NUM_THREADS"] == "3"
