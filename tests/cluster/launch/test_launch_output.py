"""What pskv-launch prints, and where."""

import collections
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest

from harness import PATIENCE_S, wait_until
from launching import wait_for_lines


def python(script):
    return [sys.executable, "-c", script]


def start(cluster, words, **streams):
    command = ["pskv-launch", "-s", "1", "--http", "off", *words]
    return subprocess.Popen(command, env=cluster.environment({}), **streams)


def test_lines_keep_their_stream_order_and_bytes(cluster):
    script = r"""import os
rank = os.environ["DMLC_WORKER_ID"].encode()
text = b"".join(rank * 50 + b" %d\n" % i for i in range(5000)) + rank * 3000000
text += b"\n\n\xff\xfe\0 \x1epskv {}\r\nno newline"
with open(1, "wb") as out:
    out.write(text)
os.write(2, b"error\n")"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    launcher = start(cluster, ["-n", "2", *python(script)], **pipes)
    out, errors = launcher.communicate(timeout=PATIENCE_S)
    assert launcher.returncode == 0
    assert sorted(errors.splitlines()) == [b"[worker 0] error", b"[worker 1] error"]
    lines = out.split(b"\n")
    assert len(lines) == 2 * 5004 + 1
    for rank in (b"0", b"1"):
        prefix = b"[worker " + rank + b"] "
        expected = [rank * 50 + b" %d" % i for i in range(5000)]
        expected += [rank * 3000000, b"", b"\xff\xfe\0 \x1epskv {}\r", b"no newline"]
        assert [line[len(prefix) :] for line in lines if line.startswith(prefix)] == expected


def test_a_slow_reader_gets_whole_lines(cluster):
    count = 100000
    script = f"""import os, sys
sys.stdout.write((os.environ["DMLC_WORKER_ID"] * 98 + "\\n") * {count})"""
    launcher = start(cluster, ["-n", "2", *python(script)], stdout=subprocess.PIPE)
    with launcher.stdout as reader:
        out = b""
        for _ in range(2):
            out += reader.read(2 << 20)
            time.sleep(1)  # longer than an unfinished line is held
        out += reader.read()
    assert launcher.wait(PATIENCE_S) == 0
    expected = {b"[worker %d] " % rank + b"%d" % rank * 98: count for rank in range(2)}
    assert collections.Counter(out.splitlines()) == expected


def test_a_line_that_keeps_growing_appears(cluster):
    script = "import time\nwhile True: print(end='.'); time.sleep(0.02)"
    job = cluster.launch(python(script), workers=1)
    wait_for_lines(job["launcher"], "[worker 0] ...", 1)


def test_python_output_appears_while_the_worker_runs(cluster):
    script = "import time; print('whole'); print('part', end=''); time.sleep(600)"
    job = cluster.launch(python(script), workers=1, env={"PYTHONUNBUFFERED": None})
    wait_for_lines(job["launcher"], "[worker 0] whole\n[worker 0] part", 1)


def test_no_prefix_and_log_files(cluster):
    command = ["sh", "-c", 'echo "{\\"rank\\": $DMLC_WORKER_ID}"; echo note >&2']
    job = cluster.launch(command, flags=["--no-prefix", "--log-dir", "new/logs"])
    job.finish(quiet=False)
    assert sorted(job["launcher"].stdout.splitlines()) == ['{"rank": 0}', '{"rank": 1}']
    logs = job.folder / "new/logs"
    names = ["scheduler.log", "server-0.log", "worker-0.log", "worker-1.log"]
    assert sorted(os.listdir(logs)) == names
    assert sorted((logs / "worker-1.log").read_text().splitlines()) == ["note", '{"rank": 1}']


def test_a_closed_pipe_stops_the_job(cluster):
    launcher = start(cluster, ["-n", "2", "yes"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert launcher.stdout.readline().endswith(b"] y\n")
    launcher.stdout.close()
    assert launcher.wait(PATIENCE_S) == 128 + signal.SIGPIPE
    with launcher.stderr as errors:
        assert errors.read() == b"pskv-launch: stopped, as output cannot be written: Broken pipe\n"
    assert cluster.running() == {}


def test_a_full_disk_is_a_failure_even_for_the_last_line(cluster):
    with open("/dev/full", "wb") as full:
        launcher = start(cluster, ["-n", "1", "printf", "x"], stdout=full, stderr=subprocess.PIPE)
    assert b"No space left on device" in launcher.communicate(timeout=PATIENCE_S)[1]
    assert launcher.returncode == 1


def test_closed_standard_streams_are_harmless(cluster):
    command = ["sh", "-c", "pskv-launch -n 1 sh -c 'echo hello; exit 7' <&- >&- 2>&-"]
    assert cluster.alone(command)["worker 0"].wait() == 7


def test_a_stalled_reader_holds_up_workers_but_not_a_signal(cluster):
    launcher = start(cluster, ["-n", "1", "yes"], stdout=subprocess.PIPE)

    def written_bytes():
        [pid] = [pid for pid, env in cluster.running().items() if "PSKV_LOCAL_RANK" in env]
        with open(f"/proc/{pid}/io") as counters:
            return int(re.search(r"wchar: (\d+)", counters.read())[1])

    with launcher.stdout:
        launcher.stdout.read(1)
        history = []
        wait_until(
            lambda: history.append(written_bytes()) or history.count(history[-1]) > 15, "yes"
        )
        assert history[-1] < 16 << 20
        launcher.terminate()
        assert launcher.wait(PATIENCE_S) == 128 + signal.SIGTERM
    assert cluster.running() == {}


def screen(data):
    """The lines that a terminal would show."""
    rows, column = [""], 0
    for piece in re.findall(r"\x1b\[K|.|\n", data.decode()):
        if piece == "\n":
            rows.append("")
        elif piece == "\r":
            column = 0
        elif piece == "\x1b[K":
            rows[-1] = rows[-1][:column]
        else:
            rows[-1] = rows[-1][:column] + piece + rows[-1][column + 1 :]
            column += 1
    return rows


@pytest.mark.parametrize("frame", [r"\r%d%%", r"%d%%\r"])
def test_rank_0_draws_a_bar_on_a_terminal_below_the_others_lines(cluster, frame):
    script = f"""import os, time
def wait(name):
    while not os.path.exists("{cluster.folder}/flag-" + name):
        time.sleep(0.01)
if os.environ["DMLC_WORKER_ID"] == "0":
    os.write(2, b"%d columns\\n" % os.get_terminal_size(2).columns)
    os.write(2, b"{frame}" % 10)
    wait("line")
    os.write(2, b"{frame}" % 99)
    os.write(2, b"\\n")
else:
    wait("bar")
    print("terminal:", os.isatty(1))"""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    launcher = start(cluster, ["-n", "2", *python(script)], stdout=theirs, stderr=theirs)
    data = b""
    for text, flag in ((rb"10%", "bar"), (rb"False", "line"), (rb"99%\r*\n", "end")):
        while not re.search(text, data):
            data += os.read(ours, 4096)
        cluster.flags.set(flag)
    assert launcher.wait(PATIENCE_S) == 0
    os.close(ours)
    os.close(theirs)
    expected = ["[worker 0] 89 columns", "[worker 1] terminal: False", "[worker 0] 99%", ""]
    assert screen(data) == expected
