"""Drives headless Chromium through the DevTools protocol, over a pair of pipes."""

import contextlib
import json
import os
import select
import shutil
import subprocess

from tests.conftest import skip_outside_ci
from tests.deployments import TIMEOUT_SECONDS
from tests.report.test_browser import CHROMIUM_FLAGS

KEY_CODES = {"Tab": 9, "Enter": 13}


class Browser:
    """One tab. `events` holds every DevTools event received so far."""

    def __init__(self, process):
        self._process = process
        self._buffer = b""
        self._session = {}
        self._last_id = 0
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def call(self, method, **parameters):
        self._last_id += 1
        request = {"id": self._last_id, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._read_message()).get("id") != self._last_id:
            pass
        assert "result" in message, message
        return message["result"]

    @contextlib.contextmanager
    def expect_page_load(self):
        load_count = len(self.list_events("Page.loadEventFired"))
        yield
        while len(self.list_events("Page.loadEventFired")) == load_count:
            self._read_message()

    def open_url(self, url):
        with self.expect_page_load():
            self.call("Page.navigate", url=url)

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def set_width(self, width):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )

    def press_key(self, key):
        parameters = {"key": key, "code": key, "windowsVirtualKeyCode": KEY_CODES[key]}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" if key == "Enter" else "", **parameters)
        self.call("Input.dispatchKeyEvent", type="keyUp", **parameters)

    def tab_to(self, selector):
        """Press Tab until the focused element matches `selector`."""
        for _ in range(50):
            self.press_key("Tab")
            if self.evaluate(f"document.activeElement.matches({json.dumps(selector)})"):
                return
        raise AssertionError(f"Tab does not reach {selector}.")

    def list_events(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def _read_message(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], TIMEOUT_SECONDS)[0], (
                "Chromium does not respond"
            )
            chunk = os.read(self._process.stdout.fileno(), 2**20)
            assert chunk, "Chromium has exited"
            self._buffer += chunk
        encoded, self._buffer = self._buffer.split(b"\0", 1)
        message = json.loads(encoded)
        if "method" in message:
            self.events.append(message)
        return message


@contextlib.contextmanager
def open_browser(profile_directory):
    if not (chromium := shutil.which("chromium")):
        skip_outside_ci("needs chromium on PATH")
    flags = [flag for flag in CHROMIUM_FLAGS if flag != "--dump-dom"]
    flags += ["--remote-debugging-pipe", f"--user-data-dir={profile_directory}"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    # Chromium reads commands from descriptor 3, and writes to descriptor 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", chromium, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
