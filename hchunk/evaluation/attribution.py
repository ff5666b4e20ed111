"""`--by` and `--why`: divides a model's loss among parts of the text, and measures what changing the text adds."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from operator import itemgetter
from random import Random
from typing import NamedTuple

import numpy as np

from hchunk.data.corpus.windows import Windows, pieces
from hchunk.evaluation import labels
from hchunk.evaluation.chunks import main_starts, without_main
from hchunk.evaluation.labels import NOISES
from hchunk.evaluation.results import Breakdown, NoisyScore, PartCost, RetokenizedScore
from hchunk.evaluation.scoring import (
    Floats,
    Score,
    Scorer,
    Tally,
    as_arm,
    encoded_batches,
    score_batch,
    tally,
    with_kernels,
)
from hchunk.evaluation.spans import Partition, RunningLoss, Split, tally_running
from hchunk.model.language_model import LanguageModel
from hchunk.support.text import decoded, encoded
from hchunk.support.workers import batched
from hchunk.tokenizers import Ids, Subwords
from hchunk.tokenizers.dropout import split_in_two

log = logging.getLogger("hchunk")

BY = ("frequency", "length", "kind", "repeats", "window", "position", "chunk", "noise", "tokenization")
# What `--why` asks for in any text, and in one that has words.
WHY, WHY_IN_WORDS = ("kind", "repeats", "window", "chunk"), ("frequency", "length")
# Typos change a text's length, so a document is cut into new windows, this many bytes at a time.
_NOISY_BYTES = 2**20


class AttributionRequest(NamedTuple):
    by: Sequence[str]  # some of `BY`
    frequent_words: set[str]
    counts_parts: bool  # whether to count the FLOPs and parameters of each part of a network

    @property
    def splits(self) -> dict[str, Split]:
        """The requested splits that depend on the text alone. Any two models can be compared under them."""
        known = {
            "frequency": Split(labels.FREQUENCIES, partial(labels.by_frequency, frequent=self.frequent_words)),
            "length": Split(labels.LENGTHS, labels.by_length),
            "kind": Split(labels.KINDS, labels.by_kind),
            "repeats": Split(labels.REPEATS, labels.by_repeat),
            "window": Split(labels.WINDOW_PLACES, labels.by_window_place),
        }
        return {by: split for by, split in known.items() if by in self.by}


@dataclass(frozen=True)
class Attribution:
    """What can be found with one model in memory. The request's `splits` wait for the other models."""

    tally: Tally
    breakdown: Breakdown
    bits: dict[tuple[str, str], Floats]  # for each part of "position" and of "noise", its bits in each window
    splits: dict[str, Split]
    running: RunningLoss | None  # None without `splits`
    parts: dict[str, PartCost] | None


def attribute(
    name: str, model: Scorer, windows: Windows, texts: Iterable[bytes], request: AttributionRequest, precision: str
) -> Attribution:
    """Score one model, and divide its loss. `texts` iterates over `windows` once, and may report its progress."""
    reads_tokens, splits = isinstance(model.tokenizer, Subwords), request.splits
    positions = Partition(labels.TOKEN_PLACES if reads_tokens else labels.LETTER_PLACES, len(windows))
    chunked = model if "chunk" in request.by and isinstance(model, LanguageModel) and model.arm.layout.stages else None
    starts = list(main_starts(chunked, windows, precision)) if chunked else []
    chunks, numbered = Partition(labels.CHUNK_PLACES, len(windows)), enumerate(windows)

    def by_chunk(partition: Partition, number: int, score: Score) -> None:
        partition.add(number, labels.by_chunk_place(starts[number], int(score.ends[-1])), score)

    def divide(score: Score) -> None:
        number, window = next(numbered)
        if chunked:
            by_chunk(chunks, number, score)
        if "position" in request.by:
            places = labels.by_token(window, score.ends) if reads_tokens else labels.by_letter(window)
            positions.add(number, places, score)

    if splits:
        clean, running = tally_running(model, windows, texts, precision, divide)
    else:
        clean, running = tally(model, texts, precision, divide), None
    breakdown, bits, parts = Breakdown(), {}, None
    if "position" in request.by:
        breakdown.position = positions.losses()
        bits = {("position", part): own for part, own in zip(positions.names, positions.bits.T, strict=True)}
    if chunked:
        log.info("Scoring %s without its main network", name)
        ablated, numbers = Partition(labels.CHUNK_PLACES, len(windows)), count()
        with without_main(chunked, windows, precision):
            tally(model, windows, precision, lambda score: by_chunk(ablated, next(numbers), score))
        breakdown.chunk, breakdown.without_main = chunks.losses(), ablated.losses()
    if "noise" in request.by:
        log.info("Scoring %s under noise", name)
        breakdown.noise = {}
        for noise in NOISES:
            breakdown.noise[noise], bits["noise", noise] = _score_noisy(model, windows, noise, clean, precision)
    if "tokenization" in request.by and reads_tokens:
        log.info("Scoring %s under other tokenizations", name)
        breakdown.tokenization = _score_retokenized(model, windows, precision)
    if request.counts_parts and isinstance(model, LanguageModel):
        sizes = model.network.parameters_by_part()
        parts = {
            part: PartCost(parameters=sizes[part], flops_per_byte=flops / clean.bytes)
            for part, flops in model.network.flops_by_part(list(clean.levels)).items()
        }
    return Attribution(clean, breakdown, bits, splits, running, parts)


def _score_noisy(
    model: Scorer, windows: Windows, noise: str, clean: Tally, precision: str
) -> tuple[NoisyScore, Floats]:
    """Return the score with typos, and the bits that they add to each clean window. All models get the same typos."""
    random, typos, sizes = Random(0), 0, windows.sizes
    # For each noisy window: its length, and the clean window that holds its middle.
    lengths: list[int] = []
    clean_windows: list[int] = []

    def noisy_windows() -> Iterator[bytes]:
        nonlocal typos
        first = 0
        for _, document in groupby(zip(windows.owners, windows, strict=True), itemgetter(0)):
            for stretch in batched((window for _, window in document), _NOISY_BYTES):
                text, added = NOISES[noise](decoded(b"".join(stretch)), random)
                # If the typos deleted the whole text, the clean text is scored.
                cut = pieces(encoded(text), windows.context) or stretch
                cut_sizes, clean_ends = np.array(list(map(len, cut))), sizes[first : first + len(stretch)].cumsum()
                middles = (cut_sizes.cumsum() - cut_sizes / 2) * clean_ends[-1] / cut_sizes.sum()
                clean_windows.extend(first + clean_ends.searchsorted(middles))
                lengths.extend(cut_sizes)
                typos, first = typos + added, first + len(stretch)
                yield from cut

    noisy = tally(model, noisy_windows(), precision)
    score = NoisyScore(
        bits_per_byte=noisy.bits_per_byte,
        bytes=noisy.bytes,
        slips=typos,
        bits_per_slip=float(noisy.bits.sum() - clean.bits.sum()) / typos if typos else None,
        rise=noisy.bits_per_byte - clean.bits_per_byte,
    )
    # The noisy text has another length, so its bits are rescaled to give the same score over the clean windows' bytes.
    # To first order, resampling those windows then gives the noisy score's own variance.
    residuals = np.bincount(clean_windows, noisy.bits - noisy.bits_per_byte * np.array(lengths), len(sizes))
    bits = noisy.bits_per_byte * sizes + residuals * clean.bytes / noisy.bytes
    return score, bits - clean.bits


def _score_retokenized(model: Scorer, windows: Windows, precision: str) -> dict[str, RetokenizedScore]:
    tokenizer, random = model.tokenizer, np.random.default_rng(0)
    byte_ids = np.array([tokenizer.ids.get(bytes([value]), -1) for value in range(256)])
    changes: dict[str, Callable[[Ids], Ids]] = {
        "a tenth of the tokens split": partial(split_in_two, tokenizer, share=0.1, random=random),
        "every token split": partial(split_in_two, tokenizer, share=1, random=random),
        "single bytes": lambda ids: byte_ids[list(b"".join(tokenizer.pieces[token] for token in ids))],
    }
    if any((byte_ids[list(set(window))] < 0).any() for window in windows):  # A pretrained model can lack some bytes.
        del changes["single bytes"]
    scores, size, arm = {}, windows.total_bytes, as_arm(with_kernels(model, precision))
    for name, change in changes.items():
        batches = ([change(ids) for ids in batch] for batch in encoded_batches(model, windows))
        losses = (score_batch(arm, batch, precision)[0] for batch in batches)
        bits, tokens = np.sum([(loss.sum(), len(loss)) for loss in losses], axis=0).tolist()
        scores[name] = RetokenizedScore(bits_per_byte=bits / size, bytes_per_unit=size / tokens)
    return scores
