"""Failing is not finishing: what each way of ending a script means for the job."""

import signal
import textwrap

import pytest

# Rank 0 sees whether rank 1's ending was a close. It prints the total of rank 1's pushes.
SCRIPT = """
import gc, os, signal, sys, threading, time
import numpy as np
import pskv

kv = pskv.create()
ones = np.ones(1_000_000)
kv.init("w", 0 * ones, optimizer=pskv.Add())
if kv.rank == 0:
    with kv:
        time.sleep(0.3)
        kv.barrier()
        print(*np.unique(kv.pull("w")))
    sys.exit()
for _ in range(3):
    kv.push_async("w", ones + 1)
"""

FINISHING = {
    "the script ends": "",
    "exit 0": "sys.exit(0)",
    "exit 0 inside with": "with kv: sys.exit()",
    "the store is dropped": "del kv, ones; gc.collect()",
    "an exception is caught": """
        try: kv.pull("nothing")
        except KeyError: pass
    """,
    "a later atexit handler uses it": "import atexit; atexit.register(kv.pull, 'w')",
    "a daemon thread is waiting": """
        def pull_for_ever():
            while True: kv.pull("w")
        threading.Thread(target=pull_for_ever, daemon=True).start()
    """,
    "a generator is dropped": """
        def steps():
            with kv: yield from range(10)
        for step in steps(): break
    """,
    "an unrelated thread fails": """
        sys.stderr = open(os.devnull, "w")
        threading.Thread(target=lambda: 1 / 0).start()
    """,
}

# The ending, its exit status, and what the job is told.
FAILING = {
    "an exception leaves with": (
        """
        try:
            with kv: raise ValueError("bad batch")
        except ValueError: pass
        """,
        0,
        "aborted: ValueError: bad batch",
    ),
    "an exception is uncaught": ("raise OSError('bad\\n\\0disk')", 1, "aborted: OSError: bad disk"),
    "another thread keeps the process alive": (
        """
        def wait_for_the_end():
            try:
                while True: kv.pull("w")
            except pskv.Error: pass
        threading.Thread(target=wait_for_the_end).start()
        1 / 0
        """,
        1,
        "aborted: ZeroDivisionError",
    ),
    "the excepthook was replaced": (
        "sys.excepthook = sys.__excepthook__; 1 / 0",
        1,
        "aborted: ZeroDivisionError",
    ),
    "a training thread fails": (
        "threading.Thread(target=lambda: kv.version('w') / 0).start()",
        0,
        "aborted: ZeroDivisionError",
    ),
    "the earlier hook fails too": (
        """
        sys.stderr = open(os.devnull); sys.stderr.close()
        threading.Thread(target=lambda: kv.version('w') / 0).start()
        """,
        0,
        "aborted: ZeroDivisionError",
    ),
    "exit 3": ("sys.exit(3)", 3, "aborted: the process exited with status 3"),
    "exit 3 inside with": ("with kv: sys.exit(3)", 3, "aborted: SystemExit: 3"),
    "exit 3 after dropping the store": ("del kv; gc.collect(); sys.exit(3)", 3, "status 3"),
    "Ctrl-C": ("raise KeyboardInterrupt", -signal.SIGINT, "aborted: KeyboardInterrupt"),
    "os._exit": ("os._exit(0)", 0, "disconnected"),
}


def cases(endings, *sanitized):
    marks = dict.fromkeys(sanitized, pytest.mark.sanitize)
    return [
        pytest.param(each, id=name, marks=marks.get(name, ())) for name, each in endings.items()
    ]


@pytest.mark.parametrize("ending", cases(FINISHING, "the store is dropped"))
def test_finishing_closes_after_the_requests_in_flight(cluster, ending):
    job = cluster.start(SCRIPT + textwrap.dedent(ending))
    job.finish()
    assert job["worker 0"].stdout == "6.0\n"


@pytest.mark.parametrize("case", cases(FAILING, "exit 3"))
def test_failing_aborts_the_job_with_the_reason(cluster, case):
    ending, status, reason = case
    job = cluster.start(SCRIPT + textwrap.dedent(ending)).wait()
    assert job.statuses == {"scheduler": 1, "server 0": 1, "worker 0": 1, "worker 1": status}
    message = job["worker 0"].stderr.splitlines()[-1]
    assert message.startswith("pskv.JobFailedError")
    assert "worker 1" in message
    assert reason in message


def test_a_close_at_exit_that_fails_is_not_a_success(cluster):
    job = cluster.start("""
        import time, pskv
        kv = pskv.create()
        kv.init("w", 0.0)
        kv.barrier()
        if kv.rank == 0:
            kv.push_async("w", 1.0)
        else:
            time.sleep(0.5)
            kv.abort("no data")
    """)
    assert job["worker 0"].wait() == 1
    assert "no data" in job["worker 0"].stderr
