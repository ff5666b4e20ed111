"""Count the tokens that each tokenizer spends on each text and language. An H-Net's chunks can stand in for tokens."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path, PurePosixPath
from typing import Unpack

import numpy as np

from hchunk.config import Reading
from hchunk.config.data import PYTHON
from hchunk.data.arguments import ReadingOptions, given_keys, reading_of
from hchunk.data.corpus.documents import Document, read_documents
from hchunk.data.languages import english
from hchunk.errors import HchunkError, naming
from hchunk.report.display import view
from hchunk.report.outputs import writable
from hchunk.report.tokenizers import comparison_page, comparison_view
from hchunk.support.arguments import OneOrMore, listed, public
from hchunk.support.files import PathLike, write_text
from hchunk.support.warnings import collecting, warn
from hchunk.support.workers import batched
from hchunk.tokenizers import Subwords
from hchunk.tokenizers.edits import cut
from hchunk.tokenizers.inspect_tokenizers import MAX_PART_BYTES, short_parts
from hchunk.tokenizers.results import (
    MIN_USES,
    ComparedTokenizer,
    Efficiency,
    LanguageEfficiency,
    TextEfficiency,
    TokenizerComparison,
    unigram_bits,
)
from hchunk.tokenizers.sources import local_files, open_tokenizer, reads_bytes

log = logging.getLogger("hchunk")

view.register(TokenizerComparison, comparison_view)


@dataclass
class _Counts:
    """The counts behind an `Efficiency`."""

    units: Counter[int | bytes] = field(default_factory=Counter)  # tokens by their id, or chunks by their text
    size: int = 0
    unknown: int = 0
    loss: str | None = None  # why the tokenizer lost bytes

    def add(self, other: "_Counts") -> None:
        self.units.update(other.units)
        self.size += other.size
        self.unknown += other.unknown
        self.loss = self.loss or other.loss

    def result(self) -> Efficiency:
        tokens, bits = self.units.total() + self.unknown, unigram_bits(np.array(list(self.units.values())))
        return Efficiency(
            bytes=self.size,
            tokens=tokens,
            bytes_per_token=self.size / tokens if tokens else None,
            unigram_bits_per_byte=None if self.loss else bits / self.size,
            unknown_rate=self.unknown / max(tokens, 1),
        )


# By the name of a text, and then by the name of a tokenizer.
_CountsByText = dict[str, dict[str, _Counts]]


@dataclass(frozen=True)
class _Segmenter:
    """A tokenizer or an H-Net to compare."""

    count: Callable[[list[bytes]], _Counts]
    curve: str
    vocab_size: int | None = None


@public
def compare_tokenizers(
    tokenizers: OneOrMore,
    data: OneOrMore = (),
    *,
    parallel: OneOrMore = (),
    reference: str | None = None,
    sizes: Iterable[int] = (),
    out: PathLike | None = None,
    overwrite: bool = False,
    quote: bool = False,
    **reading: Unpack[ReadingOptions],
) -> TokenizerComparison:
    """Measure each tokenizer's bytes per token, unigram entropy, cost out of domain and language premiums.

    Args:
        tokenizers: What `load_tokenizer` takes, or an H-Net's folder, whose innermost chunks stand in for tokens.
        data: Each entry is one text, and the first is the home domain. Without `data` or `parallel`, the text is
            Python's standard library.
        parallel: One text in several languages, with a file or a `group` for each language.
        reference: The language whose premium is 1. The default is English, or else the first by name.
        sizes: Also cut each BPE down to these vocabulary sizes.
        out: An HTML file to write, with plots.
        overwrite: Replace `out` if it exists. An input or a model's file is never replaced.
        quote: Let the page name the groups of `data`, which it otherwise numbers unless they are languages.
        **reading: How to read the text, as for `export_boundaries`.

    Returns:
        A `TokenizerComparison`. As a dict, it is what `hchunk tokenizer compare --json` prints.

    Raises:
        HchunkError: A tokenizer or a text cannot be read, a BPE cannot be cut to a size, `parallel` has under two
            languages or lacks `reference`, or `out` may not be replaced.
    """
    sources, translations, how = listed(tokenizers), listed(parallel), reading_of(given_keys(reading))
    paths = list(dict.fromkeys(listed(data))) or ([] if translations else [PYTHON])
    page = None if out is None else writable(out, paths + translations + local_files(sources), how, overwrite=overwrite)
    with collecting() as warnings:
        segmenters = dict(_open_segmenters(list(dict.fromkeys(sources)), sorted(set(sizes))))
        if not segmenters:
            raise HchunkError("Name at least one tokenizer.")
        translated = list(read_documents(translations, how.model_copy(update={"group": how.group or "file"})))
        languages = _languages(translated, by_file=how.group in (None, "file"))
        reference = _reference_language(languages, reference)
        by_text = _count_texts(segmenters, paths, how)
    by_language = _count_groups(segmenters, (document for documents in languages.values() for document in documents))
    counted = [*by_text.values(), *by_language.values()]
    losses = {name: counts.loss for by_name in counted for name, counts in by_name.items() if counts.loss}
    warnings += [
        f"{name}: loses bytes, which flatters each count of its tokens: {why}." for name, why in losses.items()
    ]
    compared = {
        name: ComparedTokenizer(
            vocab_size=segmenter.vocab_size,
            loses=losses.get(name),
            curve=segmenter.curve,
            texts=_with_domain_costs({text: counts[name].result() for text, counts in by_text.items()}),
            languages=_with_premiums({text: counts[name].result() for text, counts in by_language.items()}, reference),
        )
        for name, segmenter in segmenters.items()
    }
    result = TokenizerComparison(tokenizers=compared, reference=reference, warnings=warnings)
    if page:
        write_text(page, comparison_page(result, paths, quote=quote))
    return result


def _open_segmenters(sources: list[str], sizes: list[int]) -> Iterator[tuple[str, _Segmenter]]:
    """Yield each source under its name, and each BPE's smaller versions under NAME@SIZE."""
    loaded = {source: open_tokenizer(source) for source in sources if not reads_bytes(source)}
    # Tokenizers of different sizes whose names differ only in their last number make one curve, so they are not cut.
    patterns = {source: re.sub(r"\d+(?=\D*$)", "*", source) for source in loaded}
    for source in sources:
        if (whole := loaded.get(source)) is None:
            warn(f"{source}: its chunks come from no fixed vocabulary, which flatters their entropy.")
            yield source, _Segmenter(_chunk_counter(Path(source).expanduser()), source)
            continue
        family = [other.vocab_size for name, other in loaded.items() if patterns[name] == patterns[source]]
        on_curve = len(set(family)) == len(family) > 1
        curve = patterns[source] if on_curve else source
        smaller = [] if on_curve else [size for size in sizes if size < whole.vocab_size]
        if smaller and not len(whole.merges):
            warn(f"{source}: has no merges, so --size cannot cut it. Train it at each size.")
            smaller = []
        with naming(source):
            versions = {f"{source}@{size}": cut(whole, size) for size in smaller} | {source: whole}
        for name, version in versions.items():
            if _joins_words(whole) and not _joins_words(version):
                warn(f"{name}: the cut dropped every token of several words. Train a SuperBPE at each size.")
            yield name, _Segmenter(partial(_count_tokens, version), curve, version.vocab_size)


def _joins_words(tokenizer: Subwords) -> bool:
    """True if some token spans two words, as in a SuperBPE."""
    return any(re.search(r"\w\s+\w", piece.decode(errors="replace")) for piece in tokenizer.pieces)


def _count_tokens(tokenizer: Subwords, texts: list[bytes]) -> _Counts:
    counts, unknown, loss = tokenizer.counts(texts)
    used = Counter[int | bytes](
        {token: int(counts[token]) for token in np.flatnonzero(counts).tolist() if token != tokenizer.unknown}
    )
    return _Counts(used, sum(map(len, texts)), unknown, loss)


def _chunk_counter(folder: Path) -> Callable[[list[bytes]], _Counts]:
    # These import torch, which only a model needs.
    from hchunk.boundaries.segmentation import segment_texts
    from hchunk.integrations.hub import open_model

    model = open_model(folder)

    def count(texts: list[bytes]) -> _Counts:
        chunks = (chunk for segmented in segment_texts(model, texts) for chunk in segmented.chunks(-1))
        return _Counts(Counter(chunks), sum(map(len, texts)))

    return count


def _count_groups(segmenters: dict[str, _Segmenter], documents: Iterable[Document]) -> _CountsByText:
    """Count the units in each group of the documents. The text is read once, for all the tokenizers."""
    groups: _CountsByText = defaultdict(lambda: defaultdict(_Counts))
    for batch in batched(short_parts(documents), MAX_PART_BYTES, lambda part: len(part[1])):
        for group, members in groupby(sorted(batch), key=itemgetter(0)):
            texts = [text for _, text in members]
            for name, segmenter in segmenters.items():
                groups[group][name].add(segmenter.count(texts))
    return groups


def _count_texts(segmenters: dict[str, _Segmenter], paths: list[str], how: Reading) -> _CountsByText:
    """Count the units in each path as a whole, and in each of its groups if it has several."""
    texts: _CountsByText = {}
    for path in paths:
        log.info("Tokenizing %s", path)
        groups = _count_groups(segmenters, read_documents([path], how))
        texts[path] = {name: _Counts() for name in segmenters}
        for group in groups.values():
            for name, counts in group.items():
                texts[path][name].add(counts)
        if len(groups) > 1:
            texts |= {f"{path}: {name}": groups[name] for name in sorted(groups)}
    short = [
        text
        for text, by_tokenizer in texts.items()
        if any(counts.units.total() < MIN_USES * len(counts.units) for counts in by_tokenizer.values())
    ]
    if short:
        warn(f"Unigram entropy is too low on a short text: {', '.join(short[:5])}{' and more' * (len(short) > 5)}.")
    return texts


def _languages(documents: list[Document], *, by_file: bool) -> dict[str, list[Document]]:
    """Sort the documents by language. A file's language is its name without suffixes, unless two would be alike."""
    stems = {group: PurePosixPath(group).name.partition(".")[0] for group in {doc.group or "" for doc in documents}}
    use_stems = by_file and len(set(stems.values())) == len(stems)
    languages = defaultdict(list)
    for document in documents:
        group = document.group or ""
        language = stems[group] if use_stems else group
        languages[language].append(replace(document, group=language))
    return dict(sorted(languages.items()))


def _reference_language(languages: dict[str, list[Document]], asked: str | None) -> str | None:
    """Pick the language whose premium is 1, and warn if another has a different number of lines."""
    if not languages and not asked:
        return None
    if len(languages) < 2:
        raise HchunkError("--parallel: name the same text in two or more languages, with a file or a --group for each.")
    reference = asked or english(languages) or next(iter(languages))
    if reference not in languages:
        raise HchunkError(f'--reference: "{reference}" is not one of {", ".join(languages)}.')
    lines = {
        name: sum(bool(line.strip()) for document in documents for line in document.text.splitlines())
        for name, documents in languages.items()
    }
    if unlike := [f"{name} {count:,}" for name, count in lines.items() if count != lines[reference]]:
        warn(
            f"The premiums need parallel text, but {reference} has {lines[reference]:,} lines, and {', '.join(unlike)}."
        )
    return reference


def _with_domain_costs(texts: dict[str, Efficiency]) -> dict[str, TextEfficiency]:
    rates = {name: text.tokens / text.bytes for name, text in texts.items() if text.is_meaningful}
    costs = _relative_to(next(iter(texts), None), rates)
    return {name: TextEfficiency(domain_cost=costs.get(name), **text) for name, text in texts.items()}


def _with_premiums(texts: dict[str, Efficiency], reference: str | None) -> dict[str, LanguageEfficiency]:
    premiums = _relative_to(reference, {name: text.tokens for name, text in texts.items() if text.is_meaningful})
    return {name: LanguageEfficiency(premium=premiums.get(name), **text) for name, text in texts.items()}


def _relative_to(base: str | None, values: dict[str, float]) -> dict[str, float]:
    return {name: value / values[base] for name, value in values.items()} if base in values else {}
