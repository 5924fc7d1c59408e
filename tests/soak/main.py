"""Runs a job, and another that serves its checkpoints, while their nodes are killed; or floods a
slow server. Totals must be exact, and memory and descriptors flat."""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import flood
import kills
from harness import Cluster


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/soak/run", description=__doc__)
    parser.add_argument("minutes", nargs="?", type=float, help="default: 20, or 4 for --flood")
    parser.add_argument("--seed", type=int, default=1, help="decides who is killed, and when")
    parser.add_argument("--gap", type=float, default=4, help="mean seconds between kills (4)")
    parser.add_argument(
        "--flood",
        nargs="*",
        choices=list(flood.CASES),
        metavar="CASE",
        help=f"flood a server instead; the cases share the time (default: {' '.join(flood.CASES)})",
    )
    arguments = parser.parse_args()
    if arguments.minutes is not None and not arguments.minutes >= 0.25:
        parser.error("a run takes 0.25 minutes or more")
    if not arguments.gap > 0:
        parser.error("--gap must be above 0")
    return arguments


def run(cluster: Cluster, arguments: argparse.Namespace) -> list[str]:
    """Returns the faults that did not stop the run."""
    if arguments.flood is None:
        return kills.run(cluster, 60 * (arguments.minutes or 20), arguments.seed, arguments.gap)
    cases = arguments.flood or list(flood.CASES)
    seconds = 60 * (arguments.minutes or 4) / len(cases)
    return [fault for case in cases for fault in flood.run(cluster, case, seconds)]


def cpu_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="pskv-soak-")))
    print(f"The logs are in {cluster.folder}, and stay there after a failure.")
    started_s, started_cpu_s = time.monotonic(), cpu_seconds()
    try:
        faults = run(cluster, arguments)
    except AssertionError as error:
        faults = [str(error)]
    finally:
        with (cluster.folder / "last-words").open("w") as log, contextlib.redirect_stdout(log):
            cluster.clean_up()
    if faults:
        sys.exit("\n".join(f"FAILED: {fault}" for fault in faults))
    shutil.rmtree(cluster.folder)
    seconds = time.monotonic() - started_s
    cores = (cpu_seconds() - started_cpu_s) / seconds
    print(f"Passed in {seconds:.0f} s, on {cores:.2f} cores.")


if __name__ == "__main__":
    main()
