"""Facts about the machine that this code runs on: environment, CPU quota and addresses."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import socket
import time
from pathlib import Path

from .channel import wait_for

_IFF_UP = 1
_PROBE_LIMIT_S = 3.0
_PROBE_RUNNERS_UP_S = 0.3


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


def listen(port: int) -> socket.socket:
    """A non-blocking listener on every interface, in both families where there are two."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", port), family=family, backlog=1024, dualstack_ipv6=both)
    listener.setblocking(False)
    return listener


def reachable(candidates: list[str], port: int, token: str) -> list[str]:
    """The addresses at which a listener sends the token. Nothing is sent to any of them."""
    found = []
    with contextlib.ExitStack() as sockets:
        pending = {}
        for address in candidates:
            with contextlib.suppress(OSError):
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                peer = sockets.enter_context(socket.socket(family))
                peer.setblocking(False)
                peer.connect_ex((address, port))
                pending[peer.fileno()] = (peer, address)
        deadline = time.monotonic() + _PROBE_LIMIT_S
        while pending and (left_s := deadline - time.monotonic()) > 0:
            for fd in wait_for(pending, [], left_s):
                peer, address = pending.pop(fd)
                with contextlib.suppress(OSError):
                    if peer.recv(len(token)) == token.encode():
                        found.append(address)
                        deadline = min(deadline, time.monotonic() + _PROBE_RUNNERS_UP_S)
    return found


def read_secret(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read(1 << 16).strip())
