"""Jobs over several hosts, on networks as they are: those that must work, and those that cannot."""

import os
import re
import secrets
import sys
from pathlib import Path

import pytest

from harness import wait_until
from launching import (
    TRAIN,
    add_ranks,
    checksum,
    checksum_on_one_machine,
    last_line,
    train_for_ever,
    wait_for_lines,
)
from rig import CLUSTER, NAMES, require, rig_fixture, unbuilt_rig_fixture  # noqa: F401

pytestmark = pytest.mark.slow

RELAY = [sys.executable, Path(__file__).with_name("relay.py")]


def train(rig, workers=3, env=None):
    """Trains over the three hosts with MXNet's command line, to the same bits as on one."""
    expected = checksum_on_one_machine(rig.cluster, workers)
    job = rig.job(TRAIN)
    command = ["pskv-launch", "-n", workers, "--launcher", "ssh", "-H", "hosts", *TRAIN]
    launcher = rig.spawn(job, "login", "launcher", command, env)
    assert launcher.wait() == 0
    assert checksum(launcher.stdout) == expected
    rig.assert_idle()
    return launcher


def by_hand(rig, worker, address, port=9091):
    """Three workers and three servers that the test starts itself, one of each on each host."""
    job = rig.job(worker)
    job.env |= {
        "DMLC_NUM_WORKER": 3,
        "DMLC_NUM_SERVER": 3,
        "DMLC_PS_ROOT_URI": address,
        "DMLC_PS_ROOT_PORT": port,
        "PSKV_SECRET": secrets.token_hex(16),
    }
    return job


def start_nodes(rig, job):
    for rank, host in enumerate(CLUSTER):
        rig.spawn(job, host, f"server {rank}", ["pskv-server"], {"DMLC_SERVER_ID": rank})
        rig.spawn(job, host, f"worker {rank}", job.worker_command, {"DMLC_WORKER_ID": rank})


def failure(job, rig):
    assert job["launcher"].wait() != 0
    rig.assert_idle()
    return last_line(job["launcher"])


def test_three_hosts_encrypted(rig):
    launcher = train(rig, env={"PSKV_LOG": "debug"})
    for rank, name in enumerate(CLUSTER):
        pattern = rf"\[worker {rank}\] .*connected with (\S+): security (\w+)"
        links = dict(re.findall(pattern, launcher.stderr))
        remote = {rig[other].address for other in NAMES if other != name}
        assert {links[address] for address in remote} == {"encrypt"}


def test_own_names_resolve_to_loopback_and_the_first_interface_is_a_dead_end(unbuilt_rig):
    rig = unbuilt_rig.build(dead_end=True)
    for name in NAMES:
        rig.name_hosts(rig[name], own_address="127.0.1.1")
    train(rig)


def test_ipv6_only_with_more_workers_than_hosts(unbuilt_rig):
    train(unbuilt_rig.build(ipv4=False), workers=5)


def test_the_scheduler_behind_a_proxy_and_started_last(rig):
    expected = checksum_on_one_machine(rig.cluster, 3)
    forward = ["TCP-LISTEN:443,fork,reuseaddr,nodelay", "TCP:127.0.0.1:9091,nodelay"]
    proxy = rig["login"].serve(require("socat"), *forward, port=443)
    rig["login"].drop("iifname eth0 tcp dport 9091")
    job = by_hand(rig, TRAIN, "login", 443)
    start_nodes(rig, job)
    wait_until(lambda: proxy.log.read_text().count("refused") >= 12, "attempts to connect")
    rig.spawn(job, "login", "scheduler", ["pskv-scheduler"], {"DMLC_PS_ROOT_PORT": 9091})
    job.finish(quiet=False)
    assert checksum(job["worker 0"].stdout) == expected

    flags = ["--scheduler-port", 9091, "--scheduler-address", "login:443"]
    assert rig.launch(add_ranks, flags=flags).finish() == [6, 6, 6]


def test_a_scheduler_whose_name_is_loopback_to_the_server_beside_it(rig):
    rig.name_hosts(rig["alpha"], own_address="127.0.1.1")
    flags = ["--scheduler-host", "alpha", "--scheduler-address", "alpha"]
    assert rig.launch(add_ranks, flags=flags).finish() == [6, 6, 6]


def test_the_scheduler_moves_to_a_host_if_the_launcher_is_behind_a_firewall(rig):
    rig["login"].drop("tcp flags == syn")
    launcher = rig.launch(train_for_ever)["launcher"]
    wait_for_lines(launcher, "training", 3)
    assert any("pskv-scheduler" in line for line in rig["alpha"].processes().values())


def test_only_pinned_ports_are_open(rig):
    for name in NAMES:
        rig[name].drop("iifname eth0 tcp flags == syn tcp dport != { 22, 9091, 9100-9101 }")
    flags = ["--scheduler-port", 9091, "--server-ports", "9100-9101", "--interface", "eth0"]
    assert rig.launch(add_ranks, servers=6, flags=flags).finish() == [6, 6, 6]

    job = rig.launch(add_ranks)
    assert "beta, gamma cannot reach a scheduler on alpha" in failure(job, rig)
    assert "alpha, beta, gamma cannot reach a scheduler on login" in job.stderr


def test_a_blocked_server_port(rig):
    rig["beta"].drop(f"ip saddr {rig['gamma'].address} tcp dport 9100")
    env = {"PSKV_TIMEOUT": 3, "PSKV_JOIN_TIMEOUT": 60}
    message = failure(rig.launch(add_ranks, flags=["--server-ports", 9100], env=env), rig)
    assert re.search(r"worker 2 on gamma.* cannot reach server 1 on beta", message)
    assert f"{rig['beta'].address}:9100" in message


def test_a_worker_that_never_joins(rig):
    job = rig.job(["pskv-worker", "bench"])
    job.worker_command[:0] = [
        "sh",
        "-c",
        '[ $(hostname) != beta ] || exec sleep 600; exec "$@"',
        "sh",
    ]
    message = failure(rig.start(job, env={"PSKV_JOIN_TIMEOUT": 4}), rig)
    assert "worker 1 on beta" in message
    assert "did not join the scheduler on login within 4 s" in message


@pytest.mark.parametrize(
    ("host", "flag"), [("login", "--scheduler-port"), ("beta", "--server-ports")]
)
def test_a_port_in_use(rig, host, flag):
    rig.start_sshd(host, 9100)
    job = rig.launch(add_ranks, flags=[flag, 9100])
    message = failure(job, rig)
    assert re.search(f"on {host}.*already in use", message)
    assert "9100" in message
    assert "signal" not in job.stderr


def test_a_missing_interface(rig):
    rig["gamma"].shell("ip link set eth0 down; ip link set eth0 name ens3; ip link set ens3 up")
    message = failure(rig.launch(add_ranks, env={"DMLC_INTERFACE": "eth0"}), rig)
    assert message == 'pskv-launch: gamma has no interface "eth0" with an address: it has lo, ens3'


@pytest.mark.parametrize(
    ("subnet", "start"), [("10.88.0.1/23", "10.88.1."), ("fd77::/64", "fd77::")]
)
def test_a_subnet_chooses_the_network_whatever_its_interfaces_are_called(rig, subnet, start):
    for number, name in enumerate(NAMES, start=1):
        rig[name].shell(f"ip address add 10.88.1.{number}/24 dev eth0 label eth0:{name}")

    def worker(kv):
        return os.environ["DMLC_PS_ROOT_URI"], add_ranks(kv)

    job = rig.launch(worker, flags=["--interface", subnet, "--env-server", "PSKV_LOG=info"])
    assert job.finish(quiet=False) == [(f"{start}1", 6)] * 3
    for rank in range(3):
        assert f"server {rank} is at {start}{rank + 2} " in job.stderr


def test_a_wrong_worker_count(rig):
    job = rig.job(add_ranks)
    wrong = '[ $(hostname) != beta ] || export DMLC_NUM_WORKER=4; exec "$@"'
    job.worker_command[:0] = ["sh", "-c", wrong, "sh"]
    message = failure(rig.start(job), rig)
    assert message.startswith("pskv-launch: worker 1 on beta exited with status 1: ")
    assert "it expects 4 workers, but the job has 3" in message


def test_another_protocol_version(rig):
    rig["login"].serve(*RELAY, "version", 9092, 9091, port=9092)
    job = rig.job(add_ranks)
    relayed = '[ $(hostname) != beta ] || export DMLC_PS_ROOT_PORT=9092; exec "$@"'
    job.worker_command[:0] = ["sh", "-c", relayed, "sh"]
    message = failure(rig.start(job, ["--scheduler-port", 9091]), rig)
    assert message.startswith("pskv-launch: worker 1 on beta exited with status 1: ")
    assert "it speaks protocol 99 and this node speaks protocol 4" in message
