"""Whom the endpoint answers, and that no client can hold up the job."""

import base64
import contextlib
import os
import secrets
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from harness import wait_until
from monitor_crowd import Crowd
from monitoring import PATHS, Endpoint, status_command, watch
from rig import require, rig_fixture, unbuilt_rig_fixture  # noqa: F401
from strangers import STRANGER, as_user, public_fixture, socket_of  # noqa: F401

TOKEN = secrets.token_hex(16)


def start_scheduler(cluster, **env):
    job = cluster.prepare("", env=env)
    job.start("scheduler")
    return job


def make_certificate(folder, name="server"):
    paths = {"PSKV_HTTP_CERT": folder / f"{name}.pem", "PSKV_HTTP_KEY": folder / f"{name}.key"}
    command = [require("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=t", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-out", paths["PSKV_HTTP_CERT"], "-keyout", paths["PSKV_HTTP_KEY"]]
    subprocess.run(command, check=True, capture_output=True)
    return paths


@pytest.mark.sanitize
def test_by_default_it_serves_loopback_by_its_own_names_and_read_only(cluster):
    endpoint = Endpoint.of(start_scheduler(cluster))
    assert endpoint.address[0] == "127.0.0.1"
    for host in ("localhost", "LOCALHOST:9999", "127.0.0.1:1", "[::1]:80"):
        assert endpoint.request("/status", Host=host).status == 200
    for host in ("evil.test", "localhost.evil.test:80", "127.0.0.1.evil.test", "[::1", ":80"):
        assert {endpoint.request(path, Host=host).status for path in PATHS} == {403}
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert endpoint.request("/status", method).status == 405
    assert endpoint.request("/status", "HEAD").status == 200
    for path in ("/nothing", "/../scheduler.stdout", "/%ff", "//", "/status/"):
        assert endpoint.request(path).status == 404
    for path in PATHS:
        response = endpoint.request(path)
        assert response.status == 200
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]
        assert "Access-Control-Allow-Origin" not in response.headers
    assert endpoint.request("/status", Padding="x" * 40_000).status == 431
    assert endpoint.request("/status", **{"Content-Length": str(1 << 40)}).status == 400


@pytest.mark.sanitize
@pytest.mark.parametrize("in_file", [False, True])
def test_a_token_guards_everything_but_health(cluster, tmp_path, in_file):
    (tmp_path / "token").write_text(TOKEN + "\n")
    env = {"PSKV_HTTP_TOKEN_FILE": tmp_path / "token"} if in_file else {"PSKV_HTTP_TOKEN": TOKEN}
    job = start_scheduler(cluster, **env)
    stranger, owner = Endpoint.of(job), Endpoint.of(job, token=TOKEN)

    def basic(password):
        return "Basic " + base64.b64encode(f"me:{password}".encode()).decode()

    shown = "".join(owner.text(path) for path in PATHS) + job["scheduler"].stdout + job.stderr
    assert TOKEN not in shown and job.env["PSKV_SECRET"] not in shown
    assert {stranger.request(path).status for path in [*PATHS, f"/status?token={TOKEN}"]} == {401}
    wrong = ["Bearer", "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", TOKEN, basic("")]
    for header in [*wrong, basic(TOKEN[1:]), "Basic !!!", "Basic " + "A" * 4000]:
        assert stranger.request("/status", Authorization=header).status == 401
    assert stranger.request("/", Authorization=basic(TOKEN), Host="gpu-a").status == 200
    assert stranger.text("/healthz") == "ok\n"

    refused = status_command(cluster, owner.url)
    assert refused.returncode == 1 and "set PSKV_HTTP_TOKEN" in refused.stderr
    assert "have not joined" in status_command(cluster, owner.url, **env).stdout


def ask_as(uid, endpoint, path, token=None):
    """The status and the body."""
    with contextlib.closing(endpoint.connect()) as connection:
        connection.sock = socket_of(uid, endpoint.address)
        connection.request(
            "GET", path, headers={"Authorization": f"Bearer {token}"} if token else {}
        )
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_without_a_token_other_users_get_only_health_and_metrics(cluster, public, host):
    def worker(kv):
        kv.init("private key", np.zeros(1))
        kv.init_table("private table", dim=1)
        kv.pull_rows("private table", [1])
        kv.report(loss=0.25)
        cluster.flags.wait("fail")
        kv.abort("private text")

    if host == "[::1]" and not Path("/proc/net/if_inet6").exists():
        pytest.skip("needs IPv6")
    job = cluster.start(worker, workers=1, env={"PSKV_HTTP": f"{host}:0"})
    endpoint = Endpoint.of(job)
    endpoint.wait(lambda status: status["reported"])
    assert "private key" in endpoint.text("/keys")
    watch(lambda: endpoint.text("/metrics"), lambda text: 'table="private table"' in text)
    assert 'pskv_table_rows{key="1"} 1' in ask_as(STRANGER, endpoint, "/metrics")[1]
    assert status_command(cluster, endpoint.url).returncode == 0
    for path in {*PATHS, "/nothing"} - {"/metrics"}:
        status, text = ask_as(STRANGER, endpoint, path)
        assert status == 403 and "only the job's own user" in text
    command = as_user(STRANGER, public / "pskv-scheduler", "status", endpoint.url)
    assert job.spawn("stranger", command).wait() == 1
    assert "answered 403" in job["stranger"].stderr and "PSKV_HTTP_TOKEN" in job["stranger"].stderr
    assert ask_as(STRANGER, endpoint, "/healthz") == (200, "ok\n")

    def look():
        endpoint.text("/history")  # as a dashboard does, for which a failed scheduler stays a while
        return endpoint.status()["diagnosis"], ask_as(STRANGER, endpoint, "/metrics")[1]

    look()
    cluster.flags.set("fail")
    failed = 'pskv_finding{finding="failed"} 1'
    _, metrics = watch(look, lambda seen: "private text" in seen[0] and failed in seen[1])
    assert "private" not in metrics


def test_the_jobs_own_user_need_not_be_root_and_a_token_lets_others_in(cluster, public):
    job = cluster.prepare("")
    job.spawn("scheduler", as_user(STRANGER, public / "pskv-scheduler", "--events"))
    endpoint = Endpoint.of(job)
    assert [ask_as(uid, endpoint, "/status")[0] for uid in (STRANGER, 0)] == [200, 403]
    shared = Endpoint.of(start_scheduler(cluster, PSKV_HTTP_TOKEN=TOKEN))
    assert [ask_as(STRANGER, shared, "/status", token)[0] for token in (TOKEN, None)] == [200, 401]


@pytest.mark.slow
def test_the_command_tells_a_refusal_with_a_newer_openssl(cluster):
    """From 3.5, OpenSSL's HTTP client treats a 401 as an answer. conda's PyTorch brings one."""
    folder = Path(os.environ.get("TEST_TORCH_PREFIX", "/nonexistent")) / "lib"
    libraries = [folder / "libcrypto.so.3", folder / "libssl.so.3"]
    if not all(path.exists() for path in libraries):
        pytest.skip("needs the OpenSSL of a PyTorch from conda-forge")
    env = {"LD_PRELOAD": ":".join(map(str, libraries))}
    url = Endpoint.of(start_scheduler(cluster, PSKV_HTTP_TOKEN=TOKEN)).url
    assert "wants the job's token" in status_command(cluster, url, **env).stderr
    assert "have not joined" in status_command(cluster, url, PSKV_HTTP_TOKEN=TOKEN, **env).stdout


@pytest.mark.sanitize
def test_it_serves_tls_and_the_command_checks_the_certificate(cluster, tmp_path):
    env, other = make_certificate(tmp_path), make_certificate(tmp_path, "other")
    trust = ssl.create_default_context(cafile=env["PSKV_HTTP_CERT"])
    endpoint = Endpoint.of(start_scheduler(cluster, **env), tls=trust)
    assert endpoint.url.startswith("https://") and endpoint.status()["state"] == "joining"
    assert status_command(cluster, endpoint.url, **env).stdout.startswith("joining")
    misnamed = endpoint.url.replace("127.0.0.1", "localhost")
    for url, given in ((endpoint.url, {}), (endpoint.url, other), (misnamed, env)):
        refused = status_command(cluster, url, **given)
        assert refused.returncode == 1 and "certificate is not trusted" in refused.stderr
    assert status_command(cluster, endpoint.url.replace("https", "http")).returncode == 1

    mismatched = start_scheduler(cluster, **{**env, "PSKV_HTTP_KEY": other["PSKV_HTTP_KEY"]})
    assert mismatched["scheduler"].wait() == 1 and "its own private key" in mismatched.stderr


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "env, words",
    [
        ({"PSKV_HTTP": "0.0.0.0:0"}, "0.0.0.0 is not loopback, so it needs a token"),
        ({"PSKV_HTTP": "[::]:0"}, ":: is not loopback, so it needs a token"),
        ({"PSKV_HTTP": "8080"}, "expected HOST:PORT, such as"),
        ({"PSKV_HTTP": ":8080"}, "expected HOST:PORT, such as"),
        ({"PSKV_HTTP": "localhost:65536"}, 'found "localhost:65536"'),
        ({"PSKV_HTTP_TOKEN": "short"}, "16 to 256 ASCII characters"),
        ({"PSKV_HTTP_TOKEN": TOKEN, "PSKV_SECRET": TOKEN}, "must not be the job's secret"),
        ({"PSKV_HTTP_TOKEN_FILE": "absent"}, "cannot read the token file absent"),
        ({"PSKV_HTTP_TOKEN_FILE": "/dev/null"}, "16 to 256 ASCII characters"),
        ({"PSKV_HTTP_CERT": "absent"}, "cannot read absent"),
        ({"PSKV_HTTP_KEY": "absent"}, "needs PSKV_HTTP_CERT"),
    ],
)
def test_a_wrong_setting_is_refused(cluster, env, words):
    job = start_scheduler(cluster, **env)
    assert job["scheduler"].wait() == 1
    assert words in job.stderr and TOKEN not in job.stderr


def test_a_port_in_use_is_refused(cluster):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        job = start_scheduler(cluster, PSKV_HTTP=f"127.0.0.1:{holder.getsockname()[1]}")
        assert job["scheduler"].wait() == 1
    assert "PSKV_HTTP: cannot listen on port" in job.stderr and "in use" in job.stderr


@pytest.mark.slow
def test_another_host_needs_the_token(cluster, rig):
    job = cluster.prepare("", env={"PSKV_HTTP": "0.0.0.0:8080", "PSKV_HTTP_TOKEN": TOKEN})
    rig.spawn(job, "alpha", "scheduler", ["pskv-scheduler", "--events"])
    assert Endpoint.of(job).url == "http://alpha:8080/"
    ask = ["pskv-scheduler", "status", "http://alpha:8080/"]
    assert rig.spawn(job, "login", "owner", ask).wait() == 0
    assert rig.spawn(job, "login", "stranger", ask, {"PSKV_HTTP_TOKEN": None}).wait() == 1
    assert "wants the job's token" in job["stranger"].stderr


@pytest.mark.parametrize(
    "size, keys, tls",
    [
        pytest.param(100, 1000, False, marks=pytest.mark.sanitize),
        pytest.param(400, 100_000, False, marks=pytest.mark.slow),
        pytest.param(100, 1000, True, marks=pytest.mark.slow),
    ],
)
def test_no_crowd_of_clients_delays_heartbeats_or_locks_others_out(
    cluster, tmp_path, size, keys, tls
):
    def worker(kv):
        kv.init(list(range(keys)), [np.zeros(1)] * keys)
        while not cluster.flags.is_set("stop"):
            kv.barrier()
            time.sleep(0.01)

    env = make_certificate(tmp_path) if tls else {}
    trust = ssl.create_default_context(cafile=env["PSKV_HTTP_CERT"]) if tls else None
    # The nodes end the job if the scheduler is silent for that long.
    job = cluster.start(worker, env={"PSKV_TIMEOUT": 3, **env})
    endpoint = Endpoint.of(job, tls=trust)
    before = endpoint.wait(lambda status: status["generation"] > 0)
    with Crowd(endpoint, size) as crowd:
        answered = crowd.answers
        wait_until(lambda: crowd.answers >= answered + 30, "pollers to be answered")
        during = endpoint.wait(lambda status: status["uptime_s"] > before["uptime_s"] + 3.5)
        endpoint.wait(lambda status: status["generation"] > during["generation"] + 10)
        cluster.flags.set("stop")
        job.finish()


@pytest.mark.slow
def test_greedy_clients_get_only_a_share_of_the_schedulers_time(cluster):
    """A step needs the scheduler only to be free. A loaded host can only lower this share."""
    job = cluster.prepare("", workers=1000)
    clock = Path(f"/proc/{job.start('scheduler').pid}/stat")
    endpoint = Endpoint.of(job)

    def worked_s():
        return sum(map(int, clock.read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")

    before_s, start_s = worked_s(), time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        # No two ask for the same page, so that each answer must be written afresh.
        list(pool.map(endpoint.text, [f"/status?offset={offset}" for offset in range(80)]))
    assert worked_s() - before_s < 0.15 * (time.monotonic() - start_s) + 0.02
