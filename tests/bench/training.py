"""End to end: PyTorch models on pskv and on DistributedDataParallel, and a job with a straggler."""

import functools
import json
from pathlib import Path

from contenders import Gloo, gloo_variables, lent_package, package_environment
from figures import median_of, number, ratio, spread, table
from jobs import Job, from_setup, say
from networks import Loopback, Shaped, can_shape

WORKER = Path(__file__).with_name("training_worker.py")
ONE_HOST, SHAPED = "one host, 2 workers", "shaped links, 4 workers"
# The loss to reach is what the synchronous job has after this many steps.
TARGET_STEP = 60


def install(options):
    """Returns PyTorch's environment, and the folder of Fashion-MNIST."""
    package_environment()
    data = from_setup('need_packages "${data_packages[@]}"', "fashion_mnist")
    return Gloo.install(), data


def _run(options, repeats, network, workers, servers, experiment):
    torch, data = install(options)
    words = [f"{torch}/bin/python", "-B", WORKER, experiment, repeats, data]
    with lent_package() as lent, Job(network) as job:
        env = {**gloo_variables(network, workers), "PYTHONPATH": lent, "PSKV_SECURITY": "auth"}
        output = job.start_pskv(words, workers, servers, env)
        job.wait_until_readable(output)
        results = json.loads(output.readline() or job.fail("no result"))
        job.finish()
    return results


def _settings(experiment):
    """Yields each setting's name, with its network and its numbers of workers and servers."""
    if experiment == "straggler":
        yield "one host, 4 workers", (Loopback(), 4, 1)
        return
    yield ONE_HOST, (Loopback(), 2, 1)
    if can_shape():
        with Shaped(4) as network:
            yield SHAPED, (network, 4, 4)


def measure(options):
    results = {}
    for experiment in options.experiments:
        say(experiment)
        runs = {
            name: _run(options, options.repeats or 3, *setting, experiment)
            for name, setting in _settings(experiment)
        }
        results[experiment] = runs.popitem()[1] if experiment == "straggler" else runs
    return results


def cases(options):
    def costs(setting, experiment):
        results = _run(options, 3, *setting, experiment)
        if experiment == "straggler":
            return {
                f"{pattern}, staleness {staleness}, s": run["losses"][-1][0]
                for pattern, runs in results.items()
                for staleness, run in runs.items()
            }
        ours = {name: runs for name, runs in results.items() if name.startswith("pskv")}
        return {f"{name}, ms": 1000 / median_of(runs, "steps_per_s") for name, runs in ours.items()}

    for experiment in options.experiments:
        for name, setting in _settings(experiment):
            yield f"{experiment}, {name}", functools.partial(costs, setting, experiment)


def _speed_table(settings):
    def cells(runs, name):
        ddps = [own for other, own in runs.items() if other.startswith("DDP on gloo")]
        best = max(ddps, key=lambda own: median_of(own, "steps_per_s"))
        return spread(runs[name], "steps_per_s"), f"{ratio(runs[name], best, 'steps_per_s'):.2f}x"

    heading = [text for setting in settings for text in (f"Steps a second: {setting}", "/ gloo")]
    rows = [
        [name, *(cell for runs in settings.values() for cell in cells(runs, name))]
        for name in settings[ONE_HOST]
    ]
    return table(["", *heading], rows)


def _straggler_table(patterns):
    target = patterns["random"]["sync"]["losses"][TARGET_STEP - 1][1]

    def cells(run):
        reached = [number(at_s) for at_s, loss in run["losses"] if loss <= target]
        return f"{run['idle']:.1%}", reached[0] if reached else "never"

    heading = ["Staleness", "Random straggler: idle", f"s to loss {target:.3f}"]
    rows = [
        [
            name,
            *(c for runs in patterns.values() for c in cells(runs[name])),
        ]
        for name in patterns["random"]
    ]
    return table([*heading, "Fixed straggler: idle", heading[-1]], rows)


def present(results):
    blocks = {
        name: _straggler_table(result) if name == "straggler" else _speed_table(result)
        for name, result in results.items()
    }
    panels = {
        setting: {name: [run["steps_per_s"] for run in own] for name, own in runs.items()}
        for setting, runs in results.get("dense", {}).items()
    }
    return blocks, {"training": (panels, "steps a second")} if panels else {}
