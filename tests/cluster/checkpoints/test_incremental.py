"""Saves that write only what has changed."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pskv
from checkpoints import build_file_faults
from saved_tables import contents, dense_contents, newest, read_tables

ROWS, DIM = 40_000, 32
TABLES = {
    "plain": {"optimizer": pskv.Adagrad()},
    "brief": {"optimizer": pskv.SGD(lr=0.1), "ttl": 100, "min_count": 2},
}


def push(kv, table, ids, seed):
    values = np.random.default_rng(seed).normal(size=(len(ids), DIM)).astype(np.float32)
    kv.push_rows(table, ids, values)


def fill(kv):
    kv.init(["moving", "still"], [np.zeros(50), np.ones(9000)], optimizer=pskv.Adam())
    for table, options in TABLES.items():
        kv.init_table(table, DIM, **options)
        for ids in np.split(np.arange(ROWS), 50):  # so that they expire a few at a time
            push(kv, table, ids, 0)
            push(kv, table, ids, 1)


def change(kv, step, share=0.01):
    random = np.random.default_rng(step)
    kv.push("moving", random.normal(size=50))
    for table in TABLES:
        push(kv, table, random.choice(ROWS + 500, int(ROWS * share), replace=False), step)
        kv.delete_rows(table, random.choice(ROWS, 20))


def files(directory):
    """The size of each file, counting its links once."""
    return {(stat := path.stat()).st_ino: stat.st_size for path in directory.rglob("*.safetensors")}


def layers(directory):
    return len(json.loads((newest(directory) / "manifest.json").read_text())["changes_since"])


def saved(directory):
    return contents(directory), dense_contents(directory)


def restored(directory, again):
    """What a job holds after a restore, by a full save of it."""
    with pskv.create("local") as kv:
        kv.restore(directory)
        kv.save(again, full=True, keep=1)
    found = saved(again)
    shutil.rmtree(again)
    return found


@pytest.mark.parametrize("shape", ["alone", "job"])
def test_a_hundred_small_saves_stay_small_and_hold_what_a_full_one_does(cluster, tmp_path, shape):
    chain, full = tmp_path / "chain", tmp_path / "full"

    def worker(kv):
        fill(kv)
        kv.save(chain)
        before = files(chain)
        whole, shares, peak = sum(before.values()), [], 0
        for step in range(100):
            change(kv, step)
            kv.save(chain)
            now = files(chain)
            shares.append(sum(size for file, size in now.items() if file not in before) / whole)
            before, peak = now, max(peak, sum(now.values()) / whole)
            if step in (20, 32, 33, 99):
                kv.save(full, full=True, keep=1)
                assert saved(chain) == saved(full)
        return shares, peak, kv.table_stats("brief")

    job = (
        cluster.alone(worker, env={"PSKV_LOG": "error"})
        if shape == "alone"
        else cluster.start(worker, workers=1)
    )
    [(shares, peak, stats)] = job.finish()
    assert stats.expired > ROWS / 3
    assert stats.deleted > 1000
    assert stats.candidates > 1000
    assert sum(share > 0.03 for share in shares) <= 3, "a chain has at most 32 layers"
    assert peak < 3.5
    assert layers(chain) > 0 == layers(full)
    assert restored(chain, tmp_path / "again") == restored(full, tmp_path / "again")


@pytest.fixture
def chained(tmp_path):
    """A store, and a directory in which it has saved all, and then changes twice."""
    with pskv.create("local") as kv:
        fill(kv)
        for step in range(3):
            change(kv, step)
            kv.save(tmp_path / "chain")
        assert layers(tmp_path / "chain") == 2
        yield kv, tmp_path / "chain"


def assert_next_save_is_right(kv, chain, share=0.01):
    change(kv, 77, share)
    kv.save(chain)
    kv.save(chain.with_name("full"), full=True)
    again = chain.with_name("again")
    assert restored(chain, again) == restored(chain.with_name("full"), again)


def shares_files(directory):
    return (newest(directory) / "part-0.safetensors").stat().st_nlink > 1


@pytest.mark.sanitize
def test_each_checkpoint_is_whole_by_itself(chained, tmp_path):
    _, chain = chained
    expected = restored(chain, tmp_path / "again")
    shutil.copytree(newest(chain), tmp_path / "copy")
    shutil.rmtree(chain)
    assert restored(tmp_path / "copy", tmp_path / "again") == expected


@pytest.mark.parametrize("gone", ["older", "newest", "all", "a file"])
def test_a_directory_that_someone_has_pruned(chained, gone):
    kv, chain = chained
    *older, last = sorted(chain.glob("checkpoint-*"))
    for checkpoint in {"older": older, "newest": [last], "all": [*older, last]}.get(gone, []):
        shutil.rmtree(checkpoint)
    if gone == "a file":
        (last / "changes-1-0.safetensors").unlink()
    assert_next_save_is_right(kv, chain)
    assert shares_files(chain) == (gone == "older")


def test_a_file_that_was_overwritten_is_not_passed_on(chained):
    kv, chain = chained
    with (newest(chain) / "part-0.safetensors").open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    assert_next_save_is_right(kv, chain)


def test_a_refusal_names_no_checkpoint_that_shares_the_damage(chained):
    kv, chain = chained
    for name, advice in [
        ("changes-2-0", "the one before, name .*00000002$"),
        ("changes-1-0", "does not share that file, name .*00000001$"),
        ("part-0", "All earlier checkpoints there share that file$"),
    ]:
        path = newest(chain) / f"{name}.safetensors"
        whole = path.read_bytes()
        path.write_bytes(whole[:-9] + b"damage" + whole[-3:])
        with pytest.raises(pskv.DataError, match=f"{name}.*{advice}"):
            kv.restore(chain)
        path.write_bytes(whole)


def test_saves_to_two_directories_in_turn_each_have_their_changes(chained, tmp_path):
    kv, chain = chained
    for step in range(3):
        change(kv, 10 + step)
        kv.save(tmp_path / "best")
    assert_next_save_is_right(kv, chain)
    assert (layers(chain), layers(tmp_path / "best")) == (3, 2)


def test_the_save_after_a_restore_of_an_older_checkpoint(chained):
    kv, chain = chained
    kv.restore(chain / "checkpoint-00000001")
    assert_next_save_is_right(kv, chain)


def test_a_new_rule_and_new_keys_between_saves(chained):
    kv, chain = chained
    kv.set_optimizer(pskv.Adam(), "plain")
    kv.init("late", np.ones(3))
    kv.init_table("later", 2)
    kv.pull_rows("later", [1, 2])
    kv.set_rows("brief", [5], np.ones((1, DIM), np.float32))
    assert_next_save_is_right(kv, chain)


def test_large_changes_are_saved_in_full(chained):
    kv, chain = chained
    assert_next_save_is_right(kv, chain, share=0.9)
    assert (layers(chain), shares_files(chain)) == (0, False)


def test_a_full_save_takes_a_deleted_row_off_the_disk(chained):
    kv, chain = chained
    secret = np.full((1, DIM), 1234.5678, np.float32)

    def is_on_disk():
        return any(secret.tobytes() in path.read_bytes() for path in chain.rglob("*.safetensors"))

    kv.set_rows("plain", [7], secret)
    kv.save(chain, keep=1)
    kv.delete_rows("plain", [7])
    kv.save(chain, keep=1)
    assert 7 not in read_tables(chain)["plain"]["ids"]
    assert is_on_disk()
    kv.save(chain, keep=1, full=True)
    assert not is_on_disk()


def test_evicted_rows_are_gone_from_the_next_checkpoint(tmp_path):
    with pskv.create("local") as kv:
        kv.init_table("t", DIM, max_bytes=4 << 20)
        kv.pull_rows("t", np.arange(ROWS))
        for step in range(4):
            kv.pull_rows("t", ROWS + np.arange(300) + 300 * step)
            kv.save(tmp_path / "chain")
        kv.save(tmp_path / "full")
        assert kv.table_stats("t").evicted >= 1200
    assert layers(tmp_path / "chain") == 3
    assert contents(tmp_path / "chain") == contents(tmp_path / "full")


def test_without_links_every_save_is_full(cluster, tmp_path):
    def worker(kv):
        fill(kv)
        kv.save(tmp_path / "chain")
        assert_next_save_is_right(kv, tmp_path / "chain")

    env = {"LD_PRELOAD": build_file_faults(tmp_path), "FAULT": "no-links", "PSKV_LOG": "error"}
    cluster.alone(worker, env=env).finish()
    assert not shares_files(tmp_path / "chain")


@pytest.mark.sanitize
def test_chosen_keys_are_restored_and_the_others_stay(cluster, chained):
    saver, chain = chained
    ids = np.arange(0, ROWS, 97)

    def worker(kv):
        kv.init(["still", "own"], [np.zeros(9000), np.ones(2)], optimizer=pskv.Adam())
        with pytest.raises(pskv.Error, match=r'no key "plian" \(did you mean "plain"'):
            kv.restore(chain, keys=["plian"])
        kv.restore(chain, keys=["plain", "moving"])
        assert not kv.pull("still").any()
        names = kv.list_keys()
        assert (names[:2], sorted(names[2:])) == (["still", "own"], ["moving", "plain"])
        with pytest.raises(pskv.NoKeyError):
            kv.table_stats("brief")
        return kv.pull_rows("plain", ids, create=False), kv.pull("moving")

    rows, moving = cluster.run(worker, servers=2)[1]
    assert_array_equal(rows, saver.pull_rows("plain", ids, create=False))
    assert_array_equal(moving, saver.pull("moving"))
