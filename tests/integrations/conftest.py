import time

import pytest


@pytest.fixture
def clock(monkeypatch):
    """Make `time.sleep` return at once. The list's one item is the seconds that were asked for so far."""
    slept = [0]
    monkeypatch.setattr(time, "sleep", lambda seconds: slept.__setitem__(0, slept[0] + seconds))
    return slept
