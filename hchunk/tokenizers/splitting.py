"""Pre-tokenization: split text into the words that no token may cross."""

from collections.abc import Iterable, Iterator

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from hchunk.config import TokenizerConfig
from hchunk.tokenizers.prefix import PrefixSpace
from hchunk.tokenizers.spec import spec_of
from hchunk.tokenizers.subwords import Subwords, runs

DIGITS = {
    "single": r"\p{N}",
    "left": r"\p{N}{1,3}",
    # Looking only so far ahead keeps time linear. A longer number is grouped from the left until its last 255 digits.
    "right": r"\p{N}{1,3}(?=(?:\p{N}{3}){0,84}(?!\p{N}))|\p{N}{1,3}",
}
# Marks and joiners stay with their letters; otherwise a Hindi word falls apart at every vowel sign.
_LETTER = r"\p{L}\p{M}\x{200C}\x{200D}"
# For each pre-tokenizer: the alternatives before its rule for digits, that rule, and the alternatives after it.
PATTERNS = {
    # Runs are capped, so that time stays linear on DNA or on megabytes of one character.
    "default": (
        [r"'(?i:[sdmt]|ll|ve|re)", rf"[^\r\n{_LETTER}\p{{N}}]?[{_LETTER}]{{1,256}}"],
        DIGITS["left"],
        [rf" ?[^\s{_LETTER}\p{{N}}]{{1,256}}[\r\n]{{0,256}}", r"\s{0,256}[\r\n]", r"\s{1,256}(?!\S)", r"\s{1,256}"],
    ),
    # These two are OpenAI's: GPT-2's, and cl100k_base's.
    "gpt2": ([r"'(?:[sdmt]|ll|ve|re)", r" ?\p{L}+"], r" ?\p{N}+", [r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)", r"\s+"]),
    "gpt4": (
        [r"'(?i:[sdmt]|ll|ve|re)", r"[^\r\n\p{L}\p{N}]?\p{L}+"],
        DIGITS["left"],
        [r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]", r"\s+(?!\S)", r"\s+"],
    ),
}
# The trainer's time grows with the square of a word's length, so it sees longer ones in parts, cut before a space.
TRAINING_CAP = r"[\s\S]{1,256}(?= |\z)|[\s\S]{1,256}"
CHARACTER = r"[\s\S]"


def word_patterns(settings: TokenizerConfig) -> list[str]:
    """Return the regular expressions that split a text into words, to be applied in turn."""
    digits = [DIGITS[settings.digits]] if settings.digits else []
    if settings.pretokenizer == "none":
        return digits
    before, own, after = PATTERNS[settings.pretokenizer]
    return ["|".join([*before, *(digits or [own]), *after])]


def training_patterns(settings: TokenizerConfig) -> list[str]:
    """Return `word_patterns`, with a cap on a word's length if they have none."""
    return word_patterns(settings) + [TRAINING_CAP] * (settings.pretokenizer != "default")


def _splits(patterns: list[str]) -> list[pre_tokenizers.PreTokenizer]:
    return [pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated") for pattern in patterns]


def byte_level(model: models.Model, patterns: list[str]) -> tokenizers.Tokenizer:
    """Wrap a model in a tokenizer that splits by the patterns, and reads bytes in the byte-level format."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*_splits(patterns), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def finished(model: models.Model, patterns: list[str], settings: TokenizerConfig) -> Subwords:
    """Make a trained model into a whole tokenizer, with its pre-tokenizer and its prefix space."""
    return Subwords(PrefixSpace.named(settings.prefix_space).written_into(spec_of(byte_level(model, patterns))))


def readable(texts: Iterable[bytes], settings: TokenizerConfig) -> Iterator[str]:
    """Yield the runs of valid UTF-8 in the texts, with their prefix spaces."""
    prefix = PrefixSpace.named(settings.prefix_space)
    return (run for text in texts for run in runs(prefix.add(text))[::2])


def words(texts: Iterable[str], patterns: list[str]) -> Iterator[str]:
    splitter = pre_tokenizers.Sequence(_splits(patterns))
    return (word for text in texts for word, _ in splitter.pre_tokenize_str(text))
