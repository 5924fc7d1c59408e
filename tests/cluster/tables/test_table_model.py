"""Every combination of a table's options, under random calls, gives the bits of a dictionary."""

import functools
import signal
import time

import numpy as np
import pytest

import pskv
from checkpoints import output
from saved_tables import read_tables, tensors_in
from surviving import await_new_backups, kill_and_restart
from table_story import Story, comparable, play

TCP = {"PSKV_TRANSPORT": "tcp"}
IN_PARTS = {"PSKV_CHUNK_BYTES": 64}
# A server then sums some of a round's pushes before the others have come.
DEFERRED = {"PSKV_HOLD_BYTES": 0}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def whole_story(seed, workers, steps):
    story = Story(seed, workers)
    return story.init(with_values=True) + story.train(steps) + story.check_all()


@pytest.mark.sanitize
def test_the_one_process_store():
    with pskv.create("local") as kv:
        play(kv, whole_story(seed=0, workers=1, steps=20))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("seed", "workers", "steps", "layouts"),
    [
        (1, 2, 12, [(3, IN_PARTS)]),
        slow(0, 1, 20, [(2, {})]),
        slow(2, 3, 40, [(1, {}), (2, TCP), (3, {"PSKV_KERNELS": "portable"})]),
        slow(3, 2, 40, [(1, IN_PARTS), (2, {**IN_PARTS, **TCP}), (3, {"PSKV_REPLICAS": 2})]),
        slow(4, 3, 40, [(1, DEFERRED), (2, {**DEFERRED, **IN_PARTS, **TCP})]),
    ],
)
def test_any_servers_and_transports(cluster, seed, workers, steps, layouts):
    steps = whole_story(seed, workers, steps)
    for servers, env in layouts:
        cluster.run(lambda kv: play(kv, steps), workers, servers, env)


@pytest.mark.parametrize(
    ("seed", "steps", "changes_options", "servers"),
    [(5, 6, True, [2, 1]), slow(6, 12, False, [1, 3, 2, 1]), slow(7, 12, True, [3, 1, 2, 3, 1])],
)
def test_across_resumes(cluster, tmp_path, seed, steps, changes_options, servers):
    """A job that keeps the options takes them from the checkpoint."""
    story, directory = Story(seed, workers=2), tmp_path / "ckpt"

    def worker(kv, before, after):
        play(kv, before)
        kv.restore(directory, missing_ok=True)
        play(kv, after)
        kv.save(directory)

    before = story.init(with_values=True)
    for count in servers:
        after = story.check_all() + story.train(steps) + story.check_all()
        cluster.run(functools.partial(worker, before=before, after=after), servers=count)
        if changes_options:
            story.change_lives()
        before = story.init() if changes_options else []


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "servers", "env"), [(8, 2, {}), (9, 3, {**IN_PARTS, **TCP})])
def test_through_failovers(cluster, seed, servers, env):
    """The last server to take over has only what was copied to it while the workers went on."""
    steps, flags = whole_story(seed, workers=2, steps=60), cluster.flags

    def after_step(step):
        flags.set(f"step {step}")
        if step in (15, 50):
            flags.wait(f"killed before {step}")
        if 15 <= step < 40 and not flags.is_set("backed"):
            time.sleep(0.02)  # leaves steps for the time of the copy
        if step == 40:
            flags.wait("backed")

    env = {"PSKV_REPLICAS": 2, **env}
    job = cluster.start(lambda kv: play(kv, steps, after_step), servers=servers, env=env)
    flags.wait("step 8")
    job.signal("server 0", signal.SIGKILL)
    job["server 0"].wait()
    flags.set("killed before 15")
    job.start("server 0")
    await_new_backups(job, 1)
    flags.set("backed")
    flags.wait("step 42")
    kill_and_restart(job, "server 1")
    flags.set("killed before 50")
    job.finish(quiet=False)


def check_saved_arrays(table, arrays):
    ids = arrays["ids"].view(np.int64).tolist()
    rows = [table.rows[id] for id in ids]
    assert sorted(ids) == sorted(table.rows)
    assert arrays["value"].dtype.name == table.dtype
    assert comparable(arrays["value"]) == comparable(table.pull_rows(ids, create=False))
    for i, row in enumerate(rows):
        for slot, state in enumerate(row.state):
            assert comparable(arrays[f"state{slot}"][i]) == comparable(state)
    assert (arrays["uses"].dtype, arrays["uses"].shape) == (np.uint8, (len(ids),))
    assert arrays["counts"].sum(axis=0).tolist()[6:] == [table.expired, 0, table.deleted, 0]

    ttl = table.options["ttl"]
    assert ("ages" in arrays) == (ttl is not None)
    if ttl:
        assert arrays["ages"].tolist() == [table.version - row.named_at for row in rows]
    assert ("candidates" in arrays) == (table.options["min_count"] > 1)
    if "candidates" in arrays:
        saved = arrays["candidates"].view("i8,u4,u4").ravel().tolist()
        assert sorted(saved) == sorted(
            (id, each.count, table.version - each.named_at if ttl else 0)
            for id, each in table.candidates.items()
        )


def test_a_checkpoint_and_its_export_hold_what_the_dictionary_does(cluster, tmp_path):
    story, directory = Story(seed=10, workers=2), tmp_path / "ckpt"
    steps = story.init(with_values=True) + story.train(10)

    def worker(kv):
        play(kv, steps)
        kv.save(directory)

    cluster.run(worker, servers=2)
    saved = read_tables(directory)
    exported = tensors_in(output(cluster, "export", directory, "-"))
    lines = output(cluster, "inspect", directory).decode().splitlines()
    for table in story.tables:
        check_saved_arrays(table, saved[table.key])

        ids = sorted(table.rows, key=lambda id: id % 2**64)
        assert exported[f"{table.key}.ids"].view(np.int64).tolist() == ids
        assert comparable(exported[f"{table.key}.rows"]) == comparable(table.pull_rows(ids, False))

        [counts] = [line for above, line in zip(lines, lines[1:]) if f'"{table.key}"' in above]
        stats = table.table_stats()
        assert counts.partition(";")[0].strip().replace("s,", ",") == (
            f"{stats.rows} row, {stats.candidates} candidate, {stats.expired} expired, "
            f"0 evicted, {stats.deleted} deleted"
        )
