"""The explorer: an HTML page that holds the boundaries as JSON, and the script templates/explorer.js to draw them."""

import hashlib
from collections.abc import Iterable, Iterator
from importlib import resources

import numpy as np

from hchunk.boundaries.history import read_history
from hchunk.boundaries.segmentation import Segmented
from hchunk.evaluation.scoring import score_text
from hchunk.model.folder import LanguageModel
from hchunk.pages import templates
from hchunk.text import decoded, printable

PAGE_BYTES = 2048
MAX_POINTS = 100

# A JSON object for the script.
Data = dict[str, object]


def explorer_page(model: LanguageModel, sections: Iterable[Segmented], precision: str) -> Iterator[str]:
    """Yield the page in parts, so that it need not fit in memory."""
    script = resources.files("hchunk").joinpath("templates/explorer.js").read_text(encoding="utf-8")
    return templates.get_template("explorer.html").generate(
        title="Boundaries",
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
        arm=model.arm,
        page_bytes=PAGE_BYTES,
        history=_history(model),
        sections=((len(section.document.text), _section(model, section, precision)) for section in sections),
    )


def _text(model: LanguageModel, segmented: Segmented) -> Data:
    tokens = None if model.arm.tokenizer or not model.subwords else segmented.tokenized(model.bpe).starts[0]
    return {"text": decoded(segmented.document.text), "windows": segmented.windows, "tokens": tokens}


def _chunks(segmented: Segmented) -> Data:
    return {
        "starts": segmented.starts,
        "p": [np.round(stage, 3).tolist() for stage in segmented.probabilities if stage],
    }


def _section(model: LanguageModel, segmented: Segmented, precision: str) -> Data:
    document = segmented.document
    bits = score_text(model, document.text, precision).bits.round(2).tolist()
    place = {"id": printable(str(document.id)), "offset": document.offset}
    return {**place, **_text(model, segmented), **_chunks(segmented), "bits": bits}


def _history(model: LanguageModel) -> Data | None:
    if not (points := read_history(model.folder)):
        return None
    shown = [points[at] for at in np.unique(np.linspace(0, len(points) - 1, MAX_POINTS).round().astype(int))]
    return _text(model, points[0][1]) | {
        "points": [{"step": point.step, "flops": point.flops, **_chunks(segmented)} for point, segmented in shown]
    }
