"""Results on standard output; progress and mistakes on standard error."""

import errno
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from hchunk.errors import HchunkError
from hchunk.model.plugins import registry
from hchunk.report.display import View, as_text, view
from hchunk.support.text import printable

SECONDS_BETWEEN_LINES = 3
MAX_SILENT_SECONDS = 4


class _Expendable:
    """A stream for progress, whose writes never fail: a run that has lost its terminal must still save its step."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):
                self._discard()

    def flush(self) -> None:
        """Each write has flushed."""

    def _discard(self) -> None:
        """The reader is gone for good. Any later write would fail too, and Python's last one sets the exit status."""
        ours = self.stream.fileno()
        with open(os.devnull, "w") as nowhere:
            for descriptor in [ours, *([1] if os.path.sameopenfile(ours, 1) else [])]:
                os.dup2(nowhere.fileno(), descriptor)


class Reporter(logging.Handler):
    """Shows the log. A record with `task` and `done` moves a bar, or with no terminal becomes an occasional line.

    A thread breaks any silence of MAX_SILENT_SECONDS, so a call that blocks needs no progress of its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(file=cast(TextIO, _Expendable(sys.stderr)), markup=False, highlight=False, emoji=False)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(12),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[state]}", markup=False),
            console=self.console,
            redirect_stdout=False,
        )
        self.tasks: dict[str, TaskID] = {}
        self.unfinished: tuple[str, float, str] | None = None  # the last record's task, share and message
        self.last_record = self.last_shown = time.monotonic()
        self.stopped = threading.Event()
        self.heartbeat = threading.Thread(target=self._break_silences, daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        task, done = printable(getattr(record, "task", "")), getattr(record, "done", 0)
        self.last_record, self.unfinished = time.monotonic(), (task, done, message) if task and done < 1 else None
        if not task:
            self._show_line(f"Warning: {message}" if record.levelno >= logging.WARNING else message)
            return
        if new := task not in self.tasks:
            self.tasks[task] = self.bars.add_task(task, total=1, state="")
        if new or self.console.is_terminal or self.last_record - self.last_shown > SECONDS_BETWEEN_LINES:
            self._show_task(task, done, message)

    def stop(self) -> None:
        """End the heartbeat and the bars. A command calls this before it streams results to the terminal."""
        self.stopped.set()
        self.heartbeat.join()
        if self.bars.live.is_started:
            self.bars.stop()

    def beat(self) -> None:
        """Show the task at hand again, with the seconds since its last record."""
        seconds = time.monotonic() - self.last_record
        if self.unfinished:
            task, done, message = self.unfinished
            self._show_task(task, done, f"{message} ({seconds:.0f} s)")
        else:
            self._show_line(f"Still working ({seconds:.0f} s)")

    def _break_silences(self) -> None:
        while not self.stopped.wait(self.last_shown + MAX_SILENT_SECONDS - time.monotonic()):
            self.acquire()
            try:
                if time.monotonic() - self.last_shown >= MAX_SILENT_SECONDS:
                    self.beat()
            finally:
                self.release()

    def _show_task(self, task: str, done: float, message: str) -> None:
        if self.console.is_terminal:
            self.last_shown = time.monotonic()
            self.bars.start()
            self.bars.update(self.tasks[task], completed=done, state=message)
        else:
            self._show_line(f"{task}: {done:4.0%}  {message}")

    def _show_line(self, line: str) -> None:
        self.last_shown = time.monotonic()
        self.console.print(line, soft_wrap=True)


@contextmanager
def session(plugins: Iterable[Path] | None = None) -> Iterator[Reporter]:
    """Load plug-ins and show progress. Turn a user's mistake into one message, and exit status 2."""
    log, reporter = logging.getLogger("hchunk"), Reporter()
    log.setLevel(logging.INFO)
    log.addHandler(reporter)
    reporter.heartbeat.start()
    try:
        try:
            for file in plugins or ():
                registry.load_file(file)
            yield reporter
        finally:
            log.removeHandler(reporter)
            reporter.stop()
    except BrokenPipeError:  # `| head` is no mistake; typer ends quietly.
        raise
    except (HchunkError, OSError) as error:
        if os.environ.get("HCHUNK_DEBUG", "") not in ("", "0") or registry.raised_by_plugin(error):
            print(printable("".join(traceback.format_exception(error))), file=sys.stderr)
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        raise SystemExit(2) from None


def show_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def show(parts: View) -> None:
    print(as_text(parts), end="")


def show_result(result: object, *, as_json: bool = False) -> None:
    if as_json:
        show_json(result)
    else:
        show(view(result))
