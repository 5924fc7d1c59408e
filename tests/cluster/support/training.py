"""Running `pskv-worker train` in the tests."""

from harness import PATIENCE_S


def train(cluster, *flags, workers=0, servers=1, env=None, timeout_s=PATIENCE_S):
    """Returns rank 0's output. With no workers, the store is the one-process one."""
    command = ["pskv-worker", "train", *flags]
    if not workers:
        job = cluster.alone([*command, "--kv-store", "local"])
    else:
        job = cluster.start(command, workers=workers, servers=servers, env=env)
    job.finish(quiet=bool(workers), timeout_s=timeout_s)
    assert all(job[name].stdout == "" for name in job.workers[1:])
    return job["worker 0"].stdout


def refusal(cluster, *flags):
    job = cluster.alone(["pskv-worker", "train", "--kv-store", "local", *flags]).wait()
    assert job["worker 0"].status in (1, 2)
    return job.stderr
