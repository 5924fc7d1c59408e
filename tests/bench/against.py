"""pskv's rows of the benchmarks beside those of another commit, in turns.

A section that takes part has cases(options), which yields (name, run). Each call of run() measures
once, with the programs that are first on PATH, and returns {row: cost}. A lower cost is better.
"""

import contextlib
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from figures import median_of, number, ratio, ratio_spread, rotations, table, verdict
from jobs import ROOT, from_setup, say

MAX_RATIO = 1.1
FEWEST_TURNS, MOST_TURNS = 4, 40
PROGRAM_FOLDERS = ("scheduler", "server", "worker/cli", "tests/bench")
BUILD = """configure "$build/bench" -Dtests=true
quietly ninja -C "$build/bench" scheduler/pskv-scheduler server/pskv-server \
    worker/cli/pskv-worker tests/bench/crowd worker/lib/libpskv.so.0"""


def build(commit):
    """Unpacks and builds the commit, and returns the folder of its sources."""
    git = ["git", "-C", ROOT]
    words = [*git, "rev-parse", "--verify", "--quiet", "--short=12", f"{commit}^{{commit}}"]
    name = subprocess.run(words, stdout=subprocess.PIPE, text=True).stdout.strip()
    if not name:
        sys.exit(f"--against: this repository has no commit {commit}")
    checkout = ROOT / "build/bench/commits" / name
    if not checkout.exists():
        checkout.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=checkout.parent) as folder:
            archive = subprocess.check_output([*git, "archive", "--prefix=sources/", name])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            Path(folder, "sources").rename(checkout)
    say(f"Building {name}")
    from_setup(BUILD, "root", checkout)
    return checkout


@contextlib.contextmanager
def programs_of(checkout):
    before = os.environ["PATH"]
    folders = [str(checkout / "build/bench" / folder) for folder in PROGRAM_FOLDERS]
    os.environ["PATH"] = os.pathsep.join([*folders, before])
    try:
        yield
    finally:
        os.environ["PATH"] = before


def is_clear(ours, theirs):
    """Whether the ratio is two standard errors from the limit, on either side."""
    logs = [math.log(a["cost"] / b["cost"] / MAX_RATIO) for a, b in zip(ours, theirs)]
    if len(logs) < FEWEST_TURNS or len(ours) != len(theirs):
        return False
    return abs(statistics.median(logs)) > 2 * statistics.stdev(logs) / math.sqrt(len(logs))


def measure(options, sections, sides):
    """Yields each row's name and runs, as soon as it has had its turns. `sides` has the folders of
    the sources that are "ours" and "theirs"."""
    for name, run in (case for section in sections for case in section.cases(options)):
        if not re.search(options.rows, name):
            continue
        rows = {}
        for side in rotations(sides, options.repeats or MOST_TURNS):
            with programs_of(sides[side]):
                for row, cost in run().items():
                    runs = rows.setdefault(f"{name}: {row}", {"ours": [], "theirs": []})
                    runs[side].append({"cost": cost})
            if not options.repeats and all(is_clear(**runs) for runs in rows.values()):
                break
        for row, runs in rows.items():
            say(f"{row}: {ratio_spread(runs['ours'], runs['theirs'], 'cost')}")
            yield row, {"commit": options.against, **runs}


def present(results):
    rows, misses = [], 0
    for name, runs in results.items():
        ours, theirs = runs["ours"], runs["theirs"]
        holds = ratio(ours, theirs, "cost") <= MAX_RATIO
        misses += not holds
        costs = (number(median_of(own, "cost")) for own in (theirs, ours))
        rows.append([name, *costs, ratio_spread(ours, theirs, "cost"), len(ours), verdict(holds)])
    commits = ", ".join(sorted({runs["commit"] for runs in results.values()}))
    heading = ["", commits, "This tree", "Ratio", "Turns", f"≤ {MAX_RATIO}x"]
    summary = f"{misses} of {len(rows)} rows are over {MAX_RATIO - 1:.0%} slower."
    return {"against": f"{table(heading, rows)}\n\n{summary}"}, {}
