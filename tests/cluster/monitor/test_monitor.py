"""What the endpoints, the `status` command and the launcher show of a job."""

import json
import math
import re
import signal
import subprocess
import urllib.parse

import numpy as np
import pytest

import pskv
from data_files import FASHION_MNIST
from harness import wait_until
from launching import TRAIN, last_line
from monitoring import (
    HOSTILE,
    Endpoint,
    blame,
    read_metrics,
    status_command,
    summary,
    trainer,
    values,
    watch,
)
from rig import require

ROUNDS = 7
ELEMENTS = 300_000


def start_known_job(cluster):
    """Three workers that do a known amount of work under hostile names, and then wait."""

    def worker(kv):
        dense = np.ones(ELEMENTS, np.float32)
        kv.init("dense", dense, reduce="mean", optimizer=pskv.SGD(lr=0.5))
        kv.init(HOSTILE, [np.zeros((2, 3))] * len(HOSTILE))
        for step in range(ROUNDS):
            kv.set_lr(1 / (step + 2))
            kv.pushpull("dense", dense)
        kv.push(HOSTILE, [np.ones((2, 3))] * len(HOSTILE))
        kv.barrier()
        kv.report(loss=kv.rank, wild=math.nan, **{name[:40]: 1.5 for name in HOSTILE})
        cluster.flags.wait("stop")

    job = cluster.start(worker, workers=3, servers=2, env={"PSKV_HOST_NAME": HOSTILE[2]})
    endpoint = Endpoint.of(job)
    endpoint.wait(
        lambda status: (
            status["reported"].get("loss", {}).get("num_workers") == 3
            and status["totals"]["updates"] >= ROUNDS + len(HOSTILE)
        )
    )
    # By then every server has reported since the barrier.
    then_s = endpoint.status()["uptime_s"]
    endpoint.wait(lambda status: status["uptime_s"] > then_s + 1.2)
    return job, endpoint


@pytest.mark.sanitize
def test_every_view_agrees_with_what_was_sent(cluster):
    job, endpoint = start_known_job(cluster)
    pulled = ROUNDS * ELEMENTS * 4
    pushed = pulled + len(HOSTILE) * 6 * 8

    metrics = read_metrics(endpoint.text("/metrics"))
    assert values(metrics, "worker_pushed_bytes_total") == [pushed] * 3
    assert values(metrics, "worker_pulled_bytes_total") == [pulled] * 3
    assert values(metrics, "worker_pushes_total") == [ROUNDS + len(HOSTILE)] * 3
    assert values(metrics, "worker_pulls_total") == [ROUNDS] * 3
    assert sum(values(metrics, "server_pushed_bytes_total")) == 3 * pushed
    assert sum(values(metrics, "server_pulled_bytes_total")) == 3 * pulled
    assert sum(values(metrics, "server_updates_total")) == ROUNDS + len(HOSTILE)
    assert values(metrics, "collectives_total") == [1]
    assert values(metrics, "keys") == [1 + len(HOSTILE)]
    for sent, received in (("worker", "server"), ("server", "worker")):
        total = sum(values(metrics, f"{sent}_sent_bytes_total"))
        assert total == sum(values(metrics, f"{received}_received_bytes_total"))
    assert 3 * pulled < total < 3.03 * pulled
    reported = {(labels["name"], labels["over"]): v for labels, v in metrics["pskv_reported"]}
    assert [reported["loss", over] for over in ("min", "mean", "max")] == [0, 1, 2]
    assert math.isnan(reported["wild", "mean"])
    assert [reported[name[:40], "mean"] for name in HOSTILE] == [1.5] * len(HOSTILE)
    assert {labels["host"] for labels, _ in metrics["pskv_worker_info"]} == {HOSTILE[2]}

    status = endpoint.status()
    assert (status["state"], status["waiting"]) == ("running", [])
    assert [(w["rank"], w["host"], w["state"]) for w in status["workers"]] == [
        (rank, HOSTILE[2], "computing") for rank in range(3)
    ]
    assert [worker["pushed_bytes"] for worker in status["workers"]] == [pushed] * 3
    assert [worker["reported"]["loss"] for worker in status["workers"]] == [0, 1, 2]
    assert status["reported"]["wild"]["mean"] == "NaN"
    for node in status["workers"] + status["servers"]:
        assert node["memory_bytes"] > 1 << 20 and 0 <= node["heartbeat_age_s"] < 30

    dense, *others = endpoint.json("/keys")["keys"]
    assert dense == {
        "name": "dense",
        "shape": [ELEMENTS],
        "dtype": "float32",
        "table": False,
        "bytes": 4 * ELEMENTS,
        "rows": None,
        "evictions": None,
        "mode": "sync",
        "staleness": None,
        "reduce": "mean",
        "optimizer": "SGD",
        "lr": 1 / (ROUNDS + 1),
        "version": ROUNDS,
        "stored": True,
        "compression": None,
        "placement": {"first_partition": 0, "num_partitions": 2, "num_chunks": 2},
    }
    assert [(key["name"], key["shape"], key["version"], key["lr"]) for key in others] == [
        (name, [2, 3], 1, None) for name in HOSTILE
    ]

    history = endpoint.wait(lambda h: h["reported"]["loss"][-1:] == [1], "/history")
    assert {len(column) for column in history.values() if isinstance(column, list)} == {
        len(history["uptime_s"])
    }
    assert max(history["pushed_bytes_per_s"]) > 0 and history["reported"]["wild"][-1] is None

    printed = status_command(cluster, endpoint.url)
    assert (printed.returncode, printed.stderr) == (0, "")
    assert printed.stdout.startswith("running, up ")
    assert len(re.findall(r"(?m)^ +\d  line\?pskv.* (computing|serving) ", printed.stdout)) == 5
    assert re.search(r"(?m)^  loss +1 \(from 0 to 2\)$", printed.stdout)
    assert "\x1b" not in printed.stdout and "\npskv-scheduler" not in printed.stdout

    cluster.flags.set("stop")
    endpoint.wait(lambda status: status["state"] == "finished")
    job.finish()
    gone = status_command(cluster, endpoint.url)
    assert gone.returncode == 1 and "the job has ended" in gone.stderr


@pytest.mark.sanitize
def test_keys_come_in_pages_and_add_no_series(cluster):
    names = [f"layer.{number}" for number in range(700)]

    def worker(kv):
        cluster.flags.wait("go")
        kv.init(names, [np.zeros(1)] * len(names))
        cluster.flags.wait("stop")

    job = cluster.start(worker, workers=1)
    endpoint = Endpoint.of(job)
    endpoint.wait(lambda status: status["state"] == "running")
    before = endpoint.text("/metrics").count("\n")
    cluster.flags.set("go")
    first = endpoint.wait(lambda page: page["num_keys"] == len(names), "/keys")
    assert (len(first["keys"]), first["next"]) == (100, 100)
    listed, offset = [], 0
    while offset is not None:
        page = endpoint.json(f"/keys?offset={offset}&limit=100000")
        assert len(page["keys"]) <= 256
        listed += [key["name"] for key in page["keys"]]
        offset = page["next"]
    assert listed == names
    matching = endpoint.json("/keys?match=r.69")["keys"]
    assert [key["name"] for key in matching] == [name for name in names if "r.69" in name]
    assert endpoint.json(f"/keys?offset={10**30}")["keys"] == []
    for query in ("offset=-1", "limit=x", "limit=", "offset=1.5", "match=" + "x" * 600):
        response = endpoint.request(f"/keys?{query}")
        assert response.status == 400 and query.partition("=")[0] in response.text
    assert endpoint.text("/metrics").count("\n") == before
    cluster.flags.set("stop")
    job.finish()


def test_a_huge_job_has_a_bounded_status_and_few_series(cluster):
    job = cluster.prepare("", workers=16384, servers=1024)
    job.start("scheduler")
    endpoint = Endpoint.of(job)
    status = endpoint.status()
    assert (len(status["workers"]), status["num_workers"]) == (256, 16384)
    assert status["waiting"][0]["num_missing"] == 16384
    assert [w["rank"] for w in endpoint.json("/status?offset=16382")["workers"]] == [16382, 16383]
    metrics = read_metrics(endpoint.text("/metrics"))
    assert sum(map(len, metrics.values())) < 4100
    assert sum(values(metrics, "workers")) == 16384
    assert metrics["pskv_worker_pushes_total"][-1][0] == {"rank": "other"}


def test_a_tables_rows_and_evictions_are_summed_over_servers(cluster):
    def worker(kv):
        kv.init_table("all", dim=8, optimizer=pskv.SGD(lr=0.1))
        kv.init_table("few", dim=8, optimizer=pskv.SGD(lr=0.1), max_bytes=1 << 16)
        for first in range(0, 5000, 100):
            for name in ("all", "few"):
                kv.push_rows(name, np.arange(first, first + 100), np.ones((100, 8), np.float32))
        kv.barrier()
        cluster.flags.wait("stop")

    job = cluster.start(worker, workers=1, servers=3)
    endpoint = Endpoint.of(job)
    page = endpoint.wait(
        lambda page: [key["rows"] + key["evictions"] for key in page["keys"]] == [5000, 5000],
        "/keys",
    )
    whole, few = page["keys"]
    assert (whole["table"], whole["shape"], whole["bytes"]) == (True, [8], 5000 * 32)
    assert whole["evictions"] == 0 and 0 < few["rows"] < 2048
    expected = [5000 + few["rows"], few["evictions"]]
    endpoint.wait(lambda status: [status["totals"][n] for n in ("rows", "evictions")] == expected)
    metrics = read_metrics(endpoint.text("/metrics"))
    assert min(values(metrics, "server_rows")) > 0
    assert [
        sum(values(metrics, f"server_{name}")) for name in ("rows", "evictions_total")
    ] == expected
    cluster.flags.set("stop")
    job.finish()
    assert f"tables evicted at least {few['evictions']} rows" in summary(job)


@pytest.mark.parametrize("replicas", [1, 2])
def test_each_tables_traffic_is_counted_once_also_across_a_failover(cluster, replicas):
    names = ["plain", HOSTILE[1]]

    def worker(kv):
        kv.init("dense", np.zeros(1))
        for name in names:
            kv.init_table(name, dim=8, optimizer=pskv.Adagrad(lr=0.1))
        for part in "first", "second":
            for _ in range(5):
                kv.push_rows(names[0], np.arange(200) // 2, np.ones((200, 8), np.float32))
                kv.pull_rows(names, [np.arange(30), np.arange(7)])
            kv.barrier()
            cluster.flags.wait(part)

    def await_counts(parts):
        wanted = [[2 * 5 * parts * rows for rows in own] for own in ([100, 30], [0, 7])]
        page = endpoint.wait(
            lambda page: [[k["pushed_rows"], k["pulled_rows"]] for k in page["keys"]] == wanted,
            "/keys?offset=1",
        )
        return page["keys"]

    job = cluster.start(worker, servers=2, env={"PSKV_REPLICAS": replicas})
    endpoint = Endpoint.of(job)
    trained, read = await_counts(1)
    assert trained["pushed_rows_per_s"] > trained["pulled_rows_per_s"] > 0
    assert read["pushed_rows_per_s"] == 0 < read["pulled_rows_per_s"]
    if replicas > 1:
        endpoint.wait(lambda status: all(each["whole"] for each in status["partitions"]))
        job.signal("server 0", signal.SIGKILL)
        job["server 0"].wait()
    cluster.flags.set("first")
    trained, read = await_counts(2)
    assert 100 * 64 < trained["stored_bytes"] <= 100 * (64 + 32)
    labels = [{"key": str(1 + number), "table": name} for number, name in enumerate(names)]
    for field in "rows", "stored_bytes", "pushed_rows_total", "pulled_rows_total":
        wanted = [key[field.removesuffix("_total")] for key in (trained, read)]
        watch(
            lambda field=field: read_metrics(endpoint.text("/metrics"))[f"pskv_table_{field}"],
            lambda found, wanted=wanted: all(each in found for each in zip(labels, wanted)),
        )
    cluster.flags.set("second")
    assert [job[f"worker {rank}"].wait() for rank in range(2)] == [0, 0]


def test_tables_past_the_limit_are_summed_in_the_metrics(cluster):
    def worker(kv):
        names = [f"t{number}" for number in range(300)]
        for name in names:
            kv.init_table(name, dim=1, rows=10)
        kv.pull_rows(names, [[1, 2]] * len(names))
        cluster.flags.wait("stop")

    job = cluster.start(worker, workers=1)
    endpoint = Endpoint.of(job)
    rows = watch(
        lambda: read_metrics(endpoint.text("/metrics")).get("pskv_table_rows", []),
        lambda rows: sum(value for _, value in rows) == 600,
    )
    assert (len(rows), rows[-1]) == (257, ({"key": "other"}, 88))
    metrics = read_metrics(endpoint.text("/metrics"))
    assert [len(own) for name, own in metrics.items() if "_table_" in name] == [257] * 8
    cluster.flags.set("stop")
    job.finish()


def test_a_watcher_is_told_why_the_job_failed(cluster):
    def worker(kv):
        cluster.flags.wait("go")
        kv.abort("bad batch") if kv.rank == 1 else kv.barrier()

    job = cluster.start(worker)
    endpoint = Endpoint.of(job)
    watch(
        lambda: endpoint.text("/history") and endpoint.status(), lambda s: s["state"] == "running"
    )
    cluster.flags.set("go")
    status = watch(
        lambda: endpoint.text("/history") and endpoint.status(), lambda s: s["state"] != "running"
    )
    assert (status["state"], *blame(status)) == ("failed", "failed", "worker 1")
    assert status["diagnosis"].endswith("aborted: bad batch")
    assert endpoint.request("/healthz").status == 503
    assert job["scheduler"].wait() == 1


def test_report_refuses_what_it_cannot_show():
    with pskv.create("local") as kv:
        kv.report(loss=np.float32(1), steps=3, **{"train/x": np.array(2.0)})
        kv.report()
        for numbers, words in [
            ({"loss": "low"}, "loss must be a number"),
            ({"loss": None}, "loss must be a number"),
            ({"x" * 64: 1}, "1 to 63 bytes"),
            ({"": 1}, "1 to 63 bytes"),
            ({"a\0b": 1}, "NUL"),
            ({f"n{i}": 1 for i in range(30)}, "at most 32"),
        ]:
            with pytest.raises(pskv.ArgumentError, match=words):
                kv.report(**numbers)
        kv.report(**{f"other{i}": 1 for i in range(29)})


def launched_endpoint(job):
    pattern = r"pskv-launch: note: the job's status is at (\S+)\n"
    return Endpoint(wait_until(lambda: re.match(pattern, job["launcher"].stderr), "the URL")[1])


def test_the_launcher_prints_the_url_and_the_summary(cluster):
    port = cluster.reserve_port()
    worker = trainer(cluster.flags, pause_s=lambda rank: 0.2 if rank else 0.02)
    job = cluster.launch(worker, flags=["--http", f"localhost:{port}"])
    endpoint = launched_endpoint(job)
    assert endpoint.url == f"http://localhost:{port}/"
    endpoint.wait(lambda status: status["finding"] == "slow_worker")
    cluster.flags.set("stop")
    job.finish()
    _, *workers, bottleneck = job["launcher"].stderr.splitlines()
    split = r"\d+% computing, \d+% waiting for others, \d+% transfer; pushed .*"
    assert len(workers) == 2
    for rank, line in enumerate(workers):
        assert re.fullmatch(rf"pskv-launch: note: worker {rank} on \S+: {split}", line)
    assert re.match(r"pskv-launch: note: worker 1 on \S+ was slow: ", bottleneck)


@pytest.mark.parametrize(
    "address, words",
    [("8080", "expected HOST:PORT"), ("0.0.0.0:0", "needs a token: set PSKV_HTTP_TOKEN")],
)
def test_the_launcher_ends_on_what_is_wrong_with_the_address(cluster, address, words):
    launcher = cluster.launch(["true"], flags=["--http", address]).wait()["launcher"]
    assert launcher.status != 0 and words in last_line(launcher)


def test_http_can_be_off(cluster):
    job = cluster.launch(["true"], flags=["--http", "off"])
    job.finish()
    assert job["launcher"].stderr == ""


def test_the_trainer_reports_its_loss(cluster):
    if not FASHION_MNIST.exists():
        pytest.skip("needs dataset-fashion-mnist, which tests/run installs")
    job = cluster.launch([*TRAIN, "--epochs", "1000"])
    status = launched_endpoint(job).wait(
        lambda status: status["reported"].get("accuracy", {}).get("min", 0) > 0.5
    )
    assert 0 < status["reported"]["loss"]["min"] < math.log(10)


@pytest.mark.slow
def test_promtool_accepts_the_metrics_and_prometheus_scrapes_them(cluster):
    promtool, prometheus = require("promtool"), require("prometheus")
    job, endpoint = start_known_job(cluster)
    metrics = endpoint.text("/metrics").encode()
    checked = subprocess.run([promtool, "check", "metrics"], input=metrics, capture_output=True)
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, b"", b"")

    target = "{}:{}".format(*endpoint.address)
    scrape = {
        "job_name": "pskv",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [target]}],
    }
    (job.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    address = f"127.0.0.1:{cluster.reserve_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    server = job.spawn("prometheus", [prometheus, *flags, f"--web.listen-address={address}"])
    wait_until(lambda: "ready to receive" in server.stderr, "Prometheus")

    def query(expression):
        path = "/api/v1/query?" + urllib.parse.urlencode({"query": expression})
        return Endpoint(f"http://{address}").wait(lambda a: a["data"]["result"], path)["data"][
            "result"
        ]

    assert query("up")[0]["value"][1] == "1"
    assert (
        float(query("sum(pskv_worker_pulled_bytes_total)")[0]["value"][1]) == 12 * ROUNDS * ELEMENTS
    )
    assert float(query("sum(pskv_server_updates_total)")[0]["value"][1]) == ROUNDS + len(HOSTILE)
    names = {series["metric"]["name"] for series in query("pskv_reported")}
    assert names == {"loss", "wild", *(name[:40] for name in HOSTILE)}
