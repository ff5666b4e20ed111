"""Make an arm's tokenizer from its `tokenizer:` settings: train or load it, and then apply the edits."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tokenizers import models

from hchunk.config import TokenizerConfig
from hchunk.errors import HchunkError, naming
from hchunk.support.hashing import hash_of
from hchunk.tokenizers import bpe, edits, unigram
from hchunk.tokenizers.sources import anchored, load_source
from hchunk.tokenizers.spec import ALPHABET, to_name
from hchunk.tokenizers.splitting import CHARACTER, finished, readable, word_patterns, words
from hchunk.tokenizers.subwords import Subwords

log = logging.getLogger("hchunk")

UNKNOWN = "[UNK]"


def train_words(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    return _commonest(settings, texts, word_patterns(settings))


def train_characters(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    return _commonest(settings, texts, [CHARACTER])


def train_kmers(settings: TokenizerConfig, texts: Sequence[bytes]) -> Subwords:
    """List the commonest k-mers. They do not overlap, and are counted off from the start of each text."""
    return _commonest(settings, texts, [f"{CHARACTER}{{1,{settings.k}}}"])


def _commonest(settings: TokenizerConfig, texts: Sequence[bytes], patterns: list[str]) -> Subwords:
    """Make a tokenizer of the commonest pieces into which the patterns split the texts."""
    counts = Counter(words(readable(texts, settings), patterns))
    falls_back = settings.byte_fallback is not False
    names = dict.fromkeys(
        [
            *(ALPHABET if falls_back else [UNKNOWN]),
            *(to_name(word.encode()) for word, _ in counts.most_common(settings.vocab_size)),
        ]
    )
    ids = dict(zip(names, range(settings.vocab_size), strict=False))
    # A BPE with no merges takes a whole word where it has it, and else the word's bytes.
    model = models.BPE(ids, [], ignore_merges=True) if falls_back else models.WordLevel(ids, UNKNOWN)
    return finished(model, patterns, settings)


TRAINERS = {
    "bpe": bpe.train_bpe,
    "superbpe": bpe.train_superbpe,
    "unigram": unigram.train_unigram,
    "wordpiece": bpe.train_wordpiece,
    "word": train_words,
    "char": train_characters,
    "kmer": train_kmers,
}


def needs_text(settings: TokenizerConfig) -> bool:
    """True unless the tokenizer can be made from its source alone."""
    return not settings.source or bool(settings.trim) or settings.trim_residues


def make_tokenizer(settings: TokenizerConfig, texts: Iterable[bytes]) -> Subwords:
    """Train or load a tokenizer. `texts` is a sample of the training split, of up to `settings.max_bytes`."""
    size = f", of {settings.expected_size:,} tokens" if settings.expected_size else ""
    task, name = "making the tokenizer", settings.source or settings.kind + size
    log.info("%s", name, extra={"task": task, "done": 0})  # The library's trainer tells nothing until it is done.
    sample = list(texts)
    if settings.source:
        tokenizer = load_source(settings.source)
        if tokenizer.loses and settings.byte_fallback is not False:
            try:
                tokenizer = edits.mended(tokenizer, sample)
            except HchunkError as error:  # A lossy tokenizer can still be studied. `admitted` keeps it from an arm.
                if settings.byte_fallback:
                    raise HchunkError(f"{settings.source}: byte_fallback: {error}") from error
        if settings.source_limit:
            tokenizer = edits.limited(tokenizer, settings.source_limit)
    else:
        tokenizer = TRAINERS[settings.kind](settings, sample)
    if settings.cut_to:
        with naming("cut_to"):
            tokenizer = edits.cut(tokenizer, settings.cut_to)
    if settings.trim or settings.trim_residues:
        counts = tokenizer.counts(sample).uses
        tokenizer = edits.trim(tokenizer, counts, settings.trim or 1, with_residues=settings.trim_residues)
    log.info("%s", name, extra={"task": task, "done": 1})
    return tokenizer


def about_repairs(settings: TokenizerConfig, tokenizer: Subwords) -> Iterator[str]:
    """Yield a warning if the source had to be mended to spell every text."""
    if settings.source and (source := load_source(settings.source)).loses and not tokenizer.loses:
        done = " and ".join(edits.repairs(source, tokenizer)) or "let unknown words fall back to bytes"
        yield f"hchunk {done}, so that the tokenizer spells any text."


def about_cut(settings: TokenizerConfig, tokenizer: Subwords) -> Iterator[str]:
    """Yield a warning if the source lost tokens to fit the budget's vocabulary."""
    # A merge can need three new tokens, so a cut may stop two short.
    is_full = settings.source_limit and tokenizer.vocab_size >= settings.source_limit - 2
    if is_full and settings.source and set(load_source(settings.source).pieces).difference(tokenizer.pieces):
        yield (
            f"its tokenizer is cut to {tokenizer.vocab_size:,} tokens, the vocabulary that suits this budget. "
            "To keep it whole, set its cut_to=null."
        )


def admitted(tokenizer: Subwords, settings: TokenizerConfig) -> Subwords:
    """Return the tokenizer, or raise `HchunkError` if an arm cannot use it."""
    if tokenizer.loses:
        advice = "Try byte_fallback: true, or study" if settings.byte_fallback is False else "You can still study"
        raise HchunkError(
            f"it loses bytes, so its bits per byte would be too low: {tokenizer.loses}. "
            f"{advice} it with `hchunk tokenizer compare`."
        )
    if settings.dropout and not len(tokenizer.merges):
        raise HchunkError("dropout skips merges, and this tokenizer has none.")
    return tokenizer


def anchored_source(settings: TokenizerConfig) -> TokenizerConfig:
    """Return the settings with a local source as an absolute path, so that they work from any directory."""
    return settings.model_copy(update={"source": anchored(settings.source)}) if settings.source else settings


def identity(settings: TokenizerConfig) -> str:
    """A cache key for all that a tokenizer depends on, except its training text."""
    key = settings.model_copy(update={"dropout": 0}).model_dump_json()
    if not settings.source:
        return key
    source = load_source(settings.source)
    return key + hash_of(source.to_json()) + (source.loses or "")
