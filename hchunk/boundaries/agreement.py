"""Precision, recall and F1 of a model's chunk starts against a reference segmentation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hchunk.boundaries.segmentation import Segmented, segment_texts
from hchunk.model.language_model import LanguageModel
from hchunk.support.results import Result
from hchunk.tokenizers import Codec, Ids

# The shifts reach across any one character. Of two that score the same, the earlier one is the best.
SHIFTS = (0, 1, -1, 2, -2, 3, -3, 4, -4)

ByteMask = NDArray[np.bool_]  # one entry for each byte of a text
# Given the model's segmentation of a text, a reference returns its own segmentation of the same text.
Reference = Callable[[Segmented], Segmented]


class PrecisionRecall(Result):
    """A score is None where it would divide by zero."""

    precision: float | None
    recall: float | None
    f1: float | None


class BestShift(PrecisionRecall):
    shift: int  # how many bytes later the model's starts were moved


class Agreement(Result):
    """A stage of the model against a stage of a reference. Stages count from 1, and a text's first byte is left out."""

    against: str
    against_stage: int
    stage: int
    starts: int
    reference_starts: int
    shared: int
    exact: PrecisionRecall
    best_shift: BestShift
    random: PrecisionRecall  # expected of as many starts at random bytes
    random_characters: PrecisionRecall  # expected of as many starts at random characters
    f1_by_shift: dict[str, float | None]


@dataclass
class _StartCounts:
    """The counts behind an `Agreement`, summed over texts."""

    # A row for each shift: the positions that count, and among them our starts, their starts and the shared starts.
    by_shift: Ids = field(default_factory=lambda: np.zeros((len(SHIFTS), 4), np.int64))
    characters: int = 0  # the positions that count and start a character
    theirs_at_characters: int = 0

    def add(self, ours: ByteMask, theirs: ByteMask, unforced: ByteMask, characters: ByteMask) -> None:
        """Count one text. The model's start at byte `t` is compared with the reference's at `t + shift`.

        A pair of bytes counts only if neither is a forced start.
        """
        for row, shift in zip(self.by_shift, SHIFTS, strict=True):
            early, late = slice(max(0, len(unforced) - abs(shift))), slice(abs(shift), None)
            here, there = (early, late) if shift >= 0 else (late, early)
            counted = unforced[here] & unforced[there]
            a, b = ours[here] & counted, theirs[there] & counted
            row += [np.count_nonzero(mask) for mask in (counted, a, b, a & b)]
        self.characters += int(np.count_nonzero(characters & unforced))
        self.theirs_at_characters += int(np.count_nonzero(characters & unforced & theirs))

    def result(self, against: str, against_stage: int, stage: int) -> Agreement:
        rows = dict(zip(SHIFTS, self.by_shift.tolist(), strict=True))
        scores = {shift: _scores(*row[1:]) for shift, row in rows.items()}
        best = max(scores, key=lambda shift: scores[shift].f1 or 0)
        positions, ours, theirs, shared = rows[0]
        drawn = min(ours, self.characters)
        return Agreement(
            against=against,
            against_stage=against_stage,
            stage=stage,
            starts=ours,
            reference_starts=theirs,
            shared=shared,
            exact=scores[0],
            best_shift=BestShift(shift=best, **scores[best]),
            random=_scores(ours, theirs, ours * theirs / max(positions, 1)),
            random_characters=_scores(drawn, theirs, drawn * self.theirs_at_characters / max(self.characters, 1)),
            f1_by_shift={str(shift): scores[shift].f1 for shift in sorted(scores)},
        )


def _scores(ours: int, theirs: int, shared: float) -> PrecisionRecall:
    return PrecisionRecall(
        precision=shared / ours if ours else None,
        recall=shared / theirs if theirs else None,
        f1=2 * shared / (ours + theirs) if ours + theirs else None,
    )


def _mask(offsets: Ids | list[int], size: int) -> ByteMask:
    mask = np.zeros(size, bool)
    mask[offsets] = True
    return mask


def agreement(segmentations: Iterable[Segmented], references: Mapping[str, Reference]) -> list[Agreement]:
    """Score each of the model's stages against each stage of each reference."""
    counts: dict[tuple[str, int, int], _StartCounts] = defaultdict(_StartCounts)
    for ours in segmentations:
        size = len(ours.document.text)
        characters, our_stages = _mask(ours.characters, size), [_mask(starts, size) for starts in ours.starts]
        unforced = ~_mask([0], size)
        for name, reference in references.items():
            theirs = reference(ours)
            for their_stage, their_starts in enumerate(theirs.starts, 1):
                for stage, our_mask in enumerate(our_stages, 1):
                    counts[name, their_stage, stage].add(our_mask, _mask(their_starts, size), unforced, characters)
    return [count.result(*key) for key, count in counts.items()]


def tokens_of(codec: Codec, model: LanguageModel, shift: int | None) -> Reference:
    """Make a reference of a codec's tokens, moved as `shift` moves the model's chunks, so that equal cuts match."""

    def reference(ours: Segmented) -> Segmented:
        tokens = ours.tokenized(codec, whole_characters=shift != 0)
        return tokens.spaces_last() if model.arm.chunker and shift is None else tokens

    return reference


def bpe_agreement(model: LanguageModel, windows: Iterable[bytes]) -> float | None:
    """The F1 of the innermost stage's starts against those of the tokenizer in the model's folder."""
    return agreement(segment_texts(model, windows), {"bpe": tokens_of(model.bpe, model, None)})[-1].exact.f1
