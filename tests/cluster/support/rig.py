"""Hosts for tests: namespaces on one bridge, each with its own name, addresses, /etc and sshd.

"login" is where the user types, and "alpha", "beta" and "gamma" are the cluster. The bridge is in
a namespace too and nothing has a route out, so no packet leaves a rig and any number can coexist.
The namespaces have no names: they last as long as a process that reads a pipe from the tests.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import signal_each, wait_until

NAMES = ("login", "alpha", "beta", "gamma")
CLUSTER = NAMES[1:]
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
UNSHARE = ["unshare", "--net", "--mount", "--uts"]


def require(*programs):
    """Skips the test unless they are installed. Returns the first one's path."""
    paths = [shutil.which(name, path=f"{os.environ['PATH']}:{SYSTEM_PATH}") for name in programs]
    if None in paths:
        pytest.skip(f"needs {programs[paths.index(None)]}, which tests/run --all installs")
    return paths[0]


@functools.cache
def _why_not():
    trial = [*UNSHARE, require("ip"), "link", "add", "bridge", "type", "bridge"]
    result = subprocess.run(trial, capture_output=True, text=True)
    return result.stderr.strip() if result.returncode else ""


class Host:
    def __init__(self, name, folder):
        self.name = name
        self.folder = folder / name
        self.folder.mkdir()
        self._holder = subprocess.Popen(
            [*UNSHARE, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline(), "unshare failed"
        self.pid = self._holder.pid
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        self._daemons = []
        self.residents = set()  # children of daemons, which are no job's

    def command(self, words, folder="/"):
        """The words that run a command on this host."""
        return ["nsenter", "-t", str(self.pid), "-n", "-m", "-u", "env", "-C", str(folder), *words]

    def shell(self, script):
        result = subprocess.run(
            self.command([f"PATH={SYSTEM_PATH}", "sh", "-ec", script]),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"on {self.name}: {script}\n{result.stderr}"
        return result.stdout

    def serve(self, *words, port=None):
        """Starts a daemon that dies with the tests, and waits until it listens on the port."""
        log = self.folder / f"{Path(words[0]).name}-{len(self._daemons)}.log"
        with log.open("wb") as output:
            daemon = subprocess.Popen(
                self.command(["setpriv", "--pdeathsig", "KILL", *map(str, words)]),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        daemon.log = log
        self._daemons.append(daemon)
        if port:
            wait_until(lambda: self.listens(port) or daemon.poll() is not None, f"{words[0]}")
            assert daemon.poll() is None, log.read_text()
        return daemon

    def listens(self, port):
        tables = (Path(f"/proc/{self.pid}/net/{name}") for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables for line in table.read_text().splitlines()]
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

    def drop(self, match):
        """Silently drops the incoming packets that an nftables expression matches."""
        require("nft")
        self.shell(
            "nft add table inet rig\n"
            "nft add chain inet rig input '{ type filter hook input priority 0; }'\n"
            f"nft add rule inet rig input '{match}' drop"
        )

    def processes(self):
        """The command line of each live process here, by id, other than the rig's own."""
        own = {self.pid, *self.residents, *(daemon.pid for daemon in self._daemons)}
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if int(path.name) not in own and os.readlink(path / "ns/net") == self._namespace:
                    found[int(path.name)] = os.fsdecode((path / "cmdline").read_bytes())
        return found

    def _kill_processes(self):
        pids = self.processes()
        signal_each(pids, signal.SIGKILL)
        return not pids

    def close(self):
        self.residents.clear()
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
            print(f"---- {daemon.log} ----\n{daemon.log.read_text(errors='replace')[-1000:]}")
        wait_until(self._kill_processes, f"the processes on {self.name} to end")
        self._holder.communicate()


class Rig:
    """`rig["alpha"]` is a host. Users "trainer" (the default) and "cshuser" share one key."""

    def __init__(self, cluster):
        require("unshare", "nsenter", "setpriv", "ip", "ssh", "ssh-keygen", "sshd")
        if _why_not():
            pytest.skip(f"needs the privilege to make network namespaces: {_why_not()}")
        self.cluster = cluster
        self.folder = cluster.folder / "rig"
        self.home = self.folder / "home"
        (self.home / ".ssh").mkdir(parents=True)
        self._hosts = {}

    def __getitem__(self, name):
        return self._hosts[name]

    def build(self, ipv4=True, dead_end=False):
        """`dead_end` gives each host a first interface that leads nowhere, as docker0 does."""
        self._write_accounts()
        switch = self._hosts["switch"] = Host("switch", self.folder)
        switch.shell("ip link add bridge type bridge; ip link set bridge up")
        for number, name in enumerate(NAMES, start=1):
            host = self._hosts[name] = Host(name, self.folder)
            host.ipv6 = f"fd77::{number}"
            host.address = f"10.77.0.{number}" if ipv4 else host.ipv6
        for number, name in enumerate(NAMES, start=1):
            if dead_end:
                self[name].shell(
                    "ip link add dead0 type veth peer name dead1\n"
                    f"ip address add 10.66.0.{number}/24 dev dead0\n"
                    "ip link set dead0 up; ip link set dead1 up"
                )
            self._connect(self[name])
        for name in CLUSTER:
            self.start_sshd(name)
        return self

    def _write_accounts(self):
        for key in (self.home / ".ssh/id_ed25519", self.folder / "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(self.home / ".ssh/id_ed25519.pub", self.home / ".ssh/authorized_keys")
        (self.home / ".ssh/known_hosts").write_text(
            "* " + (self.folder / "host_key.pub").read_text()
        )
        # The fastest key exchange; the default takes several times as long as the rest of a test.
        self.ssh_config("KexAlgorithms curve25519-sha256")
        (self.folder / "passwd").write_text(
            f"trainer:*:0:0::{self.home}:/bin/bash\n"
            f"cshuser:*:0:0::{self.home}:/bin/tcsh\n" + Path("/etc/passwd").read_text()
        )
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        # Hosts are set up like this machine: other BLAS kernels would round differently.
        blas = [f"{n}={v}" for n, v in os.environ.items() if n.startswith("OPENBLAS_")]
        (self.folder / "sshd_config").write_text(
            f"HostKey {self.folder}/host_key\nPermitRootLogin yes\nStrictModes no\nUsePAM no\n"
            "PidFile none\nMaxStartups 100\nLogLevel ERROR\n"
            + (f"SetEnv {' '.join(blas)}\n" if blas else "")
        )

    def ssh_config(self, text):
        with (self.home / ".ssh/config").open("a") as config:
            config.write(text + "\n")

    def _connect(self, host):
        self["switch"].shell(
            f"ip link add {host.name} type veth peer name eth0 netns {host.pid}\n"
            f"ip link set {host.name} master bridge up"
        )
        self.name_hosts(host, own_address=host.address)
        ipv4 = f"ip address add {host.address}/24 dev eth0" if host.address != host.ipv6 else ""
        host.shell(
            f"""hostname {host.name}
            {ipv4}
            ip address add {host.ipv6}/64 dev eth0 nodad
            ip link set eth0 up; ip link set lo up
            mount --bind {host.folder}/hosts /etc/hosts
            mount --bind {self.folder}/nsswitch.conf /etc/nsswitch.conf
            mount --bind {self.folder}/passwd /etc/passwd
            mount -t tmpfs -o mode=755 tmpfs /run; mkdir /run/sshd"""
        )

    def name_hosts(self, host, own_address):
        """Writes a host's /etc/hosts. Debian's installer gives its own name 127.0.1.1."""
        lines = [f"{own_address if n == host.name else self[n].address} {n}\n" for n in NAMES]
        (host.folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def start_sshd(self, name, port=22):
        config = self.folder / "sshd_config"
        self[name].serve(require("sshd"), "-D", "-e", "-f", config, "-p", port, port=port)

    def job(self, worker, workers=3, servers=3, hosts="alpha\nbeta\ngamma\n", **store_options):
        """A job with no variables and no process yet, and a file "hosts" in its folder."""
        job = self.cluster.prepare(worker, workers, servers, **store_options)
        job.env = {"HOME": self.home, "SSH_AUTH_SOCK": None}
        (job.folder / "hosts").write_text(hosts)
        return job

    def spawn(self, job, host, name, command, env=None):
        return job.spawn(name, self[host].command(command, job.folder), env)

    def launch(self, worker, workers=3, servers=3, flags=(), env=None, **options):
        """Types pskv-launch on the login host, and returns the job without waiting."""
        return self.start(self.job(worker, workers, servers, **options), flags, env)

    def start(self, job, flags=(), env=None):
        counts = ["-n", len(job.workers), "-s", len(job.servers)]
        command = ["pskv-launch", *counts, "-H", "hosts", *flags, *job.worker_command]
        self.spawn(job, "login", "launcher", command, env)
        return job

    def processes(self, names=NAMES):
        return {pid: line for name in names for pid, line in self[name].processes().items()}

    def assert_idle(self, timeout_s=10, names=NAMES):
        """Requires that within the promised time no process is left on any host."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.processes(names), "the hosts to be idle", timeout_s)
        left = self.processes(names)
        assert not left, f"left running: {left}"

    def close(self):
        for host in self._hosts.values():
            host.close()


@pytest.fixture(name="unbuilt_rig")
def unbuilt_rig_fixture(cluster):
    with contextlib.closing(Rig(cluster)) as rig:
        yield rig


@pytest.fixture(name="rig")
def rig_fixture(unbuilt_rig):
    return unbuilt_rig.build()
