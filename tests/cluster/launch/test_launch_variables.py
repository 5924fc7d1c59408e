"""torchrun's variables, as workers get them from each kind of launcher."""

import json
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from engines import WAYS, start_in
from harness import Cluster, Job, wait_until
from launching import REPORTER, last_line, reports, start_tasks, wait_for_lines
from pskv_launch import accelerator, machine, options, task, torchrun
from rig import CLUSTER, NAMES, Rig, rig_fixture, unbuilt_rig_fixture  # noqa: F401

Variables = dict[str, str]

# Meets the other workers as torch.distributed would, and notes its host and its variables.
MEETER = """
    import json, os, socket, time
    given, deadline = dict(os.environ), time.monotonic() + 60
    port = int(given["MASTER_PORT"])
    if given["RANK"] == "0" and given["TORCHELASTIC_USE_AGENT_STORE"] != "True":
        both = {"family": socket.AF_INET6, "dualstack_ipv6": True}
        everywhere = given["MASTER_ADDR"] not in ("127.0.0.1", "localhost")
        address = ("" if everywhere else "127.0.0.1", port)
        with socket.create_server(address, **(both if everywhere else {})) as listener:
            listener.settimeout(60)
            for _ in range(1, int(given["WORLD_SIZE"])):
                listener.accept()[0].close()
    else:
        while True:
            try:
                socket.create_connection((given["MASTER_ADDR"], port), 60).close()
                break
            except ConnectionRefusedError:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    with open(f"seen-{given['DMLC_WORKER_ID']}", "w") as file:
        json.dump({**given, "host": socket.gethostname()}, file)
"""
OCCUPIER = """
import signal, socket, sys
listeners = [socket.create_server(("", int(port))) for port in sys.argv[1:]]
signal.pause()
"""
SURROUNDING_JOB = {
    "RANK": "7",
    "WORLD_SIZE": "9",
    "LOCAL_RANK": "3",
    "MASTER_ADDR": "elsewhere.invalid",
    "MASTER_PORT": "1",
    "TORCHELASTIC_RUN_ID": "outer",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
}
ONE_TASK = {**SURROUNDING_JOB, "RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}


def met(job: Job) -> list[Variables]:
    """Requires that MEETER's workers met, and that their variables say where they were."""
    job.finish(quiet=False)
    seen = [json.loads(path.read_text()) for path in sorted(job.folder.glob("seen-*"))]
    assert len(seen) == len(job.workers)
    hosts = [each["host"] for each in seen]
    order = list(dict.fromkeys(hosts))
    for rank, (host, each) in enumerate(zip(hosts, seen, strict=True)):
        expected = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "WORLD_SIZE": len(seen),
            "ROLE_WORLD_SIZE": len(seen),
            "LOCAL_RANK": hosts[:rank].count(host),
            "LOCAL_WORLD_SIZE": hosts.count(host),
            "GROUP_RANK": order.index(host),
            "GROUP_WORLD_SIZE": len(order),
            "TORCHELASTIC_RESTART_COUNT": 0,
        }
        assert {name: int(each[name]) for name in expected} == expected
    assert len({(each["MASTER_PORT"], each["TORCHELASTIC_RUN_ID"]) for each in seen}) == 1
    return seen


def given_to(job: Job, rank: int = 0) -> Variables:
    """What a REPORTER had."""
    job.finish()
    [launcher] = job.processes.values()
    return reports(launcher)[rank][2]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("env", [{}, SURROUNDING_JOB], ids=["alone", "surrounded"])
def test_on_this_machine(cluster: Cluster, workers: int, env: Variables) -> None:
    for each in met(cluster.launch(MEETER, workers, env=env)):
        assert each["MASTER_ADDR"] == "127.0.0.1"
        assert each["TORCHELASTIC_RUN_ID"] == "pskv-" + each["PSKV_JOB"]
        assert each["MASTER_PORT"] != SURROUNDING_JOB["MASTER_PORT"]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_on_several_hosts(rig: Rig, way: str) -> None:
    seen = met(start_in(way, rig, MEETER, 4))
    assert len({each["host"] for each in seen}) > 1
    assert (seen[0]["MASTER_PORT"] == "29555") == (way == "torchrun")
    assert not any("GLOO_SOCKET_IFNAME" in each for each in seen)


@pytest.mark.parametrize("hosts", ["aabbcc", "aaabbb", "aaaa", "abc", "abcabc", "abbb", "aaab"])
def test_hosts_are_numbered_where_mpirun_does_not_say(hosts: str) -> None:
    in_equal_blocks = list(hosts) == sorted(hosts) and len(set(map(hosts.count, hosts))) == 1
    for rank, host in enumerate(hosts):
        numbers = {"RANK": rank, "SIZE": len(hosts)}
        numbers |= {"LOCAL_RANK": hosts[:rank].count(host), "LOCAL_SIZE": hosts.count(host)}
        env = {f"OMPI_COMM_WORLD_{name}": str(number) for name, number in numbers.items()}
        parsed = options.parse(["--launcher=env", "--scheduler-address=a", "true"], env)
        seat = task.plan(task.detect("env", env), parsed, env).seat(rank)
        assert (seat.host_rank == seat.local_rank == 0) == (rank == 0)
        if in_equal_blocks:
            assert (seat.host_rank, seat.num_hosts) == ("abc".index(host), len(set(hosts)))


def test_only_workers_get_them(cluster: Cluster) -> None:
    job = cluster.launch(["sh", "-c", "echo ready; exec sleep 60"], env=SURROUNDING_JOB)
    wait_for_lines(job["launcher"], "ready", 2)
    running = cluster.running()
    for name in ("scheduler", "server 0"):
        assert not running[job.pid(name)].keys() & SURROUNDING_JOB.keys()


def test_the_port_is_free_and_no_other_job_gets_it(cluster: Cluster) -> None:
    job = cluster.launch(["sh", "-c", 'echo "ready $MASTER_PORT"; exec sleep 60'], 1)
    wait_for_lines(job["launcher"], "ready", 1)
    port = int(job["launcher"].stdout.split()[-1])
    with pytest.raises(OSError, match="in use"):
        machine.claim_port(port)
    socket.create_server(("127.0.0.1", port)).close()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        machine.claim_port(taken.getsockname()[1])


def test_it_is_no_port_that_a_later_scheduler_may_need() -> None:
    schedulers = {task.port_of(str(number)) for number in range(20000)}
    assert not schedulers & set(torchrun.ports_to_try())


@pytest.mark.slow
@pytest.mark.parametrize("way", [way for way in WAYS if way != "torchrun"])
def test_on_every_engine_it_is_one_that_worker_0_finds_free(rig: Rig, way: str) -> None:
    """Each host has one port of the range left, and no two the same."""
    ports = sorted(filter(None, torchrun.ports_to_try()))
    left = dict(zip(NAMES, ports[::50], strict=False))
    for name, port in left.items():
        taken = [each for each in ports if each != port]
        rig[name].serve(sys.executable, "-c", OCCUPIER, *taken, port=taken[-1])
    seen = met(start_in(way, rig, MEETER, 4))
    assert int(seen[0]["MASTER_PORT"]) == left[seen[0]["host"]]


@pytest.mark.parametrize("late", [0, 1])
def test_a_task_without_a_server_learns_it_whichever_starts_late(
    cluster: Cluster, late: int
) -> None:
    job = cluster.prepare(["sh", "-c", "echo $MASTER_PORT"], 2, 1)
    command = ["pskv-launch", "--launcher=env", "-s", 1, "--no-prefix", *job.worker_command]
    for rank in (0, 1):
        # For longer than task 0 would otherwise outlive its worker.
        pause = ["sh", "-c", f'sleep {5 * (rank == late)}; exec "$@"', "sh"]
        job.spawn(f"task {rank}", [*pause, *command], {"DMLC_WORKER_ID": rank})
    job.finish()
    assert int(job["task 0"].stdout) == int(job["task 1"].stdout) in torchrun.ports_to_try()


def lone_task(cluster: Cluster, flags: list[str], timeout_s: float) -> Job:
    """Task 1 of a job whose task 0 never comes."""
    job = cluster.prepare(["sh", "-c", "echo $MASTER_PORT"], 2, 1)
    command = ["pskv-launch", "--launcher=env", "-s", 1, *flags, *job.worker_command]
    env = {"DMLC_WORKER_ID": 1, "PSKV_TIMEOUT": 0.5, "PSKV_JOIN_TIMEOUT": timeout_s}
    job.spawn("task 1", command, env)
    return job


def test_a_task_says_that_it_cannot_reach_task_0(cluster: Cluster) -> None:
    lone = lone_task(cluster, [], 1).wait()["task 1"]
    assert (lone.status, lone.stdout) == (1, "")
    words = "status 1: cannot learn MASTER_PORT from task 0: cannot reach the scheduler at "
    assert re.match(f"pskv-launch: task 1 on .* {words}", last_line(lone))


def test_a_signal_ends_its_wait(cluster: Cluster) -> None:
    job = lone_task(cluster, [], 600)
    wait_until(lambda: "still trying to reach the scheduler" in job["task 1"].stderr, "a reminder")
    os.kill(job["task 1"].pid, signal.SIGTERM)
    assert job.wait().statuses == {"task 1": 128 + signal.SIGTERM}
    assert cluster.running() == {}


@pytest.mark.parametrize(
    ("flag", "port"), [("--env=MASTER_PORT=4321", "4321"), ("--no-torchrun-variables", "")]
)
def test_a_task_that_needs_no_port_does_not_wait(cluster: Cluster, flag: str, port: str) -> None:
    job = lone_task(cluster, [flag], 600)
    job.finish()
    assert job["task 1"].stdout == f"[worker 1] {port}\n"


@pytest.mark.parametrize("flag", ["--env", "--env-worker"])
def test_what_the_user_passes_wins(cluster: Cluster, flag: str) -> None:
    passed = {"MASTER_PORT": "4321", "LOCAL_RANK": "0", "ACCELERATE_USE_CPU": "false"}
    flags = [f"{flag}={name}={value}" for name, value in passed.items()]
    given = given_to(cluster.launch(REPORTER, env=SURROUNDING_JOB, flags=flags), 1)
    assert given.items() >= {**passed, "RANK": "1", "MASTER_ADDR": "127.0.0.1"}.items()


@pytest.mark.parametrize("flags", [[], ["--no-torchrun-variables"]])
def test_an_exported_address_and_port_stay(cluster: Cluster, flags: list[str]) -> None:
    exported = {"MASTER_ADDR": "localhost", "MASTER_PORT": "4321"}
    assert given_to(cluster.launch(REPORTER, env=exported, flags=flags)).items() >= exported.items()


@pytest.mark.parametrize("launcher", ["local", "env"])
def test_the_flag_withholds_them_even_under_torchrun(cluster: Cluster, launcher: str) -> None:
    flags = ["--launcher", launcher, "--scheduler-port", cluster.reserve_port()]
    env = {**ONE_TASK, "PSKV_SECRET": "s" * 32}
    job = cluster.launch(REPORTER, 1, 1, env, [*flags, "--no-torchrun-variables"])
    added = given_to(job).keys() - cluster.environment({}).keys()
    assert {name for name in added if not name.startswith(("DMLC_", "PSKV_"))} <= {
        "OMP_NUM_THREADS",
        "PWD",
        "PYTHONUNBUFFERED",
        "",
    }


def test_a_launcher_within_a_worker_starts_afresh(cluster: Cluster) -> None:
    inner = 'echo "outer $MASTER_PORT" >&2; [ $RANK = 0 ] || exec pskv-launch -n 1 "$@"'
    job = cluster.launch(["sh", "-c", inner, "sh", "--no-prefix", *REPORTER])
    job.finish(quiet=False)
    given = reports(job["launcher"])[1][2]
    assert (given["RANK"], given["WORLD_SIZE"]) == ("0", "1")
    assert f"outer {given['MASTER_PORT']}" not in job.stderr
    assert "PL_TRAINER_DEVICES" not in given


def test_an_engine_within_a_worker_is_not_taken_for_torchrun(cluster: Cluster) -> None:
    as_mpi = ["env", "OMPI_COMM_WORLD_RANK=2", "OMPI_COMM_WORLD_SIZE=3"]
    job = cluster.launch([*as_mpi, "pskv-launch", "--launcher", "env", "--dry-run", "true"], 1)
    job.finish()
    assert "worker 2 on " in job["launcher"].stdout


def test_indexed_tasks_on_one_host_meet(cluster: Cluster) -> None:
    job = start_tasks(cluster, MEETER, [1, 0])
    job.finish()
    assert len(list(job.folder.glob("seen-*"))) == 2


def test_a_restarted_worker_is_told_so(cluster: Cluster) -> None:
    def worker(kv):
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        if kv.rank == 1 and not flags.is_set("died"):
            flags.set("died")
            os._exit(3)
        kv.barrier()
        return count, os.environ["TORCHELASTIC_MAX_RESTARTS"]

    flags = cluster.flags
    job = cluster.launch(worker, flags=["--max-restarts", 2])
    assert job.finish(quiet=False) == [("0", "2"), ("1", "2")]


@pytest.mark.parametrize(
    ("file", "build", "env", "usable"),
    [
        ("dev/nvidia3", "cuda", {}, True),
        ("dev/nvidia3", "cuda", {"CUDA_VISIBLE_DEVICES": "3"}, True),
        ("dev/nvidia3", "cuda", {"CUDA_VISIBLE_DEVICES": ""}, False),
        ("dev/nvidia3", "cpu", {}, False),
        ("dev/nvidia3", None, {}, True),
        ("dev/kfd", "hip", {}, True),
        ("dev/kfd", "cuda", {}, False),
        ("dev/dri/renderD128", "xpu", {}, True),
        ("dev/dri/renderD128", "cuda", {}, False),
        ("dev/dri/renderD128", None, {}, False),
        ("dev/vfio/0", "torch_xla", {}, True),
        ("dev/vfio/0", "cpu", {}, False),
        ("dev/vfio/vfio", "torch_xla", {}, False),
    ],
)
def test_an_accelerator_counts_if_pytorch_was_built_for_it(
    tmp_path: Path, file: str, build: str | None, env: Variables, usable: bool
) -> None:
    """Without a build, the worker's command is not Python."""
    versions = {name: "1.0" if name == build else None for name in ("cuda", "hip", "xpu")}
    files = {
        file: "",
        "torch/__init__.py": "raise SystemExit('this takes seconds')",
        "torch/version.py": "".join(f"{name} = {each!r}\n" for name, each in versions.items()),
        f"{build}/__init__.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    program = sys.executable if build else "/bin/sh"
    assert accelerator.is_usable(program, {**env, "PYTHONPATH": str(tmp_path)}, tmp_path) == usable


def test_with_an_accelerator_no_framework_is_sent_to_the_cpu() -> None:
    seat = torchrun.Seat(rank=0, size=2, local_rank=0, local_size=2, host_rank=0, num_hosts=1)
    assert torchrun.for_frameworks(seat, has_accelerator=True) == {"PL_TRAINER_DEVICES": "2"}


@pytest.mark.slow
@pytest.mark.parametrize("lossy", [[], ["beta"], ["beta", "gamma"]], ids=len)
def test_the_address_is_one_that_the_other_workers_reach(
    unbuilt_rig: Rig, lossy: list[str]
) -> None:
    rig = unbuilt_rig.build(dead_end=True)
    rig["alpha"].drop(f"ip saddr {rig['gamma'].address}")
    for name in lossy:
        # The rig's new links may lose a host's first packet too, so that is sent beforehand.
        dial = f"import socket; socket.create_connection(('{rig['alpha'].ipv6}', 22))"
        rig[name].shell(f'{sys.executable} -c "{dial}"')
        first = "tcp flags == syn numgen inc mod 1000 == 0"
        rig["alpha"].drop(f"ip6 saddr {rig[name].ipv6} {first}")
    seen = met(rig.launch(MEETER))
    assert {each["MASTER_ADDR"] for each in seen} == {rig["alpha"].ipv6}


@pytest.mark.slow
def test_the_chosen_network_is_used(rig: Rig) -> None:
    for number, name in enumerate(NAMES, start=1):
        rig[name].shell(f"ip address add 10.88.1.{number}/24 dev eth0 label eth0:{name}")
    for each in met(rig.launch(MEETER, flags=["--interface", "10.88.1.0/24"])):
        assert each["MASTER_ADDR"] == "10.88.1.2"
        assert each["GLOO_SOCKET_IFNAME"] == f"eth0:{each['host']}"
        assert each["NCCL_SOCKET_IFNAME"] == f"=eth0:{each['host']}"


@pytest.mark.slow
def test_behind_a_firewall_a_job_starts_soon_and_a_pinned_port_works(rig: Rig) -> None:
    for name in CLUSTER:
        rig[name].drop("iifname eth0 tcp flags == syn tcp dport != { 22, 4321 }")

    def seconds(flags: list[str]) -> float:
        began = time.monotonic()
        rig.launch(["true"], flags=flags).finish()
        return time.monotonic() - began

    delays = (seconds([]) - seconds(["--no-torchrun-variables"]) for _ in range(5))
    assert any(delay < 1.5 for delay in delays)
    met(rig.launch(MEETER, flags=["--env", "MASTER_PORT=4321"]))
