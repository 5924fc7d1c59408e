"""Ctrl-C and other signals, while a call waits."""

import contextlib
import os
import signal
import threading

import numpy as np
import pytest

import pskv


@contextlib.contextmanager
def ctrl_c():
    """Interrupts its body, from a thread that can only run if the GIL is free."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        yield


def meet_a_failed_worker(kv):
    """It had entered one barrier, which may end before the scheduler hears of its failure."""
    kv.barrier()
    kv.barrier()


@pytest.mark.sanitize
def test_a_ticket_outlasts_ctrl_c_timeouts_and_harmless_signals(cluster):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", np.zeros(500_000))
        if kv.rank == 1:
            flags.wait("go")
            kv.push("w", np.ones(500_000))
            return
        ticket = kv.pushpull_async("w", np.ones(500_000))
        with ctrl_c():
            ticket.wait()
        with pytest.raises(TimeoutError):
            ticket.wait(timeout=0.05)
        assert not ticket.done()

        # A handler that does not raise runs during the wait, which then goes on.
        signal.signal(signal.SIGALRM, lambda *_: flags.set("go"))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        assert (ticket.wait() == 2).all()
        assert ticket.done()

    cluster.run(worker)


@pytest.mark.parametrize("call", ["pushpull", "barrier", "init"])
def test_ctrl_c_in_a_blocking_call_fails_the_job(cluster, call):
    flags = cluster.flags

    def worker(kv):
        kv.init("w", 0.0)
        if kv.rank == 0:
            flags.wait("interrupted")
            kv.pushpull("w", 1.0)
            meet_a_failed_worker(kv)
        arguments = {"pushpull": ("w", 1.0), "barrier": (), "init": ("v", 0.0)}[call]
        with ctrl_c():
            getattr(kv, call)(*arguments)
        with pytest.raises(pskv.InterruptedCallError):
            kv.pull("w")
        flags.set("interrupted")

    job = cluster.start(worker).wait()
    message = job["worker 0"].stderr.splitlines()[-1]
    assert message.startswith("pskv.JobFailedError")
    assert "worker 1" in message


def test_ctrl_c_while_create_waits_for_the_job(cluster):
    job = cluster.prepare("""
        import os, signal, threading, pskv
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        pskv.create()
    """)
    worker = job.start("worker 0")
    assert worker.wait(timeout_s=20) == -signal.SIGINT
    assert worker.stderr.endswith("KeyboardInterrupt\n")


def test_a_signal_handler_may_abort_the_call_that_it_interrupts(cluster):
    flags = cluster.flags

    def worker(kv):
        if kv.rank == 0:
            flags.wait("aborted")
            meet_a_failed_worker(kv)
        signal.signal(signal.SIGALRM, lambda *_: kv.abort("preempted"))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(pskv.FatalError, match="preempted"):
            kv.barrier()
        flags.set("aborted")

    assert "aborted: preempted" in cluster.start(worker).wait()["worker 0"].stderr
