"""Running `pskv-worker train` in the tests."""

import re
import subprocess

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


def rounds_of(path, workers, batch, shuffle):
    """The numbers of the examples in each round of one epoch. Each line ends with its number."""
    shards = []
    for rank in range(workers):
        flags = ["--num-parts", workers, "--part-index", rank, *shuffle]
        text = subprocess.check_output(["pskv-worker", "shard", path, *map(str, flags)])
        shards.append([int(line.split()[-1]) for line in text.splitlines()])
    starts = range(0, max(map(len, shards)), batch)
    assert shuffle or min(map(len, shards)) <= starts[-2], "no worker sits out"
    return [[n for shard in shards for n in shard[at : at + batch]] for at in starts]


def table_counts(output):
    """The rows, candidates, expired and evicted that a sparse model's run reports."""
    pattern = r"(?m)^table of .*: rows (\d+), candidates (\d+), expired (\d+), evicted (\d+)$"
    return tuple(map(int, re.search(pattern, output).groups()))
