"""With each fault in turn, the diagnosis names the right node for the right reason."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import pskv
from harness import wait_until
from monitoring import HOSTILE, Endpoint, blame, summary, trainer, watch
from rig import require, rig_fixture, unbuilt_rig_fixture  # noqa: F401


def settle(get, expected, hold_s=1.5):
    """Requires that the diagnosis becomes `expected`, and then stays so."""
    first = watch(get, lambda status: blame(status) == expected)
    seen = []

    def held(status):
        seen.append(status)
        return status["uptime_s"] >= first["uptime_s"] + hold_s

    watch(get, held)
    assert {blame(status) for status in seen} == {expected}, [s["diagnosis"] for s in seen]
    print(seen[-1]["diagnosis"])
    return seen[-1]


def stop(cluster, job):
    cluster.flags.set("stop")
    return job.finish()


@pytest.mark.slow
def test_nothing_is_wrong_with_a_healthy_job(cluster):
    job = cluster.start(trainer(cluster.flags, pause_s=lambda rank: 0.2), workers=3, servers=2)
    status = settle(Endpoint.of(job).status, ("healthy", None))
    assert status["diagnosis"].startswith("nothing is wrong")
    assert 0.15 < status["step_s"] < 1
    stop(cluster, job)
    assert summary(job)[-1].startswith("nothing was wrong")


@pytest.mark.parametrize(
    "fused, options",
    [
        (False, {}),
        pytest.param(True, {}, marks=pytest.mark.slow),
        pytest.param(False, {"staleness": 2, "optimizer": pskv.Add()}, marks=pytest.mark.slow),
    ],
    ids=["push then pull", "pushpull", "staleness"],
)
def test_a_slow_worker_is_named(cluster, fused, options):
    worker = trainer(cluster.flags, 1 << 18, lambda r: 0.2 if r == 1 else 0.05, fused, **options)
    job = cluster.start(worker, workers=3, servers=2, env={"PSKV_TRANSPORT": "tcp"})
    status = settle(Endpoint.of(job).status, ("slow_worker", "worker 1"))
    assert status["diagnosis"].startswith(f"worker 1 on {status['workers'][1]['host']} is slow")
    for worker in status["workers"]:
        assert (worker["split"]["waiting"] > 0.4) == (worker["rank"] != 1)
    steps = stop(cluster, job)
    assert "worker 1 on " in summary(job)[-1] and "was slow" in summary(job)[-1]
    assert [line[:8] for line in summary(job)[:3]] == ["worker 0", "worker 1", "worker 2"]
    # Each second is counted once, and sleep as computing.
    for worker, pause_s in zip(status["workers"], (0.05, 0.2, 0.05), strict=True):
        assert sum(worker["seconds"].values()) < status["uptime_s"]
        assert worker["seconds"]["computing"] >= pause_s * (worker["pulls"] - 1)
        assert worker["pulls"] <= steps[worker["rank"]]


@pytest.mark.slow
def test_a_slow_worker_is_named_where_nobody_waits_for_it(cluster):
    worker = trainer(cluster.flags, pause_s=lambda r: 0.3 if r == 2 else 0.05, optimizer=pskv.Add())
    job = cluster.start(worker, workers=3, type="dist_async")
    status = settle(Endpoint.of(job).status, ("slow_worker", "worker 2"))
    assert "do not wait for it" in status["diagnosis"]
    stop(cluster, job)


def start_on_hosts(rig, worker, places, **env):
    """Returns the job, and a function that gets its status."""
    servers = sum(name.startswith("server") for name in places)
    job = rig.cluster.prepare(worker, workers=len(places) - servers, servers=servers)
    job.env.update(DMLC_PS_ROOT_URI=rig["login"].address, PSKV_TRANSPORT="tcp", **env)
    rig.spawn(job, "login", "scheduler", ["pskv-scheduler", "--events"])
    for name, host in places.items():
        role, rank = name.split()
        command = ["pskv-server"] if role == "server" else job.worker_command
        rig.spawn(job, host, name, command, {f"DMLC_{role.upper()}_ID": rank})
    ask = rig["login"].command(["pskv-scheduler", "status", "--json", Endpoint.of(job).url])
    return job, lambda: json.loads(subprocess.check_output(ask, env=rig.cluster.environment({})))


def throttle(rig, host, direction):
    require("tc")
    where, device = (host, "eth0") if direction == "out" else ("switch", host)
    rig[where].shell(f"tc qdisc add dev {device} root tbf rate 40mbit burst 64kb latency 100ms")


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["out", "in"])
@pytest.mark.parametrize(
    "victim, servers", [("worker 1", 2), ("server 1", 2), ("server 0", 1), ("worker 2", 1)]
)
def test_a_throttled_link_is_named(cluster, rig, victim, servers, direction):
    names = [f"worker {rank}" for rank in range(3)] + [f"server {r}" for r in range(servers)]
    places = {name: "alpha" if name.startswith("worker") else "beta" for name in names}
    throttle(rig, "gamma", direction)
    worker = trainer(cluster.flags, 1 << 18, fused=direction == "in")
    job, get = start_on_hosts(rig, worker, {**places, victim: "gamma"})
    status = settle(get, ("slow_link", victim))
    assert status["diagnosis"].startswith(f"the link of {victim} on gamma")
    stop(cluster, job)
    assert summary(job)[-1].startswith(f"the link of {victim} on gamma")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server_host", "connections", "num_chunks"),
    [("gamma", 1, 32), ("gamma", 2, 1), ("alpha", 1, 1)],
)
def test_keys_are_cut_finer_for_a_slow_link(cluster, rig, server_host, connections, num_chunks):
    throttle(rig, "gamma", "in")
    places = {"worker 0": "alpha", "worker 1": "alpha", "server 0": server_host}
    job, get = start_on_hosts(
        rig, trainer(cluster.flags, 1 << 18), places, PSKV_CONNECTIONS=connections
    )
    watch(get, lambda status: status["workers"][0]["pulls"] > 0)
    fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
    url = Endpoint.of(job).url.rstrip("/") + "/keys"
    text = subprocess.check_output(rig["login"].command([sys.executable, "-c", fetch, url]))
    [key] = json.loads(text)["keys"]
    assert (key["bytes"], key["placement"]["num_chunks"]) == (1 << 20, num_chunks)
    stop(cluster, job)


@pytest.mark.slow
def test_a_busy_server_is_named(cluster):
    def worker(kv):
        value = np.full(1 << 21, 0.5, np.float16)
        kv.init("w", value, optimizer=pskv.Adam(lr=1e-3))
        while not cluster.flags.is_set("stop"):
            kv.pushpull("w", value, out=np.empty_like(value))

    # Only one of the two has to do without vector instructions.
    job = cluster.prepare(worker, servers=2, env={"PSKV_SERVER_THREADS": 0}, type="dist_async")
    for name in ["scheduler", *job.servers, *job.workers]:
        job.start(name, {"PSKV_KERNELS": "portable"} if name == "server 1" else {})
    status = settle(Endpoint.of(job).status, ("busy_server", "server 1"))
    assert status["servers"][1]["busy"] > status["servers"][0]["busy"]
    stop(cluster, job)


def test_missing_nodes_are_named_from_before_the_first_joins(cluster):
    job = cluster.prepare(trainer(cluster.flags), workers=3)
    job.start("scheduler")
    endpoint = Endpoint.of(job)
    status = endpoint.status()
    assert status["state"] == "joining"
    assert "workers 0, 1 and 2 and server 0 have not joined" in status["diagnosis"]
    assert endpoint.text("/healthz") == "ok\n"

    for name in ["server 0", "worker 0", "worker 2"]:
        job.start(name)
    status = endpoint.wait(lambda s: "worker 1 has not joined" in s["diagnosis"])
    assert blame(status) == ("missing", "worker 1")
    assert [worker["state"] for worker in status["workers"]] == ["joined", "missing", "joined"]
    [wait] = status["waiting"]
    assert (wait["kind"], wait["workers"], wait["missing"]) == ("join", [0, 2], [1])
    job.start("worker 1")
    stop(cluster, job)


@pytest.mark.parametrize("victim", ["worker 1", pytest.param("server 1", marks=pytest.mark.slow)])
def test_a_stopped_node_is_named_long_before_the_timeout(cluster, victim):
    job = cluster.start(trainer(cluster.flags, 1 << 18), workers=3, servers=2)
    endpoint = Endpoint.of(job)
    endpoint.wait(lambda status: status["totals"]["updates"] > 0)
    job.signal(victim, signal.SIGSTOP)
    status = settle(endpoint.status, ("silent", victim), hold_s=0.3)
    assert status["state"] == "running"
    assert status[f"{victim[:6]}s"][1]["state"] == "silent"
    missing = "missing" if victim == "worker 1" else "missing_servers"
    endpoint.wait(lambda status: [1] in [wait[missing] for wait in status["waiting"]])
    job.signal(victim, signal.SIGCONT)
    endpoint.wait(lambda status: status["finding"] != "silent")
    stop(cluster, job)


@pytest.mark.parametrize(
    "kind, words",
    [
        ("round", "to push key"),
        pytest.param("barrier", "to reach barrier", marks=pytest.mark.slow),
        pytest.param("init", "to init key", marks=pytest.mark.slow),
        pytest.param("staleness", "to catch up on key", marks=pytest.mark.slow),
    ],
)
def test_a_wait_that_lasts_is_named_and_logged(cluster, kind, words):
    key = "".join(HOSTILE)

    def worker(kv):
        value = np.ones(4)
        if kind != "init":
            options = {"staleness": 0, "optimizer": pskv.Add()} if kind == "staleness" else {}
            kv.init(key, value, **options)
        if kv.rank == 0:
            cluster.flags.wait("go")
        if kind == "barrier":
            kv.barrier()
        elif kind == "init":
            kv.init(key, value)
        else:
            kv.pushpull(key, value)
        cluster.flags.wait("stop")

    job = cluster.start(worker, workers=3, env={"PSKV_STALL": 2})
    endpoint = Endpoint.of(job)
    status = endpoint.wait(
        lambda s: s["finding"] == "stalled" and s["waiting"][0]["num_workers"] == 2
    )
    assert blame(status) == ("stalled", "worker 0")
    assert f"for worker 0 {words}" in status["diagnosis"]
    assert status["diagnosis"].startswith("workers 1 and 2 have waited")
    assert status["diagnosis"].endswith("is busy outside the store")
    [wait] = status["waiting"]
    assert (wait["kind"], wait["workers"], wait["missing"]) == (kind, [1, 2], [0])
    assert wait["key"] == (None if kind == "barrier" else key)
    assert 2 <= wait["seconds"] < status["uptime_s"]

    wait_until(lambda: "stall: " in job["scheduler"].stderr, "the stall to be logged")
    cluster.flags.set("go")
    wait_until(lambda: "the stall is over" in job["scheduler"].stderr, "its end to be logged")
    assert endpoint.wait(lambda status: not status["waiting"])["finding"] != "stalled"
    cluster.flags.set("stop")
    job.finish(quiet=False)
    # The key's name can neither start a line of its own nor steer a terminal.
    *stalls, _ = job["scheduler"].stderr.splitlines()
    assert all(line.startswith("pskv-scheduler: warning: stall: worker") for line in stalls)
    assert f"for worker 0 {words}" in stalls[0] and "\x1b" not in job.stderr
    assert (
        kind == "barrier" or "\\npskv-scheduler: error: forged\\x0d\\x1b[2J\U0001f680" in stalls[0]
    )


@pytest.mark.slow
def test_a_round_that_is_open_while_its_worker_computes_is_no_stall(cluster):
    def worker(kv):
        kv.init("w", np.ones(4))
        if kv.rank == 0:
            kv.push("w", np.ones(4))
        while not cluster.flags.is_set("stop"):
            time.sleep(0.05)

    job = cluster.start(worker)
    status = Endpoint.of(job).wait(
        lambda s: s["waiting"] and s["waiting"][0]["key"] and s["waiting"][0]["seconds"] > 3
    )
    assert blame(status) == ("healthy", None)
    stop(cluster, job)
