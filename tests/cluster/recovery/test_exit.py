"""Failing is not finishing: what each way of ending a script means for the job."""

import signal
import textwrap

import pytest

import pskv

# Rank 0 sees whether rank 1's ending was a close. It prints the total of rank 1's pushes.
SCRIPT = """
import atexit, contextlib, gc, os, signal, sys, threading, time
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
    "a later atexit handler uses it": "atexit.register(kv.pull, 'w')",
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
    "exit 0 through finally": """
        try: sys.exit(0)
        finally: kv.close()
    """,
    "atexit closes": "atexit.register(kv.close)",
    "an except block closes": """
        try: next(iter([]))
        except StopIteration: kv.close()
        try: kv.pull("w")
        except pskv.ClosedError: pass
        else: sys.exit("it is still open")
    """,
    "Ctrl-C is handled": """
        try: raise KeyboardInterrupt
        except KeyboardInterrupt:
            kv.close()
            if kv.rank == 0: raise
            raise SystemExit(0)
    """,
    "a generator with finally is dropped": """
        def steps():
            try: yield from range(10)
            finally: kv.close()
        for step in steps(): break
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
    "atexit closes after exit 3": ("atexit.register(kv.close); sys.exit(3)", 3, "status 3"),
    "an except block closes and exits with 3": (
        "try: 1 / 0\nexcept Exception: kv.close(); time.sleep(0.5); sys.exit(3)",
        3,
        "status 3",
    ),
    "a check fails at the exit": ("kv._check_at_end(lambda: 1 / 0)", 1, "ZeroDivisionError"),
    "a check fails at the close": (
        "kv._check_at_end(lambda: 1 / 0)\nwith contextlib.suppress(ZeroDivisionError): kv.close()",
        0,
        "ZeroDivisionError",
    ),
    "a check does not hide exit 3": ("kv._check_at_end(lambda: 1 / 0); sys.exit(3)", 3, "status 3"),
}

# Each closes while an exception passes. That is then swallowed, so the exit says nothing.
CLEANING_UP = {
    "finally": ("try: 1 / 0\nfinally: kv.close()", "ZeroDivisionError"),
    "finally after exit 3": ("try: sys.exit(3)\nfinally: kv.close()", "SystemExit: 3"),
    "finally after Ctrl-C": ("try: raise KeyboardInterrupt\nfinally: kv.close()", "Keyboard"),
    "a long finally": (
        """
        try: 1 / 0
        finally:
            for store in [kv]:
                try: (lambda: store.close())()
                except OSError: pass
            if kv.rank: print("cleaned up")
        """,
        "ZeroDivisionError",
    ),
    "except and raise": ("try: 1 / 0\nexcept Exception as e: kv.close(); raise", "ZeroDivision"),
    "closing": ("with contextlib.closing(kv): 1 / 0", "ZeroDivisionError"),
    "ExitStack": ("with contextlib.ExitStack() as s: s.callback(kv.close); 1 / 0", "ZeroDivision"),
    "contextmanager": (
        """
        @contextlib.contextmanager
        def managed():
            try: yield
            finally: kv.close()
        with managed(): 1 / 0
        """,
        "ZeroDivisionError",
    ),
}
for name, (code, reason) in CLEANING_UP.items():
    block = textwrap.indent(textwrap.dedent(code), "    ")
    FAILING[name] = (f"with contextlib.suppress(BaseException):\n{block}", 0, f"aborted: {reason}")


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


def test_no_checkpoint_follows_a_crash_that_finally_closed(cluster):
    job = cluster.start("""
        import pskv
        kv = pskv.create()
        try:
            kv.init("w", 0.0, optimizer=pskv.Add())
            for step in range(5):
                kv.pushpull("w", 1 / (2 - step) if kv.rank else 1.0)
            kv.save("checkpoints")
        finally:
            kv.close()
    """).wait()
    assert set(job.statuses.values()) == {1}
    assert "aborted: ZeroDivisionError" in job["worker 0"].stderr
    assert not list(job.folder.glob("checkpoints/*"))


def test_the_job_goes_on_while_a_worker_that_closed_in_an_except_block_lives(cluster):
    flags = cluster.flags

    def worker(kv):
        if kv.rank == 0:
            gathered = kv.allgather(b"here")
            flags.set("alone")
            return gathered
        try:
            raise StopIteration
        except StopIteration:
            kv.close()
            flags.wait("alone")

    assert cluster.run(worker)[0] == [b"here", None]


def test_a_close_is_final_where_no_exception_or_exit_could_undo_it(cluster):
    job = cluster.start("""
        import multiprocessing, os, pskv

        def close_in_a_handler():
            kv = pskv.create()
            try: 1 / 0
            except ZeroDivisionError: kv.close()

        if os.environ["DMLC_WORKER_ID"] == "0":
            multiprocessing.get_context("fork").Process(target=close_in_a_handler).start()
        else:
            try: 1 / 0
            except ZeroDivisionError:
                pskv.create().close()
                os._exit(0)
    """)
    job.finish()


def test_a_close_in_an_except_block_raises_if_the_job_has_failed(cluster):
    flags = cluster.flags

    def worker(kv):
        if kv.rank == 1:
            kv.abort("no data")
        try:
            kv.barrier()
        except pskv.JobFailedError:
            with pytest.raises(pskv.JobFailedError):
                kv.close()
            flags.set(f"raised {kv.rank}")

    cluster.start(worker).wait()
    assert flags.is_set("raised 0")


@pytest.mark.parametrize("flags", [[], ["--max-restarts", 1]], ids=["plain", "with restarts"])
def test_a_failing_exit_after_a_close_fails_a_launched_job(cluster, flags):
    script = "import pskv, sys; kv = pskv.create(); kv.close(); sys.exit(3 * kv.rank)"
    job = cluster.launch(script, flags=flags)
    assert job["launcher"].wait() == 3
    assert "worker 1" in job.stderr.splitlines()[-1]
