"""The tables and pages of `hchunk tokenizer inspect` and `hchunk tokenizer compare`."""

import re
from collections.abc import Iterator

from hchunk.data.languages import language_labels, shown_names
from hchunk.report.display import View, warned
from hchunk.report.table import Column, Table, short_names
from hchunk.report.templates import templates
from hchunk.support.local_paths import rewritten, shareable
from hchunk.support.readable import about_signs
from hchunk.support.text import size
from hchunk.tokenizers.results import Inspection, TokenizerComparison


def inspection_view(result: Inspection) -> View:
    yield _inspection_table(result, result.name)
    if result.loses:
        yield f"It loses bytes: {result.loses}."
    for label, groups in _example_tokens(result).items():
        shown = (" ".join(f"[{token}]" for token in group) for group in groups)
        yield f"{label}: {(', ' if len(groups[0]) > 1 else ' ').join(shown)}"
    yield _about_examples(result)
    yield from warned(result.warnings)


def inspection_page(results: list[Inspection]) -> str:
    from hchunk.report import plots  # matplotlib is slow to import.

    return templates.get_template("inspection.html").render(
        title="Vocabularies",
        results=shareable(results),
        table=_inspection_table,
        examples=_example_tokens,
        about_examples=_about_examples,
        plot=plots.frequency_plot,
    )


def _inspection_table(result: Inspection, heading: str = "") -> Table:
    total = result.vocab_size
    rows = [["vocabulary", f"{total:,}"], ["lossless", "no" if result.loses else "yes"]]
    for copies in result.near_copies:
        rows.append([f"copies of a token but for {copies.difference}", f"{copies.count:,} ({copies.share:.1%})"])
        if copies.similarity:
            rows.append(["  mean cosine of their embeddings", _figure(copies.similarity.pairs, ".3f")])
            rows.append(["  that of random pairs", _figure(copies.similarity.random_pairs, ".3f")])
    if usage := result.usage:
        rows += [
            ["text", size(usage.bytes)],
            ["bytes per token", f"{usage.bytes / usage.tokens:.3f}"],
            ["unknown rate", f"{usage.unknown_rate:.2%}"],
            ["unused tokens", f"{usage.unused:,} ({usage.unused / total:.1%})"],
            ["  of which merge residues", f"{usage.residues:,} ({usage.residues / total:.1%})"],
            ["uses of the commonest 1% of tokens", f"{usage.top_percent_share:.1%}"],
            ["Gini coefficient of the uses", f"{usage.gini:.3f}"],
            ["entropy, in bits per token", f"{usage.entropy_bits:.2f}"],
        ]
    return Table.of_cells([heading, ""], rows)


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _example_tokens(result: Inspection) -> dict[str, list[list[str]]]:
    """Return labelled lists of tokens in their readable form. Near copies come in pairs, and other tokens singly."""
    lists = {f"Alike but for {copies.difference}": copies.examples[:6] for copies in result.near_copies}
    if usage := result.usage:
        singles = {
            "Commonest": usage.commonest,
            "Residues": usage.residue_examples,
            "Also unused": usage.unused_examples,
        }
        lists |= {label: [[token] for token in tokens[:10]] for label, tokens in singles.items()}
    return {label: [list(map(result.shown, group)) for group in groups] for label, groups in lists.items() if groups}


def _about_examples(result: Inspection) -> str:
    return about_signs(token for groups in _example_tokens(result).values() for group in groups for token in group)


def comparison_view(result: TokenizerComparison) -> View:
    yield _premium_headline(result)
    yield from filter(None, [_premium_table(result), *_rate_tables(result)])
    yield from warned(result.warnings)


def comparison_page(result: TokenizerComparison, paths: list[str], *, quote: bool) -> str:
    """Render the page of a comparison on the texts at `paths`. It names their groups only with `quote`."""
    from hchunk.report import plots  # matplotlib is slow to import.

    result = shareable(result if quote else _numbered_groups(result, paths))
    return templates.get_template("comparison.html").render(
        title="Tokenizers",
        headline=_premium_headline(result),
        warnings=result.warnings,
        premiums=_premium_table(result),
        premium_plot=plots.premium_plot(result) if result.reference else None,
        tables=_rate_tables(result),
        plots=plots.size_plots(result),
    )


def _numbered_groups(result: TokenizerComparison, paths: list[str]) -> TokenizerComparison:
    """Replace each group's name by a number, unless the groups are languages. A group is named "PATH: GROUP"."""
    names: dict[str, str] = {}
    for prefix in (f"{path}: " for path in paths):
        groups = [text.removeprefix(prefix) for text in result.text_names if text.startswith(prefix)]
        names |= {prefix + group: prefix + shown for group, shown in shown_names(groups).items()}
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    return rewritten(result, lambda text, _: pattern.sub(lambda found: names[found[0]], text)) if names else result


def _premium_headline(result: TokenizerComparison) -> str:
    """Name the language with the highest token premium, or return "" if none takes more tokens than the reference."""
    language, (premium, tokenizer) = next(iter(result.highest_premiums.items()), ("", (0, "")))
    if premium <= 1 or result.reference is None:
        return ""
    labels, name = language_labels(result.highest_premiums), short_names(list(result.tokenizers))[tokenizer]
    return f"{labels[language]} pays most: with {name}, {premium:.2f} times the tokens of {labels[result.reference]}."


def _premium_table(result: TokenizerComparison) -> Table | None:
    if result.reference is None:
        return None
    reference = language_labels(result.highest_premiums)[result.reference]
    note = f"The token premium: tokens for the same text, over those in {reference}."
    note += " Languages are ranked by their highest premium." * (len(result.tokenizers) > 1)
    return _by_language(result, "premium", ".2f", "Token premium", note)


def _rate_tables(result: TokenizerComparison) -> Iterator[Table]:
    """Yield every table but that of the premiums."""
    tokenizers, texts = result.tokenizers.values(), list(short_names(result.text_names).values())
    if result.reference is not None:
        yield _by_language(
            result, "bytes_per_token", ".2f", "Bytes per token by language", "Bytes per token by language."
        )
    if any(text.unknown_rate for tokenizer in tokenizers for text in tokenizer.languages.values()):
        yield _by_language(result, "unknown_rate", ".1%", "Unknown rate by language", "The unknown rate by language.")
    if texts:
        yield _by_text(result, "bytes_per_token", ".3f", "Bytes per token", "Bytes per token, or per innermost chunk.")
        note = "Bits per byte if each token is coded by its frequency in that text. A dash means that bytes were lost."
        yield _by_text(result, "unigram_bits_per_byte", ".3f", "Unigram entropy", note)
    if texts and any(tokenizer.loses for tokenizer in tokenizers):
        yield _by_text(result, "unknown_rate", ".2%", "Unknown rate", "The share of the tokens that are unknown.")
    if len(texts) > 1:
        note = f"The cost out of domain: tokens per byte, over those on {texts[0]}."
        yield _by_text(result, "domain_cost", ".2f", "Out of domain", note)


def _by_text(result: TokenizerComparison, field: str, form: str, title: str, note: str) -> Table:
    """Tabulate one field of `TextEfficiency`, with a row for each tokenizer and a column for each text."""
    names, texts = short_names(list(result.tokenizers)), short_names(result.text_names).values()
    records = [
        [names[name], tokenizer.vocab_size, *(_figure(text[field], form) for text in tokenizer.texts.values())]
        for name, tokenizer in result.tokenizers.items()
    ]
    columns = [Column("tokenizer"), Column("vocabulary", ","), *(Column(text, str) for text in texts)]
    return Table(columns, records, title, note)


def _by_language(result: TokenizerComparison, field: str, form: str, title: str, note: str) -> Table:
    """Tabulate one field of `LanguageEfficiency`, with a row for each language and a column for each tokenizer."""
    rows = [
        [label, *(_figure(tokenizer.languages[language][field], form) for tokenizer in result.tokenizers.values())]
        for language, label in language_labels(result.highest_premiums).items()
    ]
    return Table.of_cells(["language", *short_names(list(result.tokenizers)).values()], rows, title, note)
