"""Starting a job's processes, and watching their processor time and memory from outside."""

import bisect
import contextlib
import functools
import json
import os
import secrets
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_S = 900
# Every program gets one thread for arithmetic: a job has more processes than most machines cores.
ONE_THREAD = {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1, "MKL_NUM_THREADS": 1}


def say(text):
    print(text, file=sys.stderr, flush=True)


@functools.cache
def from_setup(commands, variable, checkout=ROOT):
    """Runs functions of tests/setup.sh, which install things, and returns a variable of theirs."""
    script = f'set -e; source tests/setup.sh; {commands}; printf %s "${{{variable}-}}"'
    return subprocess.check_output(["bash", "-c", script], cwd=checkout, text=True)


def checkout_in_use():
    """The folder of the sources whose programs, built in its build/bench, are first on PATH."""
    return Path(shutil.which("pskv-server")).parents[3]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def job_variables(network, workers, servers):
    return {
        "DMLC_NUM_WORKER": workers,
        "DMLC_NUM_SERVER": servers,
        "DMLC_PS_ROOT_URI": network.address("scheduler", 0),
        "DMLC_PS_ROOT_PORT": free_port(),
    }


def _cpu_s(pid):
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives


def _memory(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith(field)), 0)


class Meter:
    """Samples some processes, given as {pid: role}."""

    def __init__(self, roles, are_resident=False):
        self.roles = roles
        self.interval_s = max(0.01, 0.001 * len(roles))
        self._cpu_s = dict.fromkeys(roles, 0.0)
        self._peaks = dict.fromkeys(roles, 0)
        self._before = dict.fromkeys(roles, 0)
        self._times_us, self._totals_s = [], []
        if are_resident:  # what an interpreter holds already is not the workload's
            for pid in roles:
                Path(f"/proc/{pid}/clear_refs").write_text("5")
                self._before[pid] = _memory(pid, "VmRSS")

    def sample(self, with_memory):
        for pid in self.roles:
            with contextlib.suppress(OSError):  # it has ended
                self._cpu_s[pid] = _cpu_s(pid)
                if with_memory:
                    self._peaks[pid] = max(self._peaks[pid], _memory(pid, "VmHWM"))
        self._times_us.append(time.monotonic() * 1e6)
        self._totals_s.append(sum(self._cpu_s.values()))

    def _total_s_at(self, time_us):
        times, totals = self._times_us, self._totals_s
        after = min(max(bisect.bisect(times, time_us), 1), len(times) - 1)
        share = (time_us - times[after - 1]) / (times[after] - times[after - 1])
        return totals[after - 1] + min(max(share, 0), 1) * (totals[after] - totals[after - 1])

    def busy_cores(self, blocks_us):
        used_s = sum(self._total_s_at(end) - self._total_s_at(start) for start, end in blocks_us)
        return used_s * 1e6 / sum(end - start for start, end in blocks_us)

    def figures(self, blocks_us, ms_per_step):
        """What a run's result gains from the samples within its timed blocks."""
        return {"cpu_ms_per_step": self.busy_cores(blocks_us) * ms_per_step}

    def peak_bytes(self):
        """For each role, its largest process."""
        peaks = {}
        for pid, role in self.roles.items():
            peaks[role] = max(peaks.get(role, 0), self._peaks[pid] - self._before[pid])
        return peaks


class Job(contextlib.AbstractContextManager):
    """Processes that end with the `with` block, or with us."""

    def __init__(self, network):
        self.network = network
        self.roles = {}
        self.processes = []
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115

    def start(self, role, index, words, env=(), piped=False):
        ours = ("DMLC_", "PSKV_TRANSPORT", "PSKV_SECURITY", "PSKV_SECRET")
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
        command = [*self.network.enter(role, index), "setpriv", "--pdeathsig", "KILL", *words]
        process = subprocess.Popen(
            [str(word) for word in command],
            env={name: str(v) for name, v in {**inherited, **ONE_THREAD, **dict(env)}.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else self._log,
            stderr=self._log,
        )
        self.processes.append(process)
        self.roles[process.pid] = role
        return process

    def start_pskv(self, words, workers, servers, env=()):
        """Returns the output of rank 0."""
        env = {**job_variables(self.network, workers, servers), **dict(env)}
        env.setdefault("PSKV_SECRET", secrets.token_hex(32))
        self.start("scheduler", 0, ["pskv-scheduler"], env)
        for rank in range(servers):
            self.start("server", rank, ["pskv-server", "--rank", rank], env)
        started = [
            self.start("worker", rank, words, {**env, "DMLC_WORKER_ID": rank}, piped=rank == 0)
            for rank in range(workers)
        ]
        return started[0].stdout

    def start_serving(self, directory, servers):
        """Returns the settings of its observers."""
        env = {**job_variables(self.network, 1, servers), "PSKV_SECRET": secrets.token_hex(32)}
        self.start_pskv(["pskv-worker", "serve", directory], 1, servers, {**env, "PSKV_SERVE": 1})
        return {name: value for name, value in env.items() if "_NUM_" not in name}

    def fail(self, why):
        self._log.seek(0)
        sys.exit(f"{self._log.read()[-4000:]}\n{why}: {' '.join(self.processes[-1].args)}")

    def wait_until_readable(self, file, meter=None):
        deadline = time.monotonic() + PATIENCE_S
        for tick in range(sys.maxsize):
            if meter:
                meter.sample(with_memory=tick % 4 == 0)
            if select.select([file], [], [], meter.interval_s if meter else 0.1)[0]:
                break
            if tick % 20 == 0 and any(process.poll() for process in self.processes):
                self.fail("a process failed")
            if time.monotonic() > deadline:
                self.fail(f"no result after {PATIENCE_S} s")
        if meter:
            meter.sample(with_memory=True)

    def result(self, file, meter):
        """The JSON object on the file's next line, with what the meter saw until then."""
        self.wait_until_readable(file, meter)
        result = json.loads(file.readline() or self.fail("no result"))
        if "blocks_us" in result:
            result |= meter.figures(result.pop("blocks_us"), result["ms_per_step"])
        return {**result, "peak_bytes": meter.peak_bytes()}

    def finish(self):
        if any(process.wait(PATIENCE_S) for process in self.processes):
            self.fail("a process failed")

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.communicate()
        self._log.close()


def run_pskv(network, words, workers, servers, env=()):
    """Runs a job whose rank 0 prints one line of JSON."""
    with Job(network) as job:
        output = job.start_pskv(words, workers, servers, env)
        result = job.result(output, Meter(job.roles))
        job.finish()
    return result
