"""Make a tokenizer from a model's commonest chunks, and compare it with a BPE of the same size."""

import logging
from collections import Counter

from hchunk.boundaries.agreement import PrecisionRecall, agreement, tokens_of
from hchunk.boundaries.segmentation import Segmented, segment_texts
from hchunk.config import TokenizerConfig
from hchunk.model.language_model import LanguageModel
from hchunk.support.results import Result
from hchunk.tokenizers import Subwords, make_tokenizer
from hchunk.tokenizers.unigram import from_chunks

log = logging.getLogger("hchunk")

HELD_OUT_EVERY = 10
MAX_HELD_OUT_BYTES = 2**20


class TokenizerFit(PrecisionRecall):
    """How well a tokenizer's tokens match the model's chunks."""

    vocab_size: int
    bytes_per_token: float


class DistillationReport(Result):
    """A distilled tokenizer against a BPE of its size, on `bytes` of text that neither trained on."""

    bytes: int
    shift: int | None
    bytes_per_chunk: float
    distilled: TokenizerFit
    bpe: TokenizerFit


def distil(
    model: LanguageModel, config: TokenizerConfig, windows: list[bytes], shift: int | None
) -> tuple[Subwords, DistillationReport | None]:
    """Return the tokenizer and its report. There is no report if the windows are too few to hold some out."""
    held_out = windows[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY][: max(1, MAX_HELD_OUT_BYTES // model.network.context)]
    excluded = set(held_out)
    if not (training := [window for window in windows if window not in excluded]):
        training, held_out = windows, []
    chunks: Counter[bytes] = Counter()
    for done, segmented in enumerate(segment_texts(model, training, shift=shift)):
        chunks.update((_spaces_first(segmented) if shift is None else segmented).chunks(-1))
        if done % 100 == 0:
            progress = {"task": "chunking", "done": done / len(training)}
            log.info("%s different chunks", f"{len(chunks):,}", extra=progress)
    distilled = from_chunks(chunks, config)
    if not held_out:
        log.warning("The text is too short to hold some out, so the tokenizer is not compared with a BPE.")
        return distilled, None

    log.info("Training a BPE of the same size, to compare with")
    bpe = make_tokenizer(TokenizerConfig(vocab_size=distilled.vocab_size), training)
    segmentations, size = list(segment_texts(model, held_out, shift=shift)), sum(map(len, held_out))

    def fit(tokenizer: Subwords) -> TokenizerFit:
        tokens = sum(map(len, tokenizer.encode(held_out)))
        scores = agreement(segmentations, {"tokens": tokens_of(tokenizer, model, shift)})[-1].exact
        return TokenizerFit(vocab_size=tokenizer.vocab_size, bytes_per_token=size / tokens, **scores)

    rate = size / sum(len(segmented.starts[-1]) for segmented in segmentations)
    return distilled, DistillationReport(
        bytes=size, shift=shift, bytes_per_chunk=rate, distilled=fit(distilled), bpe=fit(bpe)
    )


def _spaces_first(segmented: Segmented) -> Segmented:
    """Give a chunk's last space to the next chunk. A tokenizer that has it behind the word trains a worse model."""
    text = segmented.document.text
    return segmented.with_starts(sorted({at - (text[max(0, at - 1) : at] == b" ") for at in segmented.starts[-1]}))
