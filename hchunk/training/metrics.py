"""metrics.csv, with one row a step, and the loggers that get the same rows."""

import csv
import io
import logging
import os
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TextIO

from hchunk.errors import HchunkError
from hchunk.support.files import replacing, write_text

log = logging.getLogger("hchunk")

FILE = "metrics.csv"
# Notes that a user has added in another encoding are written back as they were.
ENCODING: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}
SMOOTHED_STEPS, SMOOTHED_SHARE = 50, 0.1
TAIL_BYTES = 2**14  # far more than one row


class StepRecord(NamedTuple):
    """The columns that every metrics.csv has. Each auxiliary loss adds one more."""

    step: int
    flops: int
    bytes_trained: int
    seconds: float
    schedule: float
    train_bits_per_byte: float
    bytes_per_unit: float
    validation_bits_per_byte: float | None


class Recent:
    """What an arm's latest rows say of it: a smoothed training loss, and the last validation score."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.validation: float | None = None
        self._rows: deque[Mapping[str, Any]] = deque(maxlen=SMOOTHED_STEPS)  # newest first
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        self._rows.appendleft(row)
        if (score := row.get("validation_bits_per_byte")) is not None:
            self.validation = score

    @property
    def loss(self) -> float:
        """The mean bits per byte of the last steps. Early on it takes fewer, since the loss then falls fast."""
        count = max(1, int(SMOOTHED_SHARE * self._rows[0]["step"]))
        return fmean(row["train_bits_per_byte"] for row in islice(self._rows, count))

    def __str__(self) -> str:
        row, validation = self._rows[0], "" if self.validation is None else f" ({self.validation:.3f} on validation)"
        return (
            f"step {row['step']:.0f}, {self.loss:.3f} bits per byte{validation}, "
            f"{row['bytes_per_unit']:.2f} bytes per unit"
        )


def _tensorboard(folder: Path, kept_steps: int) -> Any:
    from lightning_fabric.loggers.tensorboard import TensorBoardLogger

    return TensorBoardLogger(folder.parent / "tensorboard", name=folder.name, version="", purge_step=kept_steps + 1)


def _wandb(folder: Path, kept_steps: int) -> Any:
    wandb, loggers = import_module("wandb"), import_module("lightning.pytorch.loggers")
    run = folder.resolve().parent
    # The folder keeps the id, so that a resumed arm carries on its chart.
    id_file = run / "wandb" / f"{folder.name}.id"
    if not (kept_steps and id_file.exists() and re.fullmatch(b"[0-9a-f]{16}", id_file.read_bytes())):
        id_file.parent.mkdir(exist_ok=True)
        write_text(id_file, secrets.token_hex(8))
    project, name = os.environ.get("WANDB_PROJECT", "hchunk"), f"{run.name}/{folder.name}"
    started = wandb.init(project=project, group=run.name, name=name, dir=run, id=id_file.read_text(), resume="allow")
    return loggers.WandbLogger(experiment=started)


# For each logger: the packages that it needs, each with its alternatives, and the function that opens it for an arm.
LOGGERS: dict[str, tuple[list[list[str]], Callable[[Path, int], Any]]] = {
    "tensorboard": ([["tensorboardX", "tensorboard"]], _tensorboard),
    "wandb": ([["lightning"], ["wandb"]], _wandb),
}


def _installed(package: str) -> bool:
    """Whether the package is installed. A bare folder, such as a run's own tensorboard/, has a spec but no origin."""
    spec = find_spec(package)
    return spec is not None and spec.origin is not None


def check_loggers(names: Iterable[str]) -> None:
    """Raise `HchunkError` if a logger's packages are not installed."""
    for name in names:
        if missing := [choices[0] for choices in LOGGERS[name][0] if not any(map(_installed, choices))]:
            raise HchunkError(f"loggers: {name} needs more packages. Run: pip install {' '.join(missing)}")


class MetricsWriter:
    """Appends each step's row to an arm's metrics.csv, and sends it to the loggers."""

    def __init__(self, path: Path, kept_steps: int, loggers: list[Any]) -> None:
        """Drop the rows after the first `kept_steps`, since no checkpoint saved those steps."""
        self.path, self.loggers, self.columns = path, loggers, list(StepRecord._fields)
        self.file = self._rewritten(kept_steps)
        self.recent = Recent(rows := read_metrics(path.parent))
        if gap := about_gaps(rows, kept_steps):
            log.warning("%s: %s", path, gap)

    def record(self, row: StepRecord, auxiliary: dict[str, float]) -> None:
        values = row._asdict() | {f"{name}_loss": value for name, value in auxiliary.items()}
        if new := [column for column in values if column not in self.columns]:
            self.columns += new
            self.close()
            self.file = self._rewritten(row.step)
        csv.DictWriter(self.file, self.columns, lineterminator="\n").writerow(values)
        self.recent.add(values)
        for logger in self.loggers:
            logger.log_metrics({key: value for key, value in values.items() if value is not None}, row.step)

    def sync(self) -> None:
        """Force the rows to disk. Call it before saving the checkpoint that counts on them."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _rewritten(self, last_step: int) -> TextIO:
        """Keep the whole rows up to that step, with an empty cell under each new column, and open the file for more."""
        rows = [row for step, row in _whole_rows(self.path).items() if step <= last_step] if last_step else []
        self.columns = list(dict.fromkeys([*(rows[0] if rows else ()), *self.columns]))
        with replacing(self.path) as scratch, scratch.open("w", newline="", **ENCODING) as file:
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        return self.path.open("a", newline="", buffering=1, **ENCODING)


@contextmanager
def recording(folder: Path, kept_steps: int, loggers: Iterable[str]) -> Iterator[MetricsWriter]:
    """Open an arm's metrics.csv and its loggers, to carry on after step `kept_steps`."""
    from lightning_fabric.utilities.rank_zero import rank_zero_only  # It imports torch, which reading does not need.

    # Only a run's leader records. Fabric goes by the launcher's rank, and would mute a task that trains alone.
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    with ExitStack() as stack:
        opened = []
        for name in dict.fromkeys(loggers):
            opened.append(LOGGERS[name][1](folder, kept_steps))
            stack.push(partial(_close, opened[-1].experiment))
        yield stack.enter_context(closing(MetricsWriter(folder / FILE, kept_steps, opened)))


def _close(experiment: Any, error: type[BaseException] | None, *_: object) -> None:
    """Close a logger. W&B shows a run as a success unless it is told of the error or the signal that ended it."""
    if hasattr(experiment, "finish"):
        experiment.finish(exit_code=int(error is not None))
    else:
        experiment.close()


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """Return the figures of each step in an arm's metrics.csv, in order, without the empty cells.

    A missing file has no rows. Neither has a file that cannot be read, and a warning gives the cause.
    """
    try:
        return list(map(_figures, _whole_rows(folder / FILE).values()))
    except HchunkError as error:
        log.warning("%s", error)
        return []


def last_row(folder: Path) -> dict[str, float] | None:
    """Return the figures of an arm's last whole row, if it has one that can be read. It reads only the file's ends."""
    try:
        with (folder / FILE).open("rb") as file:
            header = file.readline()
            file.seek(max(len(header) - 1, os.fstat(file.fileno()).st_size - TAIL_BYTES))
            *_, row = _whole_rows(folder / FILE, header + file.read().partition(b"\n")[2]).values()
    except (OSError, ValueError, HchunkError):
        return None
    return _figures(row)


def about_gaps(rows: list[dict[str, float]], steps: int) -> str:
    """Return a warning of how many of the first `steps` have no row, or an empty string if all have one."""
    if lost := steps - sum(row["step"] <= steps for row in rows):
        return f"the rows of {lost:,} of {steps:,} steps are lost, so the curves lack them. No score depends on them."
    return ""


def _figures(row: dict[str, str]) -> dict[str, float]:
    """Return the numbers in hchunk's own columns. A user may have added others."""
    ours = (key for key, cell in row.items() if cell and (key in StepRecord._fields or key.endswith("_loss")))
    return {key: float(row[key]) for key in ours}


def _whole_rows(path: Path, content: bytes | None = None) -> dict[float, dict[str, str]]:
    """Return the rows by step, less any that a crash cut short or filled with NULs.

    Any other fault raises `HchunkError`, so that a file which cannot be read is neither plotted nor overwritten.
    `content` stands in for the whole file.
    """
    if content is None:
        content = path.read_bytes() if path.is_file() else b""
    text = content.decode(**ENCODING).removeprefix("\ufeff")
    # A last line with no end was cut, perhaps inside a number. But some spreadsheets end only the others, with CRLF.
    lines = io.StringIO(text if "\r" in text else text[: text.rfind("\n") + 1], newline="")
    separator = re.search(r"[,;\t]", text)
    table = csv.reader(
        ("" if "\0\0" in line else line for line in lines), delimiter=separator[0] if separator else ",", strict=True
    )
    required, rows = set(StepRecord._fields[:-1]), {}
    try:
        columns = next(filter(any, table), [])
        if columns and (missing := required - set(columns)):
            raise ValueError(f'there is no column "{min(missing)}"')
        for cells in filter(any, table):
            if len(cells) != len(columns):
                raise ValueError("it does not have one cell for each column")
            figures = _figures(row := dict(zip(columns, cells, strict=True)))
            if missing := required - set(figures):
                raise ValueError(f'its "{min(missing)}" is empty')
            rows[figures["step"]] = row
    except (csv.Error, ValueError) as error:
        raise HchunkError(
            f"{path}, line {table.line_num}: cannot be read ({error}). Save the file as CSV in UTF-8, with its columns "
            "and with decimal points, or move it away. Only the curves depend on it."
        ) from None
    return dict(sorted(rows.items()))
