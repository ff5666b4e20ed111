import errno
import io
import logging
import re
import sys
import threading
from types import SimpleNamespace

import pytest

from hchunk.support import progress

log = logging.getLogger("hchunk")


@pytest.fixture
def clock(monkeypatch):
    """The display's time passes only when a test says so."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    return clock


def test_a_busy_task_gets_a_line_within_every_five_seconds_but_not_one_for_each_record(clock, capsys):
    with progress.StderrDisplay():
        for second in range(20):
            clock.now = second
            log.info("second %d", second, extra={"task": "training", "done": second / 20})
    shown = capsys.readouterr()
    assert (shown.out, re.findall(r"second (\d+)", shown.err)) == ("", ["0", "4", "8", "12", "16"])


def test_a_beat_repeats_the_newest_state_of_a_task_until_it_is_done(clock, capsys):
    with progress.StderrDisplay() as display:
        for done in (0, 0.5, 1):
            log.info("round %d", 2 * done, extra={"task": "pruning", "done": done})
            clock.now += 7
            display.beat()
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
    with progress.StderrDisplay() as display:
        log.info("bpe", extra={"task": "making", "done": 0})
        clock.now += 9
        display.beat()
    shown = capsys.readouterr().err
    assert ("bpe (9 s)" in shown, "making:" in shown) == (True, False)


def test_a_silent_call_gets_a_heartbeat_that_ends_with_the_command(monkeypatch):
    written = threading.Event()

    class Stream(io.StringIO):
        def write(self, text):
            written.set()
            return super().write(text)

    monkeypatch.setattr(progress, "MAX_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    with progress.StderrDisplay() as display:
        assert written.wait(60)
    assert stream.getvalue().startswith("Still working (")
    assert not display._heartbeat.is_alive()


def test_a_full_disk_under_the_log_stops_nothing(monkeypatch):
    tried = []

    class Full(io.StringIO):
        def write(self, text):
            tried.append(text)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stderr", Full())
    with progress.StderrDisplay():
        log.info("first")
        log.warning("[red]\x1b[2J")
    assert "".join(tried) == "first\nWarning: [red]\\x1b[2J\n"


def test_a_notebook_keeps_the_bars_with_text_escaped_and_no_local_path(monkeypatch, tmp_path):
    outputs = []

    def show(shown, **_):
        outputs.append(shown._repr_mimebundle_((), ()))
        return SimpleNamespace(update=show)

    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr("IPython.display.display", show)
    with progress.showing_in_notebook():
        log.info("[red]<b>\x1b" + " long" * 50, extra={"task": f"scoring {tmp_path / 'hnet'}", "done": 1})
        log.info("Reading %s", tmp_path / "books")
    assert "Reading books" in outputs[-2]["text/html"]
    assert re.search(r"scoring hnet .*100%.*\[red\]&lt;b&gt;\\x1b", outputs[-1]["text/html"])
    assert "Reading" not in outputs[-1]["text/html"]
    assert tmp_path.parent.name not in str(outputs)
