"""Hosts files as people write them, and where processes are placed."""

import random

import pytest

from pskv_launch import hosts
from pskv_launch.errors import LaunchError
from pskv_launch.hosts import Entry, Host

A, B, C = Host("a"), Host("b"), Host("c")


def parse(text):
    return hosts.parse(text if isinstance(text, bytes) else text.encode(), "hosts")


@pytest.mark.parametrize(
    "text",
    [
        "a\nb\n",
        "a\nb",
        "a\r\nb\r\n",
        "a\r\r\nb\r\r\n",
        "a\rb\r",
        "\ufeffa\n\ufeffb\n",
        "# rack 1\n\n  a  # fast\n\t\nb#slow\n\n",
        "a\u00a0\nb\n",
        "a,b\n",
        "a\r\nb\r\n".encode("utf-16"),
        b"\xfe\xff" + "a\nb\n".encode("utf-16-be"),
        "a # caf\u00e9\nb\n".encode("latin-1"),
    ],
)
def test_the_same_two_hosts_however_the_file_was_saved(text):
    assert parse(text) == [Entry(A), Entry(B)]


@pytest.mark.parametrize(
    ("line", "host", "slots"),
    [
        ("gpu-1.example.org", Host("gpu-1.example.org"), None),
        ("10.0.100.0", Host("10.0.100.0"), None),
        ("192.0.2.7", Host("192.0.2.7"), None),
        ("ann@a", Host("a", "ann"), None),
        ("ann@example.org@a", Host("a", "ann@example.org"), None),
        ("a user=ann", Host("a", "ann"), None),
        ("a slots=4", A, 4),
        ("a\tSlots = 4", A, 4),
        ("a slots=0", A, 0),
        ("a max_slots=8", A, 8),
        ("a slots=2 max-slots=8", A, 2),
        ("a:22", Host("a", port=22), None),
        ("a:2222", Host("a", port=2222), None),
        ("a:4 slots=2", Host("a", port=4), 2),
        ("a port=4", Host("a", port=4), None),
        ("2001:db8::4", Host("2001:db8::4"), None),
        ("fe80::1%eth0", Host("fe80::1%eth0"), None),
        ("[::1]", Host("::1"), None),
        ("ann@[2001:db8::4]:2222 slots=3", Host("2001:db8::4", "ann", 2222), 3),
    ],
)
def test_one_line(line, host, slots):
    assert parse(line) == [Entry(host, slots)]


def test_slurm_ranges_keep_their_padding_and_multiply():
    names = [entry.host.name for entry in parse("a,n[08-10,7],r[0-1]b[1-2]")]
    assert names == ["a", "n08", "n09", "n10", "n7", "r0b1", "r0b2", "r1b1", "r1b2"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b slots=four", 'expected a number after "slots=", found "four"'),
        ("b slots=-1", 'expected a number after "slots=", found "-1"'),
        ("b slots=", 'expected a number after "slots=", found ""'),
        ("b:4", 'write "b slots=4" for 4 workers, or "b port=4" for ssh port 4'),
        ("[::1]:8", 'write "[::1] slots=8"'),
        ("b 4", "write slots=4"),
        ("b2,4", 'write "b2 slots=4" for 4 workers'),
        ("192.0.2.7,4", 'write "192.0.2.7 slots=4" for 4 workers'),
        ("192.0.2.010", 'ssh would read "192.0.2.010" as octal'),
        ("192.0.2.[08-10]", "leave out the leading zeros"),
        ("b c", "each host needs a line of its own"),
        ("b gpus=4", 'found "gpus=4"'),
        ("b slots=1 slots=2", '"slots=" is given twice'),
        ("b:2222 port=22", "given twice"),
        ("b:70000", "expected a port from 1 to 65535, found 70000"),
        ("b:0", "expected a port from 1 to 65535, found 0"),
        ("b:ssh", 'expected a number after "b:", found "ssh"'),
        ("-v", 'expected a host name or address, found "-v"'),
        ("ann@-v", 'expected a host name or address, found "-v"'),
        ("-v@b", 'expected a user name, found "-v"'),
        ("b user=-v", 'expected a user name, found "-v"'),
        ("$(b)", "expected a host name or address"),
        ("b\0", r'found "b\x00"'),
        ("2001:db8:::4", "expected a host name or address"),
        ("n[3-1]", "backwards"),
        ("n[1-999999999]", "too large"),
        ("n[1-999][1-999]", "over 65536 hosts"),
        ("n[1-3", "expected a host name or address"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(LaunchError) as error:
        parse(f"a\r\n\r\n{line}\r\n")
    assert str(error.value).startswith("hosts:3: ")
    assert message in str(error.value)


def test_a_file_without_hosts_is_refused(tmp_path):
    with pytest.raises(LaunchError, match="hosts: lists no hosts"):
        parse("# none\n\n")
    with pytest.raises(LaunchError, match=r"cannot read hosts file .*absent: No such file"):
        hosts.read(str(tmp_path / "absent"))


def test_no_text_crashes_the_reader_or_yields_an_option():
    pieces = [
        "a",
        "1",
        "22",
        "-",
        "@",
        ":",
        "::",
        "[",
        "]",
        ",",
        "=",
        " ",
        "%",
        "slots",
        "user",
        "\n",
    ]
    generator = random.Random(3)
    accepted = 0
    for _ in range(20000):
        try:
            entries = parse("".join(generator.choices(pieces, k=generator.randint(1, 8))))
        except LaunchError:
            continue
        accepted += 1
        for entry in entries:
            for word in (entry.host.name, entry.host.user or "ann"):
                assert word[0] != "-"
                assert not set(word) & set(" \n[],=")
    assert accepted > 500


@pytest.mark.parametrize(
    ("text", "counts", "workers", "servers"),
    [
        ("a\nb", (2, 2), [A, B], [A, B]),
        ("a\nb", (5, 2), [A, B, A, B, A], [A, B]),
        ("a\nb\nc", (2, 1), [B, C], [A]),
        ("a\na\nb", (3, 3), [B, A, A], [A, B, A]),
        # As PBS writes it: a line for each core.
        ("a\n" * 4 + "b\n" * 4, (8, 2), [A, B] * 4, [A, B]),
        ("a\n" * 4 + "b\n" * 4, (2, 2), [A, B], [A, B]),
        ("a\n" * 3 + "b\n", (2, 2), [A, B], [A, B]),
        ("a\n" * 3 + "b\n", (4, 1), [B, A, A, A], [A]),
        ("a slots=2\nb slots=4", (3, 3), [A, A, B], [A, B, A]),
        ("a slots=0\nb slots=2\nc", (3, 1), [B, B, C], [A]),
    ],
)
def test_placement(text, counts, workers, servers):
    assert hosts.place(parse(text), None, *counts) == (workers, servers)


def test_servers_from_their_own_file():
    assert hosts.place(parse("a\nb"), parse("c"), 2, 3) == ([A, B], [C, C, C])
    assert hosts.place(parse("a"), parse("b\nb\nc\nc"), 1, 2) == ([A], [B, C])
    assert hosts.place(parse("a"), parse("c slots=0"), 1, 1) == ([A], [C])


def test_more_workers_than_slots():
    with pytest.raises(LaunchError, match="-n 5 needs more slots than the 4"):
        hosts.place(parse("a slots=2\nb slots=2"), None, 5, 1)
