"""A tokenizer from a model's chunks, and how it does against a BPE of its size."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hchunk.api.model import Model
from hchunk.api.references import tokens
from hchunk.api.training_text import training_text
from hchunk.config import TokenizerConfig
from hchunk.data.documents import Document
from hchunk.data.windows import Windows
from hchunk.ecosystem.hub import Repository
from hchunk.errors import HchunkError
from hchunk.evaluation.agreement import agreement
from hchunk.evaluation.boundaries import Segmented, segment
from hchunk.models.folder import read_model_config
from hchunk.tokenizers import Subwords, make_tokenizer
from hchunk.tokenizers.unigram import from_chunks

log = logging.getLogger("hchunk")

HELD_OUT_EVERY = 10
MOST_HELD_OUT_BYTES = 2**20


def own_text(source: str) -> Windows:
    if Repository.named(source):  # The paths in its config are those of someone else's machine.
        raise HchunkError(f"{source}: a model from the Hub comes without its training text, so name some text.")
    folder = Path(source)
    try:
        return training_text(folder, read_model_config(folder))
    except (HchunkError, OSError) as error:
        raise HchunkError(f"{folder}: its training text is not at hand, so name some text. {error}") from error


def distil(
    model: Model, settings: TokenizerConfig, windows: list[bytes], shift: int
) -> tuple[Subwords, dict[str, Any] | None]:
    """With a report, unless the windows are too few to hold some out."""
    held = windows[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY][: max(1, MOST_HELD_OUT_BYTES // model._reader.network.context)]
    unseen = set(held)
    if not (kept := [window for window in windows if window not in unseen]):
        kept, held = windows, []
    chunks: Counter[bytes] = Counter()
    for done, found in enumerate(_chunked(model, kept, shift)):
        chunks.update(found.chunks(-1))
        if done % 100 == 0:
            log.info("%s different chunks", f"{len(chunks):,}", extra={"task": "chunking", "done": done / len(kept)})
    made = from_chunks(chunks, settings)
    if not held:
        log.warning("The text is too short to hold some out, so the tokenizer is not compared with a BPE.")
        return made, None

    log.info("Training a BPE of the same size, to compare with")
    both = {"distilled": made, "bpe": make_tokenizer(TokenizerConfig(vocab_size=made.vocab_size), kept)}
    ours, size = list(_chunked(model, held, shift)), sum(map(len, held))
    report: dict[str, Any] = {
        "bytes": size,
        "shift": shift,
        "bytes_per_chunk": size / sum(len(each.starts[-1]) for each in ours),
    }
    for name, each in both.items():
        figures = {"vocab_size": each.vocab_size, "bytes_per_token": size / sum(map(len, each.encode(held)))}
        report[name] = figures | agreement(ours, {name: tokens(each)})[0]["exact"]
    return made, report


def _chunked(model: Model, windows: list[bytes], shift: int) -> Iterator[Segmented]:
    """The innermost chunks alone."""
    for found in segment(model._reader, (Document("", window) for window in windows), model._precision):
        moved = (at + shift for at in found.starts[-1][1:])
        yield replace(found, starts=[[0, *(at for at in moved if 0 < at < len(found.document.text))]], probabilities=[])
