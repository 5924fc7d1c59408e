"""The dashboard, in a real browser. Screenshots are left in each test's folder."""

import contextlib
import re
import secrets
import signal
import time

import numpy as np
import pytest

import pskv
from monitor_browser import Browser
from monitoring import HOSTILE, Endpoint, trainer, watch
from row_lives import AGING, CAPPED, live

pytestmark = pytest.mark.slow


def check_looks(page, folder):
    """Light and dark differ, and nothing sticks out of its card or the window, wide or narrow."""
    colours = set()
    for scheme, width in (("light", 1280), ("dark", 1280), ("light", 420)):
        page.set_look(scheme, width)
        page.screenshot(folder / f"{scheme}-{width}.png")
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert set(page.each(".card", "scrollWidth > e.clientWidth")) == {False}
    assert len(colours) == 2


def start_training(cluster, env=None):
    def worker(kv):
        names = [*HOSTILE, *(f"layer{number}" for number in range(20))]
        values = [np.ones(100)] * len(names)
        kv.init(names, values)
        kv.init_table("ids", dim=8, optimizer=pskv.SGD(lr=0.1), max_bytes=1 << 16)
        for first in range(0, 3000, 50):
            kv.push_rows("ids", np.arange(first, first + 50), np.ones((50, 8), np.float32))
        for step in range(1, 1 << 30):
            time.sleep(0.2 if kv.rank == 1 else 0.05)
            kv.pushpull(names, values)
            kv.report(loss=1 / step, **{HOSTILE[0][:50]: 1, "__proto__": np.inf})
            if cluster.flags.is_set("abort"):
                kv.abort(HOSTILE[0])

    return cluster.start(worker, env={"PSKV_HOST_NAME": "<img src=x>", **(env or {})})


def test_the_page_shows_a_running_job_as_text_and_then_that_it_is_gone(cluster):
    job = start_training(cluster)
    with contextlib.closing(Browser(job)) as page:
        page.open(Endpoint.of(job).url)
        page.wait("#verdict p", lambda texts: "Worker 1 on <img src=x> is slow" in "".join(texts))
        assert page.each("#workers tr.culprit td")[:2] == ["1", "<img src=x>"]
        page.wait("#keys .name", lambda titles: titles[:4] == HOSTILE, "title")
        escaped = r"line\npskv-scheduler: error: forged\r\u001b[2J"
        assert page.each("#keys .name")[:4] == [*HOSTILE[:2], escaped, HOSTILE[3]]
        assert page.each(".chart h2")[2:] == ["loss", HOSTILE[0][:50], "__proto__"]
        assert min(page.each(".band, .chart:nth-child(3) .trace", "getBBox().width")) > 0
        assert "now Infinity" in page.each(".chart .heading .legend")
        page.wait("#waiting li", lambda texts: "worker0waits forworker1to push" in "".join(texts))
        assert (len(page.each("script")), len(page.each("img"))) == (1, 1)
        assert page.evaluate("document.title") == "Slow worker · pskv"
        check_looks(page, job.folder)

        page.each("[name=next]", "click()")
        page.wait("#keys .name", lambda names: names == [f"layer{n}" for n in range(8, 20)])
        page.evaluate("box = document.querySelector('input'); box.value = '\"q'; box.oninput()")
        page.wait("#keys .name", lambda names: names == [HOSTILE[1]])
        assert page.each("#tables", "hidden") == [True]
        page.evaluate("box.value = 'ids'; box.oninput()")
        page.wait("#keys .name", lambda names: names == ["ids"])
        server = dict(zip(page.each("#servers th"), page.each("#servers td"), strict=True))
        assert sum(int(server[name].replace(",", "")) for name in ("Rows", "Evicted")) == 3000
        assert page.each("#tables td")[:6] == [
            "ids",
            server["Rows"],
            "0",
            "0",
            server["Evicted"],
            "0",
        ]
        assert page.problems == []

        assert page.each("#gone", "hidden") == [True]
        job.signal("scheduler", signal.SIGKILL)
        page.wait("#gone", lambda hidden: hidden == [False], "hidden")
        assert page.each("#gone h2, #state") == ["gone", "The job is gone"]
        page.screenshot(job.folder / "gone.png")
        assert all("net::ERR_" in problem["entry"]["text"] for problem in page.problems)


def test_the_page_shows_what_tables_hold_and_have_lost(cluster):
    def worker(kv):
        kv.init("dense", np.ones(4))
        live(kv)
        cluster.flags.wait("stop")

    def await_columns(card, wanted):
        def look():
            titles, cells = page.each(f"{card} th"), page.each(f"{card} td")
            columns = {title: cells[i :: len(titles)] for i, title in enumerate(titles)}
            return {title: columns.get(title) for title in wanted}

        watch(look, lambda columns: columns == wanted)

    job = cluster.start(worker, workers=1)
    with contextlib.closing(Browser(job)) as page:
        page.open(Endpoint.of(job).url)
        await_columns(
            "#tables",
            {
                "Name": [AGING, CAPPED],
                "Rows": ["20", "50"],
                "Candidates": ["7", "0"],
                "Expired": ["30", "0"],
                "Evicted": ["0", "25"],
                "Deleted": ["10", "0"],
                "min_count": ["2", "1"],
                "ttl": ["4", "\N{EN DASH}"],
                "max_bytes": ["\N{EN DASH}", "3.1 KiB"],
                "missing": ["zeros", "init"],
            },
        )
        totals = {"Rows": 70, "Candidates": 7, "Expired": 30, "Evicted": 25, "Deleted": 10}
        await_columns("#servers", {title: [str(count)] for title, count in totals.items()})
        assert "3 keys, 70\xa0rows, 7\xa0candidates" in page.each("#figures small")
        assert (len(page.each("script")), len(page.each("img"))) == (1, 1)
        check_looks(page, job.folder)
        assert page.problems == []


def test_the_page_shows_where_partitions_and_their_backups_are(cluster):
    job = cluster.start(trainer(cluster.flags), servers=2, env={"PSKV_REPLICAS": 2})

    def await_rows(*rows):
        cells = [cell for row in rows for cell in row.split(" | ")]
        page.wait("#replicas td", lambda texts: texts == cells)

    with contextlib.closing(Browser(job)) as page:
        page.open(Endpoint.of(job).url)
        await_rows(
            "server 0 | 0, 2, 4, 6, 8, 10, 12, 14 | server 1 | whole",
            "server 1 | 1, 3, 5, 7, 9, 11, 13, 15 | server 0 | whole",
        )
        page.wait("#keys td", lambda texts: texts[-1:] == ["partition 0"])
        job.signal("server 0", signal.SIGKILL)
        await_rows("server 1 | 0\N{EN DASH}15 | \N{EN DASH} | no backup")
        job["server 0"].wait()
        job.start("server 0")
        await_rows("server 1 | 0\N{EN DASH}15 | server 0 | whole")
        page.screenshot(job.folder / "replicas.png")
        assert page.problems == []


def test_the_page_takes_the_token_as_a_password_and_keeps_the_cause_of_a_failure(cluster):
    token = secrets.token_hex(16)
    job = start_training(cluster, {"PSKV_HTTP_TOKEN": token})
    with contextlib.closing(Browser(job)) as page:
        page.open(Endpoint.of(job).url.replace("//", f"//me:{token}@"))
        page.wait("#state", lambda states: states == ["running"])
        assert page.problems == []
        cluster.flags.set("abort")
        page.wait("main", lambda classes: classes == ["stale"], "className")
        assert page.each("#state") == ["failed"]
        assert f"aborted: {HOSTILE[0]}" in page.each("#verdict p")[0]


def test_one_slow_worker_stands_out_among_two_hundred(cluster):
    script = """
        import resource, threading, time, numpy, pskv

        def work(rank):
            kv = pskv.create(settings={"DMLC_WORKER_ID": rank})
            kv.init("w", numpy.ones(4))
            while True:
                time.sleep(1 if rank == 137 else 0.2 + rank % 7 / 50)
                kv.pushpull("w", numpy.ones(4))

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for rank in range(200):
            threading.Thread(target=work, args=[rank]).start()
        threading.Event().wait()"""
    job = cluster.prepare(script, workers=200, env={"PSKV_TRANSPORT": "tcp"})
    for name in ("scheduler", "server 0", "worker"):
        job.start(name)
    with contextlib.closing(Browser(job)) as page:
        page.open(Endpoint.of(job).url)
        page.wait("#verdict p", lambda said: re.match(r"Worker 137 on \S+ is slow", "".join(said)))
        assert page.each("#workers tbody td")[0] == "137"
        marks = page.each("#workers .fleet > div", "classList.contains('marked')")
        assert marks == [rank == 137 for rank in range(200)]
        check_looks(page, job.folder)
        assert page.problems == []


def test_more_nodes_than_one_answer_holds_come_in_pages(cluster):
    job = cluster.prepare("", workers=300, servers=20)
    job.start("scheduler")
    job.start("server 3")
    with contextlib.closing(Browser(job)) as page:
        page.open(Endpoint.of(job).url)
        page.wait("#servers .heading .quiet", lambda notes: notes == ["19 missing · 1 joined"])
        assert len(page.each("#workers .fleet > div")) == 256
        assert len(page.each("#workers tbody tr")) == 6
        check_looks(page, job.folder)
        page.each("#workers .more button:nth-child(3)", "click()")
        page.wait("#workers .ends span", lambda ends: ends == ["rank 256", "rank 299"])
        page.each("#workers .more button:nth-child(2)", "click()")
        assert len(page.each("#workers tbody tr")) == 44
        assert page.problems == []
