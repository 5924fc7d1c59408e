"""The entry point: chooses what to run, and turns its end into a last line and an exit status."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import shlex
import signal
import sys
from typing import Callable

from . import engine, machine, plan, task, torchrun
from .console import OWN_PREFIX, STDOUT, Console
from .errors import LaunchError
from .fleet import Fleet
from .options import Options, parse
from .startup import Startup


def _fill_closed_descriptors() -> None:
    """Opens /dev/null for closed standard streams, or a pipe would be given their number."""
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


def _supervise(console: Console, patience_s: float, run: Callable[[Fleet, Console], None]) -> int:
    fleet = Fleet(console, patience_s)
    cause = None
    try:
        run(fleet, console)
    except LaunchError as error:
        cause = error
    finally:
        fleet.stop()
    status = console.close(cause, fleet.signals)
    # Python drops its handlers as it exits, and a late signal would then replace the status.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    return status


def _show(text: str) -> int:
    with contextlib.suppress(BrokenPipeError), open(STDOUT, "wb", closefd=False) as output:
        output.write(os.fsencode(text + "\n"))
    return 0


def _run_engine(options: Options, argv: list[str], environment: dict[str, str]) -> int:
    words, variables = engine.command(options, argv, environment)
    if options.dry_run:
        return _show(shlex.join(words))
    run = functools.partial(engine.run, words, variables, options.stop_timeout)
    return _supervise(Console(prefixes=False, log_dir=None), plan.patience_s(variables), run)


def _launch(argv: list[str]) -> int:
    torchrun.forget_outer_job(os.environ)
    environment = machine.environment()
    from_engine = len(argv) == 2 and argv[0] == engine.TASK_FLAG
    options = parse(engine.decode(argv[1]) if from_engine else argv, environment)
    if options.launcher in ("local", "ssh"):
        job = plan.whole_job(options, environment)
    else:
        own_task = task.detect(options.launcher, environment)
        if not own_task and not from_engine and options.launcher != "env":
            return _run_engine(options, argv, environment)
        job = task.plan(own_task, options, environment)
    if options.dry_run:
        return _show(job.describe(options.command))
    _allow_descriptors(64 + 5 * (len(job.workers) + len(job.servers)))

    def run(fleet: Fleet, console: Console) -> None:
        if from_engine:
            engine.prepare_task(options, environment, console)
        Startup(options, job, fleet, console).run()

    console = Console(not options.no_prefix, options.log_dir)
    return _supervise(console, plan.patience_s(job.variables), run)


def main(argv: list[str] | None = None) -> int:
    _fill_closed_descriptors()
    try:
        return _launch(sys.argv[1:] if argv is None else argv)
    except LaunchError as error:
        print(f"{OWN_PREFIX}{error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 130
