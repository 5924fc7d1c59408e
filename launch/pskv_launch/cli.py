"""The entry point: chooses what to run, and turns its end into a last line and an exit status."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from typing import Callable

from . import machine, plan
from .console import OWN_PREFIX, Console
from .errors import LaunchError
from .fleet import Fleet
from .options import Options, parse
from .startup import Startup


def _fill_closed_descriptors() -> None:
    """Otherwise a pipe would be given the number of a closed standard stream."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard)
            )


def _supervise(options: Options, patience_s: float, run: Callable[[Fleet, Console], None]) -> int:
    console = Console(not options.no_prefix, options.log_dir)
    fleet = Fleet(console, patience_s)
    status, last_words = 0, ""
    try:
        run(fleet, console)
    except LaunchError as error:
        status, last_words = error.status, str(error)
    finally:
        fleet.stop()
        console.close(last_words, fleet.signals)
    return status


def _launch(argv: list[str]) -> int:
    environment = machine.environment()
    options = parse(argv, environment)
    job = plan.whole_job(options, environment)
    if options.dry_run:
        sys.stdout.buffer.write(os.fsencode(job.describe(options.command) + "\n"))
        return 0
    _allow_descriptors(64 + 4 * (len(job.workers) + len(job.servers)))
    return _supervise(
        options,
        plan.patience_s(job.variables),
        lambda fleet, console: Startup(options, job, fleet, console).run(),
    )


def main(argv: list[str] | None = None) -> int:
    _fill_closed_descriptors()
    try:
        return _launch(sys.argv[1:] if argv is None else argv)
    except LaunchError as error:
        print(f"{OWN_PREFIX}{error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 130
