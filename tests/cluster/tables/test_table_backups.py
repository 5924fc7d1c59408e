"""A large table whose rows come and go is copied whole to a new backup."""

import hashlib
import itertools

import numpy as np
import pytest

import pskv
from surviving import Progress, kill_and_restart
from table_story import scanned


def churn(flags, progress, options, steps=None):
    """Returns its number of steps, and a digest of everything that it read."""

    def worker(kv):
        kv.init_table("t", 16, optimizer=pskv.Adagrad(lr=0.1), **options)
        random, digest = np.random.default_rng(0), hashlib.sha256()
        for step in itertools.count(1):
            ids = random.integers(-150_000, 150_000, 6000) * (2**33 + 1)
            rows = kv.pull_rows("t", ids, create=step % 2 == 0).astype(np.float32)
            kv.push_rows("t", ids[:5000], rows[:5000] + 1)
            kv.delete_rows("t", ids[4800:5400])
            distinct = np.unique(ids[5300:5500])
            kv.set_rows("t", distinct, rows[: len(distinct)])
            digest.update(rows.tobytes())
            progress.step()
            if step == steps or (not steps and flags.is_set("stop")):
                break
        digest.update(b"".join(each.tobytes() for each in scanned(kv, "t")))
        return step, kv.table_stats("t"), digest.hexdigest()

    return worker


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"ttl": 40},
        {"ttl": 60, "min_count": 3, "dtype": "bfloat16"},
        {"ttl": 60, "min_count": 2, "max_bytes": 8 << 20},
        {"min_count": 3, "max_bytes": 4 << 20, "dtype": "float16"},
    ],
    ids=str,
)
def test_failovers_onto_new_backups_change_no_bit(cluster, tmp_path, options):
    """One worker's run is reproducible even with max_bytes, if every copy evicts the same."""
    flags, progress = cluster.flags, Progress(tmp_path)
    env = {"PSKV_CHUNK_BYTES": "16K"}
    job = cluster.start(churn(flags, progress, options), 1, 2, {**env, "PSKV_REPLICAS": 2})
    progress.await_steps(100)
    for name in "server 0", "server 1", "server 0":
        kill_and_restart(job, name)
        progress.await_steps(10)
    flags.set("stop")
    [(steps, stats, digest)] = job.finish(quiet=False)
    assert stats.rows > 10_000 and stats.deleted > 0 and stats.expired + stats.evicted > 0
    assert cluster.run(churn(flags, progress, options, steps), 1, 2, env) == [
        (steps, stats, digest)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("min_count", [1, 2])
def test_the_backups_of_full_servers_have_the_rows_that_their_primaries_had(cluster, min_count):
    """Which rows a full server creates depends on which expired ones it has removed by then."""
    flags = cluster.flags

    def worker(kv):
        kv.init_table("t", 56, optimizer=pskv.Add(), ttl=20, min_count=min_count)
        random, ones = np.random.default_rng(0), np.ones((4000, 56), np.float32)
        for deaths in range(3):
            refusals = 0
            for step in range(60):
                ids = np.unique(random.integers(0, 100_000, 300 if step < 25 else len(ones)))
                try:
                    kv.push_rows_async("t", ids, ones[: len(ids)]).wait()
                    kv.set_rows("t", ids[::4], ones[: len(ids[::4])])
                except pskv.FullError:
                    refusals += 1
            assert refusals > 0
            before = kv.table_stats("t"), *(each.tobytes() for each in scanned(kv, "t"))
            flags.set(f"full {deaths}")
            flags.wait(f"killed {deaths}")
            assert before == (kv.table_stats("t"), *(each.tobytes() for each in scanned(kv, "t")))

    env = {"PSKV_REPLICAS": 2, "PSKV_SERVER_MEMORY": "8M"}
    job = cluster.start(worker, workers=1, servers=2, env=env)
    for deaths in range(3):
        flags.wait(f"full {deaths}")
        kill_and_restart(job, f"server {deaths % 2}")
        flags.set(f"killed {deaths}")
    job.finish(quiet=False)
