"""The patterns that split text into words, for the files that hold none. They are written in tiktoken's syntax."""

import re

from hchunk.errors import HchunkError
from hchunk.tokenizers.splitting import DIGITS, PATTERNS


def _joined(name: str, digits: str | None = None, *, keeps_end: bool = False) -> str:
    before, own, (marks, *spaces) = PATTERNS[name]
    return "|".join([*before, digits or own, marks, *[r"\s+$"] * keeps_end, *spaces])


_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'(?:[sdmt]|ll|ve|re))?"
# The first five are OpenAI's, under tiktoken's names. The others are Meta's and Alibaba's.
NAMED = {
    **dict.fromkeys(("gpt2", "r50k_base", "p50k_base"), _joined("gpt2")),
    "cl100k_base": _joined("gpt4", keeps_end=True),
    "o200k_base": rf"{_CASED}|{DIGITS['left']}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "llama3": _joined("gpt4"),
    "qwen": _joined("gpt4", DIGITS["single"]),
}
_ADVICE = f"Write SOURCE#PATTERN, where PATTERN is the regular expression itself, or one of: {', '.join(NAMED)}."
# An escape, a class or one character, and any count behind it that gives nothing back.
_ATOM = re.compile(r"(\\[pPx]\{[^}]*\}|\\.|\[\^?(?:\\.|\[[^]]*\]|[^]])+\]|.)(\{[\d,]+\}\+)?", re.DOTALL)


def expression(pattern: str | None) -> str:
    """The regular expression for what the user wrote behind a source."""
    if not pattern:
        raise HchunkError(f"holds no pattern to split text into words, and its ids depend on that. {_ADVICE}")
    if pattern not in NAMED and re.fullmatch(r"[\w.-]+", pattern):
        raise HchunkError(f'"{pattern}" is not the name of a pattern. {_ADVICE}')
    return NAMED.get(pattern, pattern)


def for_tokenizers(regex: str) -> str:
    """Translate to the syntax of `tokenizers`, where ^ and $ match at each line, and {1,3}+ repeats the count."""

    def translated(match: re.Match[str]) -> str:
        atom, count = match.groups()
        if count and atom != ")":
            return f"(?>{atom}{count[:-1]})"
        return {"^": r"\A", "$": r"\z"}.get(atom, match[0])

    return _ATOM.sub(translated, regex)
