"""metrics.csv, with one row a step, and the loggers that get the same rows."""

import csv
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lightning_fabric.utilities.rank_zero import rank_zero_only

from hchunk.errors import HchunkError
from hchunk.support.files import replacing, write_text

log = logging.getLogger("hchunk")

FILE = "metrics.csv"


class Row(NamedTuple):
    step: int
    flops: int
    bytes_trained: int
    seconds: float
    schedule: float
    train_bits_per_byte: float
    bytes_per_unit: float
    validation_bits_per_byte: float | None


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


# For each logger: the packages that it needs, each with those that serve as well, and how an arm's is opened.
LOGGERS: dict[str, tuple[list[list[str]], Callable[[Path, int], Any]]] = {
    "tensorboard": ([["tensorboardX", "tensorboard"]], _tensorboard),
    "wandb": ([["lightning"], ["wandb"]], _wandb),
}


def _installed(package: str) -> bool:
    """A bare folder of that name, such as a run's own tensorboard/, has a spec too, but no origin."""
    spec = find_spec(package)
    return spec is not None and spec.origin is not None


def check_loggers(names: Iterable[str]) -> None:
    for name in names:
        if missing := [choices[0] for choices in LOGGERS[name][0] if not any(map(_installed, choices))]:
            raise HchunkError(f"loggers: {name} needs more packages. Run: pip install {' '.join(missing)}")


class Metrics:
    def __init__(self, path: Path, kept_steps: int, loggers: list[Any]) -> None:
        """Rows after the first `kept_steps` are dropped: they belong to steps that no checkpoint saved."""
        self.path, self.loggers, self.columns = path, loggers, list(Row._fields)
        self.file = self._rewritten(kept_steps)
        if gap := about_gaps(read_metrics(path.parent), kept_steps):
            log.warning("%s: %s", path, gap)

    def record(self, row: Row, auxiliary: dict[str, float]) -> None:
        values = row._asdict() | {f"{name}_loss": value for name, value in auxiliary.items()}
        if new := [column for column in values if column not in self.columns]:
            self.columns += new
            self.close()
            self.file = self._rewritten(row.step)
        csv.DictWriter(self.file, self.columns, lineterminator="\n").writerow(values)
        for logger in self.loggers:
            logger.log_metrics({key: value for key, value in values.items() if value is not None}, row.step)

    def secure(self) -> None:
        """The rows must be on the disk before the checkpoint that counts on them."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _rewritten(self, last_step: int) -> TextIO:
        """Keep the whole rows up to that step, with an empty cell under each new column, and open the file for more."""
        rows = [row for step, row in _whole_rows(self.path).items() if step <= last_step]
        self.columns = list(dict.fromkeys([*(rows[0] if rows else ()), *self.columns]))
        with replacing(self.path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        return self.path.open("a", newline="", buffering=1)


@contextmanager
def recording(folder: Path, kept_steps: int, loggers: Iterable[str]) -> Iterator[Metrics]:
    # Whoever records leads its run. Fabric goes by the launcher's rank, and would mute a task that trains alone.
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    with ExitStack() as stack:
        opened = [LOGGERS[name][1](folder, kept_steps) for name in dict.fromkeys(loggers)]
        for logger in opened:
            stack.callback(getattr(logger.experiment, "finish", None) or logger.experiment.close)
        yield stack.enter_context(closing(Metrics(folder / FILE, kept_steps, opened)))


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """The whole rows, in the order of their steps. Empty cells are left out, and a missing file has no rows."""
    return list(map(_figures, _whole_rows(folder / FILE).values()))


def about_gaps(rows: list[dict[str, float]], steps: int) -> str:
    """Say how many of the first `steps` have no row. Empty if all have one."""
    if lost := steps - sum(row["step"] <= steps for row in rows):
        return f"the rows of {lost:,} of {steps:,} steps are lost, so the curves lack them. No score depends on them."
    return ""


def _figures(row: dict[str, str]) -> dict[str, float]:
    """Any other column is the user's own. A spreadsheet may have written decimal commas."""
    ours = (key for key, cell in row.items() if cell and (key in Row._fields or key.endswith("_loss")))
    return {key: float(row[key].replace(",", ".")) for key in ours}


def _whole_rows(path: Path) -> dict[int, dict[str, str]]:
    """By step. A crash can cut the file anywhere or fill part of it with NULs, and a spreadsheet can save it again."""
    text = path.read_bytes().decode("utf-8-sig", "replace") if path.is_file() else ""
    # A last line with no end was cut, perhaps inside a number. But some spreadsheets end only the others, with CRLF.
    lines = (text if "\r" in text else text.rpartition("\n")[0]).splitlines()
    if not (lines and (separator := re.search(r"[,;\t]", lines[0]))):
        return {}
    rows: dict[int, dict[str, str]] = {}
    for line in lines[1:]:
        with suppress(csv.Error, ValueError):
            row = dict(zip(*csv.reader([lines[0], line], delimiter=separator[0]), strict=True))
            if (figures := _figures(row)).keys() >= set(Row._fields[:-1]):
                rows[int(row["step"])] = row | {key: row[key].replace(",", ".") for key in figures}
    return dict(sorted(rows.items()))
