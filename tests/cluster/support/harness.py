"""Jobs of real processes on loopback, for tests.

    def test_sum(cluster):
        def worker(kv):
            kv.init("w", np.zeros(1))
            return kv.pushpull("w", np.ones(1))[0]

        assert cluster.run(worker, workers=3, servers=2) == [3, 3, 3]

A worker is a function of the store (it may be nested, and use the test's variables), the text of
a Python script, or a command as a list. Nodes are named "scheduler", "server 0", "worker 1".
In an `env`, None removes a variable.
"""

import contextlib
import json
import os
import pickle
import re
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import cloudpickle

# Only a hang comes near this, even on a loaded machine under a sanitizer.
PATIENCE_S = 90
# The same for a job that computes for many seconds even on idle cores. Under pytest's own limit.
LONG_JOB_S = 280
# Every process of a test inherits this variable, so that clean-up finds exactly its own.
OWNER_VARIABLE = "CLUSTER_TEST_OWNER"


def signal_each(pids, number):
    """A process may end, because of the signals to the others, before its turn comes."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_until(condition, what, timeout_s=PATIENCE_S):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.01)
    return value


class Flags:
    """Named events by which a test and its workers order their steps, outside the store."""

    def __init__(self, folder):
        self.folder = folder

    def set(self, name):
        (self.folder / f"flag-{name}").touch()

    def is_set(self, name):
        return (self.folder / f"flag-{name}").exists()

    def wait(self, *names, timeout_s=PATIENCE_S):
        wait_until(lambda: all(map(self.is_set, names)), f"the flags {names}", timeout_s)


class Process:
    """A child whose output goes to files, so that it never blocks on a pipe."""

    def __init__(self, name, command, env, folder):
        self.name = name
        self._stdout = folder / f"{name}.stdout"
        self._stderr = folder / f"{name}.stderr"
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    @property
    def status(self):
        """The exit status, minus the signal that ended it, or None while it runs."""
        return self.popen.poll()

    def wait(self, timeout_s=PATIENCE_S):
        wait_until(lambda: self.status is not None, f"{self.name} to end", timeout_s)
        return self.status


class Job:
    """The processes of one job: `job["worker 1"]`, or under pskv-launch `job["launcher"]`."""

    def __init__(self, cluster, folder, workers, servers):
        self.cluster = cluster
        self.folder = folder
        self.workers = [f"worker {rank}" for rank in range(workers)]
        self.servers = [f"server {rank}" for rank in range(servers)]
        self.processes = {}
        self.worker_command = []
        self.env = {}

    def __getitem__(self, name):
        return self.processes[name]

    def spawn(self, name, command, env=None):
        env = self.cluster.environment({**self.env, **(env or {})})
        self.processes[name] = Process(name, command, env, self.folder)
        return self.processes[name]

    def start(self, name, env=None):
        """Starts one node by hand."""
        role, _, rank = name.partition(" ")
        commands = {
            "scheduler": ["pskv-scheduler", "--events"],
            "server": ["pskv-server"],
            "worker": self.worker_command,
        }
        identity = {"DMLC_ROLE": role}
        if rank:
            identity[f"DMLC_{role.upper()}_ID"] = rank
        return self.spawn(name, commands[role], {**identity, **(env or {})})

    def pid(self, name):
        """A node's process id, under the launcher too."""
        if name in self.processes:
            return self[name].pid
        role, _, rank = name.partition(" ")
        [pid] = [
            pid
            for pid, env in self.cluster.running().items()
            if env.get("DMLC_ROLE") == role and env.get(f"DMLC_{role.upper()}_ID", "") == rank
        ]
        return pid

    def signal(self, name, number):
        os.kill(self.pid(name), number)

    def events(self, *kinds):
        """The events of these kinds that a scheduler started by hand has printed so far."""
        events = map(json.loads, self["scheduler"].stdout.split("\n")[:-1])
        return [event for event in events if event["event"] in kinds]

    def wait(self, but=(), timeout_s=PATIENCE_S):
        """Waits for every process, except those named in `but`, to end."""
        for name, process in self.processes.items():
            if name not in but:
                process.wait(timeout_s)
        return self

    @property
    def statuses(self):
        return {name: process.status for name, process in self.processes.items()}

    @property
    def stderr(self):
        """Of all processes, less the launcher's notes: the status URL and the summary."""
        text = "".join(process.stderr for process in self.processes.values())
        return re.sub(r"(?m)^pskv-launch: note: .*\n", "", text)

    @property
    def results(self):
        """What each rank's function returned; None where it did not."""
        paths = [self.folder / f"result-{rank}.pickle" for rank in range(len(self.workers))]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]

    def finish(self, quiet=True, timeout_s=PATIENCE_S):
        """Requires that all processes succeed, if `quiet` with no stderr. Returns the results."""
        self.wait(timeout_s=timeout_s)
        assert self.statuses == dict.fromkeys(self.processes, 0)
        if quiet:
            assert self.stderr == ""
        return self.results


class Cluster:
    """Makes jobs. Each method takes the arguments of `prepare`."""

    def __init__(self, folder):
        self.folder = folder
        self.flags = Flags(folder)
        self._owner = secrets.token_hex(8)
        self._jobs = []
        self._reservations = contextlib.ExitStack()

    def run(self, worker, *args, **options):
        """Runs a job that must succeed quietly, and returns each rank's result."""
        return self.start(worker, *args, **options).finish()

    def start(self, worker, *args, **options):
        """Starts every node by hand, and returns the job without waiting."""
        job = self.prepare(worker, *args, **options)
        for name in ["scheduler", *job.servers, *job.workers]:
            job.start(name)
        return job

    def prepare(self, worker, workers=2, servers=1, env=None, **store_options):
        """A job with no node started yet. `store_options` go to pskv.create."""
        job = self._new_job(worker, workers, servers, store_options)
        job.env = {
            "DMLC_NUM_WORKER": workers,
            "DMLC_NUM_SERVER": servers,
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": self.reserve_port(),
            "PSKV_SECRET": secrets.token_hex(16),
            **(env or {}),
        }
        return job

    def launch(self, worker, workers=2, servers=1, env=None, flags=(), **store_options):
        """Starts the job under pskv-launch, and returns it without waiting."""
        job = self._new_job(worker, workers, servers, store_options)
        command = ["pskv-launch", "-n", workers, "-s", servers, *flags, *job.worker_command]
        job.spawn("launcher", command, env)
        return job

    def alone(self, worker, env=None, **store_options):
        """Starts only "worker 0", with no job variable but those of `env`."""
        job = self._new_job(worker, 1, 0, store_options)
        job.spawn("worker 0", job.worker_command, env)
        return job

    def reserve_port(self):
        """A port that a node can listen on, and that the kernel gives to nobody else meanwhile."""
        holder = self._reservations.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def environment(self, changes):
        env = {**os.environ, "OPENBLAS_NUM_THREADS": 1, OWNER_VARIABLE: self._owner}
        if _sanitizer_variables():
            # The programs link the sanitizer themselves, and should be checked for leaks.
            env["LD_PRELOAD"] = None
            env["ASAN_OPTIONS"] = env.get("ASAN_OPTIONS", "") + ":detect_leaks=1"
        env.update(changes)
        return {name: str(value) for name, value in env.items() if value is not None}

    def running(self):
        """The environment of each live process that this test started, directly or not, by id."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                entries = os.fsdecode(path.read_bytes()).split("\0")
                if f"{OWNER_VARIABLE}={self._owner}" in entries:
                    found[int(path.parent.name)] = dict(e.partition("=")[::2] for e in entries)
        return found

    def clean_up(self):
        """Kills what still runs, and prints all output, which pytest shows after a failure."""
        processes = [process for job in self._jobs for process in job.processes.values()]
        for process in processes:
            where = f"{process.name}, status {process.status}"
            print(f"---- {where} ----\n{process.stdout[-4000:]}{process.stderr[-8000:]}")
        for process in processes:
            process.popen.kill()
            process.popen.wait()
        wait_until(self._kill_descendants, "the test's processes to end")
        self._reservations.close()
        for process in processes:
            assert "Sanitizer" not in process.stderr
            assert "runtime error:" not in process.stderr

    def _kill_descendants(self):
        pids = self.running()
        signal_each(pids, signal.SIGKILL)
        return not pids

    def _new_job(self, worker, workers, servers, store_options):
        folder = self.folder / f"job-{len(self._jobs)}"
        folder.mkdir()
        job = Job(self, folder, workers, servers)
        job.worker_command = _worker_command(worker, folder, store_options)
        self._jobs.append(job)
        return job


def _sanitizer_variables():
    """What Python needs to load a library built with AddressSanitizer, if that is in use."""
    if "asan" not in os.environ.get("LD_PRELOAD", ""):
        return []
    return [f"{name}={os.environ.get(name, '')}" for name in ("LD_PRELOAD", "ASAN_OPTIONS")]


def python_command(*arguments):
    """The command that runs a Python which can import pskv."""
    variables = _sanitizer_variables()
    return [*(["env", *variables] if variables else []), sys.executable, *arguments]


def _worker_command(worker, folder, store_options):
    if callable(worker):
        (folder / "worker.pickle").write_bytes(cloudpickle.dumps((worker, store_options)))
        # A function at the top of a test's module is pickled by name, so the worker imports it.
        subjects = [path for path in sys.path if Path(path).parent == Path(__file__).parents[1]]
        (folder / "path.json").write_text(json.dumps(subjects))
        return python_command(Path(__file__).with_name("worker_main.py"), folder)
    assert not store_options, "only a function's store is created by the harness"
    if isinstance(worker, str):
        (folder / "script.py").write_text(textwrap.dedent(worker))
        return python_command(folder / "script.py")
    return list(worker)
