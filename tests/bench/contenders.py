"""What can be timed on a workload. Each contender lists its tunings, and runs one on request."""

import contextlib
import json
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

from jobs import Job, Meter, checkout_in_use, free_port, from_setup, job_variables, run_pskv
from networks import Shaped
from workloads import STEP_ROWS

PEER_WORKER = Path(__file__).with_name("peer_worker.py")
TCP = {"PSKV_TRANSPORT": "tcp", "PSKV_SECURITY": "auth"}
ENCRYPTED = {"PSKV_TRANSPORT": "tcp", "PSKV_SECURITY": "encrypt"}


class Contender(contextlib.AbstractContextManager):
    def __init__(self, network, workers, servers):
        self.network, self.workers, self.servers = network, workers, servers

    @staticmethod
    def install():
        """Returns whether it can run on this machine."""
        return True

    @staticmethod
    def takes(workload):
        return True

    def tunings(self, workload):
        return [None]

    def __exit__(self, *_):
        pass


class Pskv(Contender):
    """With its defaults: shared memory within a host, and encryption between hosts."""

    env, flags = (), ()

    def run(self, workload, steps, tuning=None):
        words = ["pskv-worker", "bench", *(workload.flags or ["--workload", workload.name])]
        words += [*self.flags, "--steps", steps, "--json"]
        result = run_pskv(self.network, words, self.workers, self.servers, self.env)
        if result["bytes"] != workload.bytes:
            sys.exit(f"{workload.name}: pskv moved {result['bytes']} bytes, not {workload.bytes}")
        return result


class PskvTcp(Pskv):
    env = TCP


class PskvEncrypted(Pskv):
    env = ENCRYPTED


class PskvSharedMemory(Pskv):
    @staticmethod
    def takes(workload):
        return workload.name != "shaped"


class PskvInPlace(Pskv):
    flags = ("--in-place",)

    @staticmethod
    def takes(workload):
        return workload.name in ("big", "resnet50")


class Floor(Contender):
    takes = staticmethod(PskvSharedMemory.takes)

    def tunings(self, workload):
        sizes = [(256 << 10, 512 << 10), (512 << 10, 2 << 20), (1 << 20, 4 << 20)]
        distinct = {tuple(min(size, workload.bytes) for size in pair) for pair in sizes}
        return [
            f"--chunk-bytes {chunk} --window-bytes {window} --socket-bytes {buffers}"
            for chunk, window in sorted(distinct)
            for buffers in (0, 4 << 20)
        ]

    def run(self, workload, steps, tuning):
        # Each row's id is sent with the push and with the pull, and does not come back.
        ids = 2 * STEP_ROWS * 8 if workload.name == "sparse" else 0
        words = ["wire-floor", "--bytes", workload.bytes + ids, "--unreturned-bytes", ids]
        words += ["--steps", steps, "--workers", self.workers, *tuning.split()]
        with Job(self.network) as job:
            server = job.start("server", 0, words, piped=True)
            children = Path(f"/proc/{server.pid}/task/{server.pid}/children")
            while len(pids := children.read_text().split()) < self.workers:
                if server.poll() is not None:
                    break
                time.sleep(0.001)
            meter = Meter({**job.roles, **dict.fromkeys(map(int, pids), "worker")})
            result = job.result(server.stdout, meter)
            job.finish()
        return result


class Peer(Contender):
    """A job of peer_worker.py. It starts at its first run, and stays."""

    job = None

    def _start(self):
        self.links = []
        self.stack = contextlib.ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.job = self.stack.enter_context(Job(self.network))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.folder / "orders"))
            listener.listen(self.workers)
            self.launch(self.folder / "orders")
            for _ in range(self.workers):
                self.job.wait_until_readable(listener)
                with listener.accept()[0] as link:
                    self.links.append(open(link.detach(), "r+b", buffering=0))  # noqa: SIM115
                self.job.roles[int(self.links[-1].readline())] = "worker"
        self.workload = None

    def run(self, workload, steps, tuning):
        from peer_worker import slowest_median

        if not self.job:
            self._start()
        if self.workload != workload:
            self.workload, self.meter = workload, Meter(self.job.roles, are_resident=True)
        order = json.dumps({"workload": workload.name, "steps": steps, "tuning": tuning})
        for link in self.links:
            link.write(f"{order}\n".encode())
        results = []
        for link in self.links:
            self.job.wait_until_readable(link, self.meter)
            results.append(json.loads(link.readline() or self.job.fail("no result")))
        ms = slowest_median(results)
        return {
            "ms_per_step": ms,
            "cpu_ms_per_step": ms * self.meter.busy_cores(results[0]["blocks_us"]),
            "peak_bytes": self.meter.peak_bytes(),
        }

    def __exit__(self, *_):
        if self.job:
            with self.stack:
                for link in self.links:
                    link.close()
                self.leave()

    def leave(self):
        """Runs before the job's processes are killed."""


class AllReduce(Peer):
    def tunings(self, workload):
        sizes = [256 << 10, 1 << 20, 4 << 20, 25 << 20, 1 << 30]
        return sorted({min(size, workload.bytes) for size in sizes[workload.bytes > 1 << 20 :]})


class Gloo(AllReduce):
    @staticmethod
    def install():
        return from_setup("need_torch", "TEST_TORCH_PREFIX")

    def tunings(self, workload):
        return [None] if workload.name == "sparse" else super().tunings(workload)

    def launch(self, orders):
        env = gloo_variables(self.network, self.workers)
        for rank in range(self.workers):
            words = [f"{self.install()}/bin/python", "-B", PEER_WORKER, "gloo", orders]
            self.job.start("worker", rank, words, {**env, "RANK": rank})


def gloo_variables(network, workers):
    return {
        "MASTER_ADDR": network.address("worker", 0),
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": workers,
        "GLOO_SOCKET_IFNAME": network.interface,
    }


def package_environment():
    """The environment that has the Python package of the sources in use."""
    package = 'need_venv "$venv"; install_project "$venv" "$build/wheel" "$werror"'
    return Path(from_setup(package, "venv", checkout_in_use()))


@contextlib.contextmanager
def lent_package():
    """A folder for PYTHONPATH, which gives PyTorch's environment that package and no other."""
    with tempfile.TemporaryDirectory() as lent:
        package = next(package_environment().glob("lib/*/site-packages/pskv"))
        (Path(lent) / "pskv").symlink_to(package)
        yield lent


class Mpi(AllReduce):
    @staticmethod
    def install():
        return from_setup('need_packages "openmpi-bin program mpirun"', "root")

    @staticmethod
    def takes(workload):
        return workload.name != "sparse"

    def _across_hosts(self):
        """Has mpirun start its daemons by nsenter, in place of ssh."""
        addresses = [self.network.address("worker", rank) for rank in range(self.workers)]
        cases = "".join(
            f"{address}) enter='{' '.join(map(str, self.network.enter('worker', rank)))}';;\n"
            for rank, address in enumerate(addresses)
        )
        agent = self.folder / "enter"
        agent.write_text(f'#!/bin/sh\ncase $1 in\n{cases}esac\nshift\nexec $enter sh -c "$*"\n')
        agent.chmod(0o755)
        settings = {"plm_rsh_agent": agent, "btl": "tcp,self", "pml": "ob1", "rtc": "^hwloc"}
        return ["--host", ",".join(addresses)], settings

    def launch(self, orders):
        flags, settings = self._across_hosts() if isinstance(self.network, Shaped) else ([], {})
        for kind in "btl", "oob":
            settings[f"{kind}_tcp_if_include"] = self.network.interface
        if self.workers > len(os.sched_getaffinity(0)):
            settings["mpi_yield_when_idle"] = 1
            flags += ["--bind-to", "none"]
        words = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", self.workers, *flags]
        words += [sys.executable, "-B", PEER_WORKER, "mpi", orders]
        env = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
        self.job.start("launcher", 0, words, {**env, "TMPDIR": self.folder})

    def leave(self):
        self.job.processes[0].wait(60)  # mpirun removes its shared memory and its daemons


class Mxnet(Peer):
    @staticmethod
    def install():
        return from_setup("need_mxnet", "TEST_MXNET_PREFIX")

    def tunings(self, workload):
        """Whether it calls pushpull, or push and then pull."""
        return [None] if workload.name == "sparse" else [True, False]

    def run(self, workload, steps, tuning):
        return super().run(workload, min(steps, 3) if steps <= 5 else max(5, steps // 10), tuning)

    def launch(self, orders):
        python = f"{self.install()}/bin/python"
        env = job_variables(self.network, self.workers, self.servers)
        for role, count in ("scheduler", 1), ("server", self.servers), ("worker", self.workers):
            words = (
                ["-B", PEER_WORKER, "mxnet", orders] if role == "worker" else ["-c", "import mxnet"]
            )
            for index in range(count):
                own = {"DMLC_ROLE": role, "DMLC_NODE_HOST": self.network.address(role, index)}
                self.job.start(role, index, [python, *words], {**env, **own})


CONTENDERS = {
    "floor": ("wire floor", Floor),
    "tcp": ("pskv, TCP", PskvTcp),
    "encrypted": ("pskv, encrypted", PskvEncrypted),
    "shared": ("pskv, shared memory", PskvSharedMemory),
    "in-place": ("pskv, in place", PskvInPlace),
    "gloo": ("gloo", Gloo),
    "mpi": ("Open MPI", Mpi),
    "mxnet": ("MXNet", Mxnet),
}
