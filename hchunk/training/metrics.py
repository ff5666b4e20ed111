"""metrics.csv, with one row a step, and the loggers that get the same rows."""

import csv
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from lightning_fabric.utilities.rank_zero import rank_zero_only

from hchunk.errors import HchunkError
from hchunk.files import write_text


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
    if not (kept_steps and id_file.exists()):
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

    def record(self, row: Row, auxiliary: dict[str, float]) -> None:
        values = row._asdict() | {f"{name}_loss": value for name, value in auxiliary.items()}
        if new := [column for column in values if column not in self.columns]:
            self.columns += new
            self.close()
            self.file = self._rewritten(None)
        csv.DictWriter(self.file, self.columns, lineterminator="\n").writerow(values)
        for logger in self.loggers:
            logger.log_metrics({key: value for key, value in values.items() if value is not None}, row.step)

    def secure(self) -> None:
        """The rows must be on the disk before the checkpoint that counts on them."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _rewritten(self, count: int | None) -> TextIO:
        """Keep the first `count` rows, with an empty cell under each column that is new, and open the file for more."""
        lines = self.path.read_text().splitlines() if self.path.exists() and count != 0 else []
        stored = lines[0].split(",") if lines else []
        self.columns = list(dict.fromkeys([*stored, *self.columns]))
        padded = [line + "," * (len(self.columns) - len(stored)) for line in lines[1:][:count]]
        write_text(self.path, "\n".join([",".join(self.columns), *padded, ""]))
        return self.path.open("a", newline="", buffering=1)


@contextmanager
def recording(folder: Path, kept_steps: int, loggers: Iterable[str]) -> Iterator[Metrics]:
    # Whoever records leads its run. Fabric goes by the launcher's rank, and would mute a task that trains alone.
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    with ExitStack() as stack:
        opened = [LOGGERS[name][1](folder, kept_steps) for name in dict.fromkeys(loggers)]
        for logger in opened:
            stack.callback(getattr(logger.experiment, "finish", None) or logger.experiment.close)
        yield stack.enter_context(closing(Metrics(folder / "metrics.csv", kept_steps, opened)))


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """Empty cells are left out."""
    with (folder / "metrics.csv").open(newline="") as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
