"""The agent: supervises one host's processes for the launcher, and outlives none of them.

The launcher sends this module and its imports to a bare Python, so a host needs no copy of them.
Each request is a method below. The end of the launcher's pipe means the same as "stop".
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import time
from fcntl import ioctl
from struct import pack
from typing import Any, Callable, NamedTuple

from . import accelerator, machine, reaper
from .channel import READ_BYTES, Channel, Message, read_available, wait_for

TERM_TO_KILL_S = 2.0
_BACKLOG_BYTES = 1 << 20
_UNFINISHED_S = 0.5
# About one buffer of stdio or of a terminal. A piece so large is cut from a longer write.
_BULK_BYTES = 4000
_VERSION_LIMIT_S = 8.0
_LINGER_S = 3.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stream(NamedTuple):
    name: str
    number: int
    may_block: bool


def _output_pair(columns: int) -> tuple[int, int]:
    """A pipe, or given a width, a terminal that passes bytes unchanged."""
    if not columns:
        return os.pipe()
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    ioctl(theirs, termios.TIOCSWINSZ, pack("4H", 24, columns, 0, 0))
    return ours, theirs


class Agent:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._environment = machine.environment()
        self._children: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        # A shell script dies of a signal at once, while the program that it runs goes on to save.
        # So its exit is held back until those in its process group that handle the signal end.
        self._handlers: dict[int, int] = {}
        self._held_exits: dict[int, int] = {}
        self._streams: dict[int, _Stream] = {}
        self._unfinished_since: dict[int, float] = {}
        self._listener: socket.socket | None = None
        self._claim: socket.socket | None = None
        self._token = ""
        self._scratch = ""
        self._give_up_at: float | None = None
        self._kill_at: float | None = None

    def prepare(self, directory: str, create: bool, variables: dict[str, str], path: str) -> None:
        """Enters the job's directory, and puts the launcher's PATH before this host's."""
        self._environment.update(variables)
        folders = path.split(":") + self._environment.get("PATH", os.defpath).split(":")
        self._environment["PATH"] = ":".join(dict.fromkeys(folders))
        try:
            directory = os.path.expanduser(directory)
            if create:
                os.makedirs(directory, exist_ok=True)
            os.chdir(directory)
        except OSError as error:
            self._reply(error=error.strerror)
            return
        # Workers note their close there, for later processes. A job runs without it too.
        self._environment.pop("PSKV_SCRATCH", None)
        with contextlib.suppress(OSError):
            self._environment["PSKV_SCRATCH"] = self._scratch_folder()
        self._environment["PWD"] = directory if os.path.isabs(directory) else os.getcwd()
        self._reply(
            directory=os.getcwd(),
            variable_names=list(self._environment),
            cores=len(os.sched_getaffinity(0)),
            cpu_quota=machine.cpu_quota(),
            identity=machine.identity(),
            addresses=machine.addresses(),
            ssh_connection=os.environ.get("SSH_CONNECTION", "").split(),
        )

    def find(self, programs: dict[str, list[str | None]], version_of: str) -> None:
        """Looks for each program in its list of folders, where None stands for the PATH."""
        path = self._environment["PATH"]
        found = {
            name: shutil.which(name, path=":".join(folder or path for folder in folders))
            for name, folders in programs.items()
        }
        program = found.get(version_of)
        self._reply(
            found=found,
            present=[name for name in programs if "/" in name and os.path.exists(name)],
            version=self._version(program) if program else None,
        )

    def _version(self, program: str) -> str:
        try:
            result = subprocess.run(
                [program, "--version"],
                env=self._environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_VERSION_LIMIT_S,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        return os.fsdecode(result.stdout).strip().rpartition("\n")[2]

    def listen(self, port: int, token: str) -> None:
        """Sends the token to whoever connects, so that hosts can learn which address works."""
        try:
            self._listener = machine.listen(port)
        except OSError as error:
            self._reply(error=os.strerror(error.errno or 0))
            return
        self._token = token
        self._reply(port=self._listener.getsockname()[1])

    def unlisten(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None
        self._reply()

    def probe(self, addresses: list[str], port: int, token: str, limit_s: float) -> None:
        self._reply(reached=machine.reachable(addresses, port, token, limit_s))

    def claim_port(self, ports: list[int]) -> None:
        """Keeps the first free one from other jobs, until this job ends."""
        for port in ports:
            with contextlib.suppress(OSError):
                port, self._claim = machine.claim_port(port)
                self._reply(port=port)
                return
        self._reply(port=None)

    def find_accelerator(self, program: str, variables: dict[str, str]) -> None:
        self._reply(found=accelerator.is_usable(program, {**self._environment, **variables}))

    def correct_name(self, peer: str) -> None:
        """Gives the interface toward the peer, if others cannot find this host by its name."""
        self._reply(interface=machine.interface_toward(peer) if machine.own_name_misleads() else "")

    def _scratch_folder(self) -> str:
        """A private folder that lasts as long as the job."""
        self._scratch = self._scratch or tempfile.mkdtemp(prefix="pskv-")
        return self._scratch

    def make_scratch(self) -> None:
        try:
            self._reply(path=self._scratch_folder())
        except OSError as error:
            self._reply(error=f"cannot make a folder for the scheduler's state: {error}")

    def provide_secret(self, secret: str) -> None:
        """Points PSKV_SECRET_FILE at a private copy, unless this host has that file too."""
        path = self._environment["PSKV_SECRET_FILE"]
        # A pipe can be read only once, and a link such as /dev/fd/3 by only some processes.
        lasting = os.path.isfile(path) and not path.startswith(("/dev/fd/", "/dev/std", "/proc/"))
        with contextlib.suppress(OSError):
            if lasting and machine.read_secret(path) == secret:
                self._reply()
                return
        try:
            descriptor, path = tempfile.mkstemp(dir=self._scratch_folder())
            with open(descriptor, "wb") as copy:
                copy.write(os.fsencode(secret))
            self._environment["PSKV_SECRET_FILE"] = path
            self._reply()
        except OSError as error:
            self._reply(error=str(error))

    def start(
        self,
        name: str,
        argv: list[str],
        variables: dict[str, str | None],
        columns: list[int],
        may_block: bool,
    ) -> None:
        """Starts a process in a session of its own. A variable that is None is removed."""
        merged = {**self._environment, **variables}
        pairs = [_output_pair(width) for width in columns]
        for number, (ours, _) in enumerate(pairs, start=1):
            os.set_blocking(ours, False)
            self._streams[ours] = _Stream(name, number, may_block)
        try:
            child = subprocess.Popen(
                argv,
                env={key: value for key, value in merged.items() if value is not None},
                stdout=pairs[0][1],
                stderr=pairs[1][1],
                start_new_session=True,
                preexec_fn=reaper.die_with_parent,  # safe, as the agent has one thread
            )
            self._children[child.pid] = (name, child)
        except OSError as error:
            text = f"cannot run {argv[0]}: {error.strerror}\n"
            self._channel.send("output", name=name, stream=2, data=text)
            self._channel.send("exit", name=name, status=126)
        finally:
            for _, theirs in pairs:
                os.close(theirs)

    def interrupt(self, name: str, number: int) -> None:
        if number in _STOP_SIGNALS:
            self._handlers.update(reaper.handlers_of(number))
        for pid, (child_name, _) in self._children.items():
            if child_name == name:
                with contextlib.suppress(OSError):
                    os.killpg(pid, number)

    def ping(self, serial: int, patience_s: float | None) -> None:
        """Answers after all that the services have written so far, and resets the watchdog."""
        self._give_up_at = None if patience_s is None else time.monotonic() + patience_s
        self._drain(lambda stream: not stream.may_block)
        self._channel.send("pong", serial=serial)

    def stop(self) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + TERM_TO_KILL_S
            reaper.signal_descendants(signal.SIGTERM)

    def _leave(self, reason: str) -> None:
        """Stops unasked. It tells the launcher first, which would blame the deaths that follow."""
        if self._kill_at is None:
            self._channel.send("leaving", reason=reason)
        self.stop()

    def _reply(self, **fields: Any) -> None:
        self._channel.send("reply", **fields)

    def _relay(self, fd: int) -> bool:
        data = read_available(fd)
        if data:
            name, number, _ = self._streams[fd]
            self._channel.send("output", name=name, stream=number, data=os.fsdecode(data))
            if b"\n" in data or len(data) >= _BULK_BYTES:
                self._unfinished_since.pop(fd, None)
            if not data.endswith(b"\n"):
                self._unfinished_since.setdefault(fd, time.monotonic())
        elif data is not None:
            self._report_unfinished(fd)
            del self._streams[fd]
            os.close(fd)
        return bool(data)

    def _report_unfinished(self, fd: int) -> None:
        if self._unfinished_since.pop(fd, None) is not None:
            name, number, _ = self._streams[fd]
            self._channel.send("unfinished", name=name, stream=number)

    def _watch_unfinished(self, readers: list[int]) -> None:
        """Reports lines that a process has left unfinished. Only the agent can tell those from
        lines that are still on their way."""
        due = time.monotonic() - _UNFINISHED_S
        for fd, since in list(self._unfinished_since.items()):
            if since < due and fd in readers and not self._relay(fd):
                self._report_unfinished(fd)

    def _drain(self, wanted: Callable[[_Stream], bool]) -> None:
        for fd in [fd for fd, stream in self._streams.items() if wanted(stream)]:
            # Bounded, as a grandchild may go on writing.
            for _ in range(_BACKLOG_BYTES // READ_BYTES):
                if not self._relay(fd):
                    break

    def _report(self, pid: int, status: int) -> None:
        name, child = self._children[pid]
        if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            self._channel.send("frozen", name=name, frozen=os.WIFSTOPPED(status))
            return
        handling = (each for each, group in self._handlers.items() if group == pid)
        if os.WIFSIGNALED(status) and any(map(reaper.status_of, handling)):
            self._held_exits[pid] = status
            return
        del self._children[pid]
        child.returncode = os.waitstatus_to_exitcode(status)
        self._drain(lambda stream: stream.name == name)
        self._channel.send("exit", name=name, status=child.returncode)

    def _reap(self) -> bool:
        """Reports what has ended or frozen, and says whether any descendant is left."""
        changes, self._held_exits = list(self._held_exits.items()), {}
        any_left = False
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                changes.append(change)
            any_left = True
        for pid, status in changes:
            if pid in self._children:
                self._report(pid, status)
        return any_left

    def _answer_probe(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            peer.send(self._token.encode())

    def _obey(self, request: Message) -> None:
        getattr(self, request.pop("op"))(**request)

    def _on_signals(self, numbers: set[int]) -> None:
        # Slurm sends SIGTERM to every process, and the workers need time to save.
        if signal.SIGTERM in numbers:
            self._handlers.update(reaper.handlers_of(signal.SIGTERM))
            self._channel.send("terminated")
        elif numbers & set(_STOP_SIGNALS):
            self._leave("it was sent a signal")

    def _serve(self, signals_fd: int) -> None:
        channel = self._channel
        # A slow reader holds up the workers' output, never the scheduler's or a server's.
        full = len(channel.unsent) > _BACKLOG_BYTES
        readers = [fd for fd, stream in self._streams.items() if not (full and stream.may_block)]
        readers += [signals_fd] if channel.ended else [signals_fd, channel.read_fd]
        readers += [self._listener.fileno()] if self._listener else []
        writers = [channel.write_fd] if channel.unsent else []
        ready = wait_for(readers, writers, 0.05 if self._unfinished_since else 0.25)
        overdue = self._give_up_at is not None and time.monotonic() > self._give_up_at
        channel.flush()
        for fd in ready.intersection(self._streams):
            self._relay(fd)
        self._watch_unfinished(readers)
        if self._listener and self._listener.fileno() in ready:
            self._answer_probe(self._listener)
        if signals_fd in ready:
            self._on_signals(set(os.read(signals_fd, READ_BYTES)))
        if channel.read_fd in ready:
            for request in channel.receive():
                self._obey(request)
        elif overdue:
            self._leave("it no longer heard from the launcher")
        if channel.ended:
            self.stop()

    def run(self) -> None:
        signals_fd, wake_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_fd, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_STOP_SIGNALS):
            signal.signal(number, lambda *_: None)
        self._reply()
        while self._kill_at is None or time.monotonic() < self._kill_at:
            self._serve(signals_fd)
            if not self._reap() and self._kill_at is not None:
                break
        reaper.kill_descendants()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._drain(lambda _: True)
        self._hand_over()

    def _hand_over(self) -> None:
        """Sends the last output for as long as the launcher is there, however slowly it reads."""
        channel = self._channel
        while channel.unsent and not channel.ended:
            if not wait_for([channel.read_fd], [channel.write_fd], _LINGER_S):
                return
            channel.receive()
            channel.flush()


def main() -> None:
    """Runs the agent under a parent process, which clears up even if the agent is killed."""
    channel = Channel(os.dup(0), os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reaper.adopt_orphans()
    agent = os.fork()
    if agent == 0:
        reaper.adopt_orphans()
        Agent(channel).run()
    else:
        os.waitpid(agent, 0)
        reaper.kill_descendants()
    sys.stderr.flush()
    os._exit(0)
