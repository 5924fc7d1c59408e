"""What monitoring shows of tables' rows, also across restores and the deaths of nodes."""

import signal

import numpy as np
import pytest

import pskv
from monitoring import Endpoint, read_metrics, status_command, summary, values, watch
from row_lives import (
    AGING,
    CAPPED,
    CAPPED_ROW_BYTES,
    DIM,
    LIVED,
    after_deleting,
    init_tables,
    live,
    ones,
)

# In the order of TableStats.
FIELDS = ["rows", "candidates", "stored_bytes", "evictions", "expired", "deleted"]
SERVER_METRICS = [*FIELDS[:3], *(f"{field}_total" for field in FIELDS[3:])]
# CAPPED has lost ten more rows on its way into less room.
RESTORED = {**LIVED, CAPPED: pskv.TableStats(40, 0, 40 * CAPPED_ROW_BYTES, 35, 0, 0)}


def pause(kv, flags, name, tables):
    """The worker holds table_stats to the figures that the test holds the endpoints to."""
    assert {key: kv.table_stats(key) for key in tables} == tables
    flags.set(f"at {name}")
    flags.wait(f"after {name}")


def await_figures(endpoint, tables, evicted=0, expired=0, deleted=0):
    """The keywords are what has happened in this job. Returns the servers."""
    held = [
        sum(getattr(own, name) for own in tables.values())
        for name in ("rows", "candidates", "bytes")
    ]
    totals = [*held, evicted, expired, deleted]

    def look():
        keys, status = endpoint.json("/keys")["keys"], endpoint.status()
        metrics = read_metrics(endpoint.text("/metrics"))
        series = {}
        for field in FIELDS:
            for labels, value in metrics.get(f"pskv_table_{field}", []):
                series.setdefault(labels["table"], []).append(value)
        return [
            {key["name"]: pskv.TableStats(*(key[field] for field in FIELDS)) for key in keys},
            {name: pskv.TableStats(*own) for name, own in series.items()},
            [status["totals"][field] for field in FIELDS],
            [sum(server[field] for server in status["servers"]) for field in FIELDS],
            [sum(values(metrics, f"server_{name}")) for name in SERVER_METRICS],
        ]

    watch(look, lambda seen: seen == [tables, tables, totals, totals, totals])
    return endpoint.status()["servers"]


def dropped(server):
    return [server[field] for field in FIELDS[3:]]


def kill(job, name):
    job.signal(name, signal.SIGKILL)
    job[name].wait()


def await_backups(endpoint):
    endpoint.wait(lambda status: status["state"] == "running" and status["num_unbacked"] == 0)


def save_lived(cluster, folder):
    def worker(kv):
        live(kv)
        kv.save(folder)

    cluster.run(worker, workers=1, servers=3)


@pytest.mark.sanitize
def test_every_view_agrees_with_table_stats(cluster):
    flags = cluster.flags

    def worker(kv):
        live(kv)
        pause(kv, flags, "life", LIVED)

    job = cluster.start(worker, workers=1, servers=3)
    endpoint = Endpoint.of(job)
    servers = await_figures(endpoint, LIVED, evicted=25, expired=30, deleted=10)
    options = ("min_count", "ttl", "missing", "max_bytes")
    assert [[key[name] for name in options] for key in endpoint.json("/keys")["keys"]] == [
        [2, 4, "zeros", None],
        [1, None, "init", 50 * CAPPED_ROW_BYTES],
    ]
    text = endpoint.text("/metrics")
    for name in FIELDS[3:]:
        assert f"# TYPE pskv_table_{name} gauge\n" in text
        assert f"# TYPE pskv_server_{name}_total counter\n" in text
    printed = status_command(cluster, endpoint.url).stdout.splitlines()
    shown = ["rank", "rows", "candidates", "expired", "evictions", "deleted"]
    assert [line.split() for line in printed[-5:]] == [
        ["SERVER", "ROWS", "CANDIDATES", "EXPIRED", "EVICTED", "DELETED"],
        *([str(server[name]) for name in shown] for server in servers),
        ["all", "70", "7", "30", "25", "10"],
    ]
    flags.set("after life")
    job.finish()
    assert summary(job)[1:4] == [
        "tables expired at least 30 rows",
        "tables evicted at least 25 rows",
        "tables deleted at least 10 rows",
    ]


def test_rows_that_are_set_and_deleted_show_without_any_push(cluster):
    flags = cluster.flags
    full = {"t": pskv.TableStats(9, 0, 9 * CAPPED_ROW_BYTES, 0, 0, 0)}
    empty = {"t": pskv.TableStats(0, 0, 0, 0, 0, deleted=9)}

    def worker(kv):
        kv.init_table("t", DIM)
        kv.set_rows("t", *ones(np.arange(9)))
        pause(kv, flags, "set", full)
        kv.delete_rows("t", np.arange(20))
        pause(kv, flags, "delete", empty)

    job = cluster.start(worker, workers=1, servers=2)
    endpoint = Endpoint.of(job)
    await_figures(endpoint, full)
    flags.set("after set")
    await_figures(endpoint, empty, deleted=9)
    [key] = endpoint.json("/keys")["keys"]
    assert (key["version"], key["pushed_rows"], key["pulled_rows"]) == (0, 0, 0)
    last = status_command(cluster, endpoint.url).stdout.splitlines()[-1]
    assert last.split() == ["all", "0", "0", "0", "0", "9"]
    flags.set("after delete")
    job.finish()
    assert summary(job) == ["tables deleted at least 9 rows"]


def test_a_restore_sets_a_tables_counts_and_leaves_the_servers_theirs(cluster, tmp_path):
    flags = cluster.flags
    later = after_deleting(5, RESTORED)

    def worker(kv):
        init_tables(kv, capped_rows=40)
        kv.restore(tmp_path / "saved")
        pause(kv, flags, "restore", RESTORED)
        kv.delete_rows(AGING, np.arange(10, 15))
        kv.push_rows(AGING, *ones(np.arange(15, 30)))
        pause(kv, flags, "update", later)
        kv.restore(tmp_path / "saved")
        pause(kv, flags, "return", RESTORED)

    def await_version(version):
        endpoint.wait(lambda page: page["keys"][0]["version"] == version, "/keys")

    save_lived(cluster, tmp_path / "saved")
    job = cluster.start(worker, workers=1, servers=2)
    endpoint = Endpoint.of(job)
    await_figures(endpoint, RESTORED, evicted=10)
    flags.set("after restore")
    await_figures(endpoint, later, evicted=10, deleted=5)
    await_version(7)
    flags.set("after update")
    await_figures(endpoint, RESTORED, evicted=20, deleted=5)
    await_version(6)
    flags.set("after return")
    job.finish(quiet=False)
    assert [line for line in summary(job) if line.startswith("tables")] == [
        "tables evicted at least 20 rows",
        "tables deleted at least 5 rows",
    ]


@pytest.mark.slow
@pytest.mark.sanitize
def test_failovers_neither_double_nor_lose_a_count(cluster, tmp_path):
    """The second failover is to backups that were filled after the restore and the deletions."""
    flags = cluster.flags
    first, second = after_deleting(12, RESTORED), after_deleting(15, RESTORED)

    def worker(kv):
        init_tables(kv, capped_rows=40)
        kv.restore(tmp_path / "saved")
        kv.delete_rows(AGING, np.arange(10, 22))
        pause(kv, flags, "first", first)
        kv.delete_rows(AGING, np.arange(22, 25))
        pause(kv, flags, "second", second)

    def fail_over(dead, heir):
        await_backups(endpoint)
        kill(job, f"server {dead}")
        endpoint.wait(lambda status: status["servers"][heir]["rows"] == 48)
        servers = await_figures(endpoint, first, evicted=10, deleted=12)
        assert list(map(dropped, servers)) == before

    save_lived(cluster, tmp_path / "saved")
    job = cluster.start(worker, workers=1, servers=2, env={"PSKV_REPLICAS": 2})
    endpoint = Endpoint.of(job)
    before = list(map(dropped, await_figures(endpoint, first, evicted=10, deleted=12)))
    assert all(map(any, before))
    fail_over(0, 1)
    job.start("server 0")
    fail_over(1, 0)
    flags.set("after first")
    assert dropped(await_figures(endpoint, second, evicted=10, deleted=15)[1]) == before[1]
    flags.set("after second")
    assert [job[name].wait() for name in ("worker 0", "scheduler")] == [0, 0]
    assert "tables deleted at least 15 rows" in summary(job)


def test_a_new_scheduler_hears_of_tables_that_are_idle(cluster, tmp_path):
    flags = cluster.flags
    later = after_deleting(5, RESTORED)

    def worker(kv):
        init_tables(kv, capped_rows=40)
        kv.restore(tmp_path / "saved")
        kv.delete_rows(AGING, np.arange(10, 15))
        pause(kv, flags, "deletion", later)

    save_lived(cluster, tmp_path / "saved")
    job = cluster.start(worker, workers=1, servers=2, env={"PSKV_STATE_FILE": tmp_path / "state"})
    endpoint = Endpoint.of(job)
    before = await_figures(endpoint, later, evicted=10, deleted=5)
    # Until a heartbeat has acknowledged the servers' reports, they would send those again.
    then_s = endpoint.status()["uptime_s"]
    endpoint.wait(lambda status: status["uptime_s"] > then_s + 1.2)
    kill(job, "scheduler")
    job.start("scheduler")
    endpoint = Endpoint.of(job)
    after = await_figures(endpoint, later, evicted=10, deleted=5)
    assert list(map(dropped, after)) == list(map(dropped, before))
    assert endpoint.json("/keys")["keys"][0]["version"] == 6
    flags.set("after deletion")
    job.finish(quiet=False)
    assert "tables evicted at least 10 rows" in summary(job)


def test_16_bit_tables_count_their_rows_as_others_do(cluster):
    """A pushed row has an id of 4 or 8 bytes, and in float16 a scale too."""
    flags = cluster.flags
    limits = {"float16": None, "bfloat16": 1000}
    tables = dict.fromkeys(limits, pskv.TableStats(100, 0, 100 * (2 * DIM + 4 + 32), 0, 0, 0))

    def worker(kv):
        for dtype, rows in limits.items():
            kv.init_table(dtype, DIM, dtype=dtype, rows=rows, optimizer=pskv.RowwiseAdagrad(lr=0.1))
            for _ in range(5):
                kv.push_rows(dtype, *ones(np.arange(200) // 2))
                kv.pull_rows(dtype, np.arange(30))
            assert sum(len(ids) for ids, _ in kv.scan_rows(dtype)) == 100
        pause(kv, flags, "training", tables)

    job = cluster.start(worker, servers=2)
    endpoint = Endpoint.of(job)
    keys = endpoint.wait(
        lambda page: (
            [[k["pushed_rows"], k["pulled_rows"]] for k in page["keys"]] == [[1000, 300]] * 2
        ),
        "/keys",
    )["keys"]
    for key in keys:
        assert (key["dtype"], key["bytes"]) == (key["name"], 100 * 2 * DIM)
        assert key["pushed_rows_per_s"] * 0.3 == pytest.approx(key["pulled_rows_per_s"], rel=0.01)
        assert key["pulled_rows_per_s"] > 0
    await_figures(endpoint, tables)
    flags.set("after training")
    job.finish()
