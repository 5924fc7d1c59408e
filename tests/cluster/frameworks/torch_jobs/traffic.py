"""Counts the bytes of a worker that uses TCP."""

import contextlib
import os
import socket
import struct
from pathlib import Path

_ACKED_AND_RECEIVED = struct.Struct("120xQQ")  # in Linux's tcp_info


def sent_and_received():
    """By this process's TCP connections, as the kernel counts them."""
    counts = []
    for number in map(int, os.listdir("/proc/self/fd")):
        if not Path(f"/proc/self/fd/{number}").is_socket():
            continue
        with contextlib.suppress(OSError), socket.fromfd(number, socket.AF_INET, 1) as own:
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ACKED_AND_RECEIVED.size)
            counts.append(_ACKED_AND_RECEIVED.unpack(info))
    return [sum(column) for column in zip(*counts)]
