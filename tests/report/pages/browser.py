"""What the tests do with a page in Playwright. The mouse and the finger go to coordinates, as a user's do."""

import json

DESKTOP, PHONE = 1280, 390
HEIGHT = 900
OWN_TEXT = ".layer:not(.beneath)"


class Browser:
    """One tab. It records the errors of every page that it shows, and the URLs that the last one requested."""

    def __init__(self, tab):
        self.tab, self.errors, self.requests = tab, [], set()
        tab.on("pageerror", lambda error: self.errors.append(error.message))
        tab.on("console", lambda message: self.errors.append(message.text))
        tab.on("request", lambda request: self.requests.add(request.url))

    def open(self, page, width=DESKTOP):
        """`page` is a path or a URL."""
        url = page if isinstance(page, str) else page.as_uri()
        if self.tab.url == url:  # Going there would be a reload, which keeps the view.
            self.tab.goto("about:blank")
        if self.tab.viewport_size != {"width": width, "height": HEIGHT}:
            self.resize(width)
        self.requests.clear()
        self.tab.goto(url)

    def back(self):
        self.requests.clear()
        self.tab.go_back(wait_until="commit")
        self.tab.wait_for_function("() => document.readyState == 'complete'")
        self.settle()

    def resize(self, width):
        self.tab.set_viewport_size({"width": width, "height": HEIGHT})
        self.settle()

    def settle(self):
        """Wait until the page has had its scroll and resize events."""
        self.run("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def run(self, expression):
        return self.tab.evaluate(expression)

    def query(self, selector, expression):
        """Evaluate a JavaScript expression for each element `e` that the selector matches."""
        return self.run(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def box(self, selector):
        return self.query(selector, "e.getBoundingClientRect().toJSON()")[0]

    def hover(self, x, y):
        self.tab.mouse.move(x, y)

    def click(self, *places):
        """Press the mouse at the first place, drag it through the others, and let go."""
        self.hover(*places[0])
        self.tab.mouse.down()
        for place in places[1:]:
            self.hover(*place)
        self.tab.mouse.up()

    def touch(self, *places):
        """Do as `click` does, with a finger. Playwright's own touchscreen can tap, but not drag."""
        session = self.tab.context.new_cdp_session(self.tab)
        for number, (x, y) in enumerate(places):
            kind = "touchMove" if number else "touchStart"
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        self.settle()

    def wheel(self, down):
        """Turn the wheel where the mouse lies, and wait for the scrolling to end."""
        self.run("window.scrolled = false; addEventListener('scrollend', () => window.scrolled = true, {once: true})")
        self.tab.mouse.wheel(0, down)
        self.tab.wait_for_function("() => window.scrolled")
        self.settle()

    def press(self, key, times=1):
        for _ in range(times):
            self.tab.keyboard.press(key)


def boxes(browser, selector):
    return browser.query(
        f"{selector}[data-start]", "({...e.getBoundingClientRect().toJSON(), start: +e.dataset.start})"
    )


def starts(browser, selector):
    return sorted({box["start"] for box in boxes(browser, selector)})


def middle(box, share=0.5):
    return box["left"] + share * box["width"], (box["top"] + box["bottom"]) / 2


def place_of(browser, text, layer=OWN_TEXT):
    """Where the browser itself has put the first such text."""
    return browser.run(f"""(text => {{
        const walker = document.createTreeWalker(document.querySelector({json.dumps(layer)}), NodeFilter.SHOW_TEXT);
        while (walker.nextNode() && !walker.currentNode.data.includes(text));
        const range = new Range(), at = walker.currentNode.data.indexOf(text);
        range.setStart(walker.currentNode, at);
        range.setEnd(walker.currentNode, at + text.length);
        return range.getBoundingClientRect().toJSON();
    }})({json.dumps(text)})""")


def choose(browser, selector, *keys):
    browser.run(f"document.querySelector('{selector}').focus({{preventScroll: true}})")
    for key in keys:
        browser.press(key)
