"""A click model of 26 tables: pskv beside TorchRec, with a verdict on each target."""

import functools
import json
from pathlib import Path

from contenders import TCP, Gloo, gloo_variables, lent_package, package_environment
from figures import median_of, number, ratio, ratio_spread, spread, table, verdict
from jobs import Job, Meter, from_setup, say
from networks import Loopback, Shaped, can_shape

WORKER = Path(__file__).with_name("click_worker.py")
TABLE_ROWS = 200_000
# Dim and batch, and the steps of a turn on one host.
SIZES = {"16x256": (16, 256, 60), "16x1024": (16, 1024, 30), "64x2048": (64, 2048, 8)}
LABELS = {
    "torchrec": "TorchRec",
    "collection": "pskv, a collection",
    "unprefetched": "pskv, a collection without `prefetch`",
    "modules": "pskv, 26 modules",
    "fbgemm": "FBGEMM, with no exchange",
    "no lookups": "No lookups and no exchange",
}
# Each setting's title, the least speed beside TorchRec's, and its contenders.
SETTINGS = {
    "shared": ("Shared memory", 1.5, list(LABELS)),
    "tcp": ("TCP", 1, list(LABELS)[:3]),
    "shaped": ("Shaped links", 1, list(LABELS)[:3]),
}
SHAPED_HOSTS = 4
MANY_TABLES, MOST_GROWTH = "many-tables", 1.25
INSTALL = """need_torch; folder=$build/bench/torchrec; list=$root/tests/bench/torchrec.txt
recipe=$(echo "$TEST_TORCH_PREFIX" && cat "$list")
is_current "$folder/stamp" "$recipe" || {
    say "Installing TorchRec in build/bench/torchrec"
    rm -rf "$folder"
    pip_install "$TEST_TORCH_PREFIX" --no-deps --target "$folder" -r "$list"
    echo "$recipe" >"$folder/stamp"
}"""


def install(options):
    """Returns PyTorch's environment, and the folder that has TorchRec."""
    package_environment()
    return Gloo.install(), from_setup(INSTALL, "folder")


def _run(options, network, hosts, env, **order):
    torch, torchrec = install(options)
    words = [f"{torch}/bin/python", "-B", WORKER, json.dumps(order)]
    with lent_package() as lent, Job(network) as job:
        env = {**gloo_variables(network, hosts[0]), "PYTHONPATH": f"{lent}:{torchrec}", **env}
        output = job.start_pskv(words, *hosts, env)
        meter = Meter(job.roles)
        meter.interval_s = 0.05
        job.wait_until_readable(output, meter)
        result = json.loads(output.readline() or job.fail("no result"))
        job.finish()
    for run in (run for runs in result["runs"].values() for run in runs):
        run |= meter.figures(run.pop("blocks_us"), run["ms_per_step"])
    return result


def run_setting(options, setting, size, names, repeats):
    dim, batch, steps = SIZES[size]
    order = {"names": names, "dim": dim, "batch": batch, "rows": TABLE_ROWS, "repeats": repeats}
    if setting != "shaped":
        env = TCP if setting == "tcp" else {}
        return _run(options, Loopback(), (2, 1), env, steps=options.steps or steps, **order)
    with Shaped(SHAPED_HOSTS) as network:
        hosts = SHAPED_HOSTS, SHAPED_HOSTS
        return _run(options, network, hosts, TCP, steps=options.steps or steps // 3, **order)


def measure(options):
    results, repeats = {}, options.repeats or 9
    for setting in (name for name in SETTINGS if name in options.clicks):
        for size in options.sizes if setting != "shaped" or can_shape() else ():
            say(f"clicks, {setting}, {size}")
            names = SETTINGS[setting][2]
            results[f"{setting} {size}"] = run_setting(options, setting, size, names, repeats)
    if MANY_TABLES in options.clicks:
        order = {"dim": 16, "batch": 256, "rows": TABLE_ROWS // 10, "repeats": repeats, "steps": 40}
        names = ["collection", "ten times"]
        results[MANY_TABLES] = _run(options, Loopback(), (2, 1), {}, names=names, **order)
    return results


def cases(options):
    """The release has only the separate modules: choose their rows for it."""

    def costs(name, size):
        runs = run_setting(options, "shared", size, [name], 4)["runs"]
        return {"ms": median_of(runs[name])}

    for name in "modules", "collection":
        for size in options.sizes:
            yield f"clicks, {name}, {size}", functools.partial(costs, name, size)


def _by_size(results, setting):
    return {size: results[key] for size in SIZES if (key := f"{setting} {size}") in results}


def _time_rows(results):
    for setting, (title, _, names) in SETTINGS.items():
        by_size = _by_size(results, setting)
        for name in names if by_size else ():
            cells = (by_size.get(size) and spread(by_size[size]["runs"][name]) for size in SIZES)
            yield [title if name == names[0] else "", LABELS[name], *cells]


def _target_rows(results):
    for setting, (title, target, _) in SETTINGS.items():
        for size, result in _by_size(results, setting).items():
            pair = result["runs"]["torchrec"], result["runs"]["collection"]
            sharding = min(result["trials"], key=result["trials"].get).replace("_", "-")
            holds = verdict(ratio(*pair) >= target)
            yield [
                title,
                size.replace("x", ", "),
                sharding,
                f"≥ {target}x",
                ratio_spread(*pair),
                holds,
            ]


def _many_tables(runs):
    few, many = (median_of(own, "cpu_ms_per_step") for own in runs.values())
    growth = ratio(runs["ten times"], runs["collection"], "cpu_ms_per_step") / 10
    return (
        f"A table takes {number(1000 * few / 26)} µs of processor time a step among 26, and "
        f"{number(1000 * many / 260)} among 260: {growth:.2f} times as much. The target is at most "
        f"{MOST_GROWTH}: {verdict(growth <= MOST_GROWTH)}."
    )


def present(results):
    blocks = {}
    if rows := list(_time_rows(results)):
        sizes = [f"dim {dim}, batch {batch:,}" for dim, batch, _ in SIZES.values()]
        heading = ["", "Dim, batch", "TorchRec's sharding", "Target", "pskv's speed", ""]
        blocks["click-targets"] = table(heading, _target_rows(results))
        blocks["clicks"] = table(["", "ms per step", *sizes], rows)
    if MANY_TABLES in results:
        blocks[MANY_TABLES] = _many_tables(results[MANY_TABLES]["runs"])
    return blocks, {}
