"""Runs the benchmarks that docs/performance.md describes, and prints their tables."""

import argparse
import json
import os
import platform
import sys
import time
from pathlib import Path

import against
import clicks
import cores
import figures
import life
import links
import readers
import saving
import scale
import serving
import small_keys
import steps
import threads
import training
from contenders import CONTENDERS, Pskv
from jobs import ROOT, say
from workloads import WORKLOADS

# Each has install(options); measure(options), which returns a dictionary fit for JSON; and
# present(that), which returns {name: table} and {name: (panels, unit)}. Those that can be set
# beside another commit also have cases(options), which against.py describes.
SECTIONS = {
    "clicks": clicks,
    "life": life,
    "saving": saving,
    "serving": serving,
    "steps": steps,
    "small-keys": small_keys,
    "threads": threads,
    "cores": cores,
    "placement": links.Placement(),
    "compression": links.Compression(),
    "scale": scale,
    "training": training,
    "readers": readers,
}


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    count = len(os.sched_getaffinity(0))
    return f"{count} cores of {names[0] if names else platform.machine()}"


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__)
    add = parser.add_argument

    def add_subset(flag, choices, default, text):
        text += f": {', '.join(choices)} (default: {'all' if default is choices else default[0]})"
        add(flag, nargs="+", choices=choices, default=list(default), metavar="NAME", help=text)

    add_subset("--sections", [*SECTIONS, "all"], ["steps"], "what to measure")
    add_subset("--workloads", WORKLOADS, WORKLOADS, "for steps")
    add_subset("--contenders", CONTENDERS, CONTENDERS, "for steps")
    settings = [*clicks.SETTINGS, clicks.MANY_TABLES]
    add_subset("--clicks", settings, settings, "for clicks")
    add_subset("--sizes", clicks.SIZES, clicks.SIZES, "for clicks and life, as dim x batch")
    lives = ["stream", "clicks"]
    add_subset("--lives", lives, lives, "for life")
    scales = [*scale.CASES, "crowd", "idle"]
    add_subset("--scales", scales, scales, "for scale")
    experiments = ["dense", "recommender", "straggler"]
    add_subset("--experiments", experiments, experiments, "for training")
    counted = {"type": positive, "metavar": "N"}
    add(
        "--workers",
        nargs="+",
        default=[2, 4],
        help="for steps on one host (default: 2 4)",
        **counted,
    )
    add("--servers", default=1, help="the same (default: 1, as the floor has)", **counted)
    add("--saved-gib", nargs="+", default=[1, 10], help="for saving (default: 1 10)", **counted)
    add("--repeats", help="runs of each contender (default: by section)", **counted)
    add("--steps", help="timed steps in a run (default: by workload)", **counted)
    add("--epochs", default=10, help="of training with compression (default: 10)", **counted)
    add("--reader-mb", default=200, help="size of each reader's file (default: 200)", **counted)
    add(
        "--out",
        type=Path,
        default=ROOT / "build/bench/results",
        metavar="FOLDER",
        help="for results.json and the plots (default: build/bench/results)",
    )
    add("--docs", action="store_true", help="also rewrite these figures in docs/performance.md")
    add(
        "--replay",
        nargs="+",
        type=argparse.FileType(),
        metavar="JSON",
        help="measure nothing, and show earlier results; later files override",
    )
    add(
        "--against",
        metavar="COMMIT",
        help="set pskv's rows beside those of that commit; shaped only if --workloads names it",
    )
    add("--rows", default="", metavar="REGEX", help="with --against, only the rows that match")
    add("--install", action="store_true", help="only build, and install what the rest needs")
    options = parser.parse_args()
    options.sections = [name for name in SECTIONS if {name, "all"} & set(options.sections)]
    if options.against:
        if options.docs:
            parser.error("docs/performance.md has no place for the results of --against")
        if options.workloads is parser.get_default("workloads"):
            options.workloads = [name for name in WORKLOADS if name != "shaped"]
        options.contenders = [n for n in options.contenders if issubclass(CONTENDERS[n][1], Pskv)]
        options.sections = [name for name in options.sections if hasattr(SECTIONS[name], "cases")]
    elif options.rows:
        parser.error("--rows needs --against")
    return options


def save(options, results):
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")


def measure(options):
    results = {"machine": machine(), "sections": {}}
    for name in options.sections:
        start = time.monotonic()
        results["sections"][name] = SECTIONS[name].measure(options)
        save(options, results)
        say(f"{name} took {time.monotonic() - start:.0f} s; every run is in {options.out}")
    return results


def measure_against(options, sections, sides):
    rows = {}
    results = {"machine": machine(), "sections": {"against": rows}}
    for name, runs in against.measure(options, sections, sides):
        rows[name] = runs
        save(options, results)
    return results if rows else sys.exit("no row was chosen: see --sections, --rows and the like")


def replay(files):
    merged = {"sections": {}}
    for results in map(json.load, files):
        merged["machine"] = results["machine"]
        for name, section in results["sections"].items():
            merged["sections"].setdefault(name, {}).update(section)
    return merged


def show(options, results):
    blocks, plots = {"machine": f"The machine is {results['machine']}."}, {}
    for name, section in results["sections"].items():
        module = against if name == "against" else SECTIONS[name]
        more_blocks, more_plots = module.present(section) if section else ({}, {})
        blocks |= more_blocks
        plots |= more_plots
    for name, text in blocks.items():
        print(f"{name}:\n{text}\n")
    for name, (panels, unit) in plots.items():
        folder = ROOT / "docs/plots" if options.docs else options.out
        figures.draw_bars(folder / f"{name}.svg", panels, unit)
    if options.docs:
        figures.rewrite_page(blocks)


def main():
    options = parse_options()
    sections = [] if options.replay else [SECTIONS[name] for name in options.sections]
    sides = {"ours": ROOT}
    if options.against and not options.replay:
        sides["theirs"] = against.build(options.against)
    for checkout in sides.values():
        with against.programs_of(checkout):
            for section in sections:
                section.install(options)
    if options.install:
        return
    if options.replay:
        results = replay(options.replay)
    elif options.against:
        results = measure_against(options, sections, sides)
    else:
        results = measure(options)
    show(options, results)


if __name__ == "__main__":
    main()
