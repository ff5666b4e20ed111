"""The tables of `hchunk tokenizer inspect` and `compare`, for the terminal and for their pages."""

from collections.abc import Callable, Iterator
from posixpath import commonpath, dirname

from hchunk.data.languages import language_labels
from hchunk.report.display import View, view, warned
from hchunk.report.tables import TextTable, with_notes
from hchunk.support.readable import about_signs
from hchunk.support.text import size
from hchunk.tokenizers.results import Inspection, LanguageEfficiency, TextEfficiency, TokenizerComparison


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def short_names(names: list[str]) -> dict[str, str]:
    """Drop the folder that all the paths among the names share, unless two names would then be alike."""
    paths = [name for name in names if name.startswith("/")] or names
    folder = commonpath([dirname(name.rstrip("/")) for name in paths] or [""]) + "/"
    short = {name: name.removeprefix(folder) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}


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


def example_tokens(result: Inspection) -> dict[str, list[list[str]]]:
    """Under each label, the tokens in their readable form: in pairs, or one by one."""
    lists = {f"Alike but for {copies.difference}": copies.examples[:6] for copies in result.near_copies}
    if usage := result.usage:
        singles = {
            "Commonest": usage.commonest,
            "Residues": usage.residue_examples,
            "Also unused": usage.unused_examples,
        }
        lists |= {label: [[token] for token in tokens[:10]] for label, tokens in singles.items()}
    return {label: [list(map(result.shown, group)) for group in groups] for label, groups in lists.items() if groups}


def about_examples(result: Inspection) -> str:
    return about_signs(token for groups in example_tokens(result).values() for group in groups for token in group)


def premium_headline(result: TokenizerComparison) -> str:
    """Who pays most. Empty if no language has a higher premium than the reference."""
    language, (premium, tokenizer) = next(iter(result.highest_premiums.items()), ("", (0, "")))
    if premium <= 1 or result.reference is None:
        return ""
    labels, name = language_labels(result.highest_premiums), short_names(list(result.tokenizers))[tokenizer]
    return f"{labels[language]} pays most: with {name}, {premium:.2f} times the tokens of {labels[result.reference]}."


def premium_table(result: TokenizerComparison) -> TextTable | None:
    if result.reference is None:
        return None
    reference = language_labels(result.highest_premiums)[result.reference]
    note = f"The token premium: tokens for the same text, over those in {reference}."
    note += " Languages are ranked by their highest premium." * (len(result.tokenizers) > 1)
    return TextTable("Token premium", _by_language(result, lambda text: text.premium, ".2f"), note)


def rate_tables(result: TokenizerComparison) -> Iterator[TextTable]:
    """Every table but that of the premiums."""
    tokenizers = list(result.tokenizers.values())
    texts = list(short_names(list(tokenizers[0].texts)).values())

    def by_text(value: Callable[[TextEfficiency], float | None], form: str) -> list[list[str]]:
        rows = [["tokenizer", "vocabulary", *texts]]
        for name, tokenizer in zip(short_names(list(result.tokenizers)).values(), tokenizers, strict=True):
            cells = [_cell(value(text), form) for text in tokenizer.texts.values()]
            rows.append([name, _cell(tokenizer.vocab_size, ","), *cells])
        return rows

    if result.reference is not None:
        rows = _by_language(result, lambda text: text.bytes_per_token, ".2f")
        yield TextTable("Bytes per token by language", rows, "Bytes per token by language.")
    if any(text.unknown_rate for tokenizer in tokenizers for text in tokenizer.languages.values()):
        rows = _by_language(result, lambda text: text.unknown_rate, ".1%")
        yield TextTable("Unknown rate by language", rows, "The unknown rate by language.")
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


def _by_language(
    result: TokenizerComparison, value: Callable[[LanguageEfficiency], float | None], form: str
) -> list[list[str]]:
    rows = [["language", *short_names(list(result.tokenizers)).values()]]
    for language, label in language_labels(result.highest_premiums).items():
        cells = (_cell(value(tokenizer.languages[language]), form) for tokenizer in result.tokenizers.values())
        rows.append([label, *cells])
    return rows


def inspection_view(result: Inspection) -> View:
    yield inspection_table(result)
    if result.loses:
        yield f"It loses bytes: {result.loses}."
    for label, groups in example_tokens(result).items():
        shown = (" ".join(f"[{token}]" for token in group) for group in groups)
        yield f"{label}: {(', ' if len(groups[0]) > 1 else ' ').join(shown)}"
    yield from filter(None, [about_examples(result)])
    yield from warned(result.warnings)


def comparison_view(result: TokenizerComparison) -> View:
    yield from filter(None, [premium_headline(result)])
    yield from with_notes(filter(None, [premium_table(result), *rate_tables(result)]))
    yield from warned(result.warnings)


view.register(Inspection, inspection_view)
view.register(TokenizerComparison, comparison_view)
