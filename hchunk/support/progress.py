"""Report progress, and show it in a terminal, a log file or a notebook.

Progress is an INFO record on the logger "hchunk" with two extra attributes: `task`, a name, and `done`, a share from 0
to 1. So it crosses from a worker to its parent like any other record. Each task is shown as one of rich's bars.
"""

import errno
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from hchunk.support.local_paths import shareable
from hchunk.support.text import printable

log = logging.getLogger("hchunk")

QUIET_SECONDS = 0.5  # between the records of a `Meter`
SECONDS_BETWEEN_UPDATES = 0.25  # of a notebook's output, or from a worker
SECONDS_BETWEEN_LINES = 3  # in a log file
MAX_SILENT_SECONDS = 4

Advance = Callable[[int], None]  # Takes the number of bytes, or other units, done since its last call.


class Meter:
    """Counts a task's bytes, or another `unit`, and logs its progress. A task that ends at once logs nothing."""

    def __init__(self, task: str, total: int, unit: str = "") -> None:
        self.task, self.total, self.unit, self.done = task, total, unit, 0
        self._last_logged, self._has_logged, self._lock = time.monotonic(), False, threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self.done += count
            if time.monotonic() - self._last_logged > QUIET_SECONDS:
                self._log(min(self.done / self.total, 1) if self.total else 0)

    def finish(self) -> None:
        if self._has_logged:
            self._log(1)

    def _log(self, share: float) -> None:
        self._last_logged, self._has_logged = time.monotonic(), True
        state = f"{self.done:,} of {self.total:,} {self.unit}" if self.unit else f"{self.done / 1e6:,.0f} MB"
        log.info(state, extra={"task": self.task, "done": share})


def is_news(record: logging.LogRecord) -> bool:
    """Return True for progress and warnings, and False for a line that only says what comes next."""
    return hasattr(record, "task") or record.levelno >= logging.WARNING


@contextmanager
def only_news() -> Iterator[None]:
    """Drop the plain lines that this thread logs in the block. It suits work that is repeated from the cache."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or is_news(record)

    log.filters = [passes, *log.filters]  # It goes first, since a notebook shows records from a filter.
    try:
        yield
    finally:
        log.filters = [other for other in log.filters if other is not passes]


class Display(logging.Handler):
    """Turns log records into bars and lines. A subclass says where they appear."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: dict[str, TaskID] = {}
        self._last_shown = time.monotonic()

    @cached_property
    def bars(self) -> Progress:
        stderr = cast(TextIO, _UnfailingStream(sys.stderr))
        return Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(12, table_column=Column(no_wrap=True)),
            TaskProgressColumn(),
            TimeRemainingColumn(table_column=Column(no_wrap=True)),
            TextColumn("{task.fields[state]}", markup=False, table_column=Column()),  # Only this column wraps.
            console=Console(file=stderr, markup=False, highlight=False, emoji=False, force_jupyter=False),
            redirect_stdout=False,
        )

    def _move_bar(self, task: str, done: float, message: str) -> bool:
        """Update the task's bar, and return whether the task is new."""
        if is_new := task not in self._tasks:
            self._tasks[task] = self.bars.add_task(task, total=1, state="")
        self.bars.update(self._tasks[task], completed=done, state=message)
        return is_new


class StderrDisplay(Display):
    """Shows the log on standard error, during a `with` block. Without a terminal, a bar is an occasional line.

    A thread breaks any silence of MAX_SILENT_SECONDS, so a call that blocks needs no progress of its own.
    """

    def __enter__(self) -> "StderrDisplay":
        self._unfinished: tuple[str, float, str] | None = None  # the last record's task, share and message
        self._last_record, self._stopped = time.monotonic(), threading.Event()
        self._heartbeat = threading.Thread(target=self._break_silences, daemon=True)
        self._heartbeat.start()
        log.setLevel(logging.INFO)
        log.addHandler(self)
        return self

    def __exit__(self, *error: object) -> None:
        log.removeHandler(self)
        self.stop()

    def emit(self, record: logging.LogRecord) -> None:
        task, done, message = _parts(record)
        self._last_record, self._unfinished = time.monotonic(), (task, done, message) if task and done < 1 else None
        if task:
            self._show_task(task, done, message)
        else:
            self._show_line(f"Warning: {message}" if record.levelno >= logging.WARNING else message)

    def stop(self) -> None:
        """End the heartbeat and the bars. A command calls this before it streams results to the terminal."""
        self._stopped.set()
        self._heartbeat.join()
        if self.bars.live.is_started:
            self.bars.stop()

    def beat(self) -> None:
        """Show the unfinished task again, or else "Still working", with the seconds since the last record."""
        seconds = time.monotonic() - self._last_record
        if self._unfinished:
            task, done, message = self._unfinished
            self._show_task(task, done, f"{message} ({seconds:.0f} s)", at_once=True)
        else:
            self._show_line(f"Still working ({seconds:.0f} s)")

    def _break_silences(self) -> None:
        assert self.lock  # The logging handler's lock keeps a heartbeat from interrupting `emit`.
        while not self._stopped.wait(self._last_shown + MAX_SILENT_SECONDS - time.monotonic()):
            with self.lock:
                if time.monotonic() - self._last_shown >= MAX_SILENT_SECONDS:
                    self.beat()

    def _show_task(self, task: str, done: float, message: str, *, at_once: bool = False) -> None:
        is_new = self._move_bar(task, done, message)
        if self.bars.console.is_terminal:
            self._last_shown = time.monotonic()
            self.bars.start()
        elif at_once or is_new or time.monotonic() - self._last_shown > SECONDS_BETWEEN_LINES:
            self._show_line(f"{task}: {done:4.0%}  {message}")

    def _show_line(self, line: str) -> None:
        self._last_shown = time.monotonic()
        self.bars.console.print(line, soft_wrap=True)


class _NotebookDisplay(Display):
    """Shows the bars and the latest line in one output of the cell, with no local paths, since notebooks are shared.

    rich's own live display would need ipywidgets, and would leave nothing in the saved notebook.
    """

    _output: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        task, done, message = shareable(_parts(record))
        is_new = bool(task) and self._move_bar(task, done, message)
        if not task or is_new or done >= 1 or time.monotonic() - self._last_shown > SECONDS_BETWEEN_UPDATES:
            self._show("" if task else message)

    def stop(self) -> None:
        if self._output:
            self._show("")

    def _show(self, line: str) -> None:
        from IPython.display import display

        grid = Table.grid()
        grid.add_row(self.bars.get_renderable())
        grid.add_row(Text(line))
        if self._output:
            self._output.update(grid)
        else:
            self._output = display(grid, display_id=True)
        self._last_shown = time.monotonic()


@contextmanager
def showing_in_notebook() -> Iterator[None]:
    """Show progress in Jupyter or Colab, unless the logger "hchunk" has a level, as it has in a nested call."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")) or log.level:
        yield
        return
    display, users_level = _NotebookDisplay(), log.getEffectiveLevel()

    def show(record: logging.LogRecord) -> bool:
        """A filter, so that the user's own handlers get only the records that their level asks for."""
        if record.levelno == logging.INFO:
            display.handle(record)
        return record.levelno >= users_level

    log.setLevel(min(logging.INFO, users_level) or logging.DEBUG)
    log.addFilter(show)
    try:
        yield
    finally:
        log.removeFilter(show)
        log.setLevel(logging.NOTSET)
        display.stop()


def _parts(record: logging.LogRecord) -> tuple[str, float, str]:
    """Return a record's task, share and message, safe to print. The task is "" for a plain message."""
    return printable(getattr(record, "task", "")), getattr(record, "done", 0), printable(record.getMessage())


class _UnfailingStream:
    """Wraps a stream so that writes never fail: a run that has lost its terminal must still save its step."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):
                self._redirect_to_null()

    def flush(self) -> None:
        """Do nothing, since each write has flushed."""

    def _redirect_to_null(self) -> None:
        """Discard all later output. The reader is gone, and a failed flush at exit would change the exit status."""
        ours = self._stream.fileno()
        with open(os.devnull, "w") as nowhere:
            for descriptor in [ours, *([1] if os.path.sameopenfile(ours, 1) else [])]:
                os.dup2(nowhere.fileno(), descriptor)
