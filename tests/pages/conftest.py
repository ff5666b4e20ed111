import os

import pytest

from tests.boundaries.browser import find_browser, started


@pytest.fixture(scope="package")
def chromium(tmp_path_factory):
    """One browser for all the tests."""
    if not (program := find_browser()):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("These tests need a browser: install Chromium or Chrome, or set CHROME_BIN to its program.")
    with started(program, tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    assert not chromium.seen("Runtime.exceptionThrown", "Log.entryAdded")
    requests = [event["request"]["url"] for event in chromium.seen("Network.requestWillBeSent")]
    assert len({url for url in requests if not url.startswith("data:")}) <= 1
