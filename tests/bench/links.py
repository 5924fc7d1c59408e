"""On shaped links: what compression saves, and what the servers' number and places do."""

import functools
import re

from figures import median_of, number, ratio, ratio_spread, rotations, spread, table, verdict
from jobs import Job, from_setup, run_pskv, say
from networks import LINK_MBIT, Loopback, Shaped, can_shape

WORKERS = 4
KEY_BYTES, STEPS = 16 << 20, 3
# pskv-worker bench warms up with three steps and one block.
ALL_STEPS = 3 + 1 + STEPS
LINK_MS = KEY_BYTES * 8 / LINK_MBIT / 1000


def _time(network, servers, flags=(), env=()):
    words = ["pskv-worker", "bench", "--key-bytes", KEY_BYTES, "--steps", STEPS, "--json", *flags]
    before = network.link_bytes(1)  # worker 0 also sends the first value
    result = run_pskv(network, words, WORKERS, servers, env)
    down, up = ((now - then) / ALL_STEPS for now, then in zip(network.link_bytes(1), before))
    return {**result, "up_bytes": up, "down_bytes": down}


def _cost(*arguments):
    return {"ms": _time(*arguments)["ms_per_step"]}


def _bars(runs):
    return {f"pskv, {name}": [run["ms_per_step"] for run in own] for name, own in runs.items()}


class Compression:
    KINDS = ("none", "float16", "bfloat16", "2bit")
    THRESHOLD = 0.03

    def install(self, options):
        return from_setup('need_packages "${data_packages[@]}"', "fashion_mnist")

    def _train(self, options, kind, seed):
        words = ["pskv-worker", "train", "--data", self.install(options), "--seed", seed]
        words += ["--compression", kind, *(["--threshold", self.THRESHOLD] * (kind == "2bit"))]
        with Job(Loopback()) as job:
            printed = job.start_pskv([*words, "--epochs", options.epochs], 2, 1).read().decode()
            job.finish()
        return {"percent": 100 * float(re.search(r"^test accuracy (.*)", printed, re.M)[1])}

    def measure(self, options):
        if not can_shape():
            return {}
        runs = {kind: [] for kind in self.KINDS}
        with Shaped(WORKERS) as network:
            for kind in rotations(self.KINDS, options.repeats or 3):
                runs[kind].append(_time(network, WORKERS, ["--compression", kind]))
        say("training with each compression")
        seeds = range(options.repeats or 3)
        trained = {kind: [self._train(options, kind, seed) for seed in seeds] for kind in runs}
        return {"runs": runs, "trained": trained}

    def cases(self, options):
        if can_shape():
            with Shaped(WORKERS) as network:
                for kind in self.KINDS:
                    run = functools.partial(_cost, network, WORKERS, ["--compression", kind])
                    yield f"compression {kind}", run

    def present(self, results):
        runs = results["runs"]

        def traffic(kind):
            return [median_of(runs[kind], f"{way}_bytes") / 2**20 for way in ("up", "down")]

        def accuracy(kind):
            percents = sorted(run["percent"] for run in results["trained"][kind])
            middle = median_of(results["trained"][kind], "percent")
            return f"{middle:.2f}" + f" ({percents[0]:.2f}-{percents[-1]:.2f})" * (
                len(percents) > 1
            )

        rows = [
            [
                f"`{kind}`",
                *map(number, traffic(kind)),
                f"{1 - sum(traffic(kind)) / sum(traffic('none')):.0%}",
                spread(own),
                f"{ratio(runs['none'], own):.2f}x",
                accuracy(kind),
            ]
            for kind, own in runs.items()
        ]
        heading = ["", "MiB up", "MiB down", "Saved", "ms per step", "Speed", "Test accuracy, %"]
        return {"compression": table(heading, rows)}, {}


class Placement:
    # Each server's host (workers are on 0 to 3), the setting, and the busiest link's load.
    LAYOUTS = (
        ("1 apart", [4], "links", 4),
        ("2 apart", [4, 5], "links", 2),
        ("4 apart", [4, 5, 6, 7], "links", 1),
        ("4 beside", [0, 1, 2, 3], "links", 1.5),
        ("4 beside, 2 apart, even", [0, 1, 2, 3, 4, 5], "even", 4 / 3),
        ("4 beside, 2 apart", [0, 1, 2, 3, 4, 5], "links", 1.2),
        ("4 beside, 4 apart, even", range(8), "even", 1.25),
        ("4 beside, 4 apart", range(8), "links", 1),
    )

    def install(self, options):
        pass

    def measure(self, options):
        if not can_shape():
            return {}
        runs = {name: [] for name, *_ in self.LAYOUTS}
        with Shaped(WORKERS) as network:
            for name, hosts, placement, _ in rotations(self.LAYOUTS, options.repeats or 3):
                network.server_hosts = hosts
                runs[name].append(_time(network, len(hosts), env={"PSKV_PLACEMENT": placement}))
        return runs

    def cases(self, options):
        if can_shape():
            with Shaped(WORKERS) as network:
                for name, hosts, placement, _ in self.LAYOUTS:
                    network.server_hosts, env = hosts, {"PSKV_PLACEMENT": placement}
                    yield (
                        f"placement {name}",
                        functools.partial(_cost, network, len(hosts), (), env),
                    )

    def present(self, runs):
        def beside_even(name):
            if not (even := runs.get(f"{name}, even")):
                return "", ""
            # Judged as it is shown: where both place alike, the ratio is 1 but for noise.
            return ratio_spread(runs[name], even), verdict(round(ratio(runs[name], even), 2) <= 1)

        rows = [
            [name, f"{load:.2f}", number(load * LINK_MS), spread(runs[name]), *beside_even(name)]
            for name, _, _, load in self.LAYOUTS
        ]
        heading = ["Servers", "Busiest link, in models", "Its ms", "ms per step", "/ even", "≤ 1x"]
        plot = {"4 workers, 16 MiB, 500 Mbit/s": _bars(runs)}, "ms per step"
        return {"placement": table(heading, rows)}, {"placement": plot}
