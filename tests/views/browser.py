"""Headless Chromium, driven through the DevTools protocol on a pipe."""

import base64
import json
import os
import subprocess

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe --window-size=1300,1000"
).split()


class Browser:
    def __init__(self, program, profile):
        flags = [*_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._count, self._unread, self._page = 0, b"", {}
        self.events = []
        target = self._call("Target.createTarget", url="about:blank")["targetId"]
        self._page = {"sessionId": self._call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]}
        for domain in "Page", "Runtime", "Log", "Network":
            self._call(f"{domain}.enable")

    def close(self):
        self._process.stdin.close()
        self._process.wait(30)
        self._process.stdout.close()

    def open(self, path, width=1280, fragment=""):
        size = {"width": width, "height": 844 if width < 600 else 900, "deviceScaleFactor": 1, "mobile": width < 600}
        self._call("Emulation.setDeviceMetricsOverride", **size)
        # A change of the fragment alone would load nothing.
        for url in "about:blank", path.as_uri() + fragment:
            self.events.clear()
            self._call("Page.navigate", url=url)
            while not self.seen("Page.loadEventFired"):
                self._read()

    def use_scheme(self, scheme):
        self._call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._call("Page.captureScreenshot")["data"]))

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def run(self, expression):
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        """Of the elements that are in sight."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def boxes(self, selector):
        """Of the elements that are in sight, relative to the window."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"{found}.filter(e => e.checkVisibility()).map(e => e.getBoundingClientRect().toJSON())")

    def click(self, selector, text=""):
        """Scrolls only if the element is out of sight or covered."""
        x, y = self.run(f"""{{
            const found = [...document.querySelectorAll({json.dumps(selector)})]
                .find(e => e.checkVisibility() && e.textContent.includes({json.dumps(text)}));
            const centre = (box = found.getBoundingClientRect()) => [box.x + box.width / 2, box.y + box.height / 2];
            if (!found.contains(document.elementFromPoint(...centre()))) found.scrollIntoView({{block: "center"}});
            centre() }}""")
        self.click_at(x, y)

    def click_at(self, x, y):
        for kind in "mousePressed", "mouseReleased":
            self._call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, *keys):
        for key in keys:
            for kind in "keyDown", "keyUp":
                self._call("Input.dispatchKeyEvent", type=kind, key=key)

    def type(self, text):
        self._call("Input.insertText", text=text)

    def _call(self, method, **params):
        self._count += 1
        message = {"id": self._count, "method": method, "params": params, **self._page}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._read()).get("id") != self._count:
            pass
        assert "result" in answer, answer
        return answer["result"]

    def _read(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read(1 << 16)
            assert more, "Chromium has stopped."
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]
