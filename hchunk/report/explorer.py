"""The explorer: one page that needs no network. It holds the boundaries as JSON, which its script draws."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

import numpy as np

from hchunk.data.characters import decoded
from hchunk.evaluation.boundaries import Segmented
from hchunk.evaluation.history import read_history
from hchunk.evaluation.scoring import score_text
from hchunk.models.folder import Reader
from hchunk.report.pages import templates
from hchunk.report.text import printable

PAGE_BYTES = 2048
MOST_POINTS = 100


def explorer_page(reader: Reader, sections: Iterable[Segmented], precision: str) -> Iterator[str]:
    script = resources.files("hchunk.report").joinpath("templates/explorer.js").read_text(encoding="utf-8")
    return templates.get_template("explorer.html").generate(
        title="Boundaries",
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        arm=reader.arm,
        page_bytes=PAGE_BYTES,
        history=_history(reader),
        sections=((len(each.document.text), _section(reader, each, precision)) for each in sections),
    )


def _text(reader: Reader, segmented: Segmented) -> dict[str, Any]:
    tokens = None if reader.arm.tokenizer else segmented.tokenized(reader.bpe).starts[0]
    return {"text": decoded(segmented.document.text), "windows": segmented.windows, "tokens": tokens}


def _chunks(segmented: Segmented) -> dict[str, Any]:
    return {
        "starts": segmented.starts,
        "p": [np.round(stage, 3).tolist() for stage in segmented.probabilities if stage],
    }


def _section(reader: Reader, segmented: Segmented, precision: str) -> dict[str, Any]:
    document = segmented.document
    bits = score_text(reader, document.text, precision).bits.round(2).tolist()
    place = {"id": printable(str(document.id)), "offset": document.offset}
    return place | _text(reader, segmented) | _chunks(segmented) | {"bits": bits}


def _history(reader: Reader) -> dict[str, Any] | None:
    if not (points := read_history(reader.folder)):
        return None
    shown = [points[at] for at in np.unique(np.linspace(0, len(points) - 1, MOST_POINTS).round().astype(int))]
    return _text(reader, points[0][1]) | {
        "points": [{"step": point.step, "flops": point.flops} | _chunks(found) for point, found in shown]
    }
