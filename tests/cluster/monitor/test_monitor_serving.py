"""What the status, the metrics, the events and the dashboard say of a serving job."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from harness import Cluster
from monitor_browser import Browser
from monitoring import HOSTILE, Endpoint, blame, read_metrics, status_command, values, watch
from serving import damage, local_trainer, start_serving, step_and_save

HOUR_S = 3600


def save_an_hour_ago(directory: Path, is_damaged: bool = False) -> Path:
    """Returns the checkpoint, which appears in `directory` all at once."""
    staging = directory.with_name("staging")
    with local_trainer() as trainer:
        step_and_save(trainer, staging)
    [checkpoint] = staging.glob("checkpoint-*")
    os.utime(checkpoint / "manifest.json", (time.time() - HOUR_S,) * 2)
    if is_damaged:
        damage(checkpoint)
    directory.mkdir(exist_ok=True)
    number = str(1 + len(list(directory.iterdir())))
    return checkpoint.rename(directory / (checkpoint.name[:-1] + number))


@pytest.mark.parametrize("name", HOSTILE[1:])
def test_it_shows_the_checkpoint_its_age_and_any_trouble(
    cluster: Cluster, tmp_path: Path, name: str
) -> None:
    directory = tmp_path / name
    job = start_serving(cluster, directory)
    endpoint = Endpoint.of(job)

    def await_metrics(family: str, expected: list[bool]) -> dict[str, object]:
        return watch(
            lambda: read_metrics(endpoint.text("/metrics")),
            lambda metrics: [bool(each) for each in values(metrics, family)] == expected,
        )

    status = endpoint.wait(lambda status: status["finding"] == "no_checkpoint")
    assert status["serving"] == {"number": 0, "checkpoint": None, "age_s": None, "trouble": None}
    assert "pskv_served_age_seconds" not in await_metrics("served_number", [False])

    good = save_an_hour_ago(directory)
    status = endpoint.wait(lambda status: status["finding"] == "serving")
    assert status["serving"]["checkpoint"] == str(good)
    assert HOUR_S <= status["serving"]["age_s"] < 2 * HOUR_S
    assert (status["waiting"], status["workers"][0]["state"]) == ([], "serving")
    metrics = await_metrics("served_number", [True])
    assert metrics["pskv_served_info"] == [({"checkpoint": str(good)}, 1)]
    assert HOUR_S <= values(metrics, "served_age_seconds")[0] < 2 * HOUR_S

    bad = save_an_hour_ago(directory, is_damaged=True)
    status = endpoint.wait(lambda status: status["finding"] == "behind")
    assert status["serving"]["checkpoint"] == str(good)
    assert status["serving"]["trouble"].startswith(str(bad))
    await_metrics("served_trouble", [True])
    printed = status_command(cluster, endpoint.url).stdout
    assert good.name in printed.splitlines()[1]
    assert "\x1b" not in printed + job.stderr
    assert "\npskv-scheduler: error" not in printed + job.stderr

    better = save_an_hour_ago(directory)
    endpoint.wait(lambda status: status["finding"] == "serving")
    await_metrics("served_trouble", [False])
    assert [(each["event"], each["message"]) for each in job.events("served", "not_served")] == [
        ("served", str(good)),
        ("not_served", status["serving"]["trouble"]),
        ("served", str(better)),
    ]


def test_a_dead_loader_is_named_and_the_age_goes_on(cluster: Cluster, tmp_path: Path) -> None:
    save_an_hour_ago(tmp_path / "saves")
    job = start_serving(cluster, tmp_path / "saves", PSKV_MAX_RESTARTS=1)
    endpoint = Endpoint.of(job)
    endpoint.wait(lambda status: status["finding"] == "serving")
    job.signal("worker 0", signal.SIGKILL)
    first = endpoint.wait(lambda status: blame(status) == ("behind", "worker 0"))
    endpoint.wait(lambda status: status["serving"]["age_s"] > first["serving"]["age_s"])


def test_a_job_that_trains_serves_nothing(cluster: Cluster) -> None:
    flags = cluster.flags
    endpoint = Endpoint.of(cluster.start(lambda _: flags.wait("done"), 1))
    assert endpoint.status()["serving"] is None
    assert "pskv_served" not in endpoint.text("/metrics")


@pytest.mark.slow
def test_the_page_shows_them_as_text(cluster: Cluster, tmp_path: Path) -> None:
    directory = tmp_path / "<img src=x onerror=alert(1)>"
    job = start_serving(cluster, directory)
    with contextlib.closing(Browser(job)) as page:
        page.open(Endpoint.of(job).url)
        page.wait("#verdict h2", lambda texts: texts == ["Waiting for a checkpoint"])
        save_an_hour_ago(directory)
        page.wait("#verdict h2", lambda texts: texts == ["Serving"])
        assert page.each("#figures .clip") == ["1", str(directory)]
        assert page.each("#figures dd")[1].startswith("1 h ")
        bad = save_an_hour_ago(directory, is_damaged=True)
        page.wait("#verdict p", lambda texts: str(bad) in texts[0])
        assert page.each("main img") == []
        for width in 1280, 420:
            page.set_look("light", width)
            page.screenshot(tmp_path / f"{width}.png")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.problems == []
