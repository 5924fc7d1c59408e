"""What pskv.create makes of its arguments and the environment."""

import pytest

import pskv

# Each test fails before this address is used.
JOB = {
    "DMLC_NUM_WORKER": "2",
    "DMLC_NUM_SERVER": "1",
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": None,
}


@pytest.fixture
def job_env(cluster, monkeypatch):
    for name, value in JOB.items():
        monkeypatch.setenv(name, value or str(cluster.reserve_port()))
    monkeypatch.setenv("PSKV_JOIN_TIMEOUT", "2")


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("dist_sync", "sync"),
        ("dist_device_sync", "sync"),
        ("dist_sync_device", "sync"),
        ("DIST_ASYNC", "async"),
        ("dist_async_device", "async"),
        ("local", "sync"),
        ("device", "sync"),
    ],
)
def test_with_no_job_every_type_gives_a_one_process_store(capfd, name, mode):
    with pskv.create(name) as kv:
        assert (kv.rank, kv.num_workers, kv.num_servers) == (0, 1, 1)
        kv.init("w", 1.0, optimizer=pskv.Add())
        assert kv.describe("w").mode == mode
        assert kv.pushpull("w", 2.0) == 3
        assert kv.allgather(b"me") == [b"me"]
    says_so = "process" in capfd.readouterr().err
    assert says_so == name.lower().startswith("dist")


def test_bad_arguments_are_named():
    with pytest.raises(pskv.ArgumentError, match='did you mean "dist_sync"'):
        pskv.create("dist-sync")
    with pytest.raises(pskv.ArgumentError, match="staleness"):
        pskv.create(staleness=-1)
    with pytest.raises(pskv.ArgumentError, match="PSKV_"):
        pskv.create(settings={"timeout": 3})


@pytest.mark.parametrize("missing", JOB)
def test_a_partly_set_environment_is_an_error(job_env, monkeypatch, missing):
    monkeypatch.delenv(missing)
    with pytest.raises(pskv.ConfigError, match=missing):
        pskv.create()


def test_local_is_an_error_in_a_job_with_several_workers(job_env):
    with pytest.raises(pskv.ConfigError, match="local"):
        pskv.create("local")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DMLC_NUM_WORKER", "two"),
        ("DMLC_NUM_SERVER", "0"),
        ("DMLC_PS_ROOT_PORT", "70000"),
        ("DMLC_WORKER_ID", "-2"),
        ("DMLC_ROLE", "server"),
        ("PSKV_TIMEOUT", "-1"),
        ("PSKV_TRANSPORT", "pigeon"),
        ("PSKV_SECRET", "short"),
    ],
)
def test_a_bad_setting_is_named(job_env, name, value):
    with pytest.raises(pskv.ConfigError, match=name):
        pskv.create(settings={name: value})


def test_a_misspelt_setting_gets_a_suggestion(monkeypatch, capfd):
    monkeypatch.setenv("PSKV_TIMEOUTT", "3")
    pskv.create("local").close()
    [warning] = capfd.readouterr().err.splitlines()
    assert "PSKV_TIMEOUTT" in warning
    assert "PSKV_TIMEOUT" in warning.replace("PSKV_TIMEOUTT", "")


def test_the_silent_log_level_prints_nothing(capfd):
    pskv.create(settings={"PSKV_LOG": "silent"}).close()
    assert capfd.readouterr() == ("", "")
