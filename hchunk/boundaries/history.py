"""Record and read history.jsonl, the boundaries of one excerpt over the course of training.

The file's first line holds the excerpt. Each later line is a `Point`, recorded when the validation curve gains one.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from hchunk.boundaries.segmentation import Segmented, segment
from hchunk.data.documents import Document
from hchunk.data.windows import pieces
from hchunk.errors import HchunkError
from hchunk.files import MAX_JSON_BYTES, read_bounded, unversioned, write_text
from hchunk.model.folder import LanguageModel
from hchunk.results import Versioned
from hchunk.text import decoded, encoded

log = logging.getLogger("hchunk")

FILE = "history.jsonl"
EXCERPT_BYTES = 500


def excerpt_of(curve: list[bytes]) -> Document:
    """Pick the text that a run quotes from the windows of the validation curve. It fits in one window."""
    return Document("", pieces(max(curve[:8], key=len), EXCERPT_BYTES)[0])


class Header(Versioned):
    text: str


class Point(BaseModel):
    step: int
    flops: int
    starts: Annotated[list[list[int]], Field(min_length=1)]
    probabilities: list[list[Annotated[float, Field(ge=0, le=1)]]]

    def on(self, excerpt: Document) -> Segmented:
        """Apply the starts to the excerpt. Raises `ValueError` if they cannot be its starts."""
        candidates = list(range(len(excerpt.text)))
        for starts, probabilities in zip(self.starts, self.probabilities, strict=True):
            fits = starts[:1] == [0] and starts == sorted(set(starts) & set(candidates))
            if not fits or len(probabilities) != len(candidates):
                raise ValueError(f"step {self.step} does not fit the excerpt")
            candidates = starts
        return Segmented(excerpt, [0], self.starts, self.probabilities)


@dataclass(frozen=True)
class Recorder:
    """Appends points to a model folder's history."""

    path: Path
    excerpt: Document

    @classmethod
    def resuming(cls, folder: Path, excerpt: Document, saved_steps: int) -> "Recorder":
        """Open the history, and drop its points after `saved_steps`, since training repeats those steps.

        A history that has begun keeps its own excerpt.
        """
        lines = path.read_bytes().splitlines() if (path := folder / FILE).exists() else []
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            excerpt = Document("", encoded(str(json.loads(lines[0])["text"]))) if saved_steps else excerpt
        header = json.dumps(Header(text=decoded(excerpt.text)))
        points = _complete_points(lines[1:]) if lines[:1] == [header.encode()] else ()
        saved = [point.model_dump_json() for point in points if point.step <= saved_steps]
        write_text(path, "\n".join([header, *saved, ""]))
        return cls(path, excerpt)

    def record(self, model: LanguageModel, step: int, flops: int) -> None:
        (segmented,) = segment(model, [self.excerpt])
        probabilities = [[round(p, 3) for p in stage] for stage in segmented.probabilities]
        # Not validated: if the weights are not finite, the next training step reports it.
        point = Point.model_construct(step=step, flops=flops, starts=segmented.starts, probabilities=probabilities)
        with self.path.open("a") as file:
            print(point.model_dump_json(), file=file, flush=True)
            os.fsync(file.fileno())


def _complete_points(lines: list[bytes]) -> Iterator[Point]:
    """Stop at the first damaged line: a process that is killed can leave half of one."""
    for line in lines:
        try:
            yield Point.model_validate_json(line)
        except ValidationError:
            return


def read_history(folder: Path | None) -> list[tuple[Point, Segmented]]:
    """Return each point with its boundaries. A missing file gives none, and a damaged one gives none and a warning."""
    if folder is None or not (path := folder / FILE).is_file():
        return []
    try:
        header, *lines = read_bounded(path, MAX_JSON_BYTES).splitlines()
        excerpt = Document("", encoded(str(unversioned(json.loads(header), path)["text"])))
        return [(point, point.on(excerpt)) for point in map(Point.model_validate_json, lines)]
    except (HchunkError, OSError, ValueError, KeyError, RecursionError) as error:
        cause = str(error).partition("\n")[0].removeprefix(f"{path}: ").rstrip(".")
        log.warning("%s: cannot be read (%s), so the page leaves out the course of training.", path, cause)
        return []
