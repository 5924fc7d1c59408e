"""Where a job's processes run: all on this host, or in namespaces behind links of a set rate."""

import contextlib
import functools
import subprocess

from jobs import say

UNSHARE = ["unshare", "--net", "--uts"]
LINK_MBIT = 500


class Loopback(contextlib.AbstractContextManager):
    interface = "lo"

    def enter(self, role, index):
        """The words that go before a command of that process."""
        return []

    def address(self, role, index):
        return "127.0.0.1"

    def __exit__(self, *_):
        pass


@functools.cache
def can_shape():
    trial = (
        "ip link add eth0 type veth; tc qdisc add dev eth0 root tbf rate 1mbit burst 9k limit 9k"
    )
    done = subprocess.run([*UNSHARE, "sh", "-ec", trial], capture_output=True, text=True)
    if done.returncode:
        say(f"Leaving shaped links out, as they need root and tbf: {done.stderr.strip()}")
    return not done.returncode


class Shaped(Loopback):
    """Hosts on one bridge, with both directions of each link held to LINK_MBIT. Worker i is on host
    i, and server i on host server_hosts[i]; by default, on one of its own. Nothing has a route out.
    """

    interface = "eth0"
    subnet = "10.78.0.0/24"

    def __init__(self, workers, server_hosts=None):
        self.server_hosts = server_hosts or range(workers, 2 * workers)
        self._holders = []
        switch = self._new_namespace()
        self._shell(switch, "ip link add bridge type bridge; ip link set bridge up")
        hosts = max(workers, max(self.server_hosts) + 1)
        self.pids = [self._new_namespace() for _ in range(hosts)]
        limit = f"root tbf rate {LINK_MBIT}mbit burst 256kb latency 50ms"
        for number, pid in enumerate(self.pids):
            self._shell(
                switch,
                f"""ip link add port{number} type veth peer name eth0 netns {pid}
                ip link set port{number} master bridge up
                tc qdisc add dev port{number} {limit}""",
            )
            self._shell(
                pid,
                f"""hostname host{number}
                ip address add 10.78.0.{number + 1}/24 dev eth0
                ip link set eth0 up; ip link set lo up
                tc qdisc add dev eth0 {limit}""",
            )

    def _new_namespace(self):
        """It lasts as long as a process that reads a pipe from us."""
        words = [*UNSHARE, "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        assert holder.stdout.readline(), "unshare failed"
        return holder.pid

    @staticmethod
    def _shell(pid, script):
        subprocess.run(["nsenter", "-t", str(pid), "-n", "-u", "sh", "-ec", script], check=True)

    def _host(self, role, index):
        return self.server_hosts[index] if role == "server" else index

    def enter(self, role, index):
        return ["nsenter", "-t", self.pids[self._host(role, index)], "-n", "-u"]

    def address(self, role, index):
        return f"10.78.0.{self._host(role, index) + 1}"

    def link_bytes(self, host):
        """What the host has received and sent so far, with the packets' headers."""
        with open(f"/proc/{self.pids[host]}/net/dev") as table:
            row = next(line.split() for line in table if "eth0:" in line)
        return int(row[1]), int(row[9])

    def __exit__(self, *_):
        for holder in self._holders:
            holder.communicate()
