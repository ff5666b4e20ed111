"""metrics.csv: one row a step."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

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


@contextmanager
def recording(folder: Path, kept_steps: int) -> Iterator[Callable[[Row], object]]:
    """Rows after the first `kept_steps` are dropped: they belong to steps that no checkpoint saved."""
    path = folder / "metrics.csv"
    kept = path.read_text().splitlines()[1 : kept_steps + 1] if path.exists() else []
    write_text(path, "\n".join([",".join(Row._fields), *kept, ""]))
    with path.open("a", newline="", buffering=1) as file:
        yield csv.writer(file, lineterminator="\n").writerow


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """Empty cells are left out."""
    with (folder / "metrics.csv").open(newline="") as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
