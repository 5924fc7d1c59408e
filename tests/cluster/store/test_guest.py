"""A good guest: forks, signal handlers, descriptors and threads."""

import gc
import io
import os
import signal
import sys
import time
import warnings

import numpy as np
import pytest

import pskv


def fork():
    # Python 3.12 warns of every fork in a process with threads.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def test_children_that_exit_exec_or_call_the_api_leave_the_parent_alone(cluster):
    flags = cluster.flags
    size = 1_000_000

    def call_everything(kv, tickets):
        value = np.ones(size)
        for call in (
            lambda: kv.init("v", value),
            lambda: kv.push("w", value),
            lambda: kv.pull("w"),
            lambda: kv.pull("unknown"),
            lambda: kv.pushpull_async("w", value),
            lambda: kv.version("w"),
            lambda: kv.set_lr(0.1),
            lambda: kv.set_optimizer(pskv.SGD(), "w"),
            lambda: kv.allgather(b""),
            tickets[0].wait,
            tickets[0].done,
            kv.barrier,
            kv.abort,
            kv.close,
        ):
            with pytest.raises(pskv.ForkedError, match="fork"):
                call()
        assert (kv.rank, kv.num_workers) == (0, 2)

    def use_a_store_of_its_own(kv, tickets):
        job_variables = [name for name in os.environ if name.startswith("DMLC_")]
        for name in job_variables:
            del os.environ[name]
        with pskv.create("local") as own:
            own.init("w", 0.0)
            assert own.pushpull("w", 5.0) == 5

    def fail(kv, tickets):
        sys.stderr = io.StringIO()
        raise RuntimeError

    children = [
        (lambda kv, tickets: None, 0),
        (lambda kv, tickets: sys.exit(3), 3),
        (lambda kv, tickets: os._exit(0), 0),
        (lambda kv, tickets: os.execvp("true", ["true"]), 0),
        (lambda kv, tickets: (tickets.clear(), gc.collect()), 0),
        (call_everything, 0),
        (use_a_store_of_its_own, 0),
        (fail, 1),
    ]

    def worker(kv):
        kv.init("w", np.zeros(size), optimizer=pskv.Add())
        if kv.rank == 1:
            # Half of the children start while no round can end, and half while rounds are ending.
            flags.wait("half")
        tickets, pids = [], []
        for child, _ in children:
            tickets.append(kv.pushpull_async("w", np.ones(size)))
            if kv.rank == 0:
                pids.append(fork())
                if pids[-1] == 0:
                    child(kv, tickets)
                    sys.exit()
                if len(pids) == len(children) // 2:
                    flags.set("half")
        for step, ticket in enumerate(tickets, 1):
            assert (ticket.wait() == 2 * step).all()
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        assert (kv.pushpull("w", np.ones(size)) == 18).all()
        return statuses

    assert cluster.run(worker, servers=2) == [[status for _, status in children], []]


def test_a_child_does_not_keep_a_dead_parent_looking_alive(cluster):
    def worker(kv):
        if kv.rank == 1:
            if fork() == 0:
                time.sleep(100)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        kv.barrier()

    job = cluster.start(worker, env={"PSKV_TIMEOUT": 80}).wait(timeout_s=20)
    assert "worker 1" in job["worker 0"].stderr.splitlines()[-1]


def test_a_store_sets_no_signal_handler_and_leaves_nothing_behind(cluster):
    cluster.run("""
        import os, time
        import numpy as np
        import pskv

        def signals():
            # glibc keeps signals 32 and 33 for its threads.
            fields = dict(line.split(":", 1) for line in open("/proc/self/status"))
            return [int(fields[name], 16) & ~(3 << 31) for name in ("SigCgt", "SigIgn", "SigBlk")]

        def resources():
            shared = [line for line in open("/proc/self/maps") if "memfd:" in line]
            return os.listdir("/proc/self/fd"), os.listdir("/proc/self/task"), shared

        signals_before, resources_before = signals(), resources()
        with pskv.create() as kv:
            kv.init("w", np.zeros(1_000_000))
            kv.pushpull("w", np.ones(1_000_000))
            assert signals() == signals_before
        del kv
        # A thread is listed for a moment after it has been joined.
        deadline = time.monotonic() + 10
        while resources() != resources_before:
            assert time.monotonic() < deadline, (resources(), resources_before)
            time.sleep(0.01)
    """)
