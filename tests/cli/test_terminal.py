import io
import logging
import re
import sys
import threading
from types import SimpleNamespace

import pytest

from hchunk.cli import terminal

log = logging.getLogger("hchunk")


@pytest.fixture
def clock(monkeypatch):
    """The reporter's time passes only when a test says so."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(terminal, "time", clock)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    return clock


def test_a_busy_task_gets_a_line_within_every_five_seconds_but_not_one_for_each_record(clock, capsys):
    with terminal.session():
        for second in range(20):
            clock.now = second
            log.info("second %d", second, extra={"task": "training", "done": second / 20})
    shown = capsys.readouterr()
    assert (shown.out, re.findall(r"second (\d+)", shown.err)) == ("", ["0", "4", "8", "12", "16"])


def test_a_beat_repeats_the_newest_state_of_a_task_until_it_is_done(clock, capsys):
    with terminal.session() as reporter:
        for done in (0, 0.5, 1):
            log.info("round %d", 2 * done, extra={"task": "pruning", "done": done})
            clock.now += 7
            reporter.beat()
    assert capsys.readouterr().err.splitlines() == [
        "pruning:   0%  round 0",
        "pruning:   0%  round 0 (7 s)",
        "pruning:  50%  round 1 (7 s)",
        "Still working (7 s)",
    ]


def test_in_a_terminal_a_beat_goes_on_the_bar(clock, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")  # The name before rich 14.
    monkeypatch.setenv("TERM", "xterm")
    with terminal.session() as reporter:
        log.info("bpe", extra={"task": "making", "done": 0})
        clock.now += 9
        reporter.beat()
    shown = capsys.readouterr().err
    assert ("bpe (9 s)" in shown, "making:" in shown) == (True, False)


def test_a_silent_call_gets_a_heartbeat_that_ends_with_the_command(monkeypatch):
    written = threading.Event()

    class Stream(io.StringIO):
        def write(self, text):
            written.set()
            return super().write(text)

    monkeypatch.setattr(terminal, "MAX_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    with terminal.session() as reporter:
        assert written.wait(60)
    assert stream.getvalue().startswith("Still working (")
    assert not reporter.heartbeat.is_alive()
