"""What tables cost their servers: caps, eviction, and a server that is full."""

import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

import pskv
from harness import LONG_JOB_S
from monitoring import Endpoint

OVERHEAD_BYTES = 32
# Makes malloc ask for huge pages, which it gets unasked where the kernel's setting is "always".
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

without_asan = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan pads allocations"
)


def mark(kv, ids, dim, key="t"):
    kv.push_rows(key, ids, np.ones((len(ids), dim), np.float32))


def count_kept(kv, ids, key="t"):
    """Of a table whose new rows are zeros, and whose pushed ones are not."""
    return np.count_nonzero(kv.pull_rows(key, ids, create=False)[:, 0])


def server_memory(cluster, job, flag, field="RssAnon"):
    """The server's own resident bytes, or another field of its status, once the worker has set
    `flag`. The worker then goes on."""
    cluster.flags.wait(flag, timeout_s=LONG_JOB_S)
    status = Path(f"/proc/{job.pid('server 0')}/status").read_text()
    cluster.flags.set(f"{flag} seen")
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def pause_at(flags, flag):
    flags.set(flag)
    flags.wait(f"{flag} seen")


@pytest.mark.sanitize
@pytest.mark.parametrize(("servers", "capacity"), [(1, 300), (2, 3000), (2, 20_000)])
def test_ten_times_more_ids_than_fit_keep_the_cap_and_the_hot_rows(cluster, servers, capacity):
    dim, steps = 8, 50
    hot = np.arange(capacity // 5) - 2**62
    cold = np.arange(10 * capacity)

    def worker(kv):
        max_bytes = capacity * (4 * dim + OVERHEAD_BYTES)
        kv.init_table("t", dim, init="zeros", optimizer=pskv.Add(), max_bytes=max_bytes)
        for fresh in np.split(cold, steps):
            mark(kv, np.concatenate([hot, fresh[kv.rank :: 2]]), dim)
        kv.barrier()
        # Evaluation makes no rows, so it evicts none.
        for _ in range(20):
            kv.pull_rows("t", -1 - cold[:capacity], create=False)
        return set(kv.pull_rows("t", hot).flat), len(hot) + count_kept(kv, cold)

    for hot_values, kept in cluster.run(worker, servers=servers):
        assert hot_values == {2 * steps}
        assert 0.99 * capacity <= kept <= capacity


@pytest.mark.sanitize
def test_a_rule_with_more_state_evicts_to_stay_under_the_cap(cluster):
    dim, capacity = 16, 30_000
    max_bytes = capacity * (4 * dim + OVERHEAD_BYTES)
    ids, hot = np.arange(2 * capacity), np.arange(500)

    def worker(kv):
        kv.init_table("t", dim, init="zeros", optimizer=pskv.SGD(lr=1), max_bytes=max_bytes)
        for some in (ids, hot, hot, hot):
            mark(kv, some, dim)
        before = kv.pull_rows("t", hot), count_kept(kv, ids)
        kv.set_optimizer(pskv.Adam(lr=0.5), "t")
        mark(kv, hot, dim)
        return *before, kv.pull_rows("t", hot), count_kept(kv, ids)

    [(rows, kept, rows_after, kept_after)] = cluster.run(worker, workers=1, servers=2)
    assert 0.99 * capacity <= kept <= capacity
    assert 0.99 * max_bytes <= kept_after * (12 * dim + OVERHEAD_BYTES) <= max_bytes
    assert (rows <= -3).all()
    np.testing.assert_allclose(rows_after, rows - 0.5, rtol=1e-6)


@pytest.mark.sanitize
def test_an_evicted_row_comes_back_new():
    with pskv.create("local") as kv:
        kv.init_table("t", 4, optimizer=pskv.Adagrad(lr=1), max_bytes=1e4)
        new = kv.pull_rows("t", [0])
        for _ in range(2):
            mark(kv, [0], 4)
            assert (kv.pull_rows("t", [0]) == new - 1).all()
            kv.pull_rows("t", range(1, 5000))


@pytest.mark.sanitize
def test_a_full_server_refuses_new_rows_and_keeps_its_own(cluster):
    dim, limit_bytes = 56, 4 << 20
    room = limit_bytes // (4 * dim + OVERHEAD_BYTES)
    old, new = np.arange(room // 2), np.arange(room // 2, 2 * room)

    def worker(kv):
        kv.init("w", np.zeros(1))
        kv.init_table("t", dim, init="zeros", optimizer=pskv.Add())
        assert count_kept(kv, new) == 0
        mark(kv, old, dim)
        kv.barrier()
        complaint = 'server 0 on .* is full, so table "t" .* PSKV_SERVER_MEMORY'
        both = np.concatenate([new, old])
        with pytest.raises(pskv.FullError, match=complaint):
            kv.push_rows_async("t", both, np.ones((len(both), dim), np.float32)).wait()
        with pytest.raises(pskv.FullError, match=complaint) as caught:
            kv.pull_rows("t", both)
        assert set(caught.value.result[len(new) :].flat) == {4}
        mark(kv, old, dim)
        assert kv.pushpull("w", [1]) == 2
        return set(kv.pull_rows("t", old).flat), count_kept(kv, both)

    job = cluster.start(worker, env={"PSKV_SERVER_MEMORY": limit_bytes})
    for old_values, kept in job.finish(quiet=False):
        assert old_values == {6}
        assert 0.98 * room <= kept <= room


@pytest.mark.sanitize
@pytest.mark.parametrize("max_bytes", [None, 1 << 30])
def test_a_rule_whose_state_has_no_room_is_refused_and_loses_no_row(cluster, tmp_path, max_bytes):
    dim, limit_bytes, flags = 56, 4 << 20, cluster.flags
    # Adam would take 2.75 times as much: some of the chunks can grow, and the others cannot.
    ids = np.arange(limit_bytes // 2 // (4 * dim + OVERHEAD_BYTES))
    ones = np.ones((len(ids), dim), np.float32)

    def cramped(kv):
        kv.init_table("t", dim, init="zeros", optimizer=pskv.SGD(lr=1), max_bytes=max_bytes)
        mark(kv, ids, dim)
        kv.set_optimizer(pskv.Adam(lr=0.5), "t")
        for _ in range(2):
            with pytest.raises(pskv.FullError, match="no update by a rule that needs more state"):
                kv.push_rows_async("t", ids, ones).wait()
        rows = kv.pull_rows("t", ids)
        kv.save(tmp_path / "saved")
        pause_at(flags, "cramped")
        kv.set_optimizer(pskv.SGD(lr=1), "t")
        mark(kv, ids, dim)
        assert (kv.pull_rows("t", ids) == rows - 1).all()
        return rows

    job = cluster.start(cramped, workers=1, env={"PSKV_SERVER_MEMORY": limit_bytes})
    flags.wait("cramped")
    status = Endpoint.of(job).wait(lambda status: status["servers"][0]["updates"] == 3)
    assert limit_bytes / 2 < status["servers"][0]["stored_bytes"] <= limit_bytes
    flags.set("cramped seen")
    [rows] = job.finish()
    assert set(rows.round(3).flat) == {-1, -2}

    with pskv.create("local") as roomy:
        roomy.restore(tmp_path / "saved")
        assert (roomy.pull_rows("t", ids) == rows).all()
        mark(roomy, ids, dim)
        assert (roomy.pull_rows("t", ids) < rows).all()


def test_a_dense_key_is_refused_once_tables_have_filled_the_server(cluster):
    dim, limit_bytes, flags = 56, 4 << 20, cluster.flags
    ids = np.arange(limit_bytes * 3 // 4 // (4 * dim + OVERHEAD_BYTES))

    def worker(kv):
        kv.init_table("t", dim, init="zeros", optimizer=pskv.Add())
        mark(kv, ids, dim)
        pause_at(flags, "filled")
        complaint = 'no room for key "w".* holds 3(.0)? MiB of its 4(.0)? MiB.* PSKV_SERVER_MEMORY'
        with pytest.raises(MemoryError, match=complaint):
            kv.init("w", np.zeros(limit_bytes // 2, np.uint8).view(np.float32))
        kv.init("w", np.zeros(1000))
        return kv.pushpull("w", np.ones(1000))[0], count_kept(kv, ids)

    job = cluster.start(worker, workers=1, env={"PSKV_SERVER_MEMORY": limit_bytes})
    Endpoint.of(job).wait(lambda status: status["totals"]["rows"] == len(ids))
    flags.set("filled seen")
    assert job.finish() == [(1, len(ids))]


@without_asan
def test_500_small_tables_take_little_memory(cluster):
    keys, flags = [f"t{i}" for i in range(500)], cluster.flags
    ids = [np.arange(100)] * len(keys)

    def worker(kv):
        for key in keys:
            kv.init_table(key, 16, init="zeros", optimizer=pskv.Adam(lr=0.5))
        kv.push_rows(keys, ids, [np.ones((100, 16), np.float32)] * len(keys))
        rows = kv.pull_rows(keys, ids)
        pause_at(flags, "filled")
        return rows

    job = cluster.start(worker, workers=1, env={"PSKV_SERVER_MEMORY": "200M", **HUGE_PAGES})
    peak_bytes = server_memory(cluster, job, "filled", "VmHWM")
    [rows] = job.finish()
    print(f"{peak_bytes / 2**20:.0f} MiB")
    np.testing.assert_allclose(rows, -0.5, rtol=1e-6)
    assert peak_bytes < 64 << 20


@without_asan
def test_a_rule_with_less_state_gives_the_memory_back(cluster):
    dim, batch, rows, flags = 256, 500, 20_000, cluster.flags
    sample = np.arange(0, rows, 97)

    def worker(kv):
        kv.init_table("t", dim, optimizer=pskv.Adam(lr=0.5))
        for start in range(0, rows, batch):
            mark(kv, np.arange(start, start + batch), dim)
            kv.barrier()
        before = kv.pull_rows("t", sample)
        pause_at(flags, "adam")
        kv.set_optimizer(pskv.SGD(lr=1), "t")
        mark(kv, np.arange(batch), dim)
        kv.barrier()
        pause_at(flags, "sgd")
        return before, kv.pull_rows("t", sample)

    job = cluster.start(worker, workers=1)
    freed_bytes = server_memory(cluster, job, "adam") - server_memory(cluster, job, "sgd")
    [(before, after)] = job.finish()
    np.testing.assert_array_equal(after, before - (sample < batch)[:, None])
    assert freed_bytes > 0.8 * rows * 8 * dim


@without_asan
@pytest.mark.slow
@pytest.mark.parametrize(
    ("tables", "dim", "evicting", "most_mib"),
    [
        (1, 16, 0, 235),
        (26, 16, 0, 235),
        (500, 16, 0, 235),
        (100, 16, 50, 235),
        (26, 1024, 0, 235),
        (500, 128, 0, 250),  # a few dozen rows in each chunk, where blocks waste the most
    ],
)
def test_a_full_server_peaks_near_its_limit(cluster, tables, dim, evicting, most_mib):
    """The tables grow in step. The evicting ones stop at half of an even share."""
    limit_bytes, row_bytes, flags = 200 << 20, 12 * dim + OVERHEAD_BYTES, cluster.flags
    keys = [f"t{i}" for i in range(tables)]
    batch = limit_bytes // 100 // tables // row_bytes + 1
    ones = [np.ones((batch, dim), np.float32)] * tables

    def worker(kv):
        for i, key in enumerate(keys):
            max_bytes = limit_bytes // tables // 2 if i < evicting else None
            kv.init_table(key, dim, init="zeros", optimizer=pskv.Adam(), max_bytes=max_bytes)
        with pytest.raises(pskv.FullError):
            for step in range(200):
                ids = np.arange(step * batch, (step + 1) * batch)
                kv.push_rows_async(keys, [ids] * tables, ones).wait()
        pause_at(flags, "full")
        return sum(count_kept(kv, np.arange(ids[-1] + 1), key) for key in keys)

    job = cluster.start(worker, workers=1, env={"PSKV_SERVER_MEMORY": limit_bytes, **HUGE_PAGES})
    peak_bytes = server_memory(cluster, job, "full", "VmHWM")
    [kept] = job.finish(quiet=False)
    print(f"{peak_bytes / 2**20:.0f} MiB for {kept * row_bytes / 2**20:.0f} MiB of rows")
    assert 0.9 * limit_bytes < kept * row_bytes <= limit_bytes
    assert peak_bytes < most_mib << 20


@without_asan
@pytest.mark.slow
def test_a_cap_bounds_the_servers_real_memory(cluster):
    dim, max_bytes, batch, flags = 16, 32 << 20, 10_000, cluster.flags
    capacity = max_bytes // (8 * dim + OVERHEAD_BYTES)

    def worker(kv):
        kv.init_table("t", dim, init="zeros", optimizer=pskv.Adagrad(), max_bytes=max_bytes)
        pause_at(flags, "empty")
        for start in range(0, 10 * capacity, batch):
            mark(kv, np.arange(start, start + batch), dim)
        kv.barrier()
        pause_at(flags, "full")

    job = cluster.start(worker, workers=1)
    empty = server_memory(cluster, job, "empty")
    grown = server_memory(cluster, job, "full") - empty
    job.finish()
    print(f"{grown / max_bytes:.3f} of the cap")
    assert 0.8 * max_bytes < grown < 1.1 * max_bytes  # the tenth is for the requests' buffers


@pytest.mark.slow
def test_20_million_rows_cost_at_most_32_bytes_each_beside_their_elements(cluster):
    rows, dim, batch, flags = 20_000_000, 16, 10_000, cluster.flags

    def worker(kv):
        kv.init_table("t", dim, init="zeros", optimizer=pskv.SGD(lr=1))
        seconds = []
        for start in range(0, rows, batch):
            began = time.perf_counter()
            mark(kv, np.arange(start, start + batch) * (2**38 + 1), dim)
            kv.barrier()
            seconds.append(time.perf_counter() - began)
        pause_at(flags, "grown")
        sample = np.arange(0, rows, 997) * (2**38 + 1)
        return set(kv.pull_rows("t", sample, create=False).flat), seconds

    job = cluster.start(worker, workers=1)
    overhead = server_memory(cluster, job, "grown") / rows - 4 * dim
    [(values, seconds)] = job.finish()
    print(
        f"{overhead:.1f} bytes a row; a push of {batch} new rows took "
        f"{1000 * np.median(seconds):.1f} ms at the median, {1000 * max(seconds):.1f} ms at most"
    )
    assert values == {-1}
    assert 0 < overhead <= OVERHEAD_BYTES


@pytest.mark.slow
def test_a_candidate_costs_at_most_16_bytes_of_resident_memory(cluster):
    count, batch, flags = 10_000_000, 5000, cluster.flags

    def worker(kv):
        kv.init_table("t", 1, min_count=3, optimizer=pskv.SGD(lr=1))
        for start in range(0, count, batch):
            mark(kv, np.arange(start, start + batch) * (2**38 + 1), 1)
            kv.barrier()
        pause_at(flags, "grown")
        return kv.table_stats("t").candidates

    job = cluster.start(worker, workers=1)
    each = server_memory(cluster, job, "grown") / count
    print(f"{each:.2f} bytes a candidate")
    assert job.finish() == [count]
    assert 12 < each <= 16
