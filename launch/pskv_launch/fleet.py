"""The launcher's connections to its agents, and the one loop that serves them."""

from __future__ import annotations

import os
import pkgutil
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Callable

from . import machine, reaper
from .channel import NOISE_BYTES, Channel, Message, read_available, wait_for
from .console import Console
from .errors import LaunchError

# What a bare Python runs to become an agent. It has no character that a shell treats specially
# inside double quotes.
BOOTSTRAP = "import sys;exec(sys.stdin.buffer.readline())"
# An unused argument, for whoever reads `ps`.
AGENT_NAME = "pskv-agent"
LOCAL_AGENT = [sys.executable, "-I", "-S", "-c", BOOTSTRAP, AGENT_NAME]

_AGENT_MODULES = ("channel", "reaper", "machine", "accelerator", "agent")
_LOADER = """
import sys, types
if sys.version_info < (3, 9):
    sys.exit("pskv-launch needs Python 3.9 or later, and %s is older" % sys.executable)
package = sys.modules["pskv_launch"] = types.ModuleType("pskv_launch")
for name, source in sources:
    module = sys.modules["pskv_launch." + name] = types.ModuleType("pskv_launch." + name)
    module.__package__ = "pskv_launch"
    setattr(package, name, module)
    exec(compile(source, name + ".py", "exec"), vars(module))
package.agent.main()
"""
_PING_S = 1.0
_TICK_S = 0.1
_STOP_SILENCE_S = 3.5
# What ssh says when an sshd hangs up on it, as one does past MaxStartups. "UNKNOWN" is ssh's own
# proxy, which also ends when a jump host refuses the user: that login must not be repeated.
_HUNG_UP = re.compile(rb"Connection (closed|reset) by (?!UNKNOWN)\S+ port \d+")


def _agent_source() -> bytes:
    sources = [(name, pkgutil.get_data("pskv_launch", f"{name}.py")) for name in _AGENT_MODULES]
    return f"sources = {sources!r}; exec({_LOADER!r})\n".encode()


class Link:
    """One agent. A remote one is behind ssh, and each end gives up when the other is silent."""

    def __init__(self, host: str, argv: list[str], remote: bool) -> None:
        self.host = host
        self.remote = remote
        self.greeted = False
        self.lost = ""  # why the agent was lost, once it is
        self.reply: Message | None = None
        self.pong = 0
        self.redial_pauses: list[float] = []
        self.redial_at: float | None = None  # set while it waits between two tries
        self._argv = argv
        self.dial()

    def dial(self) -> None:
        argv, remote = self._argv, self.remote
        self.redial_at = None
        self.heard_at = time.monotonic()
        self._errors = b""
        self.errors_open = True
        try:
            # With no terminal and no askpass, not even a jump host can prompt.
            self._process = subprocess.Popen(
                argv,
                env={
                    **machine.environment(),
                    **({"SSH_ASKPASS_REQUIRE": "never"} if remote else {}),
                },
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=reaper.die_with_parent if remote else None,  # takes no lock
            )
        except OSError as error:
            raise LaunchError(f"cannot run {argv[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self.errors_fd = self._process.stderr.fileno()
        os.set_blocking(self.errors_fd, False)
        self.channel = Channel(self._process.stdout.fileno(), self._process.stdin.fileno())
        self.channel.unsent += _agent_source()

    def read_errors(self) -> None:
        data = read_available(self.errors_fd)
        self.errors_open = data != b""
        self._errors = (self._errors + (data or b""))[-NOISE_BYTES:]

    def on_end(self) -> None:
        """Plans another try, or gives what ssh or the remote shell said last as the reason."""
        # ssh closes its output first, and explains afterwards.
        for _ in range(3):
            if self.errors_open and wait_for([self.errors_fd], [], _TICK_S):
                self.read_errors()
        if not self.greeted and self.redial_pauses and _HUNG_UP.search(self._errors):
            self.redial_at = time.monotonic() + self.redial_pauses.pop(0)
            self.close()
            return
        lines = os.fsdecode(self._errors or self.channel.noise).splitlines()
        words = "; ".join([line.strip() for line in lines if line.strip()][-2:])
        self.lose(words or "it ended without a word")

    def lose(self, reason: str) -> None:
        what = "lost the connection to" if self.greeted else "cannot start on"
        self.lost = f"{what} {self.host}: {reason}"

    def close(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout, self._process.stderr):
            assert pipe
            pipe.close()
        try:
            self._process.wait(_TICK_S)
        except subprocess.TimeoutExpired:
            if self.remote:
                self._process.kill()
                self._process.wait()


class Fleet:
    """All the links, and the signals that the launcher has been sent."""

    def __init__(self, console: Console, patience_s: float) -> None:
        self.links: list[Link] = []
        self._signals: list[int] = []
        self._agent_terminated = False
        self.on_message: Callable[[Link, Message], None] = lambda _link, _message: None
        self._console = console
        self._patience_s = patience_s
        self._serial = 0
        self._pinged_at = self._pumped_at = time.monotonic()
        self._suspend = False
        self._wake_fd, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP):
            # nohup asks for SIGHUP to stay ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGTSTP:
            self._suspend = True
        else:
            self._signals.append(number)

    @property
    def signals(self) -> list[int]:
        """The signals so far. An agent's SIGTERM counts as the launcher's first, never a second."""
        return self._signals or ([signal.SIGTERM] if self._agent_terminated else [])

    def connect(self, host: str, argv: list[str], remote: bool) -> Link:
        self.links.append(Link(host, argv, remote))
        return self.links[-1]

    def _live(self) -> list[Link]:
        return [link for link in self.links if not link.lost and link.redial_at is None]

    def ping(self, link: Link, watchdog: bool = True) -> int:
        """Returns the serial number that the agent's pong will carry."""
        self._serial += 1
        patience_s = self._patience_s if link.remote and watchdog else None
        link.channel.send("ping", serial=self._serial, patience_s=patience_s)
        return self._serial

    def _ping_all(self, watchdog: bool = True) -> None:
        self._pinged_at = time.monotonic()
        for link in self._live():
            if link.greeted:
                self.ping(link, watchdog)

    def _receive(self, link: Link) -> None:
        for message in link.channel.receive():
            link.heard_at = time.monotonic()
            if message["op"] == "reply":
                if not link.greeted:
                    self.ping(link)
                link.greeted = True
                link.reply = message
            elif message["op"] == "pong":
                link.pong = message["serial"]
            elif message["op"] == "terminated":
                if link.remote and not self.signals:
                    self._console.note(f"the agent on {link.host} was sent SIGTERM")
                self._agent_terminated = True
            elif message["op"] == "leaving":
                link.lost = f"the agent on {link.host} ended the job: {message['reason']}"
            elif not link.lost:
                self.on_message(link, message)
        if link.channel.ended and not link.lost:
            link.on_end()

    def _watch(self, listening: bool) -> None:
        now = time.monotonic()
        # Time for which the launcher was suspended or not reading is not the agents' silence.
        deaf = not listening or now - self._pumped_at > 2 * _PING_S
        self._pumped_at = now
        for link in self._live():
            if deaf:
                link.heard_at = now
            elif link.remote and now - link.heard_at > self._patience_s:
                link.lose(f"no answer in {self._patience_s:g} s")
        if now - self._pinged_at > _PING_S:
            self._ping_all()

    def pump(self) -> None:
        """Waits briefly, and handles whatever has happened."""
        if self._suspend:
            self._suspend = False
            self._ping_all(watchdog=False)
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.signals:
            self._console.hurry()
        links = self._live()
        listening = not self._console.full()
        readers = [link.channel.read_fd for link in links if listening]
        readers += [link.errors_fd for link in links if link.errors_open]
        writers = [link.channel.write_fd for link in links if link.channel.unsent]
        ready = wait_for([self._wake_fd, *readers], writers, _TICK_S if listening else 0.01)
        if self._wake_fd in ready:
            read_available(self._wake_fd)
        for link in links:
            link.channel.flush()
            if link.errors_fd in ready:
                link.read_errors()
            if link.channel.read_fd in ready:
                self._receive(link)
        self._watch(listening)

    def wait_until(self, done: Callable[[], bool]) -> None:
        """Serves the links during start-up, when a signal or a lost host ends everything."""
        while True:
            if self.signals:
                raise interruption(self.signals[0])
            if done():
                break
            for link in self.links:
                if link.redial_at is not None and link.redial_at < time.monotonic():
                    link.dial()
            self.pump()
        fail_with(link.lost for link in self.links)

    def replies(self, links: list[Link]) -> dict[Link, Message]:
        self.wait_until(lambda: all(link.reply or link.lost for link in links))
        return {link: link.reply for link in links if link.reply}

    def ask(self, op: str, requests: Mapping[Link, Message]) -> dict[Link, Message]:
        """Sends each agent its request at once, and returns their replies."""
        for link, fields in requests.items():
            link.reply = None
            link.channel.send(op, **fields)
        return self.replies(list(requests))

    def stop(self) -> None:
        """Has every agent end what is left, and waits for those that still answer."""
        for link in self._live():
            link.channel.send("stop")
        while any(
            (link.greeted or not link.remote)
            and time.monotonic() - link.heard_at < _STOP_SILENCE_S * (1 if link.remote else 3)
            for link in self._live()
        ):
            self.pump()
        for link in self.links:
            link.close()


def interruption(number: int) -> LaunchError:
    return LaunchError(f"stopped by {signal.Signals(number).name}", 128 + number)


def fail_with(problems: Iterable[str], status: int = 1) -> None:
    """Raises one error with a line for each problem that is not empty, if there are any."""
    if message := "\n".join(filter(None, problems)):
        raise LaunchError(message, status)
