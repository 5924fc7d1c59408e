"""What admission, expiry and 16-bit rows save on an endless stream, and cost the click model."""

import json
from pathlib import Path

import clicks
from contenders import Gloo, lent_package, package_environment
from figures import number, peak_mib, ratio, ratio_spread, spread, table, verdict
from jobs import Job, Meter, say
from networks import Loopback

WORKER = Path(__file__).with_name("stream_worker.py")
STEPS = 5000
LIFE = {"min_count": 3, "ttl": 500}
# Each table's options, and the most of the first's memory and AUC that it may take and lose.
TABLES = {
    "Neither": ({}, None, None),
    "`min_count=3, ttl=500`": (LIFE, 0.2, 0.002),
    "bfloat16": ({"dtype": "bfloat16"}, 0.6, 0.001),
    "All three": ({**LIFE, "dtype": "bfloat16"}, 0.2, 0.002),
}
CLICKS = {"churning": "Rows come and go", "lasting": "Every row stays"}
MOST_SLOWDOWN = 1.15


def install(options):
    package_environment()
    return Gloo.install()


def _run_stream(options, table_options):
    order = {"steps": options.steps or STEPS, "options": table_options}
    words = [f"{install(options)}/bin/python", "-B", WORKER, json.dumps(order)]
    with lent_package() as lent, Job(Loopback()) as job:
        result = job.result(job.start_pskv(words, 1, 1, {"PYTHONPATH": lent}), Meter(job.roles))
        job.finish()
    return result


def measure(options):
    results = {}
    for name, (table_options, *_) in TABLES.items() if "stream" in options.lives else ():
        say(f"life, a stream, {name}")
        results[name] = _run_stream(options, table_options)
    for setting in ("shared", "tcp") if "clicks" in options.lives else ():
        for size in options.sizes:
            say(f"life, clicks, {setting}, {size}")
            names, repeats = ["collection", *CLICKS], options.repeats or 31
            results[f"{setting} {size}"] = clicks.run_setting(
                options, setting, size, names, repeats
            )
    return results


def _stream_rows(results):
    plain = results["Neither"]
    for name, (_, most_share, most_loss) in TABLES.items():
        result = results[name]
        sizes = ", ".join(number(size["bytes"] / 2**20) for size in result["sizes"])
        resident = peak_mib([result], "server")
        share, change = resident / peak_mib([plain], "server"), result["auc"] - plain["auc"]
        cells = [name, sizes, number(resident), f"{result['auc']:.4f}"]
        if not most_share:
            yield [*cells, "", "", ""]
            continue
        holds = verdict(share <= most_share and change >= -most_loss)
        yield [*cells, f"{share:.3f}, {change:+.4f}", f"≤ {most_share}, ≥ -{most_loss}", holds]


def _click_rows(results):
    for key, result in results.items():
        if key in TABLES:
            continue
        setting, size = key.split()
        runs = result["runs"]
        pairs = [(runs[name], runs["collection"]) for name in CLICKS]
        holds = verdict(all(ratio(*pair) <= MOST_SLOWDOWN for pair in pairs))
        title = clicks.SETTINGS[setting][0]
        ratios = (ratio_spread(*pair) for pair in pairs)
        yield [title, size.replace("x", ", "), spread(runs["collection"]), *ratios, holds]


def present(results):
    blocks = {}
    if "Neither" in results:
        sizes = ["Table, MiB after each fifth", "Server's peak, MiB"]
        heading = ["Options", *sizes, "AUC", "Peak and AUC beside neither", "Target", ""]
        blocks["stream"] = table(heading, _stream_rows(results))
    if rows := list(_click_rows(results)):
        heading = ["", "Dim, batch", "With none, ms", *CLICKS.values(), f"≤ {MOST_SLOWDOWN}x"]
        blocks["life-clicks"] = table(heading, rows)
    return blocks, {}
