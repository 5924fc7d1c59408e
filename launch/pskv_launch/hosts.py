"""Reads hosts files in the dialects of MXNet, Open MPI, MPICH, DeepSpeed and Slurm."""

from __future__ import annotations

import codecs
import ipaddress
import re
from collections import Counter
from dataclasses import dataclass

from .errors import USAGE, LaunchError

MAX_HOSTS = 65536
_MAX_FILE_BYTES = 1 << 24
MAX_PORT = 65535
_SSH_PORT = 22
_PLAUSIBLE_SLOTS = 256

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]*")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]*")
_NUMBER = re.compile(r"[0-9]{1,9}")
_RANGES = re.compile(r"\[([0-9,-]*)\]")
_TOP_LEVEL_COMMA = re.compile(r",(?![^\[]*\])")
_FIELDS = ("slots", "max_slots", "port", "user")


@dataclass(frozen=True)
class Host:
    """An ssh destination, which need not be a network address."""

    name: str
    user: str | None = None
    port: int | None = None

    def __str__(self) -> str:
        if self.port is None:
            return self.name
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"


@dataclass(frozen=True)
class Entry:
    host: Host
    slots: int | None = None


def _quoted(text: str) -> str:
    return '"' + (text if text.isprintable() and text.isascii() else ascii(text)[1:-1])[:80] + '"'


def _number(text: str, after: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise ValueError(f'expected a number after "{after}", found {_quoted(text)}')
    return int(text)


def _expand_ranges(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        first, dash, last = part.partition("-")
        low = _number(first, "[")
        high = _number(last, f"{first}-") if dash else low
        if high < low or len(numbers) + high - low >= MAX_HOSTS:
            raise ValueError(f"the range {_quoted(part)} is backwards or too large")
        numbers += [str(number).zfill(len(first)) for number in range(low, high + 1)]
    return numbers


def expand(host_list: str) -> list[str]:
    """The names in a Slurm host list, such as "a,n[01-03,7]". Raises ValueError."""
    names: list[str] = []
    for item in _TOP_LEVEL_COMMA.split(host_list):
        expanded = [""]
        for index, piece in enumerate(_RANGES.split(item)):
            endings = _expand_ranges(piece) if index % 2 else [piece]
            if len(names) + len(expanded) * len(endings) > MAX_HOSTS:
                raise ValueError(f"{_quoted(host_list)} names over {MAX_HOSTS} hosts")
            expanded = [start + ending for start in expanded for ending in endings]
        names += expanded
    return names


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return bool(re.fullmatch(r"[0-9A-Fa-f:.]+(%[A-Za-z0-9_.-]+)?", text))


def split_port(text: str) -> tuple[str, int | None]:
    """Splits NAME, NAME:N, IPV6 or [IPV6]:N, and checks the name. Raises ValueError."""
    if _is_ipv6(text):
        return text, None
    bracketed = re.fullmatch(r"\[(.*)\](?::(.*))?", text)
    if bracketed and _is_ipv6(bracketed[1]):
        name, port = bracketed[1], bracketed[2]
    else:
        name, colon, rest = text.partition(":")
        port = rest if colon else None
        if not _NAME.fullmatch(name) or ":" in rest:
            raise ValueError(f"expected a host name or address, found {_quoted(text)}")
    return name, None if port is None else _number(port, f"{name}:")


def _fields(words: list[str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower().replace("-", "_")
        if not equals or key not in _FIELDS:
            hint = f"write slots={word}" if word.isdigit() else "each host needs a line of its own"
            raise ValueError(
                f"expected slots=N, max_slots=N, port=N or user=NAME, found {_quoted(word)}"
                + ("" if equals else f": {hint}")
            )
        if key in fields:
            raise ValueError(f'"{key}=" is given twice')
        fields[key] = value
    return fields


def _entry(word: str, fields: dict[str, str]) -> Entry:
    user, at, rest = word.rpartition("@")
    name, port = split_port(rest)
    if re.fullmatch(r"[0-9]+(\.[0-9]+){3}", name) and re.search(r"\b0[0-9]", name):
        raise ValueError(f"ssh would read {_quoted(name)} as octal: leave out the leading zeros")
    numbers = {key: _number(text, f"{key}=") for key, text in fields.items() if key != "user"}
    slots = numbers.get("slots", numbers.get("max_slots"))
    if port is not None and 0 < port <= _PLAUSIBLE_SLOTS and port != _SSH_PORT and slots is None:
        bare = word.rpartition(":")[0]
        raise ValueError(
            f'{_quoted(word)} is ambiguous: write "{bare} slots={port}" for {port} workers,'
            f' or "{bare} port={port}" for ssh port {port}'
        )
    if (port is not None and "port" in fields) or (at and "user" in fields):
        raise ValueError("the port or the user is given twice")
    port = numbers.get("port", port)
    if port is not None and not 0 < port <= MAX_PORT:
        raise ValueError(f"expected a port from 1 to {MAX_PORT}, found {port}")
    login = user if at else fields.get("user")
    if login is not None and not _USER.fullmatch(login):
        raise ValueError(f"expected a user name, found {_quoted(login)}")
    return Entry(Host(name, login, port), slots)


def _line(line: str) -> list[Entry]:
    words = re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()
    if not words:
        return []
    if counted := re.fullmatch(r"([^,\[]*[^,\[0-9][0-9]*),([0-9]+)", words[0]):
        name, count = counted.groups()
        raise ValueError(
            f'{_quoted(words[0])} is ambiguous: write "{name} slots={count}" for {count} workers,'
            " or each host on a line of its own"
        )
    fields = _fields(words[1:])
    return [_entry(word, fields) for word in expand(words[0])]


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Comments may be in any encoding. Files joined with cat have a BOM in the middle.
    return data.decode("utf-16" if wide else "utf-8", "replace").replace("\ufeff", "")


def parse(data: bytes, path: str) -> list[Entry]:
    """One entry for each time that a host is listed, in order."""
    entries: list[Entry] = []
    for number, line in enumerate(re.split(r"\r*\n|\r", _decode(data)), start=1):
        try:
            entries += _line(line)
            if len(entries) > MAX_HOSTS:
                raise ValueError(f"there are over {MAX_HOSTS} hosts")
        except ValueError as error:
            raise LaunchError(f"{path}:{number}: {error}", USAGE) from None
    if not entries:
        raise LaunchError(f"{path}: lists no hosts", USAGE)
    return entries


def read(path: str) -> list[Entry]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        hint = ": it must be a file with a host on each line" if re.search("[,:]", path) else ""
        raise LaunchError(f"cannot read hosts file {path}: {error.strerror}{hint}", USAGE) from None
    if len(data) > _MAX_FILE_BYTES:
        raise LaunchError(f"{path}: is too large to be a hosts file", USAGE)
    return parse(data, path)


def parse_one(text: str, option: str) -> Host:
    """A host given on the command line, where a number can only be a port."""
    try:
        return _entry(text, {"slots": "1"}).host
    except ValueError as error:
        raise LaunchError(f"{option}: {error}", USAGE) from None


def _dealt(entries: list[Entry]) -> list[Host]:
    """The lines, reordered so that no host comes again before the others have had their turn."""
    seen: Counter[Host] = Counter()
    turns = []
    for entry in entries:
        turns.append((seen[entry.host], entry.host))
        seen[entry.host] += 1
    return [host for _, host in sorted(turns, key=lambda pair: pair[0])]


def place(
    entries: list[Entry], server_entries: list[Entry] | None, workers: int, servers: int
) -> tuple[list[Host], list[Host]]:
    """The host of each worker and of each server, by rank."""
    server_lines = lines = _dealt(entries)
    if any(entry.slots is not None for entry in entries):
        slots = [1 if entry.slots is None else entry.slots for entry in entries]
        if workers > sum(slots):
            message = f"-n {workers} needs more slots than the {sum(slots)} in the hosts file"
            raise LaunchError(message, USAGE)
        worker_hosts: list[Host] = []
        for entry, count in zip(entries, slots):
            worker_hosts += [entry.host] * min(count, workers - len(worker_hosts))
        server_lines = list(dict.fromkeys(lines))
    else:
        # As in MXNet: the servers take lines in turn, and the workers go on from there.
        first = 0 if server_entries else servers % len(set(lines))
        worker_hosts = [lines[(first + rank) % len(lines)] for rank in range(workers)]
    if server_entries:
        server_lines = _dealt(server_entries)
    return worker_hosts, [server_lines[rank % len(server_lines)] for rank in range(servers)]
