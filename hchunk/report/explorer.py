"""The explorer: an HTML page that holds the boundaries as JSON, and the scripts in templates/ to draw them."""

from collections.abc import Iterable, Iterator
from functools import partial
from importlib import resources

import numpy as np

from hchunk.boundaries.history import read_history
from hchunk.boundaries.segmentation import Segmented, route
from hchunk.boundaries.stitching import Stretch, Window
from hchunk.data.formats.base import DocumentPart
from hchunk.evaluation.scoring import Floats, score_batch
from hchunk.model.language_model import LanguageModel
from hchunk.report.templates import templates
from hchunk.support.hashing import Hasher
from hchunk.support.local_paths import shareable
from hchunk.support.text import decoded, printable
from hchunk.tokenizers import Ids

PAGE_BYTES = SECTION_BYTES = 2048
MAX_POINTS = 100
OPENING_CHARACTERS = 30  # of each document, in the list of them
# Each script uses only the scripts before it.
SCRIPTS = ("explorer-text", "explorer-panel", "explorer-shading", "explorer-tip", "explorer-cursor", "explorer")

# A JSON object for the scripts.
PageData = dict[str, object]


def explorer_page(
    model: LanguageModel, parts: Iterable[DocumentPart], precision: str, shift: int | None, about: str, *, history: bool
) -> Iterator[str]:
    """Yield the page in parts, so that it need not fit in memory.

    With `history`, the page also shows an excerpt of the validation text at each point of training.
    """
    folder = resources.files("hchunk.report.templates")
    script = "\n".join(folder.joinpath(f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS)
    documents: list[tuple[str, str]] = []  # each one's id and first words

    def numbered() -> Iterator[tuple[int, int, PageData]]:
        for section in route(model, parts, precision, shift, SECTION_BYTES, partial(_costs, model, precision)):
            if not (document := section.document).offset:
                documents.append((str(document.id), " ".join(decoded(document.text).split())[:OPENING_CHARACTERS]))
            yield len(documents) - 1, len(document.text), _section(model, section, shift)

    return templates.get_template("explorer.html").generate(
        title="Boundaries",
        script=script,
        script_hash=Hasher(script.encode()).digest(),
        arm=model.arm,
        has_tokens=_has_tokens(model),
        shift=shift,
        about=about,
        page_bytes=PAGE_BYTES,
        history=_history(model, shift) if history else None,
        sections=numbered(),
        documents=lambda: _listed(documents),  # The template calls it after the last section.
    )


def _listed(documents: list[tuple[str, str]]) -> list[PageData]:
    ids = dict.fromkeys(name for name, _ in documents)
    names = dict(zip(ids, shareable(ids), strict=True))
    return [{"name": printable(names[name]), "opening": printable(opening)} for name, opening in documents]


def _has_tokens(model: LanguageModel) -> bool:
    """True for a byte model that keeps its run's tokenizer, whose tokens the page shows under the chunks."""
    return bool(model.subwords and not model.arm.tokenizer)


def _text(model: LanguageModel, segmented: Segmented, shift: int | None) -> PageData:
    tokens = segmented.tokenized(model.bpe, whole_characters=shift != 0).starts[0] if _has_tokens(model) else None
    return {"text": decoded(segmented.document.text), "offset": segmented.document.offset, "tokens": tokens}


def _chunks(segmented: Segmented) -> PageData:
    return {"starts": segmented.starts, "p": [stage.round(3).tolist() for stage in segmented.probabilities]}


def _costs(model: LanguageModel, precision: str, windows: list[Window], batch: list[Ids]) -> Iterator[Floats]:
    """Yield the bits of each window's bytes. A token's bits are put at its first byte, and a character's are shared."""
    bits, _ = score_batch(model, batch, precision)
    for window, ids, own in zip(windows, batch, np.split(bits, np.cumsum(list(map(len, batch)))), strict=False):
        row = np.zeros(1 + len(window.text))
        if model.arm.characters:
            sizes = model.tokenizer.sizes[ids]
            row[1:] = (own / sizes).repeat(sizes)
        else:
            row[1 + model.tokenizer.starts(ids)] = np.add.reduceat(own, model.tokenizer.units(ids)[0])
        yield row


def _section(model: LanguageModel, section: Stretch, shift: int | None) -> PageData:
    segmented, bits = Segmented.of(model, section.document, section.shifted), section.values[-1]
    bits = np.add.reduceat(bits, segmented.starts[0]) if model.arm.tokenizer else bits
    return {**_text(model, segmented, shift), **_chunks(segmented), "bits": bits.round(2).tolist()}


def _history(model: LanguageModel, shift: int | None) -> PageData | None:
    if not (points := read_history(model, shift)):
        return None
    shown = [points[at] for at in np.unique(np.linspace(0, len(points) - 1, MAX_POINTS).round().astype(int))]
    return _text(model, points[0][1], shift) | {
        "points": [{"step": point.step, "flops": point.flops, **_chunks(segmented)} for point, segmented in shown]
    }
