"""Record and read ARM.history.jsonl, the router's starts in one excerpt over the course of training.

The excerpt is validation text, so the file lies in the run's folder, and not in the model's.
The file's first line holds the excerpt. Each later line is a `Snapshot`, one for each point of the validation curve.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from hchunk import migrations
from hchunk.boundaries.segmentation import Segmented, route, stage_count
from hchunk.boundaries.stitching import shifted
from hchunk.data.corpus.documents import Document
from hchunk.data.corpus.windows import pieces
from hchunk.data.formats.base import DocumentPart
from hchunk.errors import HchunkError
from hchunk.model.language_model import LanguageModel
from hchunk.model.storage.private_paths import beside
from hchunk.support.files import MAX_JSON_BYTES, RESULTS_VERSION, read_bounded, unversioned, write_text
from hchunk.support.results import Versioned
from hchunk.support.text import decoded, encoded

FILE = "history.jsonl"
EXCERPT_BYTES = 500

Probability = Annotated[float, Field(ge=0, le=1)]


def history_file(model: Path) -> Path:
    return migrations.history(model, beside(model, FILE))


def excerpt_of(curve: list[bytes]) -> Document:
    """Pick the text that a run quotes from the windows of the validation curve. It fits in one window."""
    return Document("", pieces(max(curve[:8], key=len), EXCERPT_BYTES)[0])


class HistoryHeader(Versioned):
    text: str


class Snapshot(BaseModel):
    """The router's own starts in the excerpt at one step, and its probabilities, as `Segmented` holds them."""

    step: int
    flops: int
    starts: Annotated[list[list[int]], Field(min_length=1)]
    probabilities: list[list[Probability]]
    first: list[Probability] | float = 0  # each stage's at the first byte, which the forced start hides

    def on(self, model: LanguageModel, excerpt: Document, shift: int | None) -> Segmented:
        """Apply the starts to the excerpt. Raises `ValueError` if they cannot be its starts."""
        candidates, values = list(range(len(excerpt.text))), np.zeros((stage_count(model), len(excerpt.text)))
        for row, starts, probabilities in zip(values, self.starts, self.probabilities, strict=True):
            fits = starts[:1] == [0] and starts == sorted(set(starts) & set(candidates))
            if not fits or len(probabilities) != len(candidates):
                raise ValueError(f"step {self.step} does not fit the excerpt")
            row[candidates] = probabilities
            row[starts] = row[starts].clip(min=0.501)  # They were rounded.
            candidates = starts
        values[:, 0] = self.first
        values = shifted(model, excerpt.text, values, shift)
        values[:, 0] = 1
        return Segmented.of(model, excerpt, values)


@dataclass(frozen=True)
class HistoryRecorder:
    """Appends snapshots to a model's history."""

    path: Path
    excerpt: Document

    @classmethod
    def resuming(cls, folder: Path, excerpt: Document, saved_steps: int) -> "HistoryRecorder":
        """Open the history, and drop its snapshots after `saved_steps`, since training repeats those steps.

        A history that has begun keeps its own excerpt.
        """
        lines = begun.read_bytes().splitlines() if (begun := history_file(folder)).exists() else []
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            excerpt = Document("", encoded(str(json.loads(lines[0])["text"]))) if saved_steps else excerpt
        header = json.dumps(HistoryHeader(text=decoded(excerpt.text)))
        snapshots = _complete_snapshots(lines[1:]) if lines[:1] == [header.encode()] else ()
        saved = [snapshot.model_dump_json() for snapshot in snapshots if snapshot.step <= saved_steps]
        write_text(path := beside(folder, FILE), "\n".join([header, *saved, ""]))
        if begun != path:
            begun.unlink()
        return cls(path, excerpt)

    def record(self, model: LanguageModel, step: int, flops: int) -> None:
        (found,) = route(model, [DocumentPart("", self.excerpt.text, None)], "float32", 0, math.inf)
        segmented, first = Segmented.of(model, self.excerpt, found.shifted), found.values[:, 0].tolist()
        rounded = [stage.round(3).tolist() for stage in segmented.probabilities]
        # Not validated: if the weights are not finite, the next training step reports it.
        snapshot = Snapshot.model_construct(
            step=step, flops=flops, starts=segmented.starts, probabilities=rounded, first=first
        )
        with self.path.open("a") as file:
            print(snapshot.model_dump_json(), file=file, flush=True)
            os.fsync(file.fileno())


def _complete_snapshots(lines: list[bytes]) -> Iterator[Snapshot]:
    """Stop at the first damaged line: a process that is killed can leave half of one."""
    for line in lines:
        try:
            yield Snapshot.model_validate_json(line)
        except ValidationError:
            return


def read_history(model: LanguageModel, shift: int | None) -> list[tuple[Snapshot, Segmented]]:
    """Return each snapshot with its boundaries. Raises `HchunkError` if the model has no history, or a damaged one."""
    if not (model.arm.chunker and model.folder and (path := history_file(model.folder)).is_file()):
        raise HchunkError(f"--history needs an H-Net in the folder of its run, with ARM.{FILE} beside it.")
    try:
        header, *lines = read_bounded(path, MAX_JSON_BYTES).splitlines()
        excerpt = Document("", encoded(str(unversioned(json.loads(header), path, RESULTS_VERSION)["text"])))
        return [(snapshot, snapshot.on(model, excerpt, shift)) for snapshot in map(Snapshot.model_validate_json, lines)]
    except (HchunkError, OSError, ValueError, LookupError, RecursionError) as error:
        cause = str(error).partition("\n")[0].removeprefix(f"{path}: ").rstrip(".")
        raise HchunkError(f"{path}: cannot be read ({cause}). Leave out --history.") from error
