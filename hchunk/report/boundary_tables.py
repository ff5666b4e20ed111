"""The tables of `hchunk boundaries --against` and `hchunk tokenizer train --from-model`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hchunk.report.display import View, warned
from hchunk.report.tables import TextTable, with_notes
from hchunk.support.readable import about_signs
from hchunk.support.text import size

if TYPE_CHECKING:  # These import torch.
    from hchunk.boundaries.agreement import PrecisionRecall
    from hchunk.boundaries.compare_boundaries import BoundaryComparison, ChunkStatistics
    from hchunk.boundaries.distillation import DistillationReport

COMMONEST_SHOWN = 20
BAR_WIDTH = 40
# The longest chunk of each row of the histogram.
EDGES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64)


def _scores(scores: "PrecisionRecall") -> list[str]:
    return ["-" if value is None else f"{value:.3f}" for value in (scores.precision, scores.recall, scores.f1)]


def boundary_tables(result: "BoundaryComparison") -> Iterator[TextTable]:
    staged = len(result.stages) > 1
    if result.agreement:
        yield _agreement(result, staged)
    for number, stage in enumerate(result.stages, 1):
        yield _chunks(stage, f"stage {number}: " * staged)


def _agreement(result: "BoundaryComparison", staged: bool) -> TextTable:
    rows = [["against", "starts", "precision", "recall", "F1"]]
    multistage = {row.against for row in result.agreement if row.against_stage > 1}
    for row in result.agreement:
        name = row.against + f", its stage {row.against_stage}" * (row.against in multistage)
        shift = row.best_shift.shift
        rows += [
            [f"stage {row.stage} against " * staged + name, "exact", *_scores(row.exact)],
            ["", f"best shift, {shift:+}" if shift else "best shift, 0", *_scores(row.best_shift)],
            ["", "random bytes", *_scores(row.random)],
        ]
        if _scores(row.random_characters) != _scores(row.random):
            rows.append(["", "random characters", *_scores(row.random_characters)])
    note = (
        f"On {size(result.bytes)} in {result.documents:,} documents, whose first bytes do not count. "
        + f"Every figure is taken after --shift {result.shift}. " * (result.shift is not None)
        + "A shift of +1 moves each of the model's starts a byte later. The random chunkers have the model's rate."
    )
    return TextTable("Agreement", rows, note)


def _chunks(stage: "ChunkStatistics", prefix: str) -> TextTable:
    bins, total = {}, stage.chunks
    for low, high in zip((0, *EDGES), (*EDGES, stage.longest), strict=True):
        if low < (high := min(high, stage.longest)):
            count = sum(count for length, count in stage.lengths if low < length <= high)
            bins[f"{low + 1} to {high}" if high > low + 1 else str(high)] = count
    rows = [[f"{prefix}bytes", "chunks", ""]]
    for name, count in bins.items():
        bar = "█" * round(BAR_WIDTH * count / max(bins.values()))
        rows.append([name, f"{count / total:.1%}", bar.ljust(BAR_WIDTH, "·")])
    commonest = [
        f"[{stage.shown(chunk.text)}] {chunk.count / total:.1%}" for chunk in stage.commonest[:COMMONEST_SHOWN]
    ]
    note = (
        f"{total:,} chunks of {stage.mean:.2f} bytes on average; the median is {stage.median}, and the longest "
        f"{stage.longest}. {stage.inside_characters:.1%} start inside a character.\n"
        f"The commonest: {'  '.join(commonest)}\n{about_signs(commonest)}"
    )
    return TextTable("Chunks", rows, note.rstrip())


def distillation_table(report: "DistillationReport") -> TextTable:
    rows = [["", "tokens", "bytes a token", "precision", "recall", "F1"]]
    for label, fit in {"distilled": report.distilled, "BPE": report.bpe}.items():
        rows.append([label, f"{fit.vocab_size:,}", f"{fit.bytes_per_token:.2f}", *_scores(fit)])
    note = (
        f"On {size(report.bytes)} that neither tokenizer trained on, against the model's chunks"
        + f" with --shift {report.shift}" * (report.shift is not None)
        + f", which have {report.bytes_per_chunk:.2f} bytes on average."
    )
    return TextTable("Distillation", rows, note)


def comparison_view(result: "BoundaryComparison") -> View:
    return [*with_notes(boundary_tables(result)), *warned(result.warnings)]
