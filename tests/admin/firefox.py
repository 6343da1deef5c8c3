"""Drives the system's Firefox over WebDriver BiDi. Playwright needs a Firefox build of its own."""

import json
import re
import shutil
from contextlib import contextmanager, suppress
from itertools import count

from websockets.sync.client import connect

from tests.support import services
from tests.support.processes import Process
from tests.support.waiting import wait_until


class FirefoxError(Exception):
    pass


class Firefox:
    def __init__(self, socket):
        self._socket, self._ids = socket, count()
        self._send("session.new", capabilities={})
        self._tab = self._send("browsingContext.create", type="tab")["context"]

    def open(self, url):
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, script):
        target = {"context": self._tab}
        answer = self._send("script.evaluate", expression=script, target=target, awaitPromise=False)
        if answer["type"] != "success":
            raise FirefoxError(answer)
        return answer["result"]

    def wait_for(self, text):
        def is_shown():
            script = "document.readyState == 'complete' ? document.body.innerText : ''"
            with suppress(FirefoxError):  # The page is being replaced.
                self._text = self.evaluate(script)["value"]
            return text in self._text

        self._text = ""
        with suppress(TimeoutError):
            wait_until(is_shown, "the page", timeout=30)
        assert text in self._text, self._text

    def click(self, selector, times=1):
        element = f"document.querySelector({selector!r})"
        node = self.evaluate(f"{element}.scrollIntoView({{block: 'center'}}), {element}")
        origin = {"type": "element", "element": {"sharedId": node["sharedId"]}}
        press = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}
        self._perform("pointer", [move, *press * times])

    def fill(self, name, text):
        field = f"document.querySelector('[name={name}]')"
        self.evaluate(f"{field}.focus(), {field}.select()")
        self._perform("key", [{"type": t, "value": c} for c in text for t in ("keyDown", "keyUp")])
        self.evaluate(f"{field}.blur()")  # An open list of suggestions would take the next click.

    def _perform(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send("input.performActions", context=self._tab, actions=[source])

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        answer = json.loads(self._socket.recv(120))
        if answer["type"] != "success":
            raise FirefoxError(answer)
        return answer["result"]


@contextmanager
def firefox(folder):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if not program:
        services.missing("There is no firefox on PATH.")
    (profile := folder / "profile").mkdir()
    options = ["--headless", "--no-remote", "--remote-debugging-port=0", "--profile", profile]
    process = Process([program, *options], folder / "firefox.log")
    try:
        address = re.search(r"ws://\S+", process.wait_for_log("BiDi listening").log)[0]
        with connect(f"{address}/session", proxy=None) as socket:
            yield Firefox(socket)
    finally:
        process.kill()
