import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.report.pages.browser import Browser

USUAL_PROGRAMS = [
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "/opt/google/chrome/chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
]


@pytest.fixture(scope="package")
def chromium():
    """One tab for all the tests, in the system's Chromium or Chrome. Playwright's own download is not needed."""
    programs = [os.environ["CHROME_BIN"]] if os.environ.get("CHROME_BIN") else USUAL_PROGRAMS
    if not (program := next(filter(None, map(shutil.which, programs)), None)):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("These tests need a browser: install Chromium or Chrome, or set CHROME_BIN to its program.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program,
            args=["--disable-gpu", "--disable-smooth-scrolling"],
            # A user's browser has scroll bars, and keeps a page alive for its Back button.
            ignore_default_args=["--hide-scrollbars", "--disable-back-forward-cache"],
            chromium_sandbox=os.geteuid() != 0,  # Chromium refuses to start its sandbox as root.
        )
        yield Browser(browser.new_page())
        browser.close()


@pytest.fixture
def browser(chromium):
    """The test fails if a page reports an error, or requests anything but itself."""
    chromium.errors.clear()
    yield chromium
    assert not chromium.errors
    assert len({url for url in chromium.requests if not url.startswith("data:")}) <= 1
