"""Turns `KEY=A,B,C` and a file of trials into the overrides of each point."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from hchunk.config.loading import as_override, read_yaml
from hchunk.errors import HchunkError
from hchunk.files import PathLike

MAX_POINTS = 4096

# A quote opens a text only where YAML would take it so: `bob's.txt` has none.
_TOKEN = re.compile(r"""(?:^|(?<=[\[{,:\s]))(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|.""", re.DOTALL)


@dataclass(frozen=True)
class Choice:
    """One point of a grid, before it meets the config."""

    overrides: list[str]
    varied: list[str]  # the overrides that name the point: those of the swept keys, and `trial=N`

    def __str__(self) -> str:
        return " ".join(self.varied)


def choices(grid: Sequence[str], trials: PathLike | Iterable[Mapping[str, Any]] | None) -> list[Choice]:
    """Each trial with each combination of values. The last key varies fastest."""
    axes: dict[str, list[str]] = {}
    for entry in grid:
        key, equals, text = entry.partition("=")
        if not (key and equals):
            raise HchunkError(f'"{entry}": write a swept key as KEY=A,B,C with no spaces, such as seed=0,1,2.')
        if key in axes:
            raise HchunkError(f"{key}: is given twice. List all its values at once, as in {key}=A,B,C.")
        axes[key] = list(dict.fromkeys(_values(entry, text)))
    swept = [key for key, values in axes.items() if len(values) > 1]
    listed = _trials(trials, swept) if trials is not None else [Choice([], [])]
    if (count := len(listed) * math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise HchunkError(f"This sweep has {count:,} points, over the limit of {MAX_POINTS:,}.")
    found = []
    for trial, values in product(listed, product(*axes.values())):
        own = {key: f"{key}={value}" for key, value in zip(axes, values, strict=True)}
        found.append(Choice([*own.values(), *trial.overrides], [*trial.varied, *(own[key] for key in swept)]))
    return found


def _values(entry: str, text: str) -> list[str]:
    values = [value.strip() for value in _split(text)]
    if len(values) > 1 and not all(values):
        raise HchunkError(f'"{entry}": a value is empty. Leave no space after a comma, and write nothing as null.')
    return values if len(values) > 1 else [text]


def _split(text: str) -> Iterator[str]:
    """Split at each comma outside brackets and quotes."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "," and depth <= 0:
            yield text[start : token.start()]
            start = token.end()
    yield text[start:]


def _trials(given: PathLike | Iterable[Mapping[str, Any]], swept: list[str]) -> list[Choice]:
    if not isinstance(given, str | os.PathLike):
        name, tree = "trials", list(map(dict, given))
    elif Path(given).is_file():
        name, tree = str(given), read_yaml(Path(given))
    else:
        raise HchunkError(f"{given}: no such file of trials.")
    if not (tree and isinstance(tree, list) and all(isinstance(trial, dict) for trial in tree)):
        raise HchunkError(f"{name}: trials are a YAML list of mappings, such as - {{flops: 1e15, arms.bpe.width: 256}}")
    found = []
    for number, trial in enumerate(tree, 1):
        for key, other in product(trial, swept):
            if f"{other}.".startswith(f"{key}."):
                raise HchunkError(f"{name}: trial {number} sets {key}, which would undo the sweep over {other}.")
        overrides = [as_override(key, value) for key, value in trial.items()]
        found.append(Choice(overrides, [f"trial={number}"]))
    return found
