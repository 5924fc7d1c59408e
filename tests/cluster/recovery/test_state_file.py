"""The scheduler's state file is locked, and is closed to other users."""

import stat

import pytest

from harness import wait_until
from preloading import preload_fixture  # noqa: F401


def start_scheduler(cluster, env=None):
    """Returns the job once the scheduler listens or has ended."""
    job = cluster.prepare("", env={"PSKV_STATE_FILE": cluster.folder / "state"})
    scheduler = job.start("scheduler", env)
    wait_until(lambda: job.events("listening") or scheduler.status is not None, "the scheduler")
    return job


@pytest.mark.parametrize(
    "body, words",
    [
        ("errno = ENOLCK; return -1;", "state.lock: No locks available: put PSKV_STATE_FILE on"),
        ("errno = ENOSYS; return -1;", "state.lock: Function not implemented"),
        # As when one scheduler ends and another starts, just before this one gets the lock.
        ('unlink("../state.lock"); creat("../state.lock", 0600); return 0;', "another scheduler"),
    ],
)
def test_a_scheduler_does_not_run_without_the_lock(cluster, preload, body, words):
    headers = "".join(f"#include <{name}.h>\n" for name in ("errno", "fcntl", "unistd"))
    job = start_scheduler(cluster, preload(headers + f"int flock(int file, int how) {{ {body} }}"))
    assert job["scheduler"].status == 1 and words in job.stderr
    assert not (cluster.folder / "state").exists()


@pytest.mark.parametrize("linked", [False, True])
def test_the_state_is_not_written_to_a_file_that_was_already_there(cluster, linked):
    left = cluster.folder / ("other" if linked else "state.new")
    left.touch()
    left.chmod(0o666)
    if linked:
        (cluster.folder / "state.new").symlink_to(left)
    with left.open("rb") as reader:
        assert start_scheduler(cluster)["scheduler"].status is None
        assert reader.read() == b""
    assert (cluster.folder / "state").lstat().st_mode == stat.S_IFREG | 0o600
