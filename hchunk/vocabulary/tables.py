"""The tables of `hchunk tokenizer inspect` and `compare`, for the terminal and for their pages."""

from collections.abc import Callable, Iterator
from posixpath import commonpath, dirname

from hchunk.display import View, view, warned
from hchunk.report.tables import TextTable, with_notes
from hchunk.text import size
from hchunk.vocabulary.results import Inspection, LanguageEfficiency, TextEfficiency, TokenizerComparison


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def short_names(names: list[str]) -> dict[str, str]:
    """Drop the folder that all the paths among the names share, unless two names would then be alike."""
    paths = [name for name in names if name.startswith("/")] or names
    folder = commonpath([dirname(name.rstrip("/")) for name in paths] or [""]) + "/"
    short = {name: name.removeprefix(folder) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}


def _bracketed(tokens: list[str]) -> str:
    return " ".join(f"[{token}]" for token in tokens)


def inspection_table(result: Inspection) -> list[list[str]]:
    total = result.vocab_size
    rows = [[result.name, ""], ["vocabulary", f"{total:,}"], ["lossless", "no" if result.loses else "yes"]]
    for copies in result.near_copies:
        rows.append([f"copies of a token but for {copies.difference}", f"{copies.count:,} ({copies.share:.1%})"])
        if copies.similarity:
            rows.append(["  mean cosine of their embeddings", _cell(copies.similarity.pairs, ".3f")])
            rows.append(["  that of random pairs", _cell(copies.similarity.random_pairs, ".3f")])
    if usage := result.usage:
        rows += [
            ["text", size(usage.bytes)],
            ["bytes per token", f"{usage.bytes / usage.tokens:.3f}"],
            ["unknown rate", f"{usage.unknown_rate:.2%}"],
            ["unused tokens", f"{usage.unused:,} ({usage.unused / total:.1%})"],
            ["  of which merge residues", f"{usage.residues:,} ({usage.residues / total:.1%})"],
            ["uses of the commonest 1% of tokens", f"{usage.top_percent_share:.1%}"],
            ["Gini coefficient of the uses", f"{usage.gini:.3f}"],
            ["entropy, in bits a token", f"{usage.entropy_bits:.2f}"],
        ]
    return rows


def inspection_lines(result: Inspection) -> Iterator[str]:
    if result.loses:
        yield f"It loses bytes: {result.loses}."
    for copies in result.near_copies:
        if copies.examples:
            yield f"Alike but for {copies.difference}: {', '.join(map(_bracketed, copies.examples[:6]))}"
    if usage := result.usage:
        lists = {"Commonest": usage.commonest, "Residues": usage.residue_examples, "Also unused": usage.unused_examples}
        yield from (f"{label}: {_bracketed(tokens[:10])}" for label, tokens in lists.items() if tokens)


def comparison_tables(result: TokenizerComparison) -> Iterator[TextTable]:
    names, tokenizers = short_names(list(result.tokenizers)).values(), list(result.tokenizers.values())
    texts, languages = list(short_names(list(tokenizers[0].texts)).values()), list(tokenizers[0].languages)

    def by_text(value: Callable[[TextEfficiency], float | None], form: str) -> list[list[str]]:
        rows = [["tokenizer", "vocabulary", *texts]]
        for name, tokenizer in zip(names, tokenizers, strict=True):
            cells = [_cell(value(text), form) for text in tokenizer.texts.values()]
            rows.append([name, _cell(tokenizer.vocab_size, ","), *cells])
        return rows

    def by_language(value: Callable[[LanguageEfficiency], float | None], form: str) -> list[list[str]]:
        rows = [["language", *names]]
        for language in languages:
            rows.append([language, *(_cell(value(tokenizer.languages[language]), form) for tokenizer in tokenizers)])
        return rows

    if texts:
        note = "Bytes per token, or per innermost chunk."
        yield TextTable("Bytes per token", by_text(lambda text: text.bytes_per_token, ".3f"), note)
        note = "Bits per byte if each token is coded by its frequency in that text. Blank where bytes were lost."
        yield TextTable("Unigram entropy", by_text(lambda text: text.unigram_bits_per_byte, ".3f"), note)
    if texts and any(tokenizer.loses for tokenizer in tokenizers):
        note = "The share of the tokens that are unknown."
        yield TextTable("Unknown rate", by_text(lambda text: text.unknown_rate, ".2%"), note)
    if len(texts) > 1:
        note = f"The cost out of domain: tokens a byte, over those on {texts[0]}."
        yield TextTable("Out of domain", by_text(lambda text: text.domain_cost, ".2f"), note)
    if languages:
        note = "Bytes per token by language."
        yield TextTable("Bytes per token by language", by_language(lambda text: text.bytes_per_token, ".2f"), note)
        note = f"The token premium: tokens for the same text, over those in {result.reference}."
        yield TextTable("Token premium", by_language(lambda text: text.premium, ".2f"), note)
    if any(text.unknown_rate for tokenizer in tokenizers for text in tokenizer.languages.values()):
        note = "The unknown rate by language."
        yield TextTable("Unknown rate by language", by_language(lambda text: text.unknown_rate, ".1%"), note)


def inspection_view(result: Inspection) -> View:
    return [inspection_table(result), *inspection_lines(result), *warned(result.warnings)]


def comparison_view(result: TokenizerComparison) -> View:
    return [*with_notes(comparison_tables(result)), *warned(result.warnings)]


view.register(Inspection, inspection_view)
view.register(TokenizerComparison, comparison_view)
