"""The ssh and rsync command lines. No text of the user's ever passes through a remote shell."""

from __future__ import annotations

import random
import re
import shlex
import sys

from .fleet import AGENT_NAME, BOOTSTRAP
from .hosts import Host
from .options import Options

_SHELL_VARIABLE = "RSYNC_PSKV_SHELL"
_BANNER_END = "pskv-rsync-begins"
_REDIALS = 10


def command(options: Options, host: Host) -> list[str]:
    # ssh keeps the first value that it is given, so the user cannot bring prompts back.
    argv = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "RemoteCommand=none"]
    port = host.port or options.ssh_port
    flags = {"-l": host.user, "-p": port, "-F": options.ssh_config, "-i": options.ssh_identity}
    for flag, value in [*flags.items(), *(("-o", option) for option in options.ssh_option)]:
        if value:
            argv += [flag, str(value)]
    return [*argv, "--", host.name]


def redial_pauses(num_hosts: int) -> list[float]:
    """Seconds before each new try of a connection that a busy sshd has dropped.

    By default sshd takes ten logins at a time, and a jump host gets those of all hosts at once.
    The pauses are random, so that the hosts do not come back together.
    """
    longest_s = max(8, num_hosts / 10)
    return [random.uniform(0, min(2**attempt, longest_s)) for attempt in range(_REDIALS)]


def agent_command(options: Options, host: Host) -> list[str]:
    """Starts the agent with words that sh, csh and fish all read alike."""
    # The launcher's own interpreter is the second choice: batch logins often have a bare PATH.
    pythons = "python3 " + (sys.executable if re.fullmatch(r"[\w/.+-]+", sys.executable) else "")
    script = (
        f"for p in {pythons}; do"
        ' $p -I -S -c "import sys;sys.exit(sys.hexversion<0x3090000)" 2>/dev/null &&'
        f' exec $p -I -S -c "{BOOTSTRAP}" {AGENT_NAME}; done;'
        " echo it has no python3 of version 3.9 or later >&2"
    )
    return [*command(options, host), f"exec /bin/sh -c '{script}'"]


def rsync_command(
    options: Options, host: Host, directory: str, pauses: list[float]
) -> tuple[list[str], dict[str, str]]:
    """The words and variables that copy the working directory to an absolute path on the host."""
    # rsync breaks on a login banner, so its remote shell is ssh with the banner cut off. The agent
    # has just logged in the same way, so a login that fails here is worth another try.
    shell = (
        f"shift; for pause in 0 {' '.join(f'{each:.2f}' for each in pauses)}; do sleep $pause;"
        f' {shlex.join(command(options, host))} "echo; echo {_BANNER_END}; exec $*" |'
        f' {{ while read -r line; do [ "$line" != {_BANNER_END} ] || {{ cat; exit 0; }}; done;'
        " exit 1; } && exit; done; exit 255"
    )
    rsh = f"/bin/sh -c 'eval \"${_SHELL_VARIABLE}\"' sh"
    argv = ["rsync", "-az", "--protect-args", "-e", rsh, "./", f"host:{directory}/"]
    return argv, {_SHELL_VARIABLE: shell, "SSH_ASKPASS_REQUIRE": "never"}
