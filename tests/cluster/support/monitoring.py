"""What the tests of monitoring share: asking the endpoint, and a worker that trains until told."""

import contextlib
import http.client
import json
import re
import subprocess
import time
import urllib.parse

import numpy as np

from harness import wait_until

PATHS = ["/", "/app.js", "/status", "/keys", "/history", "/metrics"]
HOSTILE = [
    '<script>document.title="owned"</script><img src=x onerror=alert(1)>',
    'it\'s "quoted" \\ {a="b"}',
    "line\npskv-scheduler: error: forged\r\x1b[2J",
    "\U0001f680 模型",
]
SAMPLE = re.compile(r'(\w+)(?:\{((?:\w+="(?:[^"\\\n]|\\["\\n])*",?)+)\})? (\S+)')


class Endpoint:
    def __init__(self, url, token=None, tls=None):
        self.url = url
        parts = urllib.parse.urlsplit(url)
        self.address = (parts.hostname, parts.port)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._tls = tls

    @classmethod
    def of(cls, job, **options):
        """Of a job whose scheduler was started by hand."""
        [event] = wait_until(lambda: job.events("listening"), "the scheduler to listen")
        return cls(event["http"], **options)

    def connect(self):
        if self._tls:
            return http.client.HTTPSConnection(*self.address, timeout=60, context=self._tls)
        return http.client.HTTPConnection(*self.address, timeout=60)

    def request(self, path, method="GET", body=None, **headers):
        """The response, with its body as `text`."""
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, {**self._headers, **headers})
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def text(self, path):
        response = self.request(path)
        assert response.status == 200, response.text
        return response.text

    def json(self, path):
        return json.loads(self.text(path), parse_constant=_refuse_constant)

    def status(self):
        return self.json("/status")

    def wait(self, condition, path="/status"):
        return watch(lambda: self.json(path), condition)


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def watch(get, condition, timeout_s=60):
    """The first answer of `get` that meets the condition."""
    deadline = time.monotonic() + timeout_s
    while not condition(answer := get()):
        assert time.monotonic() < deadline, f"the last answer was {answer}"
        time.sleep(0.1)
    return answer


def read_metrics(text):
    """{name: [(labels, value)]}. Every line must be well formed."""
    found = {}
    for line in text.split("\n")[:-1]:
        if not line.startswith(("# HELP ", "# TYPE ")):
            name, labels, value = SAMPLE.fullmatch(line).groups()
            pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*")', labels or "")
            labels = {label: json.loads(quoted, strict=False) for label, quoted in pairs}
            found.setdefault(name, []).append((labels, float(value)))
    return found


def values(metrics, name):
    return [value for _, value in metrics[f"pskv_{name}"]]


def status_command(cluster, *words, **env):
    command = ["pskv-scheduler", "status", *words]
    return subprocess.run(command, env=cluster.environment(env), capture_output=True, text=True)


def blame(status):
    """Such as ("slow_link", "server 1"), or ("healthy", None)."""
    culprit = status["culprit"]
    return status["finding"], culprit and f"{culprit['role']} {culprit['rank']}"


def summary(job):
    [event] = job.events("summary")
    return event["text"].splitlines()


def trainer(flags, size=1000, pause_s=lambda rank: 0.05, fused=True, **init_options):
    """A worker that trains until the flag "stop" is set, and returns its number of steps."""

    def worker(kv):
        value = np.ones(size, np.float32)
        kv.init("w", value, **init_options)
        steps = 0
        while not flags.is_set("stop"):
            time.sleep(pause_s(kv.rank))
            if fused:
                kv.pushpull("w", value)
            else:
                kv.push("w", value)
                kv.pull("w")
            steps += 1
            kv.report(loss=1 / steps)
        return steps

    return worker
