"""Facts about the machine that this code runs on: environment, processors, addresses and ports."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from .channel import wait_for

_IFF_UP = 1
_PROBE_RUNNERS_UP_S = 0.3
_PROBE_TOKEN_S = 5.0
_LOOKUP_LIMIT_S = 1.0
_LOOKUP = "import socket, sys; print(socket.getaddrinfo(sys.argv[1], None)[0][4][0])"


def environment() -> dict[str, str]:
    """This process's variables, without the LC_CTYPE that Python adds in the C locale."""
    variables = dict(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        variables.pop("LC_CTYPE", None)
        if given:
            variables["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
    return variables


def _quota_in(folder: Path, files: tuple[str, ...]) -> int | None:
    """Without a quota the files hold "max" or -1, or are not there."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = (
            int(word) for name in files for word in (folder / name).read_text().split()
        )
        return math.ceil(quota / period) if quota > 0 else None
    return None


def cpu_quota(root: Path = Path("/")) -> int | None:
    """In cores: the lowest quota of this process's control group, and of the groups above it."""
    quotas = []
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                if not controllers:
                    quotas.append(_quota_in(root / "sys/fs/cgroup" / each, ("cpu.max",)))
                elif "cpu" in controllers.split(","):
                    files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                    quotas.append(_quota_in(root / "sys/fs/cgroup/cpu" / each, files))
    return min(filter(None, quotas), default=None)


def identity() -> str:
    """Equal for two processes exactly when they share a loopback interface."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip() + os.readlink("/proc/self/ns/net")
    except OSError:
        return os.urandom(16).hex()


class _InterfaceAddress(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _numeric(sockaddr: int) -> str:
    family = ctypes.c_ushort.from_address(sockaddr).value
    if family == socket.AF_INET:
        return socket.inet_ntop(family, ctypes.string_at(sockaddr + 4, 4))
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, ctypes.string_at(sockaddr + 8, 16))
    return ""


def addresses() -> list[tuple[str, str]]:
    """(interface, address) for the interfaces that are up, IPv4 first, without link-local IPv6."""
    libc = ctypes.CDLL(None)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return []
    found = []
    pointer = first.value
    while pointer:
        entry = _InterfaceAddress.from_address(pointer)
        address = _numeric(entry.address) if entry.address and entry.flags & _IFF_UP else ""
        if address and not address.startswith("fe80:"):
            found.append((os.fsdecode(entry.name), address))
        pointer = entry.next
    libc.freeifaddrs(first)
    return sorted(found, key=lambda pair: ":" in pair[1])


def is_loopback(address: str) -> bool:
    return address in ("::1", "localhost") or address.startswith("127.")


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _resolve(name: str) -> str | None:
    """The name's first address, empty if it has none, or None if the name servers are slow. Only
    a lookup in another process can be cut short."""
    argv = [sys.executable, "-I", "-S", "-c", _LOOKUP, name]
    try:
        result = subprocess.run(argv, capture_output=True, timeout=_LOOKUP_LIMIT_S, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return os.fsdecode(result.stdout).strip()


def own_name_misleads() -> bool:
    """Whether this host's name leads nowhere, or to loopback as Debian's installer has it."""
    address = _resolve(socket.gethostname())
    return address is not None and (not address or is_loopback(address))


def interface_toward(host: str) -> str:
    """The interface that leads to the host; for this host's own name, that of the default route,
    or else the first. Nothing is sent."""
    names = {address: name for name, address in addresses() if not is_loopback(address)}
    address = _resolve(host)
    with contextlib.suppress(OSError, KeyError):
        if address:
            with socket.socket(_family(address), socket.SOCK_DGRAM) as peer:
                peer.connect((address, 1))
                return names[peer.getsockname()[0]]
    with contextlib.suppress(OSError), open("/proc/net/route") as routes:
        for name, destination, *_ in map(str.split, routes):
            if destination == "00000000" and name in names.values():
                return name
    return next(iter(names.values()), "")


def claim_port(port: int) -> tuple[int, socket.socket]:
    """Finds that the port is free, or with 0 any port, and leaves it so. Other agents cannot claim
    it while the returned socket is open. Raises OSError if it is taken."""
    both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if both else socket.AF_INET) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if both:
            trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        trial.bind(("", port))
        port = trial.getsockname()[1]
    # An abstract name is, like a port, one of the network namespace's, and goes with its holder.
    with socket.socket(socket.AF_UNIX) as claim:
        claim.bind(f"\0pskv-port-{port}")
        return port, claim.dup()


def listen(port: int) -> socket.socket:
    """A non-blocking listener on every interface, in both families where there are two."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", port), family=family, backlog=1024, dualstack_ipv6=both)
    listener.setblocking(False)
    return listener


def _is_connected(peer: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(peer.getpeername())
    return False


def reachable(candidates: list[str], port: int, token: str, limit_s: float) -> list[str]:
    """The first address at which a listener sends the token, and those that follow soon. Nothing
    is sent to any of them."""
    found: list[str] = []
    with contextlib.ExitStack() as sockets:
        pending = {}
        for address in candidates:
            with contextlib.suppress(OSError):
                peer = sockets.enter_context(socket.socket(_family(address)))
                peer.setblocking(False)
                peer.connect_ex((address, port))
                pending[peer.fileno()] = (peer, address)
        began, connecting = time.monotonic(), set(pending)
        deadline = began + limit_s
        while pending and (left_s := deadline - time.monotonic()) > 0:
            for fd in wait_for(pending, connecting, left_s):
                if fd in connecting:
                    connecting.remove(fd)
                    # The kernel has answered. On a busy host the listener takes longer.
                    if not found and _is_connected(pending[fd][0]):
                        deadline = max(deadline, began + _PROBE_TOKEN_S)
                    continue
                peer, address = pending.pop(fd)
                with contextlib.suppress(OSError):
                    if peer.recv(len(token)) == token.encode():
                        found.append(address)
                        deadline = min(deadline, time.monotonic() + _PROBE_RUNNERS_UP_S)
    return found


def read_secret(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read(1 << 16).strip())
