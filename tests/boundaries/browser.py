"""Find Chromium or Chrome, and drive it through its DevTools protocol, over a pair of pipes.

.ci/run imports this module before anything is installed, so it uses the standard library alone.
"""

import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

USUAL_PROGRAMS = [
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "/opt/google/chrome/chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
]
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--disable-smooth-scrolling",
    "--remote-debugging-pipe",
]
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "Home": 36}
KEY_CODES |= {"ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}
DESKTOP, PHONE = 1280, 390


def find_browser():
    """The program that CHROME_BIN names, or else the first of the usual ones. None if it does not exist."""
    programs = [os.environ["CHROME_BIN"]] if os.environ.get("CHROME_BIN") else USUAL_PROGRAMS
    return next(filter(None, map(shutil.which, programs)), None)


class Browser:
    def __init__(self, commands, answers):
        self.commands, self.answers, self.unread, self.events, self.session = commands, answers, b"", [], {}
        self.width = None
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.answers], [], [], 120)[0], "the browser does not answer"
            block = os.read(self.answers, 2**20)
            assert block, "the browser has ended"
            self.unread += block
        message, _, self.unread = self.unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **parameters):
        os.write(
            self.commands,
            json.dumps({"id": 1, "method": method, "params": parameters, **self.session}).encode() + b"\0",
        )
        while "id" not in (answer := self.receive()):
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def resize(self, width, height=900):
        self.width = width
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.settle()

    def settle(self):
        """Wait until the page has had its scroll and resize events."""
        self.run("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def open(self, page, width=DESKTOP):
        """`page` is a path or an address."""
        url = page if isinstance(page, str) else page.as_uri()
        if self.run("location.href") == url:  # That would be a reload, which keeps the view.
            self.open("about:blank", width)
        if width != self.width:
            self.resize(width)
        self.events.clear()
        self.send("Page.navigate", url=url)
        while not self.seen("Page.loadEventFired"):
            self.receive()

    def back(self):
        history = self.send("Page.getNavigationHistory")
        self.events.clear()
        self.send("Page.navigateToHistoryEntry", entryId=history["entries"][history["currentIndex"] - 1]["id"])
        while not self.seen("Page.frameStoppedLoading", "Page.navigatedWithinDocument"):
            self.receive()
        self.settle()

    def run(self, expression):
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def query(self, selector, expression):
        """The value of a JavaScript expression for each element `e` that the selector matches."""
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def box(self, selector):
        return self.query(selector, "e.getBoundingClientRect().toJSON()")[0]

    def hover(self, x, y):
        self.send("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def click(self, *places):
        """Press the mouse at the first place, drag it through the others, and let go."""
        self.hover(*places[0])
        steps = [("mousePressed", places[0]), *(("mouseMoved", at) for at in places[1:]), ("mouseReleased", places[-1])]
        for kind, (x, y) in steps:
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def touch(self, *places):
        """As `click`, with a finger."""
        for number, (x, y) in enumerate(places):
            kind = "touchMove" if number else "touchStart"
            self.send("Input.dispatchTouchEvent", type=kind, touchPoints=[{"x": x, "y": y}])
        self.send("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self.settle()

    def wheel(self, x, y, down):
        ended = "new Promise(done => addEventListener('scrollend', () => done(), {once: true}))"
        self.run(f"void (window.scrolled = {ended})")
        self.send("Input.dispatchMouseEvent", type="mouseWheel", x=x, y=y, deltaX=0, deltaY=down)
        self.run("scrolled")
        self.settle()

    def press(self, key, times=1):
        for kind in ("rawKeyDown", "keyUp") * times:
            self.send("Input.dispatchKeyEvent", type=kind, key=key, code=key, windowsVirtualKeyCode=KEY_CODES[key])


@contextmanager
def started(program, profile):
    (its_input, commands), (answers, its_output) = os.pipe(), os.pipe()
    # It reads descriptor 3, and writes 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *FLAGS]
    if os.geteuid() == 0:  # Chromium refuses to start its sandbox as root.
        command.append("--no-sandbox")
    with subprocess.Popen([*command, f"--user-data-dir={profile}"], stdin=its_input, stdout=its_output) as process:
        os.close(its_input)
        os.close(its_output)
        try:
            yield Browser(commands, answers)
        finally:
            process.terminate()
            os.close(commands)
            os.close(answers)
