"""Recognises the languages that files and groups are named for."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import PurePath

from hchunk.data.formats.base import NO_GROUP

# An ISO 639 code, with any script or region behind it: zho_Hans, pt-BR, zh-cn.
_TAG = re.compile(
    r"(?<![a-z])(?:[a-z]{2}(?:[_-][a-z]{4})?[_-][a-z]{2}|[a-z]{2,3}(?:[_-](?-i:[A-Z][a-z]{3}|[A-Z]{2}))*)(?![a-z])",
    re.IGNORECASE,
)


def language_names(groups: Collection[str]) -> dict[str, str]:
    """Return the language's English name for each group that has a language code in its name.

    Most words of three letters are some language's code, so a word that several groups share, as "dev" in dev.fr, is
    ignored.
    """
    import iso639  # It reads its tables on import.

    tags = {group: _TAG.findall(group) for group in groups}
    uses = Counter(tag for own in tags.values() for tag in set(own))
    names = {}
    for group, own in tags.items():
        for tag in (tag for tag in own if uses[tag] == 1):
            try:
                name = iso639.Language.match(re.split("[_-]", tag)[0].lower()).name
            except iso639.LanguageNotFoundError:
                continue
            names[group] = name.partition(" (")[0]  # The standard adds notes: "Modern Greek (1453-)".
    return names


def language_labels(groups: Collection[str]) -> dict[str, str]:
    """Return each group's label for tables and plots: "Chinese (zho_Hans)", or its own name if that has no code."""
    names = language_names(groups)
    return {group: f"{names[group]} ({group})" if names.get(group, group) != group else group for group in groups}


def english(groups: Collection[str]) -> str | None:
    """Return the first group that is named for English, if there is one."""
    names = language_names(groups)
    return next((group for group in groups if names.get(group, group).lower() == "english"), None)


def count_languages(groups: Collection[str]) -> int:
    """Count the groups that have a language's code in their name, or are named for a language, as bengali.txt is."""
    import iso639

    known = {language.name.partition(" (")[0].lower() for language in iso639.ALL_LANGUAGES}
    coded = language_names(groups)
    return sum(group in coded or PurePath(group).stem.replace("_", " ").lower() in known for group in groups)


def is_language(group: str) -> bool:
    """True if a group's whole name, less the suffixes of a text file, is a language's code or name."""
    stem = re.sub(r"(\.(txt|jsonl?|[ct]sv|parquet|gz|xz|zst|bz2))+$", "", group)
    return bool((_TAG.fullmatch(stem) or stem.isalpha()) and count_languages([stem]))


def shown_names(groups: Collection[str]) -> dict[str, str]:
    """Return each group's name for a page. A name can be private, so groups are numbered unless all are languages."""
    are_languages = all(is_language(group) for group in groups if group != NO_GROUP)
    return {group: group if are_languages else f"group {number}" for number, group in enumerate(groups, 1)}
