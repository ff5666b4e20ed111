"""The explorer: an HTML page that holds the boundaries as JSON, and the scripts in templates/ to draw them."""

import hashlib
from collections.abc import Iterable, Iterator
from importlib import resources

import numpy as np

from hchunk.boundaries.history import read_history
from hchunk.boundaries.segmentation import Segmented
from hchunk.evaluation.scoring import score_text
from hchunk.local_paths import shareable
from hchunk.model.folder import LanguageModel
from hchunk.pages import templates
from hchunk.text import decoded, printable

PAGE_BYTES = 2048
MAX_POINTS = 100
OPENING_CHARACTERS = 30  # of each document, in the list of them
# Each uses only those before it.
SCRIPTS = ("explorer-text", "explorer-panel", "explorer-shading", "explorer-tip", "explorer-cursor", "explorer")

# A JSON object for the script.
Data = dict[str, object]


def explorer_page(model: LanguageModel, sections: Iterable[Segmented], precision: str) -> Iterator[str]:
    """Yield the page in parts, so that it need not fit in memory."""
    folder = resources.files("hchunk").joinpath("templates")
    script = "\n".join(folder.joinpath(f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS)
    documents: list[tuple[str, str]] = []  # each one's id and first words

    def numbered() -> Iterator[tuple[int, int, Data]]:
        for section in sections:
            if not (document := section.document).offset:
                documents.append((str(document.id), " ".join(decoded(document.text).split())[:OPENING_CHARACTERS]))
            yield len(documents) - 1, len(document.text), _section(model, section, precision)

    return templates.get_template("explorer.html").generate(
        title="Boundaries",
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
        arm=model.arm,
        page_bytes=PAGE_BYTES,
        history=_history(model),
        sections=numbered(),
        documents=lambda: _listed(documents),  # The template calls it after the last section.
    )


def _listed(documents: list[tuple[str, str]]) -> list[Data]:
    ids = dict.fromkeys(name for name, _ in documents)
    names = dict(zip(ids, shareable(ids), strict=True))
    return [{"name": printable(names[name]), "opening": printable(opening)} for name, opening in documents]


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
    return {"offset": document.offset, **_text(model, segmented), **_chunks(segmented), "bits": bits}


def _history(model: LanguageModel) -> Data | None:
    if not (points := read_history(model.folder)):
        return None
    shown = [points[at] for at in np.unique(np.linspace(0, len(points) - 1, MAX_POINTS).round().astype(int))]
    return _text(model, points[0][1]) | {
        "points": [{"step": point.step, "flops": point.flops, **_chunks(segmented)} for point, segmented in shown]
    }
