"""Progress in Jupyter and Colab, as bars that one output of the cell keeps up to date."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hchunk.report.display import escaped
from hchunk.support.local_paths import shareable
from hchunk.support.text import printable

log = logging.getLogger("hchunk")

SECONDS_BETWEEN_UPDATES = 0.25


@contextmanager
def showing_progress() -> Iterator[None]:
    """It does nothing outside a notebook, or if the logger "hchunk" has a level, as it has in a nested call."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")) or log.level:
        yield
        return
    bars = _Bars(log.getEffectiveLevel())
    log.setLevel(min(logging.INFO, bars.passes_from) or logging.DEBUG)
    log.addFilter(bars)
    try:
        yield
    finally:
        log.removeFilter(bars)
        log.setLevel(logging.NOTSET)
        bars.finish()


class _Bars(logging.Filter):
    """A filter, so that the user's own handlers get no record that they would not have got without the bars."""

    def __init__(self, passes_from: int) -> None:
        super().__init__()
        self.passes_from = passes_from
        self.tasks: dict[str, tuple[float, str]] = {}  # the share that is done, and the latest message
        self.status = ""
        self.output: Any = None
        self.last_shown = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.INFO:
            task, done = getattr(record, "task", ""), getattr(record, "done", 0)
            is_news = task not in self.tasks or done >= 1
            if task:
                self.tasks[task] = done, record.getMessage()
            self.status = "" if task else record.getMessage()
            if is_news or time.monotonic() - self.last_shown > SECONDS_BETWEEN_UPDATES:
                self._show()
        return record.levelno >= self.passes_from

    def finish(self) -> None:
        if self.output:
            self.status = ""
            self._show()

    def _show(self) -> None:
        from IPython.display import display

        tasks, status = shareable((self.tasks, self.status))
        rows = [
            f'{escaped(task)} <progress value="{done:.3f}"></progress> {done:.0%} {escaped(message)}'
            for task, (done, message) in tasks.items()
        ]
        lines = [f"{task}: {done:.0%} {message}" for task, (done, message) in tasks.items()]
        bundle = {
            "text/html": "".join(f"<div>{row}</div>" for row in [*rows, escaped(status)]),
            "text/plain": printable("\n".join([*lines, status]).strip()),
        }
        if self.output:
            self.output.update(bundle, raw=True)
        else:
            self.output = display(bundle, raw=True, display_id=True)
        self.last_shown = time.monotonic()
