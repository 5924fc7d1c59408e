"""Headless Chromium, driven over its debugging pipe. It can look up no name but localhost."""

import base64
import json
import os
import select

from harness import PATIENCE_S
from monitoring import watch
from rig import require

FLAGS = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--remote-debugging-pipe",
    "--no-first-run",
    "--hide-scrollbars",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--disable-sync",
    "--disable-extensions",
]


class Browser:
    """One page. `problems` holds every error and warning of its console."""

    def __init__(self, job):
        self.problems = []
        self._unread = b""
        self._serial = 0
        self._session = {}
        for name in ("commands", "answers"):
            os.mkfifo(job.folder / name)
        self._commands = os.open(job.folder / "commands", os.O_RDWR)
        self._answers = os.open(job.folder / "answers", os.O_RDWR)
        flags = [
            *FLAGS,
            f"--user-data-dir={job.folder}/profile",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        script = 'exec "$@" 3<commands 4>answers'
        command = ["sh", "-c", script, "sh", require("chromium"), *flags, "about:blank"]
        job.spawn("browser", command, {"HOME": job.folder})
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        self._call("Runtime.enable")
        self._call("Log.enable")

    def close(self):
        os.close(self._commands)
        os.close(self._answers)

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._answers], [], [], PATIENCE_S)[0], "Chromium is silent"
            self._unread += os.read(self._answers, 1 << 20)
        text, _, self._unread = self._unread.partition(b"\0")
        return json.loads(text)

    def _call(self, method, **params):
        self._serial += 1
        message = {"id": self._serial, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while (answer := self._read()).get("id") != self._serial:
            event, details = answer.get("method"), answer.get("params", {})
            if event in ("Runtime.exceptionThrown", "Runtime.consoleAPICalled") or (
                event == "Log.entryAdded" and details["entry"]["level"] in ("warning", "error")
            ):
                self.problems.append(details)
        assert "result" in answer, answer
        return answer["result"]

    def open(self, url):
        self._call("Page.navigate", url=url)

    def evaluate(self, expression):
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, field="textContent"):
        """That field of every element that matches."""
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => e.{field})")

    def wait(self, selector, condition, field="textContent"):
        return watch(lambda: self.each(selector, field), condition)

    def set_look(self, scheme, width=1280, height=900):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._call("Emulation.setEmulatedMedia", features=features)
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)

    def screenshot(self, path):
        width, height = self.evaluate("[innerWidth, document.body.scrollHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        shot = self._call("Page.captureScreenshot", captureBeyondViewport=True, clip=clip)
        path.write_bytes(base64.b64decode(shot["data"]))
